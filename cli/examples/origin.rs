//! The demo's stand-in for an API: HTTPS on loopback, for `*.example.test`.
//!
//! It writes its CA to the file that it is given, prints its address, and then prints the
//! credential of each request. It also sends that credential back, for the gateway to mask.

#[allow(dead_code, clippy::unwrap_used, reason = "the tests' origin, of which little is needed")]
#[path = "../../tests/harness/origin.rs"]
mod origin;

fn main() -> std::io::Result<()> {
    let origin = origin::Origin::answering(true, |request| {
        let credential = request.header("authorization").unwrap_or("nothing");
        println!("{} with {credential}", request.line);
        http::Response::new(origin::whole(format!("Hello. You sent: {credential}\n")))
    });
    std::fs::write(std::env::args_os().nth(1).unwrap_or("ca.pem".into()), &origin.ca)?;
    println!("{}", origin.address);
    loop {
        std::thread::park();
    }
}
