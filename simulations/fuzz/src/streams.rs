//! What a sandbox's connection carries: `CONNECT`, HTTP/1, WebSocket, gRPC, bodies under their
//! codings and charsets, requests to a model, ranges, credentials, a request to its owner, and a session's output.

#[path = "../../../cli/src/remote/filter.rs"]
mod filter;
#[path = "../../../cli/src/remote/screen.rs"]
mod screen;

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;

use compression_codecs::core::Level;
use compression_codecs::core::util::{PartialBuffer, WriteBuffer};
use compression_codecs::{BrotliEncoder, EncodeV2, GzipEncoder, ZlibEncoder, ZstdEncoder};
use futures::executor::block_on;
use http::{HeaderMap, HeaderName, HeaderValue};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::runtime::{self, Runtime};
use umbra_gateway::{AccessRequest, INTERNAL_HOST, fuzz};
use umbra_ledger::audit::Decision;
use umbra_rules::{Endpoint, Policy, Scanner, Target};

use crate::input::{cut, fields, join};
use crate::samples::{decision, parsed, policy};

/// Bodies that expand further are slow, and show nothing new.
const MAX_PLAIN: usize = 256 << 10;
const SMUGGLED: &[u8] =
    b"POST /smuggled HTTP/1.1\r\nHost: a.test\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n";

/// The input is a protocol, a header's value, the chunk boundaries and a stream. The result must not
/// depend on where the stream is split.
pub fn check(input: &[u8]) -> bool {
    let [protocol, header, cuts, stream] = fields(input);
    let chunks = cut(cuts, stream);
    match protocol {
        b"t" => connect(stream, &chunks),
        b"h" => http(stream, &chunks),
        b"w" => websocket(stream, &chunks, header.is_empty()),
        b"z" => codings(stream, &chunks, &String::from_utf8_lossy(header)),
        b"c" => body(stream, &chunks, "content-type", header),
        b"g" => grpc(stream, &chunks) & body(stream, &chunks, "grpc-encoding", header),
        b"m" => model(stream, &chunks, header),
        b"r" => range(stream, &chunks, header),
        b"i" => issued(stream, &chunks, header),
        b"p" => plea(header, stream),
        b"s" => session(stream, &chunks) & filtered(stream, &chunks),
        _ => false,
    }
}

/// An accepted body has no `mcp` tool according to a full JSON parser, and a body that such a parser
/// reads as an object is never rejected as malformed.
fn model(stream: &[u8], chunks: &[&[u8]], api: &[u8]) -> bool {
    static POLICY: LazyLock<Policy> = LazyLock::new(|| {
        policy(
            r#"allowed_destinations = [
                { host = "anthropic", model_api = "anthropic" }, { host = "openai", model_api = "openai" },
            ]"#,
        )
    });
    let url = format!("https://{}/", String::from_utf8_lossy(api));
    let Ok((Ok(target), _)) = Target::from_url(parsed("POST"), &url) else { return false };
    let Ok(rules) = POLICY.decide(&target) else { return false };
    let verdict = |chunks: &[&[u8]]| {
        let mut check = rules.provider_limits().unwrap().check();
        chunks.iter().try_for_each(|chunk| check.push(chunk)).and_then(|()| check.finish())
    };
    assert_eq!(verdict(chunks), verdict(&[stream]));
    let Ok(tree @ Value::Object(_)) = serde_json::from_slice(stream) else { return false };
    match verdict(chunks) {
        Ok(()) => {
            let mut tools = tree["tools"].as_array().into_iter().flatten();
            assert!(tools.all(|tool| tool["type"] != "mcp"));
        }
        Err(refusal) => assert!(refusal.detail.contains("provider_access"), "{refusal}"),
    }
    true
}

/// The header is a `Range` and a `Content-Range`, each on a line. What passes is a part of the body.
fn range(stream: &[u8], chunks: &[&[u8]], header: &[u8]) -> bool {
    let mut lines = header.split(|byte| *byte == b'\n').map(HeaderValue::from_bytes);
    let (Some(Ok(asked)), Some(Ok(sent))) = (lines.next(), lines.next()) else { return false };
    let trim = |chunks: &[&[u8]]| fuzz::trim(asked.clone(), sent.clone(), 4, chunks);
    assert_eq!(trim(chunks), trim(&[stream]));
    let Some((_, body)) = trim(chunks) else { return false };
    assert!(body.is_empty() || stream.windows(body.len()).any(|part| part == body));
    true
}

/// The header is a `Set-Cookie` and a credential, each on a line. With no answer, no authorization passes.
fn issued(stream: &[u8], chunks: &[&[u8]], header: &[u8]) -> bool {
    static POLICY: LazyLock<Policy> = LazyLock::new(|| policy(crate::samples::PROFILE));
    let header = String::from_utf8_lossy(header);
    let Some((cookie, credential)) = header.split_once('\n') else { return false };
    let left = |chunks: &[&[u8]]| fuzz::credentials(&POLICY, cookie.as_bytes(), chunks, credential);
    assert_eq!(left(chunks), left(&[stream]));
    left(&[]).inspect(|(_, headers)| assert!(!headers.contains_key("authorization"))).is_some()
}

