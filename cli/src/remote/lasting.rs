//! Showing a session that lasts, and getting back to it when the connection is lost.

use std::ffi::OsString;
use std::process::{ExitStatus, Stdio};

use anyhow::{Context as _, Result, bail};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use umbra_rules::Name;

use super::Remote;
use super::terminal::Display;
use crate::{exit, output};

/// The script in the sandbox that keeps the sessions.
const SESSIONS: &str = "/run/umbra/sessions.sh";
/// The line by which it says which session this is, and what that has shown.
const GREETING: &[u8] = b"umbra-session";
const MAX_GREETING: u64 = 2 << 20;
/// What dtach prints of its own accord.
const CLEAR: &[u8] = b"\x1b[H\x1b[J";
const ENDED: &[u8] = b"\x1b[999H\r\n[EOF - dtach terminating]\r\n";
const DETACHED: &[u8] = b"\x1b[999H\r\n[detached]\r\n";

/// Which session to show.
pub(crate) enum Opening {
    /// The one of this name, started with the command if it is not running.
    Named(Name, Vec<OsString>),
    /// A new one, numbered if this name is taken.
    Numbered(Name, Vec<OsString>),
    /// One that exists.
    Existing(Name),
}

/// What came of one connection.
#[derive(Default)]
struct Visit {
    /// The session, if there was one.
    name: Option<Name>,
    was_greeted: bool,
    detached: bool,
    ended: bool,
}

impl Remote<'_> {
    /// The command that runs one of the sessions script's verbs.
    pub(crate) fn sessions(&self, words: &[&str]) -> Result<std::process::Command> {
        self.ssh(&["-Tn"], &[&[SESSIONS], words].concat())
    }

    /// Shows a session until it ends or is detached from, and ends with its exit code.
    pub(crate) async fn show(mut self, mut opening: Opening) -> Result<()> {
        let mut is_first = true;
        loop {
            let (verb, name, command) = match opening {
                Opening::Named(name, command) => ("named", name, command),
                Opening::Numbered(name, command) => ("numbered", name, command),
                Opening::Existing(name) => ("attach", name, Vec::new()),
            };
            let words = [SESSIONS, verb, name.as_str()].map(OsString::from);
            let (visit, status, said) = self.visit(&[words.to_vec(), command].concat()).await?;
            let name = match visit.name {
                None if visit.was_greeted && is_first => {
                    bail!("there is no session called {name}; `umbra ps` shows them all")
                }
                None if visit.was_greeted => {
                    bail!("the session {name} is gone: the sandbox has restarted")
                }
                None if is_first => {
                    return Err(exit::with(exit::OWN_FAILURE, said.trim_start_matches("error: ")));
                }
                named => named.unwrap_or(name),
            };
            if visit.detached {
                let cvm = self.session.cvm_name(&self.cvm);
                output::note(format_args!(
                    "Detached. It goes on; return with `umbra attach {name} --cvm {cvm}`."
                ));
                return Ok(());
            } else if visit.ended
                || status.code().is_some_and(|code| code != i32::from(exit::OWN_FAILURE))
            {
                return exit::like(status);
            }
            output::note(format_args!(
                "\nThe connection is lost, and session {name} goes on. Reconnecting; Ctrl-C gives up."
            ));
            self.await_return().await?;
            (opening, is_first, self.workspace) = (Opening::Existing(name), false, None);
        }
    }

    async fn visit(&self, words: &[OsString]) -> Result<(Visit, ExitStatus, String)> {
        let mut ssh = tokio::process::Command::from(self.ssh(&["-tt", "-e", "none"], words)?);
        let ssh = ssh.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn();
        let mut ssh = ssh.context("cannot run ssh")?;
        let (from, errors) =
            ssh.stdout.take().zip(ssh.stderr.take()).context("ssh has no pipes")?;
        let mut visit = Visit::default();
        let mut display = self.display()?;
        let mut said = String::new();
        let mut errors = errors.take(4000);
        let (shown, _) =
            tokio::join!(visit.show(from, &mut display), errors.read_to_string(&mut said));
        drop(display);
        shown?;
        Ok((visit, ssh.wait().await?, said))
    }
}

impl Visit {
    async fn show(&mut self, from: impl AsyncRead + Unpin, display: &mut Display) -> Result<()> {
        let mut from = BufReader::with_capacity(64 << 10, from);
        let mut line = Vec::new();
        // Before the greeting comes whatever the shell has to say, such as that a folder is missing.
        let greeting = loop {
            line.clear();
            if (&mut from).take(MAX_GREETING).read_until(b'\n', &mut line).await? == 0 {
                return Ok(());
            }
            let at = memchr::memmem::find(&line, GREETING).unwrap_or(line.len());
            display.show(&line[..at])?;
            if at < line.len() {
                break String::from_utf8_lossy(&line[at..]).into_owned();
            }
        };
        let mut words = greeting.split_whitespace().skip(1);
        (self.was_greeted, self.name) = (true, words.next().and_then(|name| name.parse().ok()));
        let history = data_encoding::BASE64.decode(words.next().unwrap_or_default().as_bytes());
        display.restore(&history.unwrap_or_default())?;
        let mut is_first = true;
        let mut held = Vec::new();
        loop {
            let read = from.fill_buf().await?;
            let mut chunk = [&held, read].concat();
            let count = read.len();
            from.consume(count);
            if count == 0 {
                return Ok(display.show(&chunk)?);
            }
            if std::mem::take(&mut is_first) && chunk.starts_with(CLEAR) {
                chunk.drain(..CLEAR.len());
            }
            self.ended |= cut(&mut chunk, ENDED);
            self.detached |= cut(&mut chunk, DETACHED);
            held = chunk.split_off(chunk.len() - begun(&chunk));
            display.show(&chunk)?;
        }
    }
}

/// How many bytes at the end may be the start of one of dtach's notices, whose rest is yet to come.
fn begun(bytes: &[u8]) -> usize {
    let starts = [ENDED, DETACHED]
        .into_iter()
        .flat_map(|notice| (1..notice.len()).map(|length| &notice[..length]));
    starts.filter(|start| bytes.ends_with(start)).map(<[u8]>::len).max().unwrap_or(0)
}

/// Takes `part` out of `bytes`, and says whether it was there.
fn cut(bytes: &mut Vec<u8>, part: &[u8]) -> bool {
    memchr::memmem::rfind(bytes, part).map(|at| drop(bytes.drain(at..at + part.len()))).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn dtachs_notice_is_recognised_wherever_it_is_split() {
        for at in 0..DETACHED.len() {
            let (start, rest) = DETACHED.split_at(at);
            let mut visit = Visit::default();
            let output = b"umbra-session a\n".chain(start).chain(rest);
            visit.show(output, &mut Display::new(Box::new(std::io::sink()), None)).await.unwrap();
            assert!(visit.detached, "{at}");
        }
    }
}
