//! The time to the first token of a streamed answer, in a conversation of a megabyte.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use serde_json::json;

use crate::routes::Route;
use crate::servers::Site;

const TURNS: usize = 101;
const CONVERSATION: usize = 1_000_000;
/// How much text each message has.
const MESSAGE: usize = 400;
const FIRST: &str = "event: content_block_delta\ndata: {\"delta\": {\"text\": \"Hello\"}}\n\n";
const LAST: &str = "event: message_stop\ndata: {}\n\n";

/// Starts a model that reads each request whole, sends one token, and pauses before it ends. Returns its port.
pub(crate) fn model() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || listener.incoming().flatten().for_each(answer));
    port
}

fn answer(mut client: TcpStream) {
    let mut reader = BufReader::with_capacity(256 << 10, &client);
    let head = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let length = head.filter_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok()).last();
    let _ = std::io::copy(&mut reader.take(length.unwrap_or(0)), &mut std::io::sink());
    let start = format!("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n{FIRST}");
    let _ = client.write_all(start.as_bytes());
    thread::sleep(Duration::from_millis(50));
    let _ = client.write_all(LAST.as_bytes());
}

/// The median time for each route. They take turns.
pub(crate) fn measure(site: &Site, routes: &[&dyn Route]) -> Vec<Duration> {
    let source = site.sh(&format!("head -c {} www/large | tr -cd '\\n -~'", 2 * CONVERSATION));
    let mut messages = source.as_bytes().chunks(MESSAGE).map(|text| {
        let content = [json!({"type": "text", "text": String::from_utf8_lossy(text)})];
        json!({"role": "user", "content": content}).to_string()
    });
    let mut conversation = messages.next().unwrap();
    let mut clients = Vec::from_iter(routes.iter().map(|route| Client::of(*route)));
    let mut times = vec![Vec::new(); routes.len()];
    while times[0].len() < TURNS {
        conversation = format!("{conversation},{}", messages.next().unwrap());
        if conversation.len() > CONVERSATION - TURNS * MESSAGE / 2 {
            let body = format!(r#"{{"model":"m","messages":[{conversation}],"stream":true}}"#);
            clients
                .iter_mut()
                .zip(&mut times)
                .for_each(|(client, all)| all.push(client.ask(&body)));
        }
    }
    times.iter_mut().map(|all| *all.select_nth_unstable(TURNS / 2).1).collect()
}

struct Client {
    authority: String,
    stream: BufReader<StreamOwned<ClientConnection, TcpStream>>,
}

impl Client {
    fn of(route: &dyn Route) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(route.sh("cat $CA").as_bytes()).unwrap()).unwrap();
        let provider = rustls::crypto::aws_lc_rs::default_provider().into();
        let config = ClientConfig::builder_with_provider(provider);
        let config = config.with_safe_default_protocol_versions().unwrap();
        let config = Arc::new(config.with_root_certificates(roots).with_no_client_auth());
        let authority = route.sh("printf %s ${URL#https://}");
        let host = authority.split(':').next().unwrap().to_owned();
        let tls = ClientConnection::new(config, host.try_into().unwrap()).unwrap();
        let socket = route.connect();
        socket.set_nodelay(true).unwrap();
        Self { authority, stream: BufReader::new(StreamOwned::new(tls, socket)) }
    }

    fn ask(&mut self, body: &str) -> Duration {
        let request = format!(
            "POST /v1/messages HTTP/1.1\r\nHost: {}\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
            self.authority,
            body.len()
        );
        let start = Instant::now();
        self.stream.get_mut().write_all(request.as_bytes()).unwrap();
        self.read_past("Hello\"}}\n");
        let time = start.elapsed();
        self.read_past("\r\n0\r\n\r\n");
        time
    }

    fn read_past(&mut self, end: &str) {
        let mut seen = String::new();
        while !seen.ends_with(end) {
            assert!(self.stream.read_line(&mut seen).is_ok_and(|length| length > 0), "{seen}");
        }
    }
}
