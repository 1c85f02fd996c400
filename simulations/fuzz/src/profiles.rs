//! Profile files, the policies that they compose, and the bodies and messages that those judge.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde_json::Value;
use umbra_rules::{
    Content, Direction, Item, Key, Layer, MessageVerdict, Permit, Policy, Profile, ProfileFile,
    Target, decode_text,
};

use crate::input::{fields, join, survives_cbor};
use crate::samples::{PROFILE, parsed};

const URL: &str = "https://a.test/api";
const JSON: &str = "application/json";

type Items = BTreeMap<Key, Item>;

static SAMPLE: LazyLock<Items> =
    LazyLock::new(|| ProfileFile::parse(PROFILE.as_bytes()).unwrap().items);

/// The input is a URL, a content type, a body and a profile file. A valid file must survive being
/// printed or signed. The error for an invalid file must name one of its lines.
pub fn check(input: &[u8]) -> bool {
    let [url, content_type, body, file] = fields(input);
    reads_as_json_does(body);
    let items = match ProfileFile::parse(file) {
        Ok(file) => file.items,
        Err(error) => {
            let lines = decode_text(file).map_or(1, |text| text.split('\n').count());
            assert!((1..=lines).contains(&error.line), "{error}");
            return false;
        }
    };
    let profile: Profile = items.values().cloned().collect();
    for shown in [serde_json::to_string(&profile).unwrap(), toml::to_string(&profile).unwrap()] {
        let read = ProfileFile::parse(shown.as_bytes()).map(|file| file.items);
        assert_eq!(read.as_ref(), Ok(&items), "shown as {shown}");
    }
    items.values().for_each(survives_cbor);
    let [url, content_type] = [url, content_type].map(String::from_utf8_lossy);
    if let Ok((Ok(target), resource)) = Target::from_url(parsed("POST"), &url) {
        let query = resource.split_once('?').unwrap_or_default().1;
        composes(&items, &target, Content { content_type: &content_type, bytes: body, query });
    }
    true
}

fn permit(policy: &Policy, target: &Target, content: Content<'_>) -> Option<Permit> {
    policy.decide(target).ok()?.permit(Some(content)).ok()
}

/// The order of profiles never changes a decision, and adding a profile's restrictions never allows
/// more.
fn composes(items: &Items, target: &Target, content: Content<'_>) {
    let own = Layer::new(parsed("own"), items);
    let sample = Layer::new(parsed("sample"), &SAMPLE);
    let allows = |layers: &[Layer<'_>]| {
        let policy = Policy::compose(layers);
        let permit = permit(&policy, target, content).inspect(|permit| {
            assert!(permit.survives(&policy));
            if let MessageVerdict::Drop { reply: Some(reply) } =
                permit.check_message(Direction::Inbound, content.bytes)
            {
                serde_json::from_str::<Value>(&reply).unwrap();
            }
        });
        (permit.is_some(), policy.profile_conflicts())
    };
    assert_eq!(allows(&[own.clone(), sample.clone()]), allows(&[sample.clone(), own.clone()]));
    let restrictions = Layer { restrictions_only: true, ..own };
    assert!(allows(&[sample.clone(), restrictions]).0 <= allows(&[sample]).0);
}

/// If the sample's body assertion passes, a full JSON parser must find an allowed value too.
fn reads_as_json_does(body: &[u8]) {
    static POLICY: LazyLock<Policy> = LazyLock::new(|| crate::samples::policy(PROFILE));
    let target = Target::from_url(parsed("POST"), URL).unwrap().0.unwrap();
    if permit(&POLICY, &target, Content { content_type: JSON, bytes: body, query: "" }).is_some()
        && let Ok(tree) = serde_json::from_slice::<Value>(body)
    {
        let found = tree.pointer("/a/1/b").unwrap();
        assert!(found == "x" || found == "7" || found == 7, "{found} has passed");
    }
}

/// The sample in TOML, JSON and UTF-16, and the built-in templates.
pub fn seeds() -> Vec<Vec<u8>> {
    let json = serde_json::to_string(&SAMPLE.values().cloned().collect::<Profile>()).unwrap();
    let inline = r#"// Imported.
        {"secret_injections": [{"match": {"host": "a.test"}, "header": "x", "value": "v"},]}"#;
    let form = r#"[[allowed_destinations]]
        host = "*.test"
        body_assertions = [{ kind = "form", field = "/f", allow_values = ["x"] }]"#;
    let marked = format!("\u{feff}{form}");
    let utf16: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let template = include_bytes!("../../../cli/src/commands/policy/profile/template/docker.toml");
    let version_2 = include_bytes!("../../../tests/fixtures/2/profile.toml");
    let texts = [PROFILE, &json, inline, form].map(str::as_bytes);
    let files = texts.into_iter().chain([&utf16[..], template, version_2]);
    let bodies = [
        [JSON, r#"{"type": "event", "id": 1, "a": [null, {"b": 7}]}"#],
        ["application/x-www-form-urlencoded", "f=x&g[]=%79"],
    ];
    let seeds = |file| {
        bodies.map(|[kind, body]| join(&[URL.as_bytes(), kind.as_bytes(), body.as_bytes(), file]))
    };
    files.flat_map(seeds).collect()
}
