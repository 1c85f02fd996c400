//! Drawing the board.

use itertools::Itertools;
use ratatui::Frame;
use ratatui::layout::Constraint::{self, Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Paragraph, Row, Sparkline, Table, TableState};
use umbra_client::Client;
use umbra_client::task::{State, Task};
use umbra_ledger::Cvm;
use umbra_ledger::act::Attestation;

use super::board::Board;
use super::inbox::Inbox;
use super::watch::in_order;
use crate::commands::monitor::traffic;
use crate::output::{self, age, counted, sanitize};

const KEYS: &str = "↑↓ choose   p propose   a approve   d deny   q quit";
/// How many seconds the rate is an average of.
const RATE_WINDOW: u64 = 10;

pub(super) fn draw(frame: &mut Frame<'_>, client: &Client, board: &mut Board) {
    let cvms = in_order(client);
    let height = frame.area().height;
    let sessions = board.nodes.values().map(|node| node.sessions.len()).sum::<usize>();
    let tall = |rows: usize| Length((rows.max(1) as u16).min(height / 6).saturating_add(3));
    let tasks = Task::all(client);
    let tasks_height = if tasks.is_empty() { Length(0) } else { tall(tasks.len()) };
    let areas = Layout::vertical([
        Length(1),
        tall(cvms.len().max(sessions)),
        tasks_height,
        Fill(1),
        Fill(1),
        Length(1),
    ]);
    let [title, middle, tasks_area, flow, waiting, foot] = areas.areas(frame.area());
    let [mesh, sessions_area] = Layout::horizontal([Fill(2), Fill(1)]).areas(middle);
    frame.render_widget(heading(client), title);
    draw_mesh(frame, mesh, client, &cvms, board);
    draw_sessions(frame, sessions_area, client, &cvms, board);
    draw_tasks(frame, tasks_area, client, &tasks);
    draw_traffic(frame, flow, client, board);
    draw_inbox(frame, waiting, &mut board.inbox);
    let notice = if board.notice.is_empty() { KEYS.into() } else { sanitize(&board.notice) };
    frame.render_widget(Line::from(notice), foot);
}

fn coloured(colour: Color) -> Style {
    if output::has_colour(&std::io::stdout()) { Style::new().fg(colour) } else { Style::new() }
}

/// Sanitizes any text, and colours it if it names a state.
fn cell(text: &str) -> Span<'static> {
    let colour =
        output::is_good(text).map(|is_good| if is_good { Color::Green } else { Color::Red });
    Span::styled(sanitize(text), colour.map(coloured).unwrap_or_default())
}

