//! Showing a sandbox's output: filtered on a terminal, and byte for byte anywhere else.

mod filter;
mod persistent;
mod screen;

use std::ffi::OsStr;
use std::io::{self, IsTerminal, Write};
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context as _, Result};
use filter::Filter;
pub(crate) use persistent::{Attach, SESSIONS_SCRIPT, attach, attach_until_detached};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr};
use screen::Screen;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::signal::unix::{SignalKind, signal};
use umbra_client::sandbox::Sandbox;
use umbra_client::{Client, Clipboard};

use crate::{exit, notify};

/// Which of a command's output the user sees.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shown {
    All,
    Errors,
    /// All of it, and the command also reads the keyboard.
    Interactive,
}

/// The destination of a program's output. On a terminal, dropping it resets any modes that the program
/// has set, such as the alternate screen or mouse reports.
struct Display {
    to: Box<dyn Write + Send>,
    /// `None` if the destination is not a terminal.
    filter: Option<Filter>,
    screen: Screen,
    resets: bool,
}

impl Display {
    fn new(to: Box<dyn Write + Send>, filter: Option<Filter>) -> Self {
        Self { to, resets: filter.is_some(), filter, screen: Screen::default() }
    }

    fn on(stream: impl Write + IsTerminal + Send + 'static, client: &Client) -> Result<Self> {
        let defaults = stream.is_terminal().then(|| client.defaults()).transpose()?;
        let filter = defaults.map(|it| Filter::new(it.clipboard == Clipboard::Write));
        Ok(Self::new(Box::new(stream), filter))
    }

    fn show(&mut self, output: &[u8]) -> io::Result<()> {
        let filtered = self.filter.as_mut().map(|filter| filter.pass(output));
        self.to.write_all(self.screen.note(filtered.as_deref().unwrap_or(output)))?;
        self.to.flush()
    }

    /// Redraws the screen as it was at the end of a session's earlier output.
    fn restore(&mut self, history: &[u8]) -> io::Result<()> {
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

    /// For a command that is not full-screen, whose output should affect the terminal as a local one's would.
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

/// Restores the terminal's input settings when dropped, because a killed ssh cannot do that.
struct Keyboard(Termios);

impl Drop for Keyboard {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

/// Runs a command without a terminal, and returns an error with its exit code unless that is 0.
pub(crate) async fn run_piped(sandbox: &Sandbox, arguments: &[impl AsRef<OsStr>]) -> Result<()> {
    let ssh = notify::ring_during(
        sandbox,
        run(sandbox.client(), sandbox.command(arguments)?, Shown::All),
    );
    if !is_on_terminal() {
        return exit::like(ssh.await?);
    }
    // On a terminal ssh writes into our pipes, so it has to be killed if this process is.
    tokio::select! {
        biased;
        interrupted = until_signal()? => Err(interrupted),
        status = ssh => exit::like(status?),
    }
}

/// Runs ssh to its end. It is killed if this future is dropped.
pub(crate) async fn run(client: &Client, mut ssh: Command, shown: Shown) -> Result<ExitStatus> {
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
    let output = Display::on(io::stdout(), client)?;
    let output = if is_interactive { output } else { output.without_reset() };
    let errors = Display::on(io::stderr(), client)?.without_reset();
    let ssh = tokio::process::Command::from(ssh).kill_on_drop(true).spawn();
    let mut ssh = ssh.context("cannot run ssh")?;
    let output = output.show_all(ssh.stdout.take());
    let errors = errors.show_all(ssh.stderr.take());
    // If the terminal has gone, ssh finds its pipe closed.
    let (status, ..) = tokio::join!(ssh.wait(), output, errors);
    status.context("cannot run ssh")
}

/// Whether a person can both type and read.
pub(crate) fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal()
}

/// Whether a command's output or its errors would reach a terminal.
pub(crate) fn is_on_terminal() -> bool {
    io::stdout().is_terminal() || io::stderr().is_terminal()
}

/// Catches SIGINT, SIGTERM and SIGHUP from now on. The future completes with an error when one arrives.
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
