//! Getting access tokens by running the `token-command` setting.

use std::process::Stdio;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Command;
use zeroize::Zeroizing;

use crate::api::{Cause, Secret, sanitize};

const DEFAULT_COMMAND: &str = "gcloud auth print-access-token";
const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_OUTPUT: u64 = 16 << 10;

/// The token command, and the last token that it printed.
pub(super) struct Tokens {
    command: Option<Secret>,
    last: Mutex<Option<Secret>>,
}

impl Tokens {
    pub(super) fn of(command: Option<Secret>) -> Self {
        Self { command, last: Mutex::default() }
    }

    pub(super) fn cached(&self) -> Option<Secret> {
        self.last.lock().clone()
    }

    pub(super) async fn refresh(&self) -> Result<Secret, Cause> {
        let token = self.fetch().await?;
        *self.last.lock() = Some(token.clone());
        Ok(token)
    }

    async fn fetch(&self) -> Result<Secret, Cause> {
        let command = shlex::split(self.command.as_ref().map_or(DEFAULT_COMMAND, Secret::expose));
        let Some((program, arguments)) = command.as_deref().and_then(<[_]>::split_first) else {
            return Err("`token-command` is not a command; check its quotes".into());
        };
        // The arguments may hold a credential, so only the program is named.
        let failed = |why: &str| {
            format!("`{}` {}; sign in, or set `token-command`", sanitize(program), sanitize(why))
        };
        let mut child = Command::new(program)
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .map_err(|why| failed(&format!("cannot be run: {why}")))?;
        let out = child.stdout.take();
        let err = child.stderr.take();
        let ran = async { tokio::try_join!(read(out), read(err), child.wait()) };
        let (out, err, status) = tokio::time::timeout(TIMEOUT, ran)
            .await
            .map_err(|_| failed(&format!("has not ended after {} s", TIMEOUT.as_secs())))?
            .map_err(|why| failed(&format!("cannot be read: {why}")))?;
        if out.len() as u64 > MAX_OUTPUT {
            return Err(failed("has printed more than 16 KiB"));
        } else if !status.success() {
            return Err(failed(&format!("ended with {status}: {}", String::from_utf8_lossy(&err))));
        }
        let token = std::str::from_utf8(out.trim_ascii()).ok();
        token
            .filter(|it| it.chars().all(|c| c.is_ascii_graphic()))
            .and_then(|it| Secret::try_from(it.to_owned()).ok())
            .ok_or_else(|| failed("did not print one token and nothing else"))
    }
}

async fn read(pipe: Option<impl AsyncRead + Unpin>) -> std::io::Result<Zeroizing<Vec<u8>>> {
    let mut bytes = Zeroizing::new(Vec::new());
    if let Some(pipe) = pipe {
        pipe.take(MAX_OUTPUT + 1).read_to_end(&mut bytes).await?;
    }
    Ok(bytes)
}
