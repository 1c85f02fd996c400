//! The audit log: what it records, who may read it, and how tampering is detected.

use std::path::{Path, PathBuf};

use redb::{Database, ReadableTable, TableDefinition};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use umbra_ledger::SigningKey;
use umbra_ledger::audit::{Chain, ChainTip, Entry, Outcome, Segment};
use umbra_store::AuditLog;

use crate::harness::origin::Origin;
use crate::harness::*;

const URL: &str = "https://api.example.test/";

/// The `audit.redb` of one of this home's running nodes.
pub(crate) fn store_of(home: &Home, cvm: &str) -> PathBuf {
    let open = std::fs::read_dir(format!("/proc/{}/fd", home.pid(cvm))).unwrap();
    open.filter_map(|it| it.ok()?.path().read_link().ok())
        .find(|it| it.ends_with("audit.redb"))
        .unwrap()
}

/// Makes `count` requests, and waits until the dev node has its own copy of them.
pub(crate) fn request(home: &Home, count: usize) {
    (0..count).for_each(|_| drop(home.curl(URL)));
    let all = home.json("traffic-logs");
    eventually("the dev node has them too", || {
        home.kill("gateway");
        let copy = home.json("traffic-logs");
        home.ok("cvm start gateway");
        copy == all
    });
}

#[test]
fn events_tell_of_admissions_refusals_sessions_and_secrets_to_those_who_may_know() {
    let origin = Origin::start();
    let alice = Home::reaching(&origin, &[ALLOW, INJECT].concat());
    alice.set_token(&origin, TOKEN);
    let bob = alice.invite("bob");
    let auditor = alice.invite("ada --role auditor");
    let mut follower = auditor.spawn("audit events --follow --json --limit 1");
    follower.expect("\n");
    alice.curl(URL).has(" 200 ");
    follower.expect("secret.use");
    alice.ok("profile create late");
    follower.expect("create profile late");

    let rogue = Home::new();
    let node =
        rogue.node(alice.ok("cvm launch edge --provider manual"), "--emulate-image tampered");
    let events =
        |home: &Home, filter: &str| home.ok(&format!("audit events --limit 1000 {filter}"));
    eventually("the refusal is logged", || {
        events(&auditor, "--action peer.refuse").contains("not running the trusted image")
    });
    events(&auditor, "--action peer.admit")
        .has("bob")
        .has("as a device")
        .has("as a node")
        .lacks("stranger");
    eventually("the dev node's events have spread", || {
        events(&auditor, "--action session").contains("session.close")
    });
    events(&auditor, "--action SESSION --actor Alice")
        .has("session.open")
        .has("session.close")
        .lacks("secret");
    events(&alice, "--action secret.use").has("token: in dev").lacks(TOKEN);
    events(&bob, "")
        .has("create profile late")
        .has("peer.admit")
        .lacks("session.open")
        .lacks("secret.use");
    assert_eq!(alice.json("audit events --limit 3").as_array().unwrap().len(), 3);
    drop(node);
    let team = alice.client().team();
    let store = files_in(&rogue.path()).into_iter().find(|it| it.ends_with("audit.redb")).unwrap();
    let held = AuditLog::open(
        store.parent().unwrap(),
        team.id,
        SigningKey::generate(),
        umbra_store::Clock::system(),
    )
    .unwrap()
    .chains(Default::default())
    .unwrap();
    assert!(
        held.chains.iter().all(|(chain, _)| team.cvm_with(&chain.node).is_none()),
        "the refused node got entries"
    );

    auditor.ok("audit export").has(&format!("GET https://{HOST}:443/"));
    auditor.ok("audit export --no-traffic").has("secret.use").lacks("request.allow");
    bob.ok("audit export").lacks("request.allow").lacks("session.open");
    bob.run("traffic-logs --cvm alice/dev").fails(2, "own CVMs");
}

#[test]
fn a_node_that_ends_in_good_order_leaves_its_events_and_verify_tells_of_one_that_does_not() {
    let home = Home::up();
    (0..3).for_each(|_| drop(home.ok("run -- true")));
    // A session that is open when its CVM is terminated is closed in the log too.
    let mut open = home.spawn("ssh -- sh -c 'echo in; sleep 600'");
    open.expect("in\n");
    home.ok("cvm terminate dev --yes");
    let count = |action: &str| {
        column(&home.json(&format!("audit events --action {action}")), "actor").len()
    };
    assert_eq!(["session.open", "session.close", "node.stop"].map(count), [4; 3]);
    assert_eq!(home.json("audit verify")["unfinished"], serde_json::json!([]));

    home.ok("cvm launch lost");
    home.kill("lost");
    home.ok("cvm terminate lost --yes");
    home.run("audit verify").warns("did not end in good order");
    let unfinished = home.json("audit verify")["unfinished"].take();
    assert_eq!(unfinished.as_array().unwrap().len(), 1);
    unfinished.to_string().has("lost");

    // The only copy is wiped, so nothing is left to compare with.
    let store = store_of(&home, "gateway");
    home.ok("down");
    std::fs::remove_file(store).unwrap();
    home.ok("cvm start gateway");
    eventually("verify tells of it", || {
        home.run("audit verify").stderr.contains("log was missing")
    });
}

