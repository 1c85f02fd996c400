//! Scanning requests for secrets, injecting secrets, and masking them in responses.

use data_encoding::BASE64;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use umbra_ledger::act::RemoveSecret;

use super::*;

const CODINGS: [&str; 4] = ["gzip", "deflate", "br", "zstd"];
const POST: &str = "POST https://api.example.test/";

#[test]
fn a_key_is_blocked_under_every_coding_and_charset_and_its_clean_twin_arrives_unchanged() {
    let origin = Origin::start();
    let sandbox = Sandbox::reaching(&origin, ALLOW);
    let post = |header: &str, body: &[u8]| sandbox.call(POST, &[header], body);
    let key = leaked_key();
    let prose = "Nothing to see in this line.\n".repeat(5000);
    let clean = prose.repeat(2);
    let check = |header: &str, encode: &dyn Fn(&str) -> Vec<u8>| {
        let refusal = post(header, &encode(&format!("{prose}{key} {prose}")));
        refusal.refused("dlp_secret_detected").lacks(&key).has("start a new conversation");
        let body = encode(&clean);
        post(header, &body).has(" 200 ");
        assert_eq!(origin.last().body, body, "{header}");
    };
    for coding in CODINGS {
        check(&format!("Content-Encoding: {coding}"), &|text| compress(coding, text.as_bytes()));
    }
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_be_bytes).collect();
    check("Content-Type: text/plain; charset=UTF-16", &utf16);
    let gzip = |text: &str| compress("gzip", text.as_bytes());
    check("Content-Encoding: gzip", &|second_member| [gzip("first"), gzip(second_member)].concat());

    post("Content-Encoding: lzma", b"x").refused("body_unscannable");
    post("Content-Type: text/plain; charset=utf-7", b"x").refused("body_unscannable");
    post("Content-Encoding: gzip", &gzip(&clean)[..100]).refused("body_unscannable");
    let bomb = compress("zstd", &vec![b' '; 100 << 20]);
    post("Content-Encoding: zstd", &bomb).refused("body_unscannable").has("expands");
    let basic = BASE64.encode(format!("me:{key}").as_bytes());
    post(&format!("Authorization: Basic {basic}"), b"").refused("dlp_secret_detected");
    let elsewhere = sandbox.get(&format!("https://elsewhere.test/{key}"));
    elsewhere.refused("destination_not_allowed").lacks(&key);
    format!("{:?}", sandbox.traffic()).lacks(&key);
    assert_eq!(origin.seen().len(), CODINGS.len() + 2);
}

#[test]
fn an_aws_key_id_passes_only_as_the_credential_of_a_signed_request() {
    let origin = Origin::start();
    let rules = format!("{ALLOW}\nsecret_patterns = [{{ pattern = 'AKIAOURS' }}]");
    let sandbox = Sandbox::reaching(&origin, &rules);
    let id = format!("AKIA{}", "Q7".repeat(8));
    let credential = format!("Credential={id}/20260101/us-east-1/s3/aws4_request");
    let signature = format!("Signature={}", "5e".repeat(32));
    let presigned = format!("?X-Amz-{credential}&X-Amz-{signature}");
    let signed = format!("AWS4-HMAC-SHA256 {credential}, SignedHeaders=host, {signature}");
    let send = |query: &str, header: &str, body: &str| {
        sandbox.call(&format!("{POST}{query}"), &[header], body)
    };
    let plain = "Accept: */*";

    send(&presigned, plain, "").has(" 200 ");
    assert_eq!(origin.last().line, format!("POST /{presigned}"));
    send("", &format!("Authorization: {signed}"), "").has(" 200 ");
    send("", &format!("Authorization: AWS {id}:{}=", "a".repeat(27)), "").has(" 200 ");
    for refused in [
        send(&format!("?X-Amz-{credential}"), plain, ""),
        send(&format!("?X-Amz-Credential={id}&X-Amz-{signature}"), plain, ""),
        send(&format!("{presigned}&id={id}"), plain, ""),
        send(&format!("{presigned}&X-Amz-{credential}"), plain, ""),
        send(&format!("{presigned}&key={}", leaked_key()), plain, ""),
        send(&presigned.replace("Q7Q7Q7Q7Q7Q7Q7Q7", "OURSQ7Q7Q7Q7Q7Q7"), plain, ""),
        send(&presigned, plain, &format!("[default]\naws_access_key_id = {id}\n")),
        send("", plain, &presigned),
        send("", &format!("X-Note: {signed}"), ""),
    ] {
        refused.refused("dlp_secret_detected");
    }
    assert_eq!(origin.seen().len(), 3);
}

