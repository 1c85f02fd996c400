//! Attaching to a persistent session, and attaching again when the connection is lost.

use std::ffi::OsString;
use std::process::{ExitStatus, Stdio};

use anyhow::{Context as _, Result, bail};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use umbra_client::sandbox::Sandbox;
use umbra_rules::Name;

use super::Display;
use crate::{exit, notify, output};

/// The script in the sandbox that manages the sessions, which run under dtach.
pub(crate) const SESSIONS_SCRIPT: &str = "/run/umbra/sessions.sh";
/// The start of the script's first line, which has the session's name and its earlier output.
const GREETING: &[u8] = b"umbra-session";
const MAX_GREETING: u64 = 2 << 20;
/// dtach's own output, which is not shown.
const CLEAR: &[u8] = b"\x1b[H\x1b[J";
const ENDED: &[u8] = b"\x1b[999H\r\n[EOF - dtach terminating]\r\n";
const DETACHED: &[u8] = b"\x1b[999H\r\n[detached]\r\n";

/// Which session to attach to.
pub(crate) enum Attach {
    /// The session of this name. If it is not running, it is started with the command.
    Named(Name, Vec<OsString>),
    /// A new session. If the name is taken, a number is added to it.
    Numbered(Name, Vec<OsString>),
    /// A session that exists.
    Existing(Name),
    /// The session that this whole command line starts, by way of the sessions script.
    StartedBy(Name, Vec<OsString>),
}

/// What happened on one connection.
#[derive(Default)]
struct Visit {
    /// The session, if the script found or started one.
    name: Option<Name>,
    was_greeted: bool,
    detached: bool,
    ended: bool,
    /// What ssh printed to standard error.
    errors: String,
}

/// Shows a session until the user detaches or it ends. Then its exit code becomes this command's.
pub(crate) async fn attach(sandbox: Sandbox, target: Attach) -> Result<()> {
    let cvm = sandbox.client().cvm_name(&sandbox.cvm());
    if let Some(name) = attach_until_detached(sandbox, target).await? {
        output::note(format_args!(
            "Detached. It goes on; return with `umbra attach {name} --cvm {cvm}`."
        ));
    }
    Ok(())
}

/// Like [`attach`], and returns the session's name if the user has detached.
pub(crate) async fn attach_until_detached(
    mut sandbox: Sandbox,
    mut target: Attach,
) -> Result<Option<Name>> {
    let mut is_first = true;
    loop {
        let script = |verb, name: &Name, command| {
            [[SESSIONS_SCRIPT, verb, name.as_str()].map(OsString::from).to_vec(), command].concat()
        };
        let (arguments, name) = match target {
            Attach::Named(name, command) => (script("named", &name, command), name),
            Attach::Numbered(name, command) => (script("numbered", &name, command), name),
            Attach::Existing(name) => (script("attach", &name, Vec::new()), name),
            Attach::StartedBy(name, arguments) => (arguments, name),
        };
        let mut visit = Visit::default();
        let status = notify::ring_during(&sandbox, visit.run(&sandbox, &arguments)).await?;
        let name = match visit.name {
            None if visit.was_greeted && is_first => {
                bail!("there is no session called {name}; `umbra ps` shows them all")
            }
            None if visit.was_greeted => {
                bail!("the session {name} is gone: the sandbox has restarted")
            }
            None if is_first => {
                return Err(exit::with(
                    exit::OWN_FAILURE,
                    visit.errors.trim_start_matches("error: "),
                ));
            }
            named => named.unwrap_or(name),
        };
        if visit.detached {
            return Ok(Some(name));
        } else if visit.ended
            || status.code().is_some_and(|code| code != i32::from(exit::OWN_FAILURE))
        {
            return exit::like(status).map(|()| None);
        }
        output::note(format_args!(
            "\nThe connection is lost, and session {name} goes on. Reconnecting; Ctrl-C gives up."
        ));
        sandbox.wait_until_reachable().await?;
        sandbox.workspace = None;
        target = Attach::Existing(name);
        is_first = false;
    }
}

impl Visit {
    async fn run(&mut self, sandbox: &Sandbox, arguments: &[OsString]) -> Result<ExitStatus> {
        let mut ssh =
            tokio::process::Command::from(sandbox.ssh(&["-tt", "-e", "none"], arguments)?);
        let ssh = ssh.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn();
        let mut ssh = ssh.context("cannot run ssh")?;
        let stdout = ssh.stdout.take().context("ssh has no output")?;
        let mut stderr = ssh.stderr.take().context("ssh has no output")?.take(4000);
        let mut display = Display::on(std::io::stdout(), sandbox.client())?;
        let mut errors = String::new();
        tokio::join!(self.show(stdout, &mut display), stderr.read_to_string(&mut errors)).0?;
        drop(display);
        self.errors = errors;
        Ok(ssh.wait().await?)
    }

    async fn show(&mut self, from: impl AsyncRead + Unpin, display: &mut Display) -> Result<()> {
        let mut from = BufReader::with_capacity(64 << 10, from);
        let mut line = Vec::new();
        // The shell's own output comes before the greeting, such as an error about a missing folder.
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
        let mut fields = greeting.split_whitespace().skip(1);
        self.was_greeted = true;
        self.name = fields.next().and_then(|name| name.parse().ok());
        let history = data_encoding::BASE64.decode(fields.next().unwrap_or_default().as_bytes());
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
            held = chunk.split_off(chunk.len() - partial_notice(&chunk));
            display.show(&chunk)?;
        }
    }
}

/// How many bytes at the end may be the start of one of dtach's notices, whose rest is yet to come.
fn partial_notice(bytes: &[u8]) -> usize {
    let starts = [ENDED, DETACHED]
        .into_iter()
        .flat_map(|notice| (1..notice.len()).map(|length| &notice[..length]));
    starts.filter(|start| bytes.ends_with(start)).map(<[u8]>::len).max().unwrap_or(0)
}

/// Removes `part` from `bytes`, and returns whether it was there.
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
