//! Sending a person to their browser, and waiting on loopback for it to come back with the issuer's answer.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context as _, Result};
use futures::stream::{FuturesUnordered, StreamExt};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use url::Url;

use crate::{exit, output};

const LOGIN_TIMEOUT: Duration = Duration::from_secs(600);
/// A browser opens connections that it may never use.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: usize = 64;
const MAX_HEAD: u64 = 64 << 10;
const MAX_FORM: u64 = 128 << 10;
/// The ports to register at an issuer that wants the redirect's exact port, as Okta does.
const PORTS: [u16; 3] = [18741, 18742, 18743];

#[derive(Debug, clap::Args)]
pub(super) struct Browser {
    /// Only print the address to open. Otherwise $BROWSER or the desktop's own opens it
    #[arg(long)]
    no_browser: bool,
    /// Wait for the browser on this port of 127.0.0.1 [default: the first free one of 18741 to 18743, or else any]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
}

pub(super) struct Callback(TcpListener);

impl Browser {
    pub(super) async fn listen(&self) -> Result<Callback> {
        let ports = self.port.map_or_else(|| [&PORTS[..], &[0]].concat(), |port| vec![port]);
        let addresses = ports.into_iter().map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
        let listener = TcpListener::bind(Vec::from_iter(addresses).as_slice()).await;
        listener.map(Callback).context("cannot listen for the browser; choose another --port")
    }

    pub(super) fn open(&self, url: &Url, redirect: &str) {
        output::note(format_args!(
            "Log in at this address, in a browser on this machine:\n{url}\nThe issuer must have {redirect} among the client's redirect URIs."
        ));
        if !self.no_browser {
            crate::browser::open(url.as_str());
        }
    }
}

impl Callback {
    pub(super) fn url(&self) -> Result<String> {
        Ok(format!("http://{}/callback", self.0.local_addr()?))
    }

    /// Waits for the request that has `state`, and returns its `field`. Any other request gets a 404.
    pub(super) async fn answer(&self, state: &str, field: &str) -> Result<String> {
        let mut visits = FuturesUnordered::new();
        let awaited = async {
            loop {
                tokio::select! {
                    accepted = self.0.accept(), if visits.len() < MAX_CONNECTIONS => {
                        visits.push(timeout(IDLE_TIMEOUT, receive(accepted?.0, state)));
                    }
                    Some(visit) = visits.next() => if let Ok(Some(query)) = visit {
                        return anyhow::Ok(query);
                    },
                }
            }
        };
        let late = |_| exit::with(exit::TIMED_OUT, "nobody logged in within ten minutes");
        let mut query = timeout(LOGIN_TIMEOUT, awaited).await.map_err(late)??;
        query.remove(field).ok_or_else(|| {
            let why = ["error", "error_description"].into_iter().filter_map(|key| query.get(key));
            exit::with(
                exit::REFUSED,
                format!("the issuer refused the login: {}", output::list(why)),
            )
        })
    }
}

/// Answers one request, and returns its query or its form if that has `state`.
async fn receive(mut stream: TcpStream, state: &str) -> Option<HashMap<String, String>> {
    let mut reader = BufReader::new(&mut stream);
    let mut head = (&mut reader).take(MAX_HEAD).lines();
    let first = head.next_line().await.ok()??;
    let mut length = 0;
    while let Some((name, value)) = head.next_line().await.ok()??.split_once(':') {
        if name.eq_ignore_ascii_case("content-length") {
            length = value.trim().parse().ok().filter(|it| *it <= MAX_FORM)?;
        }
    }
    let mut form = String::new();
    reader.take(length).read_to_string(&mut form).await.ok()?;
    let query = if length > 0 { &form } else { first.split([' ', '?']).nth(2).unwrap_or_default() };
    let query: HashMap<_, _> = url::form_urlencoded::parse(query.as_bytes()).into_owned().collect();
    let is_awaited = query.get("state").is_some_and(|given| given == state);
    let (status, text) = match is_awaited {
        true => ("200 OK", "You can close this page. The terminal says how the login went."),
        false => ("404 Not Found", "This is not the login that Umbra waits for."),
    };
    let head =
        format!("Content-Type: text/plain\r\nContent-Length: {}\r\nConnection: close", text.len());
    let _ = stream.write_all(format!("HTTP/1.1 {status}\r\n{head}\r\n\r\n{text}").as_bytes()).await;
    is_awaited.then_some(query)
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn is_answered(port: u16, length: usize) -> bool {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.unwrap();
        let head = format!("GET /{} HTTP/1.1\r\n\r\n", "x".repeat(length - 18));
        let _ = stream.write_all(head.as_bytes()).await;
        stream.read_u8().await.is_ok()
    }

    async fn is_form_answered(port: u16, length: usize) -> bool {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.unwrap();
        let request =
            format!("POST / HTTP/1.1\r\nContent-Length: {length}\r\n\r\n{}", "x".repeat(length));
        let _ = stream.write_all(request.as_bytes()).await;
        stream.read_u8().await.is_ok()
    }

    #[tokio::test]
    async fn visits_of_the_browser_are_read_up_to_the_limits_on_their_size_and_their_number() {
        let callback = Browser { no_browser: true, port: Some(0) }.listen().await.unwrap();
        let port = callback.0.local_addr().unwrap().port();
        tokio::spawn(async move { callback.answer("state", "code").await });
        assert!(is_form_answered(port, 128 << 10).await);
        assert!(!is_form_answered(port, (128 << 10) + 1).await);
        assert!(is_answered(port, 64 << 10).await);
        assert!(!is_answered(port, 64 << 20).await);

        let stall = || std::net::TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
        let mut stalled = Vec::from_iter((0..63).map(|_| stall()));
        assert!(is_answered(port, 100).await);
        stalled.extend((0..50).map(|_| stall()));
        let mut late = Box::pin(is_answered(port, 100));
        assert!(timeout(Duration::from_millis(200), &mut late).await.is_err());
        drop(stalled);
        assert!(late.await);
    }
}
