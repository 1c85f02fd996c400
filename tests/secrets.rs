//! Secrets go in only where they should, never come back, and never go out by accident.

use std::io::Write;

use compression_codecs::core::util::{PartialBuffer, WriteBuffer};
use compression_codecs::{BrotliEncoder, EncodeV2, GzipEncoder, ZlibEncoder, ZstdEncoder};
use http::Response;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::origin::{Origin, whole};
use crate::harness::*;

const CODINGS: [&str; 4] = ["gzip", "deflate", "br", "zstd"];

pub(crate) fn compress(coding: &str, text: &[u8]) -> Vec<u8> {
    let level = compression_codecs::core::Level::Fastest;
    let mut encoder: Box<dyn EncodeV2> = match coding {
        "gzip" => Box::new(GzipEncoder::new(level.into())),
        "deflate" => Box::new(ZlibEncoder::new(level.into())),
        "br" => Box::new(BrotliEncoder::new(Default::default())),
        _ => Box::new(ZstdEncoder::new(3)),
    };
    let mut packed = vec![0; text.len().min(8 << 20) + 1024];
    let mut input = PartialBuffer::new(text);
    let mut output = WriteBuffer::new_initialized(&mut packed);
    while !input.unwritten().is_empty() {
        encoder.encode(&mut input, &mut output).unwrap();
    }
    while !encoder.finish(&mut output).unwrap() {}
    output.written().to_vec()
}

fn post(home: &Home, headers: &str, body: &[u8]) -> String {
    home.feed(&format!("ssh -- curl -sSi --data-binary @- {headers} https://{HOST}/"), body).ok()
}

#[test]
fn a_key_is_blocked_under_every_coding_and_charset_and_its_clean_twin_arrives_unchanged() {
    let origin = Origin::start();
    let home = Home::reaching(&origin, ALLOW);
    let prose = "Nothing to see in this line.\n".repeat(5000);
    let clean = prose.repeat(2);
    let leaky = format!("{prose}{} {prose}", leaked_key());
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_be_bytes).collect::<Vec<u8>>();
    let mut cases = CODINGS
        .map(|it| {
            (
                format!("-H 'Content-Encoding: {it}'"),
                [&clean, &leaky].map(|text| compress(it, text.as_bytes())),
            )
        })
        .to_vec();
    cases.push((
        "-H 'Content-Type: text/plain; charset=UTF-16'".into(),
        [utf16(&clean), utf16(&leaky)],
    ));
    let second_member =
        |text: &String| [compress("gzip", b"first"), compress("gzip", text.as_bytes())].concat();
    cases.push(("-H 'Content-Encoding: gzip'".into(), [&clean, &leaky].map(second_member)));
    for (headers, [clean, leaky]) in &cases {
        post(&home, headers, leaky)
            .refused("dlp_secret_detected")
            .lacks(&leaked_key())
            .has("start a new conversation");
        post(&home, headers, clean).has(" 200 ");
        assert_eq!(&origin.last().body, clean, "{headers}");
    }

    post(&home, "-H 'Content-Encoding: lzma'", b"x").refused("body_unscannable");
    post(&home, "-H 'Content-Type: text/plain; charset=utf-7'", b"x").refused("body_unscannable");
    post(&home, "-H 'Content-Encoding: gzip'", &compress("gzip", clean.as_bytes())[..100])
        .refused("body_unscannable");
    post(&home, "-H 'Content-Encoding: zstd'", &compress("zstd", &vec![b' '; 100 << 20]))
        .refused("body_unscannable")
        .has("expands");
    home.curl(&format!("https://{HOST}/ -u me:{}", leaked_key())).refused("dlp_secret_detected");
    home.curl(&format!("https://elsewhere.test/{}", leaked_key()))
        .refused("destination_not_allowed")
        .lacks(&leaked_key());
    home.json("traffic-logs").to_string().lacks(&leaked_key());
    assert_eq!(origin.seen().len(), cases.len());
}