#[test]
fn a_follower_sees_each_request_once_though_gateways_come_and_go() {
    let home = Home::up();
    home.ok("cvm launch second --role gateway");
    home.curl(&format!("{URL}before"));
    let mut follower = home.spawn("traffic-logs --follow --json");
    let mut lines = follower.expect("/before");
    for lost in ["gateway", "second"] {
        home.kill(lost);
        eventually("there is a gateway", || {
            home.curl(&format!("{URL}without-{lost}")).contains(" 403 ")
        });
        lines += &follower.expect(&format!("/without-{lost}"));
        home.ok(&format!("cvm start {lost}"));
    }
    home.ok("cvm launch third --role gateway");
    home.ok("cvm terminate gateway --yes");
    home.ok("cvm terminate second --yes");
    eventually("there is a gateway", || home.curl(&format!("{URL}after")).contains(" 403 "));
    lines += &follower.expect("/after");
    assert_eq!(lines.lines().count(), 4, "{lines}");
}

/// Lets `change` edit or remove the traffic segments of a stopped node, which it gets in order of
/// arrival.
fn tamper(store: &Path, change: impl FnOnce(&mut Vec<Option<Vec<u8>>>)) {
    let transaction = Database::open(store).unwrap().begin_write().unwrap();
    let mut table =
        transaction.open_table(TableDefinition::<u64, &[u8]>::new("segments/1")).unwrap();
    let has_request = |stored: &[u8]| {
        let packed = memchr::memmem::find(stored, &[0x28, 0xb5, 0x2f, 0xfd]).unwrap();
        memchr::memmem::find(&zstd::decode_all(&stored[packed..]).unwrap(), HOST.as_bytes())
            .is_some()
    };
    let all = table
        .iter()
        .unwrap()
        .map(|it| it.map(|(row, stored)| (row.value(), stored.value().to_vec())).unwrap());
    let (rows, mut segments): (Vec<u64>, Vec<_>) =
        all.filter(|(_, it)| has_request(it)).map(|(row, it)| (row, Some(it))).unzip();
    change(&mut segments);
    for (row, segment) in rows.into_iter().zip(segments) {
        match segment {
            Some(segment) => drop(table.insert(row, segment.as_slice()).unwrap()),
            None => drop(table.remove(row).unwrap()),
        }
    }
    drop(table);
    transaction.commit().unwrap();
}

#[test]
fn verify_names_the_place_of_an_altered_removed_reordered_or_cut_off_entry() {
    let home = Home::up();
    for _ in 0..3 {
        // A query makes the gateway sign its pending entries, so each request gets its own segment.
        home.curl(URL);
        home.last_request();
    }
    // Both stores are restored. Otherwise the dev node would hold chains that the gateway has lost.
    let stores = [store_of(&home, "gateway"), store_of(&home, "dev")];
    home.ok("down");
    let whole = stores.each_ref().map(|store| std::fs::read(store).unwrap());
    type Change = fn(&mut Vec<Option<Vec<u8>>>);
    let changes: [(Change, &str); 4] = [
        (|it| *it[1].as_mut().unwrap().last_mut().unwrap() ^= 1, "is altered in entries 1 to 1"),
        (|it| it[1] = None, "has a gap: entries 1 to 1"),
        (|it| it.swap(0, 1), "has a gap: entries 0 to 0 are missing or moved"),
        (|it| it[2] = None, "is truncated: it lacks entries 2 to 2"),
    ];
    for (change, message) in changes {
        tamper(&stores[0], change);
        home.ok("up");
        home.run("audit verify")
            .fails(1, "on gateway, chain ")
            .fails(1, &format!("(traffic of alice/dev at gateway) {message}"));
        home.ok("down");
        stores.iter().zip(&whole).for_each(|(store, it)| std::fs::write(store, it).unwrap());
    }
    home.ok("up");
    home.ok("audit verify");
}

#[test]
fn a_gateway_that_has_lost_its_log_gets_it_back_and_one_that_forks_its_chain_is_found() {
    let home = Home::up();
    request(&home, 2);
    let all = home.json("traffic-logs");
    let stores = [store_of(&home, "gateway"), store_of(&home, "dev")];
    home.ok("cvm stop gateway");
    std::fs::remove_file(&stores[0]).unwrap();
    home.ok("cvm start gateway");
    eventually("it has been restored", || {
        home.run("audit verify").stderr.contains("truncated at entry 0")
    });
    eventually("every copy is whole", || home.run("audit verify").code == Some(0));
    assert_eq!(home.json("traffic-logs"), all);

    home.ok("down");
    let team = home.client().team();
    let key = SigningKey::from_seed(
        &umbra_store::files::seed(&stores[0].with_file_name("node.key")).unwrap(),
    );
    for (store, of) in stores.iter().zip(0..) {
        let chain = Chain { node: key.public(), boot: 7, subject: None, salvage: None };
        let entry = Entry::Outcome(Outcome { of, ..Outcome::default() });
        let segment = Segment::sign(&key, &team.id, chain, ChainTip::default(), now(), &[entry]);
        let log = AuditLog::open(
            store.parent().unwrap(),
            team.id,
            key.clone(),
            umbra_store::Clock::system(),
        )
        .unwrap();
        assert_eq!(log.ingest(&team, &[segment]).unwrap().new.len(), 1);
    }
    home.ok("up");
    home.run("audit verify").fails(1, "(events at gateway) forks at entry 0");
    home.write("export", home.run("audit export").fails(1, "forks").stdout);
    home.run("audit verify export").fails(1, "forks at entry 0");
}

