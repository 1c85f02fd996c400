//! A host that has a secret gets none of the sandbox's own credentials, and cannot leak the secret.

use parking_lot::Mutex;
use umbra_ledger::act::Binding;

use super::origin::{Body, Seen};
use super::*;

const INJECT_AT_API: &str = r#"
secret_injections = [
  { match = { host = "api.example.test", paths = ["/api"] }, header = "authorization", value_template = "Bearer ${secret}", value_from = { user_secret = "token" } },
  { match = { host = "api.example.test", paths = ["/login", "/session"] }, header = "authorization", value_template = "Bearer ${secret}", value_from = { user_secret = "token" }, when = "placeholder" },
]"#;

/// Issues a cookie and a session token for the real key, and other tokens. Echoes other requests.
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
        "POST /token" => json.body(whole(r#"{"token": "a-strangers"}"#)),
        "GET /token?scope=pull" => json.body(whole(r#"{"token": "anonymous"}"#)),
        _ => json.body(whole(seen.body.clone())),
    };
    response.unwrap()
}

#[test]
fn a_sandboxs_own_credentials_are_dropped_unless_the_origin_issued_them_or_a_profile_passes_them() {
    let origin = Origin::answering(true, issuer);
    let sandbox = Sandbox::reaching(&origin, &[ALLOW, INJECT_AT_API].concat());
    sandbox.set_token(&origin, TOKEN);
    let arrived = || {
        let seen = origin.last();
        ["authorization", "x-api-key", "cookie"].map(|it| seen.header(it).unwrap_or("-")).join(", ")
    };
    let get_url = |url: &str, headers: &[&str]| {
        sandbox.call(&format!("GET {url}"), headers, "").has(" 200 ");
        arrived()
    };
    let get = |path, headers: &[&str]| get_url(&format!("https://{HOST}{path}"), headers);
    let post = |path, headers: &[&str], body| {
        sandbox.call(&format!("POST https://{HOST}{path}"), headers, body).has(" 200 ").to_owned()
    };
    let foreign = ["Authorization: Bearer theirs", "X-Api-Key: theirs", "Cookie: sid=theirs"];
    let ours = format!("Bearer {TOKEN}, -, -");
    assert_eq!(get("/api?a=1&access_token=theirs", &foreign), ours);
    assert_eq!(origin.last().line, "GET /api?a=1");
    assert_eq!(get("/session", &foreign), "-, -, -");
    assert_eq!(get_url("http://api.example.test/elsewhere", &foreign), "-, -, -");
    assert_eq!(sandbox.last_request().decision.attributes[0].1, "authorization,cookie,x-api-key");

    let placeholder = ["Authorization: Bearer umbra-proxy-injected"];
    let session = ["Authorization: Bearer session-1", "Cookie: sid=issued; a=b"];
    assert_eq!(get("/session", &session), "-, -, -");
    post("/login", &placeholder, "x");
    assert_eq!(arrived(), ours);
    assert_eq!(get("/session", &session), "Bearer session-1, -, sid=issued");
    assert_eq!(get("/api", &session), format!("Bearer {TOKEN}, -, sid=issued"));
    let lfs = ["Authorization: RemoteAuth lfs-1"];
    assert_eq!(get("/api/objects/1", &lfs), ours);
    post("/api/objects/batch", &[], "x");
    assert_eq!(get("/api/objects/1", &lfs), "RemoteAuth lfs-1, -, -");

    let anonymous = ["Authorization: Bearer anonymous"];
    get("/token?scope=pull", &[]);
    assert_eq!(get("/v2/a", &anonymous), "Bearer anonymous, -, -");
    post("/token", &anonymous, "password=theirs");
    assert_eq!(get("/v2/a", &["Authorization: Bearer a-strangers"]), "-, -, -");

    post("/session", &placeholder, r#"{"token": "theirs"}"#).has("theirs");
    assert_eq!(get("/own", &foreign), "-, -, -");
    let pass = r#"allowed_destinations = [
        { host = "api.example.test", paths = ["/own"], pass_credentials = true },
        { host = "other.example.test" },
    ]"#;
    sandbox.attach("own", &format!("{pass}\n{}", origin.listed_as("other.example.test")));
    for url in ["https://api.example.test/own", "https://other.example.test/"] {
        assert_eq!(get_url(url, &foreign), "Bearer theirs, theirs, sid=theirs");
    }
}

/// Stores the last credential that it has received, and serves it inside a text, also in ranges.
fn storing_origin() -> Origin {
    let stored = Mutex::new(String::new());
    Origin::answering(true, move |seen| {
        if let Some(credential) = seen.header("authorization") {
            *stored.lock() = credential.to_owned();
        }
        let text = padded(&stored.lock());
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

fn padded(credential: &str) -> String {
    format!("{}{credential}{}", "<".repeat(60), ">".repeat(60))
}

#[test]
fn a_secret_goes_only_to_its_paths_and_is_masked_in_every_response_and_range_of_its_host() {
    let origin = storing_origin();
    let sandbox = Sandbox::reaching(&origin, ALLOW);
    sandbox.attach("inject", INJECT);
    let paths = [(parse(HOST), [parse("/store")].into())].into();
    sandbox.set_secret(Binding { paths, ..binding("token", &origin) }, TOKEN);
    let masked = padded(&format!("Bearer {}", "*".repeat(TOKEN.len())));
    sandbox.get(&format!("https://{HOST}/store/1")).has(&masked);
    for path in ["/", "/storefront", "/%73tore"] {
        sandbox.get(&format!("https://{HOST}{path}")).has(&masked);
        assert_eq!(origin.last().header("authorization"), None);
    }
    for path in ["/store/../admin", "/./store"] {
        sandbox.get(&format!("https://{HOST}{path}")).refused("ambiguous_request");
    }
    sandbox.get(&format!("https://{HOST}/store/./1")).has(&masked);
    assert_eq!(origin.last().line, "GET /store/./1");
    assert!(origin.last().header("authorization").is_some());

    let size = masked.len();
    let get =
        |header: &str| sandbox.call("GET https://api.example.test/store HTTP/2", &[header], "");
    let range = |range: &str| get(&format!("Range: bytes={range}"));
    let ten = |at| body_of(range(&format!("{at}-{}", at + 9)).has(" 206 ")).to_owned();
    assert_eq!((0..size).step_by(10).map(ten).collect::<String>(), masked);
    assert!(origin.last().header("range").is_some());
    let suffix = sandbox.call("GET https://api.example.test/store", &["Range: bytes=-70"], "");
    assert_eq!(body_of(&suffix), &masked[size - 70..]);
    assert_eq!(body_of(&range("70-74,80-84")), masked);
    let resumed = range("75-");
    resumed.has(&format!("content-range: bytes 75-{}/{size}", size - 1));
    assert_eq!([body_of(&range("0-74")), body_of(&resumed)].concat(), masked);
    range(&format!("{size}-")).has(" 416 ");
    get("Request-Range: bytes=70-79").has(" 502 ");

    sandbox.set_attached("inject", false);
    sandbox.get(&format!("http://{HOST}/")).has(&masked);
}

#[test]
fn an_origin_that_a_secrets_ca_does_not_vouch_for_cannot_test_guesses_at_it() {
    // Sends a line and a half, and pauses. Text that is still held back when it closes is lost.
    let origin = Origin::speaking(false, async |mut io, _| {
        let head = receive(&mut io, "\r\n\r\n").await;
        let response = b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\npostgres\nwrong";
        io.write_all(response).await.unwrap();
        io.flush().await.unwrap();
        if head.starts_with("GET /stay") {
            std::future::pending::<()>().await;
        }
        tokio::time::sleep(Duration::from_millis(300)).await;
    });
    let sandbox = Sandbox::reaching(&origin, &[ALLOW, INJECT].concat());
    sandbox.set_token(&origin, TOKEN);
    let share = |name, ca: &Origin, value| {
        let profile = Some(sandbox.profile("work"));
        sandbox.set_secret(Binding { profile, ..binding(name, ca) }, value);
    };
    share("weak", &origin, "postgres");
    let mut stream = sandbox.connect_to("https", &head("GET /stay", ""));
    assert_eq!(body_of(&read_until(&mut stream, "wrong")), "********\nwrong");

    let other = Origin::start();
    share("weak", &other, "postgres");
    share("strong", &other, "shared-token-8d41b07c");
    assert_eq!(body_of(&sandbox.get("https://api.example.test/")), "postgres\n");
}