#[test]
fn a_key_late_in_a_stream_or_in_a_trailer_never_arrives_whole() {
    let origin = Origin::start();
    let home = Home::reaching(&origin, ALLOW);
    let key = leaked_key();
    let (start, end) = key.split_at(20);
    for (rest, never) in
        [(format!("14\r\n{end}\r\n0\r\n\r\n"), &key), (format!("0\r\nX-Note: {key}\r\n\r\n"), &key)]
    {
        let mut stream = home.connect(80);
        let before = origin.seen().len();
        write!(stream, "POST / HTTP/1.1\r\nHost: {HOST}\r\nTrailer: x-note\r\nTransfer-Encoding: chunked\r\n\r\n14\r\n{start}\r\n").unwrap();
        eventually("the first chunk has not stalled", || {
            origin.seen().get(before).is_some_and(|seen| seen.body == start.as_bytes())
        });
        stream.write_all(rest.as_bytes()).unwrap();
        read_until(&mut stream, "\r\n\r\n").refused("dlp_secret_detected");
        format!("{:?}", origin.last()).lacks(never);
        assert_eq!(origin.last().body, start.as_bytes());
        eventually("the cut is logged", || home.last_request()["reason"] == "dlp_secret_detected");
    }
    let large = ["x ".repeat(2 << 20), key].concat();
    post(&home, "--http1.1", large.as_bytes()).refused("dlp_secret_detected");
    assert!(origin.last().body.len() < large.len());
}

#[test]
fn placeholders_and_long_random_base64_pass_untouched() {
    let origin = Origin::start();
    let home = Home::reaching(&origin, &[ALLOW, INJECT].concat());
    home.set_token(&origin, TOKEN);
    let noise = home.sh("head -c 300000 /dev/zero | openssl enc -aes-128-ctr -K 0 -iv 0 2>/dev/null | base64 -w0").ok();
    let conversation =
        format!(r#"{{"text": "my token is umbra-proxy-injected", "signature": "{noise}"}}"#);
    post(&home, "", conversation.as_bytes()).has(" 200 ");
    assert_eq!(origin.last().body, conversation.as_bytes());
}

#[test]
fn an_injected_value_is_masked_however_the_response_is_framed_or_compressed() {
    let origin = Origin::speaking(false, async |mut io, _| {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            head.push(io.read_u8().await.unwrap());
        }
        let head = String::from_utf8(head).unwrap();
        let path = head.split([' ', '/']).nth(2).unwrap();
        let token = head.split("Bearer ").nth(1).unwrap().lines().next().unwrap();
        let text = format!("before {token} after");
        let (framing, body) = match path {
            "sized" => (format!("Content-Length: {}", text.len()), text.into_bytes()),
            "closed" => ("X-Framing: none".into(), text.into_bytes()),
            "chunked" => {
                let chunks: String = text.chars().map(|c| format!("1\r\n{c}\r\n")).collect();
                (
                    "Transfer-Encoding: chunked\r\nTrailer: x-late".into(),
                    format!("{chunks}0\r\nX-Late: {token}\r\n\r\n").into_bytes(),
                )
            }
            coding => (format!("Content-Encoding: {coding}"), compress(coding, text.as_bytes())),
        };
        let head = format!(
            "HTTP/1.1 200 {token}\r\nConnection: close\r\nX-Echo: {token}\r\nX-{token}: 1\r\n{framing}\r\n\r\n"
        );
        for byte in [head.into_bytes(), body].concat() {
            let _ = (io.write_all(&[byte]).await, io.flush().await);
        }
    });
    let home = Home::reaching(&origin, &[ALLOW, INJECT].concat());
    home.set_token(&origin, TOKEN);
    let mask = "*".repeat(TOKEN.len());
    for path in ["sized", "closed", "chunked"].into_iter().chain(CODINGS) {
        for version in ["--http1.1 -H 'TE: trailers'", "--http2"] {
            let response = home.curl(&format!("{version} --compressed https://{HOST}/{path}"));
            response.lacks(TOKEN).has(&format!("before {mask} after")).has(&format!("cho: {mask}"));
        }
    }
    home.curl("--compressed https://api.example.test/unknown-coding").has(" 502 ").lacks(TOKEN);
}