fn table<const N: usize>(
    columns: [(&'static str, Constraint); N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Table<'static> {
    let rows = rows.into_iter().map(|row| Row::new(row.map(|text| cell(&text))));
    Table::new(rows, columns.map(|(_, width)| width))
        .header(Row::new(columns.map(|(name, _)| name)).bold())
}

fn heading(client: &Client) -> Line<'static> {
    let team = client.team();
    let queued = client.replica().queued().len();
    let me = team.signer_name(&client.public_key());
    let proof = match team.attestation {
        Attestation::Tdx => Span::styled("tdx", coloured(Color::Green)),
        Attestation::Emulated => {
            Span::styled("emulated: no hardware proof", coloured(Color::Yellow))
        }
    };
    let queued =
        if queued > 0 { format!("   {} queued", counted(queued, "change")) } else { String::new() };
    Line::from(vec![format!("{me} in {}   ", team.name).bold(), proof, queued.into()])
}

fn draw_mesh(frame: &mut Frame<'_>, area: Rect, client: &Client, cvms: &[Cvm], board: &Board) {
    let rows = cvms.iter().map(|cvm| {
        let heard = board.nodes.get(&cvm.id).filter(|_| cvm.should_run()).cloned();
        let unheard = match cvm.node() {
            _ if !cvm.should_run() => "stopped",
            None => "pending",
            Some(_) => "",
        };
        let state = heard.as_ref().map_or(unheard, |it| it.state);
        let node = heard.unwrap_or_default();
        let synced =
            node.behind.map(|it| if it == 0 { "in step".into() } else { format!("{it} behind") });
        [client.cvm_name(cvm), state.into(), synced.unwrap_or_default(), node.attestation]
    });
    let columns =
        [("NODE", Fill(1)), ("STATE", Length(11)), ("LEDGER", Length(9)), ("ATTESTATION", Fill(2))];
    let block = Block::bordered().title(format!(" Mesh: {} ", counted(cvms.len(), "node")));
    frame.render_widget(table(columns, rows).block(block), area);
}

fn draw_sessions(frame: &mut Frame<'_>, area: Rect, client: &Client, cvms: &[Cvm], board: &Board) {
    let nodes = cvms.iter().filter_map(|cvm| Some((cvm, board.nodes.get(&cvm.id)?)));
    let rows = nodes.flat_map(|(cvm, node)| {
        node.sessions.iter().map(|it| {
            [
                format!("{}:{}", client.cvm_name(cvm), it.name),
                it.state.clone(),
                age(it.started, client.now()),
            ]
        })
    });
    let columns = [("NAME", Fill(3)), ("STATE", Length(8)), ("STARTED", Fill(2))];
    let block = Block::bordered().title(" Sessions ");
    frame.render_widget(table(columns, rows.take(area.height.into())).block(block), area);
}

fn draw_tasks(frame: &mut Frame<'_>, area: Rect, client: &Client, tasks: &[Task]) {
    // Those that need the user come first, in case not all fit.
    let states = tasks.iter().map(|task| (task.status(client).state, task));
    let rows = states
        .sorted_by_key(|(state, _)| (*state != State::Waiting, !state.is_running()))
        .map(|(state, task)| {
            let repository = task.checkout.local().to_string_lossy().into();
            [
                task.name.to_string(),
                state.as_str().into(),
                age(task.started, client.now()),
                task.branch.clone(),
                repository,
            ]
        });
    let columns = [
        ("NAME", Fill(1)),
        ("STATE", Length(8)),
        ("STARTED", Length(12)),
        ("BRANCH", Fill(2)),
        ("REPOSITORY", Fill(2)),
    ];
    let block = Block::bordered().title(format!(" Tasks: {} ", tasks.len()));
    frame.render_widget(table(columns, rows).block(block), area);
}

fn draw_traffic(frame: &mut Frame<'_>, area: Rect, client: &Client, board: &Board) {
    let now = client.now() / 1000;
    let during = |seconds: u64| {
        (now.saturating_sub(seconds) + 1..=now).map(|it| board.rate.get(&it).copied().unwrap_or(0))
    };
    let rate = during(RATE_WINDOW).sum::<u64>() as f64 / RATE_WINDOW as f64;
    let block = Block::bordered().title(format!(" Traffic: {rate:.1} requests/s "));
    let [graph, list] =
        Layout::vertical([Length((area.height / 4).min(3)), Fill(1)]).areas(block.inner(area));
    frame.render_widget(block, area);
    frame.render_widget(
        Sparkline::default().data(during(graph.width.into())).style(coloured(Color::Cyan)),
        graph,
    );
    let newest = board.traffic.iter().rev().take(list.height.into());
    let rows = newest.filter_map(|row| traffic::entry(client, row)).map(|(_, mut row)| {
        row[0] = row[0].chars().skip("2000-01-01T".len()).take(8).collect();
        row
    });
    let columns = [
        ("UTC", Length(8)),
        ("CVM", Fill(1)),
        ("DECISION", Length(8)),
        ("STATUS", Length(6)),
        ("REQUEST", Fill(5)),
        ("WHY", Fill(2)),
    ];
    frame.render_widget(table(columns, rows), list);
}

fn draw_inbox(frame: &mut Frame<'_>, area: Rect, inbox: &mut Inbox) {
    let block =
        Block::bordered().title(format!(" Blocks, requests and proposals: {} ", inbox.items.len()));
    let inner = block.inner(area);
    let position = inbox.position();
    frame.render_widget(block, area);
    let details = position.iter().flat_map(|position| &inbox.items[*position].details);
    let details =
        Vec::from_iter(details.flat_map(|text| fold(&sanitize(text), inner.width.into())));
    let height = details.len().min(inner.height.saturating_sub(2).into());
    inbox.is_shown_whole = height == details.len();
    let [list, below] = Layout::vertical([Fill(1), Length(height as u16)]).areas(inner);
    let rows =
        inbox.items.iter().map(|item| [item.kind.into(), item.from.clone(), item.what.clone()]);
    let table = table([("KIND", Length(8)), ("FROM", Fill(1)), ("WHAT", Fill(5))], rows);
    let table = table.highlight_symbol("> ").row_highlight_style(Style::new().reversed());
    frame.render_stateful_widget(table, list, &mut TableState::new().with_selected(position));
    frame.render_widget(Paragraph::new(details).style(coloured(Color::Cyan)), below);
}

/// Breaks text into lines of at most `width` columns, so that their number is known.
fn fold(text: &str, width: usize) -> Vec<Line<'static>> {
    let mut lines = vec![String::new()];
    let mut used = 0;
    for c in text.chars() {
        let columns = Span::raw(c.to_string()).width();
        if used + columns > width {
            lines.push(String::new());
            used = 0;
        }
        lines.last_mut().into_iter().for_each(|line| line.push(c));
        used += columns;
    }
    lines.into_iter().map(Line::from).collect()
}
