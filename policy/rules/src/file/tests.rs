use super::*;

const TOML: &str = r#"
sandbox_env = { GH_TOKEN = "umbra-proxy-injected" }

[[allowed_destinations]]
id = "github-read"
host = "api.github.com"
methods = ["GET", "HEAD"]
paths = ["/repos"]

[[blocked_destinations]]
host = "*.github.io"

[[secret_injections]]
id = "github-token"
match = { host = "api.github.com" }
header = "authorization"
value_template = "Bearer ${secret}"
value_from = { user_secret = "github" }
"#;

fn items(text: impl AsRef<[u8]>) -> BTreeMap<Key, Item> {
    ProfileFile::parse(text.as_ref()).unwrap().items
}

fn error(text: impl AsRef<[u8]>) -> String {
    ProfileFile::parse(text.as_ref()).unwrap_err().to_string()
}

fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(unit).collect()
}

#[test]
fn a_profile_survives_the_trip_through_json_and_toml() {
    let profile: Profile = items(TOML).into_values().collect();
    assert_eq!(items(serde_json::to_string(&profile).unwrap()), items(TOML));
    assert_eq!(items(toml::to_string(&profile).unwrap()), items(TOML));
    assert_eq!(items(TOML).len(), 4);
}

#[test]
fn encoding_case_and_spacing_make_no_difference() {
    let sloppy = TOML
        .replace("host = \"api.github.com\"", "Host = \" API.GitHub.com. \"")
        .replace("[\"GET\", \"HEAD\"]", "[\"head\", \" get\"]")
        .replace("\"authorization\"", "\"Authorization \"")
        .replace("Bearer ", "Bearer\u{a0}")
        .replace("[[blocked_destinations]]", "[[BLOCKED_DESTINATIONS]]  ");
    for variant in [
        format!("\u{feff}{TOML}").into_bytes(),
        TOML.replace('\n', "\r\n").into_bytes(),
        utf16(&format!("\u{feff}{TOML}"), u16::to_le_bytes),
        utf16(&format!("\u{feff}{TOML}"), u16::to_be_bytes),
        sloppy.into_bytes(),
    ] {
        assert_eq!(items(variant), items(TOML));
    }
}

#[test]
fn text_that_cannot_be_decoded_is_refused_with_the_cause() {
    for text in [TOML, "# café"] {
        for unit in [u16::to_le_bytes, u16::to_be_bytes] {
            assert!(error(utf16(text, unit)).contains("UTF-16 without a byte-order mark"));
        }
    }
    for malformed in [&b"# caf\xe9"[..], b"\xff\xfe#", b"\xfe\xff\xd8\x01"] {
        assert!(error(malformed).contains("is not UTF-8 or UTF-16"));
    }
}

#[test]
fn an_error_gives_its_line_and_its_cause() {
    let rule = "\n[[allowed_destinations]]\nhost = \"a.test\"\n";
    for (text, expected) in [
        (
            format!("{rule}metods = [\"GET\"]"),
            "line 4: unknown field \"metods\"; the nearest valid name is \"methods\"",
        ),
        (
            "{\n\"alowed_destinations\": []}".into(),
            "line 2: unknown field \"alowed_destinations\"; the nearest valid name is \"allowed_destinations\"",
        ),
        (
            "{\"required\": true,\n\"Required\": false}".into(),
            "line 2: \"required\" is given twice",
        ),
        (format!("{rule}host = \"b.test\""), "line 4: not valid TOML: duplicate key"),
        (format!("{rule}ports = [70000]"), "line 4: allowed_destinations[0].ports[0]"),
        (format!("{rule}methods = []"), "line 4: methods is empty"),
        (format!("{rule}scheme = \"tcp\""), "line 2: a tcp rule needs ports"),
        (format!("{rule}paths = [\"/a/*\"]"), "paths have no wildcards"),
        (rule.replace("a.test", "https://a.test"), "line 3: allowed_destinations[0].host"),
        (format!("{rule}id = \"a\"{rule}id = \"a\"\nports = [1]"), "line 5: rule a is given twice"),
        (
            "[[secret_patterns]]\npattern = \"(a)\\\\1\"".into(),
            "line 1: the pattern is not a linear-time regex",
        ),
        ("version = 2".into(), "line 1: this umbra reads version 1 only"),
        ("{\"required\": tru".into(), "line 1: not valid JSON"),
        (format!("{{\"a\": {}", "[".repeat(100_000)), "not valid JSON"),
        (TOML.replace("authorization", "Content-Length"), "line 16: secret_injections[0].header"),
    ] {
        assert!(error(&text).contains(expected), "{} lacks {expected}", error(&text));
    }
}

#[test]
fn a_real_key_in_the_environment_is_refused_and_not_repeated() {
    let key = format!("ghp_{}", "a1B2".repeat(9));
    let message = error(TOML.replace("umbra-proxy-injected", &key));
    assert!(message.starts_with("line 2: GH_TOKEN") && !message.contains(&key), "{message}");
}

#[test]
fn an_inline_value_becomes_a_profile_secret_and_stays_out_of_the_profile() {
    let with = |value| TOML.replace("value_from = { user_secret = \"github\" }", value);
    let file = ProfileFile::parse(with("value = \"hunter2\"").as_bytes()).unwrap();
    assert_eq!(file.secrets[0].value.expose(), "hunter2");
    let shown = serde_json::to_string(&file.items.into_values().collect::<Profile>()).unwrap();
    assert!(shown.contains(r#"{"profile_secret":"github-token"}"#) && !shown.contains("hunter2"));

    let unminted = ProfileFile::parse(with("value = \"umbra-unminted\"").as_bytes()).unwrap();
    assert!(unminted.secrets.is_empty());
}