/// The text that the owner is shown parses to the same access request.
fn plea(reason: &[u8], request: &[u8]) -> bool {
    let logged = |request: &str| {
        let fields =
            [("request", request.into()), ("reason", String::from_utf8_lossy(reason).into())];
        let attributes = fields.map(|(name, text)| (parsed(name), text)).into();
        AccessRequest::of(&Decision { host: INTERNAL_HOST.into(), attributes, ..decision() })
    };
    let Some(plea) = logged(&String::from_utf8_lossy(request)) else { return false };
    assert_eq!(logged(&plea.target.to_string()), Some(plea));
    true
}

/// The terminal is restored in the same way wherever the output is split, and any output can be
/// replayed.
fn session(output: &[u8], chunks: &[&[u8]]) -> bool {
    let [mut whole, mut live, mut again] = <[screen::Screen; 3]>::default();
    whole.note(output);
    chunks.iter().for_each(|chunk| _ = live.note(chunk));
    assert_eq!(live.reset(), whole.reset());
    !again.restore(output).is_empty()
}

/// Wherever the output is cut, the terminal gets the same. Another parser finds no clipboard command in it.
fn filtered(output: &[u8], chunks: &[&[u8]]) -> bool {
    struct Terminal;
    impl vte::Perform for Terminal {
        fn osc_dispatch(&mut self, fields: &[&[u8]], _: bool) {
            assert_ne!(fields.first(), Some(&&b"52"[..]));
        }
    }
    let shown = filter::Filter::new(false).pass(output);
    let mut live = filter::Filter::new(false);
    assert_eq!(Vec::from_iter(chunks.iter().flat_map(|chunk| live.pass(chunk))), shown);
    assert_eq!(filter::Filter::new(false).pass(&shown), shown);
    vte::Parser::new().advance(&mut Terminal, &shown);
    !shown.is_empty()
}

/// A stream whose reads end where the chunks do.
fn reader<'a>(chunks: &[&'a [u8]]) -> Box<dyn AsyncRead + Unpin + 'a> {
    let empty = Box::new(tokio::io::empty());
    chunks.iter().fold(empty, |before, chunk| Box::new(before.chain(*chunk)))
}

/// No byte of the tunnel is taken for the head's.
fn connect(stream: &[u8], chunks: &[&[u8]]) -> bool {
    let whole = tunnel(&[stream]);
    assert_eq!(tunnel(chunks), whole);
    let Some((endpoint, rest)) = whole else { return false };
    let head = stream.strip_suffix(rest.as_slice()).unwrap();
    assert_eq!(tunnel(&[head]), Some((endpoint, Vec::new())));
    assert_eq!(tunnel(&[&head[..head.len() - 1]]), None);
    true
}

/// Where a `CONNECT` leads, and what is left on its socket.
fn tunnel(chunks: &[&[u8]]) -> Option<(Endpoint, Vec<u8>)> {
    static RUNTIME: LazyLock<Runtime> =
        LazyLock::new(|| runtime::Builder::new_current_thread().enable_io().build().unwrap());
    // A socket pair answers the same calls as TCP, and does not run out of ports.
    let (mut client, server) = UnixStream::pair().unwrap();
    let server = std::net::TcpStream::from(OwnedFd::from(server));
    server.set_nonblocking(true).unwrap();
    RUNTIME.block_on(async {
        let mut server = tokio::net::TcpStream::from_std(server).unwrap();
        let write = async move {
            for chunk in chunks {
                client.write_all(chunk).unwrap();
                tokio::task::yield_now().await;
            }
        };
        let ((), endpoint) = tokio::join!(write, umbra_sandbox::fuzz::connect_target(&mut server));
        let mut rest = Vec::new();
        server.into_std().unwrap().read_to_end(&mut rest).unwrap();
        Some((endpoint?, rest))
    })
}

/// Whatever has come before it, a request that is framed twice is refused.
fn http(stream: &[u8], chunks: &[&[u8]]) -> bool {
    let read = |chunks: &[&[u8]]| block_on(fuzz::requests(reader(chunks).chain(SMUGGLED)));
    let requests = read(chunks);
    assert_eq!(requests, read(&[stream]));
    let mut paths = requests.iter().flatten().flat_map(|target| &target.request);
    let has_passed = paths.any(|(_, path)| path.as_str() == "/smuggled");
    assert!(!has_passed || String::from_utf8_lossy(stream).contains("/smuggled"));
    requests.first().is_some_and(Result::is_ok)
}

/// The forwarded bytes parse to the same frames.
fn websocket(stream: &[u8], chunks: &[&[u8]], masked: bool) -> bool {
    let frames = |chunks: &[&[u8]], masks| block_on(fuzz::websocket_frames(reader(chunks), masks));
    let bare = frames(&[stream], (masked, false));
    let remasked = frames(chunks, (masked, true));
    assert_eq!(frames(&[&remasked.concat()], (true, false)), bare);
    !bare.is_empty()
}

