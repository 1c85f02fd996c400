//! `push_branches`, with the real git against real servers, and the receipts for what was pushed.

use std::process::{Command, Stdio};

use data_encoding::BASE64;
use serde_json::{Value, json};

use crate::harness::network::in_private_network;
use crate::harness::origin::Origin;
use crate::harness::servers::git_server;
use crate::harness::*;

const OWN_BRANCHES: &str = r#"allowed_destinations = [{ id = "git", host = "api.example.test", push_branches = ["umbra/{member}/*"] }]"#;
const INJECT_BASIC: &str = r#"
secret_injections = [
  { match = { host = "api.example.test" }, header = "authorization", value_template = "git:${secret}", encoding = "basic", value_from = { user_secret = "token" } },
]"#;

pub(crate) fn home_with_git_server() -> (Home, Origin) {
    let origin = git_server(&["shop.git", "sha256.git"], &format!("git:{TOKEN}"));
    let home = Home::reaching(&origin, &[OWN_BRANCHES, INJECT_BASIC].concat());
    home.set_token(&origin, TOKEN);
    (home, origin)
}

fn push_in_each_form(home: &Home, server: &str, forms: &str) {
    let script = format!("ssh -- bash -eu /dev/stdin {server} {forms}");
    home.feed(&script, include_str!("scripts/pushes.sh")).ok().has("every form is done");
}

#[test]
fn each_form_of_push_reaches_only_the_sandboxs_own_branches_at_git_http_backend() {
    let (home, origin) = home_with_git_server();
    home.ok("profile create everything --template internet");
    home.ok("cvm attach dev --profile everything --wait");
    push_in_each_form(
        &home,
        "https://api.example.test",
        "small large atomic options shallow forced version_0 sha256 signed",
    );
    let pushes = origin.seen().into_iter().filter(|seen| seen.line.ends_with("/git-receive-pack"));
    for push in pushes {
        String::from_utf8_lossy(&push.body).lacks("refs/heads/main").lacks("refs/tags");
    }
    let log = home.json("traffic-logs --limit 1000");
    let pushed = |name: &str| {
        log.as_array().unwrap().iter().rfind(|it| it["refs"][0]["ref"] == name).unwrap()
    };
    let forced = &pushed("refs/heads/umbra/alice/forced")["refs"][0];
    assert!(forced["old"] != forced["new"] && forced["old"] != "0".repeat(40), "{forced}");
    assert_eq!(pushed("refs/heads/main")["reason"], "action_not_allowed");
}

