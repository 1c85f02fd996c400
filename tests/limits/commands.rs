//! Limits on what commands read from files, flags and services.

use super::*;

#[test]
fn each_file_and_value_that_a_command_reads_is_taken_up_to_its_limit() {
    let home = Home::founded();
    let file = |limit: usize, message, line: &str, text: &str| {
        holds(&[limit, limit + 1, 1 << 36], message, |size| {
            home.pad("input", text, size);
            home.capped(line, "token")
        });
    };
    let team = home.json("status")["team_id"].as_str().unwrap().parse().unwrap();
    let ca = Origin::start().ca.clone();
    let roles = json!({"dev": [{"rtmr1": "1".repeat(96), "rtmr2": "2".repeat(96)}]});
    let built = json!({"version": 1, "image": "built", "expected": {"firmware": "f".repeat(96), "roles": roles}});
    let digest = data_encoding::HEXLOWER.encode(&Sha256::digest(built.to_string()));
    let provenance =
        json!({"subject": [{"name": "measurements.json", "digest": {"sha256": digest}}]});
    home.write("measurements.json", built.to_string());
    std::os::unix::fs::symlink("input", home.file("provenance.intoto.json")).unwrap();
    let boot = Value::from_iter(["mrtd", "rtmr0", "rtmr1", "rtmr2"].map(|it| (it, "1".repeat(96))));
    let measured =
        json!({"version": 1, "image": "own", "measurements": {"registers": {"dev": [boot]}}});

    file(
        2 * MIB,
        "2.00 MiB",
        "collateral import input",
        &Emulator::collateral(&team, &Edition::default()),
    );
    file(256 * KIB, "256.00 KiB", "image trust input", &measured.to_string());
    file(4 * MIB, "4 MiB", "image trust measurements.json", &provenance.to_string());
    file(64 * KIB, " KiB", "secret set a --host a.test --ca input", &ca);
    holds(&around(16 * KIB, 1000), " KiB", |size| {
        home.capped("secret set a --host a.test", x(size))
    });
    holds(&around(64 * KIB, 100), "64.00 KiB", |size| {
        home.capped("provider configure gcp project=a zone=a token-command=-", x(size))
    });
    let ticket = home.ok("invite bob");
    holds(&around(128 * KIB, 100), "128.00 KiB", |size| {
        Home::new().capped("join -", [ticket.clone(), " ".repeat(size - ticket.len())].concat())
    });
    holds(&around(63, 50), "up to 63", |length| {
        home.capped(&format!("profile create {}", x(length)), "")
    });
    holds(&around(36_500, 1000), "100 years", |days| {
        home.capped(&format!("team set retention {days}d"), "")
    });
    holds(&around(100_000, 1000), "100000", |rows| {
        home.capped(&format!("traffic-logs --limit {rows}"), "")
    });
    holds(&around(4096, 1000), "4096", |count| {
        home.capped(&format!("cvm launch many --provider manual --cpus {count}"), "")
    });
    holds(&[64, 60, 0], "64M or more", |size| {
        home.capped(&format!("cvm launch small --provider manual --memory {size}M"), "")
    });

    let service = Origin::answering(false, |_| Response::new(whole(vec![0; 64 * MIB])));
    home.ok(&format!("team set pccs http://{}", service.address));
    home.pad("huge", "", 1 << 36);
    for (line, message) in [
        ("sync --import huge", "1.00 GiB"),
        ("profile check --policy-file /dev/null --body huge GET https://a.test/", "256.00 MiB"),
        ("image build cvm --lock /dev/zero", "4.00 MiB"),
        ("attest verify /dev/zero --collateral /dev/zero", "1.00 MiB"),
        ("audit verify /dev/zero", "32 MiB"),
        ("collateral refresh", "1024 KiB"),
    ] {
        home.capped(line, "").unwrap_err().has(message);
    }
    home.nodes_kept_within_the_cap();
}

#[test]
fn a_chatgpt_login_is_renewed_by_an_answer_of_up_to_the_limit() {
    let size = Arc::new(AtomicUsize::new(0));
    let tokens = r#"{"access_token": "a", "refresh_token": "r"}"#;
    let wanted = size.clone();
    let issuer = Origin::answering(false, move |_| {
        let padding = " ".repeat(wanted.load(Ordering::Relaxed) - tokens.len());
        Response::new(whole([tokens, &padding].concat()))
    });
    let home = Home::founded()
        .with("CODEX_REFRESH_TOKEN_URL_OVERRIDE", format!("http://{}/", issuer.address));
    home.feed("codex connect", format!(r#"{{"tokens": {tokens}}}"#)).ok();
    holds(&around(128 * KIB, 50), "128 KiB", |bytes| {
        size.store(bytes, Ordering::Relaxed);
        home.capped("codex connect --refresh", "")
    });
}

#[test]
fn a_package_index_is_followed_up_to_each_limit() {
    // The request's path gives the number of redirects that remain, and the page's length.
    let index = Origin::answering(false, |seen| {
        let numbers = Vec::from_iter(seen.line.split('/').filter_map(|it| it.parse().ok()));
        let page = r#"{"versions": {"1.0.0": {"dist": {"tarball": "file"}}}}"#;
        match numbers[..] {
            [0, length] => Response::new(whole([page, &" ".repeat(length - page.len())].concat())),
            [hops, length] => {
                let next = format!("/{}/{length}/ms", hops - 1);
                Response::builder().status(302).header("location", next).body(whole("")).unwrap()
            }
            _ => panic!("{}", seen.line),
        }
    });
    let learn = |hops, length| {
        let registry = format!("http://{}/{hops}/{length}/", index.address);
        let home = Home::new().with("NPM_CONFIG_REGISTRY", registry);
        home.ok("init acme --attestation emulated");
        let warnings = home.run("profile create npm --template npm").fails(0, "+ allow").stderr;
        if warnings.contains("cannot learn") { Err(warnings) } else { Ok(()) }
    };
    holds(&around(5, 1000), "more than 5 times", |hops| learn(hops, KIB));
    holds(&around(8 * MIB, 16), "8 MiB", |length| learn(0, length));
}