fn codings(stream: &[u8], chunks: &[&[u8]], codings: &str) -> bool {
    let plain = block_on(fuzz::decompress(codings, &[stream], MAX_PLAIN));
    assert_eq!(block_on(fuzz::decompress(codings, chunks, MAX_PLAIN)), plain);
    plain.is_some()
}

fn grpc(stream: &[u8], chunks: &[&[u8]]) -> bool {
    let messages = fuzz::grpc_messages(&[stream]);
    assert_eq!(fuzz::grpc_messages(chunks), messages);
    !messages.is_empty()
}

fn body(stream: &[u8], chunks: &[&[u8]], name: &'static str, value: &[u8]) -> bool {
    static SCANNER: LazyLock<Scanner> = LazyLock::new(|| {
        let profile = r#"builtin_secret_patterns = false
            secret_patterns = [{ pattern = "a-long-and-secret-word" }]"#;
        policy(profile).scanner(&parsed("a.test"))
    });
    let Ok(value) = HeaderValue::from_bytes(value) else { return false };
    let headers = HeaderMap::from_iter([(HeaderName::from_static(name), value)]);
    let passes = |chunks: &[&[u8]]| block_on(fuzz::inspect(&SCANNER, &headers, chunks)).is_ok();
    assert_eq!(passes(chunks), passes(&[stream]));
    true
}

/// A stream of each protocol, and a body in each coding.
pub fn seeds() -> Vec<Vec<u8>> {
    let text = "the body holds a-long-and-secret-word, and the body ends";
    let gzip = || Box::new(GzipEncoder::new(Level::Best.into()));
    let gzipped = compress(gzip(), text.as_bytes());
    let zlib = compress(Box::new(ZlibEncoder::new(Level::Best.into())), text.as_bytes());
    let requests = "PUT http://a.test/a?q HTTP/1.1\r\nHost: A.test:80\r\nContent-Length: 2\r\n\r\nab\
        PUT / HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\n\r\n2;a=b\r\nab\r\n0\r\nT: v\r\n\r\n";
    let message = [&[1, 0, 0, 0, gzipped.len() as u8], &gzipped[..], b"\0\0\0\0\x02ab"].concat();
    let seeds: [(_, _, Vec<u8>); _] = [
        ("t", "", "CONNECT a.test:443 HTTP/1.1\r\nHost: a.test\r\n\r\nhello".into()),
        ("h", "", requests.into()),
        ("w", "", b"\x01\x82keysab\x89\x80keys\x80\xfe\0\x01keysc".into()),
        ("w", "from the origin", b"\x82\x7f\0\0\0\0\0\0\0\x02ab\x88\x02\x03\xe8".into()),
        ("z", "gzip", gzipped.repeat(2)),
        ("z", "deflate", zlib[2..zlib.len() - 4].into()),
        ("z", "deflate,gzip", compress(gzip(), &zlib)),
        ("z", "deflate", zlib),
        ("z", "br", compress(Box::new(BrotliEncoder::new(Default::default())), text.as_bytes())),
        ("z", "zstd", compress(Box::new(ZstdEncoder::new(3)), text.as_bytes())),
        (
            "c",
            "text/plain; charset=utf-16",
            text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        ),
        ("c", "text/plain; charset=\"iso-2022-jp\"", text.replace("-and", "\x1b(B-and").into()),
        ("g", "gzip", message),
        ("m", "anthropic", r#"{"tools": [{"type": "b\u0061sh"}], "a": [{"source": {"url": null}}]}"#.into()),
        ("m", "openai", r#"{"tools": [{"type": "web_search", "external_web_access": false}]}"#.into()),
        ("r", "bytes=10-19\nbytes 6-23/57", text.into()),
        ("i", "a=b; Domain=a.test\nBearer t", r#"{"data": {"token": "t"}}"#.into()),
        ("i", "a=b\na=b;api_key=t", "token=t".into()),
        ("p", "to build", "GET https://a.test:8443/a%2Fb/c?q".into()),
        ("s", "", "\x1b[?1049;1h\x1b[>1u\x1b[>4;2m\x1b=\x1b[2;9r\x1b[3;79H\u{754c}e\u{301}\x1b[2@\x1b[P\x1b[31m\x1b]0;a\x07\x1bPtmux;\x1b\x1b]52;c;?\x07\x1b\\".into()),
    ];
    let seed = |(protocol, header, stream): &(&str, &str, Vec<u8>)| {
        join(&[protocol.as_bytes(), header.as_bytes(), &[1, 5, 20], stream])
    };
    seeds.iter().map(seed).collect()
}

fn compress(mut encoder: Box<dyn EncodeV2>, plain: &[u8]) -> Vec<u8> {
    let mut packed = [0; 1024];
    let mut output = WriteBuffer::new_initialized(&mut packed);
    encoder.encode(&mut PartialBuffer::new(plain), &mut output).unwrap();
    assert!(encoder.finish(&mut output).unwrap());
    output.written().to_vec()
}
