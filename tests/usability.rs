//! Help, defaults, completions, colour and metrics.

use crate::harness::terminal::Terminal;
use crate::harness::*;

#[test]
fn help_and_manual_pages_have_examples_and_a_typo_is_offered_the_nearest_command() {
    let home = Home::new();
    home.ok("profile suggest --help").has("Examples:\n  umbra profile suggest");
    home.run("profile sugest").fails(4, "suggest");
    home.ok("man pages");
    let page = std::fs::read_to_string(home.file("pages/umbra-team-set-oidc-allow.1")).unwrap();
    page.has(".SH SYNOPSIS").has("group:contractors");
}

#[test]
fn a_shell_completes_the_names_of_cvms_and_profiles() {
    let home = Home::founded();
    home.ok("profile create packages");
    let terminal = Terminal::open(&home, 100, 30);
    terminal
        .enter("bash --norc")
        .enter("source <(umbra completions bash); echo $((6 * 7))")
        .shows("42");
    terminal.paste("umbra cvm attach gat");
    terminal.press("Tab").shows("attach gateway ").paste("--profile pac");
    terminal.press("Tab").shows("attach gateway --profile packages");
    home.ok("completions zsh").has("compdef");
}

#[test]
fn tables_fit_the_terminal_and_colour_obeys_no_color() {
    let home = Home::founded();
    let recorded = |settings: &str| {
        let line = format!(
            "stty cols 50 rows 20; TERM=xterm {settings} '{}' doctor --offline; {settings} '{0}' sync --import x",
            env!("CARGO_BIN_EXE_umbra")
        );
        let mut script = home.program("script");
        script.args(["-qc", &line, "/dev/null"]).env_remove("NO_COLOR").env("TERM", "xterm");
        Running::start(&mut script).finish(b"").stdout
    };
    recorded("").has("mok").has("merror:");
    let plain = recorded("NO_COLOR=1");
    plain.has("error:").lacks("\x1b");
    assert!(
        plain.lines().take_while(|it| !it.contains("error:")).all(|it| it.trim_end().len() <= 50),
        "{plain}"
    );
    home.run("doctor --offline").stdout.has("clock").lacks("\x1b");
}

#[test]
fn defaults_stand_in_for_flags() {
    Home::new().ok("config").has("UMBRA_HOME");
    let home = Home::up();
    home.ok("profile create work");
    home.run("config set profiles wrok").fails(1, "the nearest is work");
    home.ok("config set profiles Work");
    home.ok("cvm launch review");
    assert_eq!(home.cvm("review")["profiles"][0], "work");
    home.run("ssh -- hostname").fails(255, "umbra config set cvm");
    home.ok("config set cvm review");
    assert_eq!(
        [home.ok("ssh -- hostname"), home.ok("ssh --cvm dev -- hostname")],
        ["review\n", "dev\n"]
    );
    assert!(home.json("config unset cvm")["cvm"].is_null());
}

#[test]
fn metrics_count_what_a_gateway_has_done_and_a_developer_sees_only_their_own() {
    let origin = origin::Origin::start();
    let home = Home::reaching(&origin, ALLOW);
    home.curl(&format!("https://{HOST}/ https://{HOST}/ https://other.test/"));
    let labels = r#"{cvm="gateway",owner="alice",role="gateway"}"#;
    home.ok("metrics")
        .has(&format!(
            "# TYPE umbra_requests_allowed_total counter\numbra_requests_allowed_total{labels} 2\n"
        ))
        .has(&format!("umbra_requests_blocked_total{labels} 1\n"))
        .has(&format!("umbra_received_bytes_total{labels} 12\n"))
        .has(r#"umbra_gateways{cvm="dev",owner="alice",role="dev"} 1"#);
    home.invite("bob").run("metrics --cvm gateway").fails(2, "their own");
    home.kill("dev");
    let auditor = home.invite("ann --role auditor");
    auditor.ok("metrics").has(&format!("umbra_up{labels} 1")).has(r#"role="dev"} 0"#);
}
