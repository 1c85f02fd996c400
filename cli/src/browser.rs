//! Opening an address in the user's browser.

use std::process::{Command, Stdio};

/// The caller also prints the address, so a browser that does not start is no error.
pub(crate) fn open(url: &str) {
    let own = if cfg!(target_os = "macos") { "open" } else { "xdg-open" };
    let program = std::env::var("BROWSER").ok().filter(|it| !it.is_empty());
    let mut command = Command::new("/bin/sh");
    command.args(["-c", &format!("{} \"$1\"", program.as_deref().unwrap_or(own)), "sh", url]);
    let _ = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
}
