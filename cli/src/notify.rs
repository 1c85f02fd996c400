//! Getting a person's attention: a desktop notification, or the terminal's bell.

use std::cell::RefCell;
use std::collections::HashSet;
use std::convert::Infallible;
use std::io::{IsTerminal, Write};
use std::process::Stdio;

use tokio::process::Command;
use umbra_client::policy::inbox::{self, Waiting};
use umbra_client::sandbox::Sandbox;

use crate::output::sanitize;

const MAX_BODY: usize = 300;
const NOTIFIER: &str = if cfg!(target_os = "macos") { "osascript" } else { "notify-send" };

pub(crate) fn has_desktop() -> bool {
    which::which(NOTIFIER).is_ok()
}

/// Shows a notification, if this machine has a desktop. `body` may come from a sandbox.
pub(crate) fn desktop(title: &str, body: &str) {
    let title = sanitize(title);
    let body = sanitize(&body.chars().take(MAX_BODY).collect::<String>());
    let mut command = Command::new(NOTIFIER);
    if cfg!(target_os = "macos") {
        let script = "on run argv\ndisplay notification (item 2 of argv) with title (item 1 of argv)\nend run";
        command.args(["-e", script, "--", &title, &body]);
    } else {
        // notify-send expands backslashes in the body, and the desktop then reads it as markup.
        let body = body
            .replace('&', "&amp;")
            .replace('<', "&lt;")
            .replace('>', "&gt;")
            .replace('\\', "\\\\");
        command.args(["--app-name=Umbra", "--", &title, &body]);
    }
    let _ = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
}

/// Runs `session`, and rings the terminal whenever its sandbox has a new request for a person.
pub(crate) async fn ring_during<T>(sandbox: &Sandbox, session: impl Future<Output = T>) -> T {
    tokio::select! {
        ended = session => ended,
        never = ring(sandbox), if std::io::stdout().is_terminal() => match never {},
    }
}

async fn ring(sandbox: &Sandbox) -> Infallible {
    let cvm = sandbox.cvm().id;
    let known = RefCell::new((HashSet::new(), sandbox.client().now()));
    let on_change = |waiting: &Waiting| {
        let held = waiting.held.iter().filter(|held| held.request.cvm == cvm);
        let held = HashSet::from_iter(held.map(|held| held.id));
        let (known_held, known_filed) = &mut *known.borrow_mut();
        let filed = waiting.last_filed.get(&cvm).copied().unwrap_or(0).max(*known_filed);
        if !held.is_subset(known_held) || filed > *known_filed {
            let mut terminal = std::io::stdout().lock();
            let _ = terminal.write_all(b"\x07").and_then(|()| terminal.flush());
        }
        *known_held = held;
        *known_filed = filed;
    };
    inbox::watch(sandbox.client(), on_change).await
}