#[test]
fn a_gateway_whose_disk_is_put_back_to_the_middle_of_its_work_heals_and_shows_each_request_once() {
    let origin = Origin::start();
    let home = Home::reaching(&origin, ALLOW);
    let folder = store_of(&home, "gateway").with_file_name("");
    let gateway = Pid::from_raw(home.pid("gateway")).unwrap();
    let client = home.spawn(&format!("ssh -- curl -fsS '{URL}[1-600]'"));
    eventually("requests are flowing", || origin.seen().len() > 100);
    kill_process(gateway, Signal::STOP).unwrap();
    let files = ["audit.redb", "audit-1.journal.a", "audit-1.journal.b"]
        .map(|it| (folder.join(it), std::fs::read(folder.join(it)).unwrap()));
    kill_process(gateway, Signal::CONT).unwrap();
    client.finish(b"").ok();
    request(&home, 1);
    let all = home.json("traffic-logs --limit 1000");
    assert_eq!(all.as_array().unwrap().len(), 601);

    home.ok("cvm stop gateway");
    files.iter().for_each(|(path, bytes)| std::fs::write(path, bytes).unwrap());
    home.ok("cvm start gateway");
    eventually("it has it all back", || home.json("traffic-logs --limit 1000") == all);
    eventually("every copy is whole", || home.run("audit verify").code == Some(0));
    home.ok("audit events --limit 1000").lacks("audit.refuse");
}

#[test]
fn an_export_is_safe_in_a_spreadsheet_and_verifies_offline_unless_it_is_changed() {
    let home = Home::up();
    home.sh(&format!(
        "curl -s {URL}first {URL}second '{URL}a;=cmd' >/dev/null; curl -sX +SUM {URL} >/dev/null"
    ))
    .ok();
    home.curl(&format!("{URL}last"));
    let [csv, ndjson] =
        ["csv", "ndjson"].map(|format| home.ok(&format!("audit export --format {format}")));
    home.ok("down");
    assert!(csv.starts_with("time,actor,action,target,"));
    csv.has(",'+SUM https://").has("/a;'=cmd");
    ndjson.has("\"+SUM https://");
    for line in ndjson.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        assert!(["time", "actor", "action", "target"].iter().all(|field| line[field].is_string()));
    }

    let stranger = Home::new();
    stranger.ok("init other --attestation emulated");
    let verify = |home: &Home, text: &str| {
        home.write("export", text);
        home.run("--offline audit verify export")
    };
    for export in [csv, ndjson] {
        verify(&home, &export).ok().has("exported by alice");
        verify(&home, &format!("\u{feff}{}", export.replace('\n', "\r\n"))).ok();
        verify(&stranger, &export).fails(1, "not in this device's ledger");
        let at = |text: &str| export.lines().position(|line| line.contains(text)).unwrap();
        let changed = |change: &dyn Fn(&mut Vec<&str>)| {
            let mut lines = export.lines().collect();
            change(&mut lines);
            verify(&home, &lines.join("\n"))
        };
        verify(&home, &export.replace("/second", "/other"))
            .fails(1, &format!("line {}: it is altered", at("/second") + 1));
        changed(&|lines| lines.retain(|line| !line.contains("/second")))
            .fails(1, "(traffic of alice/dev at gateway)");
        changed(&|lines| lines.swap(at("/first"), at("/last")))
            .fails(1, "(traffic of alice/dev at gateway)");
        changed(&|lines| lines.retain(|line| !line.contains("request.block")))
            .fails(1, "added, moved or removed");
        changed(&|lines| lines.truncate(at("/last"))).fails(1, "truncated");
    }
}

#[test]
fn a_shorter_retention_drops_only_later_entries_and_leaves_a_checkpoint_that_verifies() {
    let home = Home::up();
    home.curl(&format!("{URL}before"));
    home.ok("team set retention 1s --wait");
    home.curl(&format!("{URL}brief"));
    eventually("every node has dropped it", || {
        column(&home.json("traffic-logs"), "path") == ["/before"]
            && !home.ok("audit export").contains("/brief")
    });
    home.ok("team set retention 90d --wait");
    home.curl(&format!("{URL}after"));
    assert_eq!(column(&home.json("traffic-logs"), "path"), ["/before", "/after"]);
    home.ok("audit verify");
    home.write("export", home.ok("audit export").has("audit.checkpoint").has("/before"));
    home.ok("audit verify export");
}
