//! Running a command of this program in the background, where it outlives its terminal.

use std::process::{Command, Stdio};

use umbra_client::Client;

/// Starts `umbra ARGUMENTS` for the client's team. Nothing depends on it, so a failure is ignored.
pub(crate) fn spawn(client: &Client, arguments: &[&str]) {
    let mut command = Command::new(&client.config().program);
    command.args(["--team", &client.team().id.to_string()]).args(arguments);
    command.env("UMBRA_HOME", client.config().home.path()).current_dir("/");
    let _ = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
}

/// Keeps the closing of the terminal from ending this process.
pub(crate) fn leave_terminal() {
    let _ = rustix::process::setsid();
}
