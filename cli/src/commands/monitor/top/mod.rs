//! `top`: the team, live, in a terminal.

mod board;
mod inbox;
mod view;
mod watch;

use std::cell::RefCell;
use std::io::IsTerminal;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::Result;
use board::Board;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::timeout;
use umbra_client::Client;

use crate::context::Context;
use crate::{exit, output};

const FRAME: Duration = Duration::from_millis(250);

pub(crate) async fn run(context: &Context) -> Result<()> {
    if context.json || !(std::io::stdin().is_terminal() && std::io::stdout().is_terminal()) {
        let instead =
            "a script has `umbra cvm list`, `umbra traffic-logs --follow` and `umbra metrics`";
        return Err(exit::with(exit::USAGE, format!("this needs a terminal; {instead}")));
    }
    let client = &context.connect().await?;
    client.member()?;
    let [mut terminate, mut hang_up] =
        [signal(SignalKind::terminate())?, signal(SignalKind::hangup())?];
    let board = RefCell::new(Board::new(client));
    let held = umbra_client::policy::inbox::held(client).await;
    board.borrow_mut().inbox.set_held(&held);
    let mut terminal = ratatui::try_init()?;
    let notes = output::divert();
    let ended = tokio::select! {
        ended = interact(client, &board, &mut terminal, notes) => ended,
        ended = watch::traffic(client, &board) => ended,
        never = watch::nodes(client, &board) => match never {},
        never = watch::held(client, &board) => match never {},
        _ = terminate.recv() => Ok(()),
        _ = hang_up.recv() => Ok(()),
    };
    ratatui::restore();
    ended
}

async fn interact(
    client: &Client,
    board: &RefCell<Board>,
    terminal: &mut DefaultTerminal,
    notes: Receiver<String>,
) -> Result<()> {
    let (sender, mut events) = mpsc::channel(64);
    std::thread::spawn(
        move || while event::read().is_ok_and(|it| sender.blocking_send(it).is_ok()) {},
    );
    loop {
        {
            let board = &mut *board.borrow_mut();
            notes.try_iter().for_each(|note| board.notice = note);
            board.inbox.refresh(client)?;
            terminal.draw(|frame| view::draw(frame, client, board))?;
        }
        let key = match timeout(FRAME, events.recv()).await {
            Ok(Some(Event::Key(key))) if key.is_press() => key,
            Ok(None) => return Ok(()),
            _ => continue,
        };
        let KeyEvent { code, modifiers, .. } = key;
        let done = match code {
            KeyCode::Char('c') if modifiers == KeyModifiers::CONTROL => return Ok(()),
            KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
            _ if !modifiers.is_empty() => continue,
            KeyCode::Up | KeyCode::Char('k') => Ok(board.borrow_mut().inbox.step(-1)),
            KeyCode::Down | KeyCode::Char('j') => Ok(board.borrow_mut().inbox.step(1)),
            KeyCode::Char(key @ ('p' | 'a' | 'd')) => {
                let item = board.borrow().inbox.as_shown();
                async { item?.sign(client, key).await }.await
            }
            _ => continue,
        };
        board.borrow_mut().notice = done.unwrap_or_else(|why| crate::advice::explain(&*why));
    }
}