#[test]
fn an_upload_to_s3_is_scanned_without_its_framing_and_arrives_unchanged() {
    let origin = Origin::start();
    let sandbox = Sandbox::reaching(&origin, ALLOW);
    let frame = |data: &[u8]| {
        let chunk = |it: &[u8]| {
            [format!("{:x};chunk-signature=5e\r\n", it.len()).as_bytes(), it, b"\r\n"].concat()
        };
        let chunks = data.chunks(17).flat_map(chunk);
        Vec::from_iter(chunks.chain(*b"0\r\nx-amz-checksum-crc32:AAAAAA==\r\n\r\n"))
    };
    for (header, is_compressed) in [
        ("Content-Encoding: aws-chunked", false),
        ("X-Amz-Content-Sha256: STREAMING-AWS4-HMAC-SHA256-PAYLOAD", false),
        ("Content-Encoding: gzip,aws-chunked", true),
        ("Content-Encoding: aws-chunked, gzip", true),
    ] {
        let encode = |text: &str| match is_compressed {
            true => frame(&compress("gzip", text.as_bytes())),
            false => frame(text.as_bytes()),
        };
        sandbox.call(POST, &[header], encode(&leaked_key())).refused("dlp_secret_detected");
        let clean = encode(&"An ordinary line.\n".repeat(100));
        sandbox.call(POST, &[header], &clean).has(" 200 ");
        assert_eq!(origin.last().body, clean, "{header}");
    }
    for damaged in ["not framed", "1\r\ntoo long\r\n", "fffffffffffffffff\r\n"] {
        sandbox.call(POST, &["Content-Encoding: aws-chunked"], damaged).refused("body_unscannable");
    }
}

#[test]
fn a_key_late_in_a_stream_or_in_a_trailer_never_arrives_whole() {
    let origin = Origin::start();
    let sandbox = Sandbox::reaching(&origin, ALLOW);
    let key = leaked_key();
    let (start, end) = key.split_at(20);
    for rest in [format!("14\r\n{end}\r\n0\r\n\r\n"), format!("0\r\nX-Note: {key}\r\n\r\n")] {
        let before = origin.seen().len();
        let head = head("POST /", "Trailer: x-note\r\nTransfer-Encoding: chunked\r\n");
        let mut stream = sandbox.connect(&format!("{head}14\r\n{start}\r\n"));
        eventually("the first chunk has arrived", || {
            origin.seen().get(before).is_some_and(|seen| seen.body == start.as_bytes())
        });
        stream.write_all(rest.as_bytes()).unwrap();
        read_until(&mut stream, "\r\n\r\n").refused("dlp_secret_detected");
        format!("{:?}", origin.last()).lacks(&key);
        assert_eq!(origin.last().body, start.as_bytes());
        sandbox.logs_block(Reason::SecretDetected);
    }
    let large = ["x ".repeat(2 << 20), key].concat();
    sandbox.call(POST, &[], &large).refused("dlp_secret_detected");
    assert!(origin.last().body.len() < large.len());
}

#[test]
fn a_small_body_is_scanned_whole_so_that_a_match_of_any_length_is_found() {
    let origin = Origin::start();
    let rules = format!("{ALLOW}\nsecret_patterns = [{{ pattern = '(?s)BEGIN.*END' }}]");
    let sandbox = Sandbox::reaching(&origin, &rules);
    let filler = "x ".repeat(200_000);
    sandbox.call(POST, &[], format!("BEGIN {filler} END")).refused("dlp_secret_detected");
    assert!(origin.seen().is_empty());
    sandbox.call(POST, &[], format!("BEGIN {filler}")).has(" 200 ");
}

