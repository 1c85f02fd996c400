//! Real clients, with no set-up, against origins on loopback.

use std::io::Write;
use std::process::{Command, Stdio};

use http::Response;

use crate::harness::origin::{Body, Origin, Seen, whole};
use crate::harness::*;

/// Answers as `git http-backend` does for the repositories in `root`, to one credential only.
fn git_server(root: &std::path::Path, seen: &Seen) -> Response<Body> {
    if seen.header("authorization") != Some("Basic Z2l0OnJlYWwtdG9rZW4tNWYxYzllMjc=") {
        return Response::builder().status(401).body(whole("")).unwrap();
    }
    let (method, resource) = seen.line.split_once(' ').unwrap();
    let (path, query) = resource.split_once('?').unwrap_or((resource, ""));
    let mut command = Command::new("git");
    command
        .arg("http-backend")
        .env("GIT_PROJECT_ROOT", root)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    command.envs([
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "git"),
        ("REQUEST_METHOD", method),
        ("PATH_INFO", path),
        ("QUERY_STRING", query),
    ]);
    for (variable, header) in [
        ("CONTENT_TYPE", "content-type"),
        ("HTTP_CONTENT_ENCODING", "content-encoding"),
        ("GIT_PROTOCOL", "git-protocol"),
    ] {
        command.envs(seen.header(header).map(|value| (variable, value)));
    }
    let mut backend = command.spawn().unwrap();
    backend.stdin.take().unwrap().write_all(&seen.body).unwrap();
    let mut output = std::io::Cursor::new(backend.wait_with_output().unwrap().stdout);
    let head = read_until(&mut output, "\r\n\r\n");
    let headers = head.lines().filter_map(|line| line.split_once(": "));
    let response =
        headers.fold(Response::builder(), |response, (name, value)| response.header(name, value));
    response.body(whole(output.into_inner().split_off(head.len()))).unwrap()
}

#[test]
fn git_pushes_a_chunked_pack_and_clones_it_with_an_injected_basic_credential() {
    let repositories = tempfile::tempdir().unwrap();
    let root = repositories.path().to_owned();
    assert!(
        Command::new("git")
            .args(["init", "-q", "--bare", "-b", "main"])
            .arg(root.join("r.git"))
            .status()
            .unwrap()
            .success()
    );
    let origin = Origin::answering(false, move |seen| git_server(&root, seen));
    let basic = INJECT.replace(r#""Bearer ${secret}""#, r#""git:${secret}", encoding = "basic""#);
    let home = Home::reaching(&origin, &[ALLOW, &basic].concat());
    home.set_token(&origin, TOKEN);
    let script = "git init -q -b main mine && cd mine
        head -c 6M /dev/urandom > large && git add large
        git -c user.name=a -c user.email=a@example.test commit -qm large
        git push -q https://api.example.test/r.git main
        git clone -q https://api.example.test/r.git ../theirs && cmp large ../theirs/large";
    home.sh(script).ok();
    assert!(origin.seen().iter().any(
        |seen| seen.header("transfer-encoding") == Some("chunked") && seen.body.len() > 6 << 20
    ));
}

#[test]
fn the_sandboxs_chain_passes_strict_checking() {
    let home = Home::up();
    let script = "openssl s_client -connect api.example.test:443 </dev/null 2>/dev/null | openssl x509 > leaf.pem
        openssl verify -x509_strict -purpose sslserver -verify_hostname api.example.test leaf.pem";
    home.sh(script).ok().has("leaf.pem: OK");
}

#[test]
fn openssh_works_under_a_tcp_rule_and_fails_at_once_without_one() {
    let home = Home::up();
    // The server is a real sshd: the one behind this same sandbox's own sessions.
    let (listener, id) =
        (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), home.cvm("dev")["id"].clone());
    let way = format!(
        "private_hosts = [{{ host = \"{HOST}\", address = \"{}\" }}]",
        listener.local_addr().unwrap()
    );
    home.attach("work", &way);
    let login =
        "ssh -o BatchMode=yes -o StrictHostKeyChecking=no dev@api.example.test echo tunnelled";
    assert_eq!(home.sh(login).code, Some(255));
    assert_eq!(home.last_request()["reason"], "destination_not_allowed");

    home.ok("profile allow work api.example.test --scheme tcp --port 22 --wait");
    let mut server = home.program(env!("CARGO_BIN_EXE_umbra"));
    let serving = std::thread::spawn(move || {
        let socket = std::os::fd::OwnedFd::from(listener.accept().unwrap().0);
        server
            .args(["ssh-proxy", id.as_str().unwrap()])
            .stdin(socket.try_clone().unwrap())
            .stdout(socket);
        Running::start(&mut server)
    });
    assert_eq!(home.sh(login).ok(), "tunnelled\n");
    drop(serving.join().unwrap());
}

#[test]
fn node_and_python_work_with_no_setup_and_a_secure_websocket_is_scanned_and_masked() {
    let (web, (sockets, heard)) = (Origin::start(), crate::websockets::echo());
    let rules = [r#"allowed_destinations = [{ host = "*.example.test" }]"#, INJECT].concat();
    let home = Home::reaching(&sockets, &rules);
    home.attach("web", &web.listed_as("web.example.test"));
    home.set_token(&sockets, TOKEN);
    home.ok("profile create packages --template apt");
    home.ok("cvm attach dev --profile packages --wait");
    home.sh("sudo apt-get update && sudo apt-get install -y --no-install-recommends nodejs node-ws python3").ok();

    let fetch =
        r#"node -e "fetch('https://web.example.test/').then(r => r.text()).then(console.log)""#;
    home.sh(fetch).ok().has("hello");
    let strict = "import ssl, urllib.request as r; c = ssl.create_default_context(); c.verify_flags |= ssl.VERIFY_X509_STRICT; \
        print(r.urlopen('https://web.example.test/', context=c).read())";
    home.sh(&format!("sudo python3 -c \"{strict}\"")).ok().has("hello");

    // This client offers to compress every message.
    let converse = format!(
        r#"NODE_PATH=/usr/share/nodejs node -e "
        const socket = new (require('ws'))('wss://api.example.test/', {{ perMessageDeflate: {{ threshold: 0 }} }});
        const lines = ['hello '.repeat(500), 'token?', '{}'];
        const next = () => socket.send(lines.shift());
        socket.on('open', next).on('message', text => {{ console.log(String(text).slice(0, 40)); next() }});
        socket.on('close', (code, why) => console.log(code, String(why)))""#,
        leaked_key()
    );
    home.sh(&converse)
        .ok()
        .has("hello hello")
        .has("Bearer ****")
        .lacks(TOKEN)
        .has("1008 Umbra: dlp_secret_detected");
    assert_eq!(heard.lock().unwrap().len(), 2);
}