#[test]
fn each_form_of_push_reaches_only_the_sandboxs_own_branches_at_gitea() {
    let Some(program) = tools::from_conda_forge("gitea") else { return };
    in_private_network(|| {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        // Gitea refuses to run as root, and runs its own file from its hooks.
        std::fs::copy(&program, root.join("gitea")).unwrap();
        let settings = "RUN_USER = nobody\n[server]\nHTTP_ADDR = 127.0.0.1\nDISABLE_SSH = true\nOFFLINE_MODE = true
[database]\nDB_TYPE = sqlite3\n[security]\nINSTALL_LOCK = true\nPASSWORD_HASH_ALGO = pbkdf2_v1
[repository]\nENABLE_PUSH_CREATE_USER = true\n[cron]\nENABLED = false\n";
        std::fs::write(root.join("app.ini"), settings).unwrap();
        for path in [root, &root.join("app.ini")] {
            std::os::unix::fs::chown(path, Some(65534), Some(65534)).unwrap();
        }
        let gitea = |arguments: &str| {
            let mut command = Command::new("setpriv");
            command.args(
                "--reuid=65534 --regid=65534 --clear-groups ./gitea --config app.ini --work-path"
                    .split(' '),
            );
            command
                .arg(root)
                .args(arguments.split(' '))
                .current_dir(root)
                .env("HOME", root)
                .env("USER", "nobody");
            Running::start(
                command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()),
            )
        };
        gitea("migrate").finish(b"").ok();
        gitea("admin user create --username alice --password made-up-password --email a@example.test --must-change-password=false").finish(b"").ok();
        let _server = gitea("web");
        eventually("Gitea listens", || std::net::TcpStream::connect("127.0.0.1:3000").is_ok());

        let home = Home::up();
        let address =
            r#"private_hosts = [{ host = "api.example.test", address = "127.0.0.1:3000" }]"#;
        home.attach(
            "work",
            &format!("{}\n{address}", OWN_BRANCHES.replace("host", r#"scheme = "http", host"#)),
        );
        let server = "http://alice:made-up-password@api.example.test/alice";
        push_in_each_form(&home, server, "small large atomic options shallow forced version_0");
    });
}

#[test]
fn a_receipt_verifies_with_no_home_shows_no_other_traffic_and_fails_if_any_part_is_changed() {
    let (home, _origin) = home_with_git_server();
    let bob = home.invite("bob");
    let push = "git init -q shop && cd shop && git -c user.name=a -c user.email=a@example.test commit -q --allow-empty -m a
        curl -s https://api.example.test/repos/private-page https://refused.test/ >/dev/null
        git push -q https://api.example.test/shop.git HEAD:refs/heads/umbra/alice/fix && git rev-parse HEAD";
    let commit = home.sh(push).ok().trim().to_owned();
    // The receipt tells of the time of the push, whatever has changed since.
    home.ok("profile create later --template internet");
    home.ok("cvm attach dev --profile later --wait");
    home.curl("http://api.example.test:81/");
    home.ok("cvm terminate dev --yes");
    let receipt = home.run(&format!("audit receipt {}", &commit[..7])).warns("no hardware proof");
    bob.run(&format!("audit receipt {commit}")).fails(1, "has no push");
    home.ok(&format!("audit receipt {commit} --ref umbra/alice/fix"));
    home.run(&format!("audit receipt {commit} --ref umbra/alice/other")).fails(1, "has no push");
    home.run("audit receipt 1234567").fails(1, "has no push");

    let stranger = Home::new();
    let team = home.client().team().id;
    let verify = |text: &str, team| {
        stranger.write("receipt.json", text);
        stranger.run(&format!("--json audit verify receipt.json --team-id {team}"))
    };
    let facts: Value = serde_json::from_str(&verify(&receipt, team).ok()).unwrap();
    let fields = ["commit", "ref", "member", "hosts", "secrets", "hardware_proof"]
        .map(|it| facts[it].clone());
    assert_eq!(
        json!(fields),
        json!([commit, "refs/heads/umbra/alice/fix", "alice", [HOST], ["token"], false])
    );
    facts["policy"].to_string().has("pushing only to umbra/{member}/*").lacks("later");
    assert!(!stranger.path().exists());
    let envelope: Value = serde_json::from_str(&receipt).unwrap();
    verify(&format!("\u{feff}{envelope:#}").replace('\n', "\r\n"), team).ok();
    home.write("receipt.json", &receipt);
    home.ok("audit verify receipt.json").has("emulated: no hardware proof").has("does not show");

    let decode = |text: &Value| BASE64.decode(text.as_str().unwrap().as_bytes()).unwrap();
    let statement: Value = serde_json::from_slice(&decode(&envelope["payload"])).unwrap();
    let predicate = &statement["predicate"];
    let all =
        [decode(&envelope["payload"]), decode(&predicate["entry"]), decode(&predicate["records"])]
            .concat();
    String::from_utf8_lossy(&all)
        .lacks("private-page")
        .lacks("refused.test")
        .lacks("info/refs")
        .lacks(TOKEN);

    verify(&receipt, umbra_ledger::TeamId([1; 32])).fails(1, "another team");
    let with_payload = |statement: &Value| {
        let mut changed = envelope.clone();
        changed["payload"] = BASE64.encode(statement.to_string().as_bytes()).into();
        changed
    };
    for field in predicate.as_object().unwrap().keys() {
        let mut changed = statement.clone();
        changed["predicate"][field] = "changed".into();
        verify(&with_payload(&changed).to_string(), team).fails(1, "it is altered");
    }

    // Signing a changed statement again takes a gateway's key, and even that cannot change what the
    // entry and the records prove.
    let resign = |statement: &Value, key: &umbra_ledger::SigningKey| {
        let payload = statement.to_string();
        let signed = format!("28 application/vnd.in-toto+json {} {payload}", payload.len());
        let signature = key.sign(umbra_ledger::Domain::Dsse, signed.as_bytes());
        let mut changed = with_payload(statement);
        changed["signatures"] =
            json!([{"keyid": key.public(), "sig": BASE64.encode(&signature.0)}]);
        changed.to_string()
    };
    let impostor = umbra_ledger::SigningKey::generate();
    let mut forged = statement.clone();
    forged["predicate"]["issuer"]["key"] = json!(impostor.public());
    verify(&resign(&forged, &impostor), team).fails(1, "do not show that its issuer belongs");
    let keys = files_in(&home.path())
        .into_iter()
        .filter(|path| path.extension().is_some_and(|it| it == "key"));
    let mut keys = keys
        .map(|path| umbra_ledger::SigningKey::from_seed(&umbra_store::files::seed(&path).unwrap()));
    let gateway = keys.find(|key| json!(key.public()) == predicate["issuer"]["key"]).unwrap();
    verify(&resign(&statement, &gateway), team).ok();
    for (pointer, value) in [
        ("/subject/0/digest/gitCommit", json!("1".repeat(40))),
        ("/predicate/update/old", json!("1".repeat(40))),
        ("/predicate/repository", json!("https://other.test/shop.git")),
        ("/predicate/hardware_proof", json!(true)),
        ("/predicate/cvm/image", json!("other")),
        ("/predicate/cvm/quote", predicate["gateway"]["quote"].clone()),
    ] {
        let mut changed = statement.clone();
        *changed.pointer_mut(pointer).unwrap() = value;
        verify(&resign(&changed, &gateway), team).fails(1, "does not verify");
    }
}
