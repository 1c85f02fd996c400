//! Showing a sandbox's output: filtered on a terminal, and byte for byte anywhere else.

use std::io::{self, IsTerminal, Write};
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context as _, Result};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::signal::unix::{SignalKind, signal};

use super::Remote;
use super::filter::Filter;
use super::screen::Screen;
use crate::defaults::{Clipboard, Defaults};
use crate::exit;

/// Which of a command's output the user sees.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shown {
    All,
    Errors,
    /// All of it, and it has the keyboard too.
    Interactive,
}

/// Where the output of a program that may fill the screen goes. On a terminal, the modes that the
/// program has set are undone when this is dropped.
pub(super) struct Display {
    to: Box<dyn Write + Send>,
    /// There is one on a terminal.
    filter: Option<Filter>,
    screen: Screen,
    resets: bool,
}

impl Display {
    pub(super) fn new(to: Box<dyn Write + Send>, filter: Option<Filter>) -> Self {
        Self { to, resets: filter.is_some(), filter, screen: Screen::default() }
    }

    pub(super) fn show(&mut self, output: &[u8]) -> io::Result<()> {
        let filtered = self.filter.as_mut().map(|filter| filter.pass(output));
        self.to.write_all(self.screen.note(filtered.as_deref().unwrap_or(output)))?;
        self.to.flush()
    }

    /// Brings the screen to where `history` left one.
    pub(super) fn restore(&mut self, history: &[u8]) -> io::Result<()> {
        let drawing = self.screen.restore(history);
        let filtered = self.filter.as_mut().map(|filter| filter.pass(&drawing));
        self.to.write_all(&filtered.unwrap_or(drawing))?;
        self.to.flush()
    }

    async fn show_all(mut self, from: Option<impl AsyncRead + Unpin>) -> io::Result<()> {
        let Some(mut from) = from else { return Ok(()) };
        let mut buffer = vec![0; 64 << 10];
        while let count @ 1.. = from.read(&mut buffer).await? {
            self.show(&buffer[..count])?;
        }
        Ok(())
    }

    /// For output that is not a whole screen's, and so leaves the terminal as any command's does.
    fn without_reset(mut self) -> Self {
        self.resets = false;
        self
    }
}

impl Drop for Display {
    fn drop(&mut self) {
        if self.resets {
            let _ = self.to.write_all(&self.screen.reset()).and_then(|()| self.to.flush());
        }
    }
}

/// Puts the keyboard's settings back when it is dropped, which an ssh that is killed cannot do.
struct Keyboard(Termios);

impl Drop for Keyboard {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

impl Remote<'_> {
    pub(super) fn display(&self) -> Result<Display> {
        self.display_on(io::stdout())
    }

    fn display_on(&self, stream: impl Write + IsTerminal + Send + 'static) -> Result<Display> {
        let filter = match stream.is_terminal() {
            true => {
                Some(Filter::new(Defaults::of(&self.session.device)?.clipboard == Clipboard::Write))
            }
            false => None,
        };
        Ok(Display::new(Box::new(stream), filter))
    }

    /// Runs ssh to its end. It is killed if this future is dropped.
    pub(crate) async fn run_shown(&self, mut ssh: Command, shown: Shown) -> Result<ExitStatus> {
        let is_interactive = shown == Shown::Interactive;
        if shown == Shown::Errors {
            ssh.stdout(Stdio::null());
        } else if io::stdout().is_terminal() {
            ssh.stdout(Stdio::piped());
        }
        if io::stderr().is_terminal() {
            ssh.stderr(Stdio::piped());
        }
        let _keyboard = tcgetattr(io::stdin()).ok().filter(|_| is_interactive).map(Keyboard);
        let output = self.display()?;
        let output = if is_interactive { output } else { output.without_reset() };
        let errors = self.display_on(io::stderr())?.without_reset();
        let ssh = tokio::process::Command::from(ssh).kill_on_drop(true).spawn();
        let mut ssh = ssh.context("cannot run ssh")?;
        let output = output.show_all(ssh.stdout.take());
        let errors = errors.show_all(ssh.stderr.take());
        // If the terminal has gone, ssh finds its pipe closed.
        let (status, ..) = tokio::join!(ssh.wait(), output, errors);
        status.context("cannot run ssh")
    }
}

/// Whether a command's output or its errors would reach a terminal.
pub(crate) fn is_on_terminal() -> bool {
    io::stdout().is_terminal() || io::stderr().is_terminal()
}

/// From now on no signal ends this process. The future gives an error once one has asked it to end.
pub(crate) fn until_signal() -> Result<impl Future<Output = anyhow::Error>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hang_up = signal(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hang_up.recv() => {}
        }
        exit::with(exit::OWN_FAILURE, "interrupted")
    })
}