#[test]
fn each_hop_of_a_redirect_is_judged_alone_and_a_secret_rotates_with_no_restart() {
    let origin = Origin::answering(true, |seen| {
        let next = match seen.line.as_str() {
            "GET /first" => "/second",
            "GET /second" => "https://other.example.test/third",
            _ => return Response::new(whole("done")),
        };
        Response::builder().status(302).header("location", next).body(whole("")).unwrap()
    });
    let home = Home::reaching(
        &origin,
        &[r#"allowed_destinations = [{ host = "*.example.test" }]"#, INJECT].concat(),
    );
    home.attach("other", &origin.listed_as("other.example.test"));
    home.curl("https://api.example.test/")
        .refused("secret_injection_unfulfilled")
        .has("umbra secret set token");
    home.curl("https://other.example.test/").has(" 200 ");

    for token in ["old", "new"] {
        home.set_token(&origin, token);
        let before = origin.seen().len();
        home.curl("--location-trusted https://api.example.test/first").has("done");
        let sent: Vec<_> = origin.seen()[before..]
            .iter()
            .map(|seen| seen.header("authorization").map(str::to_owned))
            .collect();
        assert_eq!(sent, [Some(format!("Bearer {token}")), Some(format!("Bearer {token}")), None]);
    }
    home.ok("secret remove token --wait");
    home.curl("https://api.example.test/").refused("secret_injection_unfulfilled");
}

#[test]
fn a_file_for_the_console_based_umbra_loads_and_its_inline_value_is_shared() {
    let origin = Origin::start();
    let home = Home::new();
    home.write("roots.pem", &origin.ca);
    let roots = home.file("roots.pem");
    let home = home.with("SSL_CERT_FILE", roots.display());
    home.ok("up");
    let file = serde_json::json!({
        "allowed_destinations": [{"id": "api", "scheme": "https", "host": HOST, "ports": [443], "methods": ["GET"], "path_prefixes": ["/"]}],
        "blocked_destinations": [],
        "secret_patterns": [{"id": "p", "name": "P", "pattern": "sk-[a-z]{20,}", "scan_headers": true, "scan_body": true}],
        "secret_injections": [{
            "id": "api-key",
            "match": {"scheme": "https", "host": HOST, "ports": [443], "methods": ["GET"], "path_prefixes": ["/"]},
            "type": "request_header", "header": "x-api-key", "value": TOKEN, "value_template": "${secret}",
        }],
        "sandbox_env": {"API_KEY": "umbra-proxy-injected"},
    });
    home.write("console.json", file.to_string());
    home.ok("profile create console --policy-file console.json");
    home.ok("cvm attach dev --profile console");
    home.attach("way", &origin.listed_as(HOST));
    home.curl("https://api.example.test/").has(" 200 ");
    assert_eq!(origin.last().header("x-api-key"), Some(TOKEN));

    let shown = home.ok("--json profile show console");
    home.write("shown.json", shown.lacks(TOKEN));
    assert_eq!(
        home.json("profile configure console --policy-file shown.json")["record"],
        serde_json::Value::Null
    );
    assert_eq!(home.json("profile lint console.json"), home.json("profile lint shown.json"));
}

#[test]
fn a_small_body_is_judged_whole_so_that_a_match_of_any_length_is_found() {
    let origin = Origin::start();
    let home = Home::reaching(
        &origin,
        &format!("{ALLOW}\nsecret_patterns = [{{ pattern = '(?s)BEGIN.*END' }}]"),
    );
    let filler = "x ".repeat(200_000);
    post(&home, "", format!("BEGIN {filler} END").as_bytes()).refused("dlp_secret_detected");
    assert!(origin.seen().is_empty());
    post(&home, "", format!("BEGIN {filler}").as_bytes()).has(" 200 ");
}