#[test]
fn placeholders_and_long_random_base64_pass_untouched() {
    let origin = Origin::start();
    let sandbox = Sandbox::reaching(&origin, &[ALLOW, INJECT].concat());
    sandbox.set_token(&origin, TOKEN);
    let mut rng = StdRng::seed_from_u64(0);
    let noise = BASE64.encode(&Vec::from_iter((0..300_000).map(|_| rng.random::<u8>())));
    let body = format!(r#"{{"text": "my token is umbra-proxy-injected", "signature": "{noise}"}}"#);
    sandbox.call(POST, &[], &body).has(" 200 ");
    assert_eq!(origin.last().body, body.as_bytes());
}

#[test]
fn an_injected_value_is_masked_however_the_response_is_framed_or_compressed() {
    let origin = Origin::speaking(false, async |mut io, _| {
        let head = receive(&mut io, "\r\n\r\n").await;
        let path = head.split([' ', '/']).nth(2).unwrap();
        let token = head.split("Bearer ").nth(1).unwrap().lines().next().unwrap();
        let text = format!("before {token} after");
        let (framing, body) = match path {
            "sized" => (format!("Content-Length: {}", text.len()), text.into_bytes()),
            "closed" => ("X-Framing: none".into(), text.into_bytes()),
            "chunked" => {
                let chunks: String = text.chars().map(|c| format!("1\r\n{c}\r\n")).collect();
                let body = format!("{chunks}0\r\nX-Late: {token}\r\n\r\n");
                ("Transfer-Encoding: chunked\r\nTrailer: x-late".into(), body.into_bytes())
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
    let sandbox = Sandbox::reaching(&origin, &[ALLOW, INJECT].concat());
    sandbox.set_token(&origin, TOKEN);
    let mask = "*".repeat(TOKEN.len());
    let headers = ["TE: trailers", "Accept-Encoding: gzip, deflate, br, zstd"];
    for path in ["sized", "closed", "chunked"].into_iter().chain(CODINGS) {
        for version in ["HTTP/1.1", "HTTP/2"] {
            let response =
                sandbox.call(&format!("GET https://{HOST}/{path} {version}"), &headers, "");
            response.lacks(TOKEN).has(&format!("before {mask} after")).has(&format!("cho: {mask}"));
        }
    }
    sandbox.get("https://api.example.test/unknown-coding").has(" 502 ").lacks(TOKEN);
}

#[test]
fn each_hop_of_a_redirect_is_checked_alone_and_a_secret_rotates_with_no_restart() {
    let origin = Origin::answering(true, |seen| {
        let next = match seen.line.as_str() {
            "GET /first" => "https://api.example.test/second",
            "GET /second" => "https://other.example.test/third",
            _ => return Response::new(whole("done")),
        };
        Response::builder().status(302).header("location", next).body(whole("")).unwrap()
    });
    let rules = [r#"allowed_destinations = [{ host = "*.example.test" }]"#, INJECT].concat();
    let sandbox = Sandbox::reaching(&origin, &rules);
    sandbox.attach("other", &origin.listed_as("other.example.test"));
    let first = || sandbox.get("https://api.example.test/first");
    first().refused("secret_injection_unfulfilled").has("umbra secret set token");
    sandbox.get("https://other.example.test/").has(" 200 ");

    for token in ["old", "new"] {
        sandbox.set_token(&origin, token);
        let bearer = format!("Bearer {token}");
        let mut response = first();
        for _ in 0..2 {
            assert_eq!(origin.last().header("authorization"), Some(&*bearer));
            let location = response.lines().find_map(|line| line.strip_prefix("location: "));
            response = sandbox.get(location.unwrap());
        }
        response.has("done");
        assert_eq!(origin.last().header("authorization"), None);
    }
    sandbox.sign(RemoveSecret { name: parse("token"), profile: None });
    first().refused("secret_injection_unfulfilled");
}
