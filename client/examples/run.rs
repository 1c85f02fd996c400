//! Launches a sandbox on this machine, runs a command in it, and terminates it.
//!
//! ```sh
//! cargo run --example run -- /usr/local/bin/umbra /tmp/example/home /tmp/example/cache
//! UMBRA_HOME=/tmp/example/home umbra down --purge
//! ```

use std::error::Error;
use std::path::PathBuf;
use std::sync::Arc;

use umbra_client::cvm::{self, Location, Spec, local};
use umbra_client::sandbox::Sandbox;
use umbra_client::team::Identity;
use umbra_client::{Config, Home};
use umbra_ledger::act::CvmRole;
use umbra_store::Clock;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let paths = Vec::from_iter(std::env::args_os().skip(1).map(PathBuf::from));
    let [program, home, cache] = paths.try_into().map_err(|_| "usage: run UMBRA HOME CACHE")?;
    // `()` is the sink that ignores all progress.
    let home = Home::new(home, Clock::system(), Arc::new(()));
    print!("{}", run(&Config::new(home, cache, program)).await?);
    Ok(())
}

/// Returns what the command printed.
pub(crate) async fn run(config: &Config) -> Result<String, Box<dyn Error>> {
    // A sandbox needs a team, and a gateway through which its traffic leaves.
    let founder = Identity { member: "alice".parse()?, device: "laptop".parse()? };
    let client = local::open_or_found(config, founder).await?;
    local::up(&client, &[CvmRole::Gateway]).await?;

    cvm::launch(&client, Spec::new("example".parse()?, CvmRole::Dev, Location::Local)).await?;
    let sandbox = Sandbox::new(&client, client.cvm("example")?);
    let output = sandbox.command(&["sh", "-c", "echo hello from $USER"])?.output();
    cvm::terminate(&client, &sandbox.cvm()).await?;
    Ok(String::from_utf8(output?.stdout)?)
}
