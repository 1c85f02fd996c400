//! Building a checkout's dev container in a sandbox, and forwarding its ports to this machine.

use std::net::TcpListener;
use std::process::Stdio;

use anyhow::{Result, ensure};
use umbra_client::sandbox::{Devcontainer, Sandbox};

use super::IncludeArgs;
use crate::output;
use crate::terminal::{self, Shown};

/// Builds the images. A sandbox that `is_new` gets those of the checkout's earlier ones. It adds its own
/// to them, unless the user has had it `include` files that later sandboxes may not be meant to have.
pub(crate) async fn build(
    container: &Devcontainer,
    sandbox: &Sandbox,
    is_new: bool,
    include: &IncludeArgs,
) -> Result<()> {
    output::note("Preparing the checkout's dev container.");
    if is_new {
        container.restore(sandbox).await?;
    }
    let mut ssh = sandbox.command(&Devcontainer::script("build"))?;
    ssh.stdin(Stdio::null());
    let status = terminal::run(sandbox.client(), ssh, Shown::Errors).await?;
    ensure!(
        status.code() != Some(127),
        "this CVM's node is too old for a dev container; add --no-devcontainer"
    );
    ensure!(status.success(), "the dev container could not be built");
    if is_new
        && include.patterns.is_empty()
        && let Err(error) = container.save(sandbox).await
    {
        output::warn(crate::advice::explain(&error));
    }
    Ok(())
}

/// On a terminal, has each of its ports that is free here lead to the sandbox, while the result is held.
pub(crate) fn forward_ports(
    container: &Devcontainer,
    sandbox: &Sandbox,
) -> Option<impl Sized + use<>> {
    let mut ports = container.ports();
    ports.retain(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok());
    if ports.is_empty() || !terminal::is_interactive() {
        return None;
    }
    let forwards =
        Vec::from_iter(ports.iter().map(|port| format!("-L127.0.0.1:{port}:localhost:{port}")));
    let options = Vec::from_iter(["-T"].into_iter().chain(forwards.iter().map(String::as_str)));
    // `cat` ends when this process closes the pipe, so ssh cannot outlive it.
    let mut ssh = tokio::process::Command::from(sandbox.ssh(&options, &["cat"]).ok()?);
    ssh.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
    let ssh = ssh.spawn().ok()?;
    let addresses = output::list(ports.iter().map(|port| format!("localhost:{port}")));
    output::note(format_args!("The dev container is at {addresses}, while you are attached."));
    Some(ssh)
}
