//! The demo's stand-in for Anthropic's API: HTTPS on loopback, with a model that follows a script.
//!
//! It writes its CA to the file that it is given and prints its address. Then it prints the API key of
//! each request to the model.
#![allow(dead_code, clippy::unwrap_used, reason = "the tests' mocks, of which little is needed")]

#[path = "../../tests/harness/models.rs"]
mod models;
#[path = "../../tests/harness/origin.rs"]
mod origin;

use http::Response;
use models::{Reply, anthropic_message};
use origin::{Body, Origin, Seen, status};
use serde_json::Value;

/// Fixes the repository that `scripts/sample` makes.
const SCRIPT: [Reply; 4] = [
    Reply::Run("python3 -m unittest 2>&1 | grep Error"),
    Reply::Run(
        "sed -i 's/price for/price * count for/' cart.py && python3 -m unittest 2>&1 | tail -1",
    ),
    Reply::Run("git commit -am 'Charge for every item in the cart'"),
    Reply::Say("The total ignored how many of each item there are. That is fixed and committed."),
];

fn answer(request: &Seen) -> Response<Body> {
    if !request.line.starts_with("POST /v1/messages") {
        return status(404);
    }
    println!("{}", request.header("x-api-key").unwrap_or("nothing"));
    let body: Value = serde_json::from_str(&models::body(request)).unwrap_or_default();
    // Claude Code asks for a conversation's title without offering tools.
    if body["tools"].as_array().is_none_or(Vec::is_empty) {
        return anthropic_message(0, Reply::Say("Fix the failing test"));
    }
    let messages = body["messages"].as_array().into_iter().flatten();
    let number = messages.filter(|message| message["role"] == "assistant").count();
    anthropic_message(number, SCRIPT[number.min(SCRIPT.len() - 1)])
}

fn main() -> std::io::Result<()> {
    let origin = Origin::answering(true, answer);
    std::fs::write(std::env::args_os().nth(1).unwrap_or("ca.pem".into()), &origin.ca)?;
    println!("{}", origin.address);
    loop {
        std::thread::park();
    }
}
