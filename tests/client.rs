//! The client library, used without the CLI.

#[allow(dead_code, reason = "its `main` only reads the arguments")]
#[path = "../client/examples/run.rs"]
mod example;

use crate::harness::*;

#[test]
fn the_example_launches_a_sandbox_and_runs_a_command() {
    let home = Home::new();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    assert_eq!(runtime.block_on(example::run(&home.config())).unwrap(), "hello from dev\n");
    assert_eq!(column(&home.json("cvm list --all"), "state"), ["running", "terminated"]);
}
