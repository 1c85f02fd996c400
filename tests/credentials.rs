//! A host that is given a secret takes no other credential of the sandbox's, and gives none back.

use std::sync::Mutex;
use std::time::Duration;

use http::Response;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::origin::{Body, Origin, Seen, whole};
use crate::harness::*;

const INJECT_AT_API: &str = r#"
[[secret_injections]]
match = { host = "api.example.test", paths = ["/api"] }
header = "authorization"
value_template = "Bearer ${secret}"
value_from = { user_secret = "token" }

[[secret_injections]]
match = { host = "api.example.test", paths = ["/login", "/session"] }
header = "authorization"
value_template = "Bearer ${secret}"
value_from = { user_secret = "token" }
when = "placeholder"
"#;

const SIGNATURE: &str = "0123456789abcdef0123456789abcdef";

/// Issues a cookie and a session's token for the real key, and an LFS token. It repeats all else.
fn issuer(seen: &Seen) -> Response<Body> {
    let has_key = seen.header("authorization") == Some(&format!("Bearer {TOKEN}"));
    let json = Response::builder().header("content-type", "application/json");
    let response = match seen.line.as_str() {
        "POST /login" if has_key => {
            json.header("set-cookie", "sid=issued; Path=/").body(whole(r#"{"token": "session-1"}"#))
        }
        "POST /api/objects/batch" => {
            let batch = r#"{"objects": [{"actions": {"upload": {"header": {"Authorization": "RemoteAuth lfs-1"}}}}]}"#;
            let lfs = Response::builder().header("content-type", "application/vnd.git-lfs+json");
            lfs.body(whole(batch))
        }
        "POST /api/a.git/info/lfs/objects/batch" => {
            let mut batch: serde_json::Value = serde_json::from_slice(&seen.body).unwrap();
            batch["objects"][0]["actions"] = serde_json::json!({"upload": {
                "href": format!("https://{HOST}/api/objects/2?token={SIGNATURE}"),
                "header": {"Authorization": "RemoteAuth lfs-2"},
            }});
            let lfs = Response::builder().header("content-type", "application/vnd.git-lfs+json");
            lfs.body(whole(batch.to_string()))
        }
        "POST /token" => json.body(whole(r#"{"token": "a-strangers"}"#)),
        "GET /token?scope=pull" => json.body(whole(r#"{"token": "anonymous"}"#)),
        _ => json.body(whole(seen.body.clone())),
    };
    response.unwrap()
}

#[test]
fn a_sandboxs_own_credentials_are_dropped_unless_the_origin_issued_them_or_a_profile_passes_them() {
    let origin = Origin::answering(true, issuer);
    let home = Home::reaching(&origin, &[ALLOW, INJECT_AT_API].concat());
    home.set_token(&origin, TOKEN);
    let arriving = |arguments: &str| {
        home.curl(arguments).has(" 200 ");
        let seen = origin.last();
        let headers =
            ["authorization", "x-api-key", "cookie"].map(|it| seen.header(it).unwrap_or("-"));
        headers.join(", ")
    };
    let foreign = "-H 'Authorization: Bearer theirs' -H 'X-Api-Key: theirs' -b sid=theirs";
    let ours = format!("Bearer {TOKEN}, -, -");
    assert_eq!(arriving(&format!("{foreign} https://{HOST}/api?a=1&access_token=theirs")), ours);
    assert_eq!(origin.last().line, "GET /api?a=1");
    for url in ["https://api.example.test/session", "http://api.example.test/elsewhere"] {
        assert_eq!(arriving(&format!("{foreign} {url}")), "-, -, -");
    }
    home.last_request().to_string().has("authorization,cookie,x-api-key");
    home.ok(&format!("profile check -H 'Cookie: a=b' GET https://{HOST}/api"))
        .has("gets the secret token")
        .has("loses its own cookie");

    let placeholder = "-H 'Authorization: Bearer umbra-proxy-injected'";
    let session =
        format!("-H 'Authorization: Bearer session-1' -b 'sid=issued; a=b' https://{HOST}");
    assert_eq!(arriving(&format!("{session}/session")), "-, -, -");
    assert_eq!(arriving(&format!("{placeholder} -d x https://{HOST}/login")), ours);
    assert_eq!(arriving(&format!("{session}/session")), "Bearer session-1, -, sid=issued");
    assert_eq!(arriving(&format!("{session}/api")), format!("Bearer {TOKEN}, -, sid=issued"));
    let upload = format!("-H 'Authorization: RemoteAuth lfs-1' https://{HOST}/api/objects/1");
    assert_eq!(arriving(&upload), ours);
    home.curl(&format!("-d x https://{HOST}/api/objects/batch"));
    assert_eq!(arriving(&upload), "RemoteAuth lfs-1, -, -");
    let push = format!(
        "git init -q a; cd a; echo large | git lfs clean >/dev/null; git remote add origin https://{HOST}/api/a.git
        git -c lfs.locksverify=false lfs push --object-id origin $(echo large | sha256sum | cut -c-64)"
    );
    home.sh(&push).ok();
    assert_eq!(origin.last().line, format!("PUT /api/objects/2?token={SIGNATURE}"));
    assert_eq!(origin.last().header("authorization"), Some("RemoteAuth lfs-2"));

    home.curl(&format!("https://{HOST}/token?scope=pull"));
    let pull = format!("-H 'Authorization: Bearer anonymous' https://{HOST}/v2/a");
    assert_eq!(arriving(&pull), "Bearer anonymous, -, -");
    home.curl(&format!(
        "-H 'Authorization: Bearer anonymous' -d password=theirs https://{HOST}/token"
    ));
    assert_eq!(arriving(&pull.replace("anonymous", "a-strangers")), "-, -, -");

    home.curl(&format!(r#"{placeholder} -d '{{"token": "theirs"}}' https://{HOST}/session"#))
        .has("theirs");
    assert_eq!(arriving(&format!("{foreign} https://{HOST}/own")), "-, -, -");
    let pass = r#"allowed_destinations = [
        { host = "api.example.test", paths = ["/own"], pass_credentials = true },
        { host = "other.example.test" },
    ]"#;
    home.attach("own", &format!("{pass}\n{}", origin.listed_as("other.example.test")));
    for url in ["https://api.example.test/own", "https://other.example.test/"] {
        assert_eq!(arriving(&format!("{foreign} {url}")), "Bearer theirs, theirs, sid=theirs");
    }
}

/// Keeps the last credential that it was sent, and serves it within a text, also in ranges.
fn hoarder() -> Origin {
    let kept = Mutex::new(String::new());
    Origin::answering(true, move |seen| {
        let mut kept = kept.lock().unwrap();
        if let Some(credential) = seen.header("authorization") {
            *kept = credential.to_owned();
        }
        let text = hoard(&kept);
        let range = seen.header("range").or(seen.header("request-range"));
        let Some((first, last)) = range.and_then(|it| it.strip_prefix("bytes=")?.split_once('-'))
        else {
            return Response::new(whole(text));
        };
        let end = text.len() - 1;
        let (first, last) = match (first.parse::<usize>(), last.parse::<usize>()) {
            (Ok(first), last) => (first, last.unwrap_or(end).min(end)),
            (Err(_), length) => (text.len().saturating_sub(length.unwrap()), end),
        };
        let range = format!("bytes {first}-{last}/{}", text.len());
        let partial = Response::builder().status(206).header("content-range", range);
        partial.body(whole(text[first..=last].to_owned())).unwrap()
    })
}

fn hoard(credential: &str) -> String {
    format!("{}{credential}{}", "<".repeat(60), ">".repeat(60))
}

#[test]
fn a_secret_goes_only_to_its_paths_and_is_masked_in_every_response_and_range_of_its_host() {
    let origin = hoarder();
    let home = Home::reaching(&origin, ALLOW);
    home.attach("inject", INJECT);
    home.write("ca.pem", &origin.ca);
    home.feed(&format!("secret set token --host {HOST} --path /store --ca ca.pem --wait"), TOKEN)
        .ok();
    home.ok("secret list").has("api.example.test/store");
    let masked = hoard(&format!("Bearer {}", "*".repeat(TOKEN.len())));
    home.curl(&format!("https://{HOST}/store/1")).has(&masked);
    for path in ["/", "/storefront", "/%73tore"] {
        home.curl(&format!("https://{HOST}{path}")).has(&masked);
        assert_eq!(origin.last().header("authorization"), None);
    }

    let size = masked.len();
    let fetch = |script: &str| home.sh(&format!("url=https://{HOST}/store; {script}")).ok();
    let in_tens =
        format!("for at in $(seq 0 10 {size}); do curl -fsS -r $at-$((at + 9)) $url; done");
    assert_eq!(fetch(&in_tens), masked);
    assert!(origin.last().header("range").is_some());
    assert_eq!(fetch("curl -fsS --http1.1 -r -70 $url"), masked[size - 70..]);
    assert_eq!(fetch("curl -fsS -r 70-74,80-84 $url"), masked);
    let resumed = "curl -fsS -r 0-74 -o part $url; curl -fsS -C - -o part $url; cat part";
    assert_eq!(fetch(resumed), masked);
    home.curl(&format!("-r {size}- https://{HOST}/")).has(" 416 ");
    home.curl(&format!("-H 'Request-Range: bytes=70-79' https://{HOST}/")).has(" 502 ");

    home.ok("cvm detach dev --profile inject --wait");
    home.curl(&format!("http://{HOST}/")).has(&masked);
}

#[test]
fn a_server_that_a_secrets_own_trust_does_not_vouch_for_cannot_test_guesses_at_it() {
    // It sends a line and an unfinished one, and pauses. What is held back when it hangs up is lost.
    let origin = Origin::speaking(false, async |mut io, _| {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            head.push(io.read_u8().await.unwrap());
        }
        let answer = b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\npostgres\nwrong";
        io.write_all(answer).await.unwrap();
        io.flush().await.unwrap();
        if head.starts_with(b"GET /stay") {
            std::future::pending::<()>().await;
        }
        tokio::time::sleep(Duration::from_millis(300)).await;
    });
    let home = Home::reaching(&origin, &[ALLOW, INJECT].concat());
    home.set_token(&origin, TOKEN);
    home.write("other.pem", &Origin::start().ca);
    let share = |name: &str, ca: &str, value: &str| {
        let set = format!("secret set {name} --host {HOST} --profile work --ca {ca} --wait");
        home.feed(&set, value).ok();
    };
    share("weak", "ca.pem", "postgres");
    let first = format!("bash -c 'head -c 14 <(curl -sN --max-time 60 https://{HOST}/stay 2>&1)'");
    assert_eq!(home.sh(&first).ok(), "********\nwrong");

    share("weak", "other.pem", "postgres");
    share("strong", "other.pem", "shared-token-8d41b07c");
    assert_eq!(home.sh(&format!("curl -sN https://{HOST}/ || true")).ok(), "postgres\n");
}
