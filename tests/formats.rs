//! A team that version 1 stored, which every later version must open. See `fixtures/README.md`.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

use http::Response;
use rustix::process::{Pid, Signal, kill_process};
use umbra_attest::{Edition, Emulator};

use crate::harness::network::Machine;
use crate::harness::origin::{Origin, whole};
use crate::harness::*;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(name)
}

#[test]
fn the_team_that_version_1_stored_opens_whole_and_goes_on_working() {
    // The nodes remember their ports, which are sure to be free only in a private network.
    let machine = Machine::new();
    let origin = machine.inside(|| {
        Origin::answering(true, |_| Response::new(whole(r#"{"access_token": "renewed"}"#)))
    });
    let home = machine.home();
    let packed = zstd::Decoder::new(File::open(fixture("1/team.tar.zst")).unwrap()).unwrap();
    tar::Archive::new(packed).unpack(home.file("")).unwrap();
    home.write("roots.pem", &origin.ca);
    let roots = home.file("roots.pem");
    let home = (home.with("SSL_CERT_FILE", roots.display()))
        .with("CODEX_REFRESH_TOKEN_URL_OVERRIDE", format!("http://{}/", origin.address));

    let team = home.client().folder().to_owned();
    let peers = std::fs::read_to_string(team.join("peers")).unwrap();
    assert_eq!(peers.lines().filter_map(|it| it.parse::<umbra_mesh::Multiaddr>().ok()).count(), 2);
    let status = home.json("--offline status");
    assert!(status["member"] == "alice" && status["queued"] == 1, "{status}");
    assert_eq!(column(&home.json("--offline member list"), "name"), ["alice", "bob"]);
    home.ok("--offline profile show work").has("queued.test").has("Bearer ${secret}");
    home.ok("--offline proposal list").has("proposed.test");
    home.ok("provider configure qemu").has("software");
    assert_eq!(column(&home.json("--offline collateral list"), "evaluation")[2..], ["2", "2"]);
    for export in ["export.csv", "export.ndjson"] {
        home.ok(&format!("--offline audit verify {export}")).has("holds");
    }
    assert_eq!(home.json("--offline sync --import records")["imported"], 0);

    let nodes = || column(&home.json("--offline cvm list"), "peer_id");
    let before = nodes();
    home.ok("up");
    assert!(home.json("status")["queued"] == 0 && nodes() == before);
    let traffic = home.json("traffic-logs");
    assert_eq!(column(&traffic, "path"), ["/allowed", "/blocked", "/in-the-journal"]);
    assert_eq!(column(&traffic, "status"), ["200", "403", "null"]);
    assert_eq!(column(&home.json("audit events --action session.open"), "actor"), ["alice"; 4]);
    home.ok("audit verify").has("holds").has("gateway").has("dev");
    assert!(!files_in(&team).iter().any(|it| it.to_string_lossy().contains(".damaged-")));

    home.attach("way", &origin.listed_as(HOST));
    home.curl(&format!("https://{HOST}/")).has(" 200 ");
    assert_eq!(origin.last().header("authorization"), Some(&*format!("Bearer {TOKEN}")));
    let authority = std::fs::read_to_string(home.file("sandbox-ca.pem")).unwrap();
    home.sh(&format!("curl -sSf --cacert <(echo '{authority}') --capath /none https://{HOST}/"))
        .ok();
    home.ok("codex connect --refresh");
    String::from_utf8_lossy(&origin.last().body).has("stored-refresh-token");

    let read = |name| std::fs::read(home.file(name)).unwrap();
    let gateway = home.address("gateway");
    machine.home().feed(&format!("join - --peer {gateway}"), read("invite")).ok();
    machine
        .home()
        .feed(&format!("team recover --peer {gateway} --name dan"), home.recovery_key())
        .ok();
}

/// Runs a command under the host name `laptop`, which becomes the device's name in the fixture.
fn on_a_laptop(home: &Home, line: &str) {
    let mut command = home.program("unshare");
    command.args(["--uts", "sh", "-c", r#"hostname laptop && exec "$@""#, "sh"]);
    command.arg(env!("CARGO_BIN_EXE_umbra")).args(line.split_whitespace());
    Running::start(&mut command).finish(b"").ok();
}

#[test]
#[ignore = "it makes a fixture, which is done once for each version"]
fn store_a_team() {
    let victim = Arc::new(AtomicI32::new(0));
    let gateway = victim.clone();
    let origin = Origin::answering(true, move |_| {
        if let Some(pid) = Pid::from_raw(gateway.load(Ordering::SeqCst)) {
            kill_process(pid, Signal::KILL).unwrap();
        }
        Response::new(whole(""))
    });
    let home = Home::new();
    let bob = Home::new();
    on_a_laptop(&home, "up --name alice");
    home.ok("team set retention 36500d");
    home.attach("work", &[ALLOW, INJECT].concat());
    home.attach("way", &origin.listed_as(HOST));
    home.feed(&format!("secret set token --host {HOST} --wait"), TOKEN).ok();
    home.feed(
        "codex connect",
        r#"{"tokens": {"access_token": "a", "refresh_token": "stored-refresh-token"}}"#,
    )
    .ok();
    home.ok("provider configure qemu accelerator=software");
    let team = home.json("status")["team_id"].as_str().unwrap().parse().unwrap();
    let collateral = Emulator::collateral(&team, &Edition { evaluation: 2, ..Edition::default() });
    home.feed("collateral import -", collateral).ok();
    on_a_laptop(&bob, &format!("join {}", home.ok("invite bob")));
    bob.ok("profile allow work proposed.test");
    home.write("invite", home.ok("invite carol --expires 36500d"));

    home.write("sandbox-ca.pem", home.sh("cat /run/umbra/ca.crt").ok());
    home.curl(&format!("http://{HOST}/allowed"));
    home.curl("http://elsewhere.test/blocked");
    for format in ["csv", "ndjson"] {
        home.write(
            &format!("export.{format}"),
            home.ok(&format!("audit export --format {format}")),
        );
    }
    home.ok("sync --export records");
    // The gateway is killed when this request reaches the origin, before it has signed the decision.
    victim.store(home.pid("gateway"), Ordering::SeqCst);
    home.sh(&format!("curl http://{HOST}/in-the-journal"));
    home.ok("profile delete way --yes");
    home.ok("down");
    home.ok("--offline profile allow work queued.test");
    assert_eq!(column(&home.json("--offline device list"), "name"), ["laptop"; 2]);
    let unsigned = home.files_with("/in-the-journal");
    assert!(
        !unsigned.is_empty()
            && unsigned.iter().all(|it| it.to_string_lossy().contains(".journal."))
    );

    let file = File::create_new(fixture("team.tar.zst")).unwrap();
    let mut archive = tar::Builder::new(zstd::Encoder::new(file, 19).unwrap().auto_finish());
    archive.sparse(false);
    let root = home.file("");
    let local = home.files_with("umbra test, ");
    let mut paths = files_in(&root);
    paths.sort();
    for path in paths {
        let name = path.strip_prefix(&root).unwrap();
        if !name.iter().any(|part| {
            ["sandbox", "node.log", "profile.toml"].map(Into::into).contains(&part.to_owned())
        }) {
            assert!(!local.contains(&path), "{name:?} tells of this machine");
            archive.append_path_with_name(&path, name).unwrap();
        }
    }
}
