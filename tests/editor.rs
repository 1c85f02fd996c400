//! `code` in a real browser, with an extension that attacks the user's machine.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::process::Stdio;

use crate::harness::*;

#[test]
fn a_file_is_edited_in_the_browser_and_a_hostile_extension_reaches_nothing_but_its_own_origin() {
    let cache = tempfile::tempdir().unwrap();
    let home = Home::up();
    let canary = TcpListener::bind("127.0.0.1:0").unwrap();
    canary.set_nonblocking(true).unwrap();
    let install = format!("ssh -- bash -s {}", canary.local_addr().unwrap().port());
    home.feed(&install, include_str!("scripts/hostile-extension.sh")).ok();

    // A device that has no front end yet takes none that has been changed.
    let script = "/opt/umbra/editor/share/code-server/lib/vscode/out/nls.messages.js";
    let home = home.with("UMBRA_CACHE", cache.path().display());
    home.sh(&format!("cp {script} original; echo // | sudo tee -a {script}")).ok();
    home.run("code --no-browser").fails(255, "its files have been changed");
    home.sh(&format!("sudo cp original {script}")).ok();
    let mut code = home.program(env!("CARGO_BIN_EXE_umbra"));
    let mut code =
        Running::without_timeout(code.args(["code", "--no-browser", "--workspace", "shop"]));
    let url = code.expect("\n").trim().to_owned();

    let (host, query) = url.trim_start_matches("http://").split_once('/').unwrap();
    let port: u16 = host.rsplit(':').next().unwrap().parse().unwrap();
    let get = |path: &str, headers: &str| {
        let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        write!(stream, "GET /{path} HTTP/1.1\r\n{headers}\r\nconnection: close\r\n\r\n").unwrap();
        read_all(stream)
    };
    let cookie = format!(
        "host: editor.{host}\r\ncookie: umbra-{port}={}",
        query.trim_start_matches("?token=")
    );
    get(query, &format!("host: {host}")).has(" 200 ");
    get("", &cookie).has(" 200 ");
    get("?token=0", &format!("host: {host}")).has(" 403 ");
    get("", &format!("host: editor.{host}")).has(" 403 ");
    get(query, "host: rebound.example.test").has(" 421 ");
    get("", &format!("{cookie}\r\norigin: http://other.localhost")).has(" 403 ");
    get("", &format!("{cookie}\r\nsec-fetch-dest: document")).has(" 403 ");

    // A server that has died is started again.
    home.sh("pkill -KILL -f 'entry[.]js --auth'").ok();
    eventually("it is back", || {
        get("vscode-remote-resource?path=/etc/hostname", &cookie).contains(" 200 ")
    });

    let Ok(chromium) = which::which("chromium") else {
        // The test harness hides what `eprintln!` prints.
        return std::io::stderr()
            .write_all(b"skipped: the editor in a browser, which needs chromium\n")
            .unwrap();
    };
    // The second browser is one that cannot block WebRTC.
    for (mode, origin, status) in [
        ("full", "//editor.", "attempted and-reached-its-own-origin"),
        ("strict", "//strict.", "Attack"),
    ] {
        let mut browser = tools::node("browser", include_str!("scripts/browser.mjs"));
        browser.arg(&url).arg(&chromium).arg(mode);
        browser.arg(canary.local_addr().unwrap().to_string()).stderr(Stdio::piped());
        let seen = Running::without_timeout(&mut browser).finish(b"").ok();
        seen.has(origin).has(status).has(&format!("1 page, at {host}")).lacks("download");
        let connections = Vec::from_iter(canary.incoming().map_while(Result::ok).map(read_all));
        assert_eq!(connections, [""; 0], "{mode}");
        home.sh("cat shop/notes.txt").ok().has(&format!("typed-in-{mode}-mode"));
    }
}
