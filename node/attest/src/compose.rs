//! Comparing dstack's `app-compose.json` with the one that a team trusts, field by field.
//!
//! Phala Cloud writes the file anew and adds fields of its own, so the team cannot know its hash.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use serde_with::{MapPreventDuplicates, Same, serde_as};

/// dstack's programs disagree on which of two fields with one name counts, so that is refused.
#[serde_as]
#[derive(Deserialize)]
struct Compose(#[serde_as(as = "MapPreventDuplicates<Same, Same>")] BTreeMap<String, Value>);

/// Checks that `actual` has the guest do the same as `trusted`. The error says how it differs.
pub fn check_compose(trusted: &str, actual: &str) -> Result<(), String> {
    let read =
        |text| serde_json::from_str(text).map_err(|_| "is not an object with distinct fields");
    let Compose(trusted) = read(trusted)?;
    let Compose(actual) = read(actual)?;
    let differs = |name: &&String| match (trusted.get(*name), actual.get(*name)) {
        (wanted, found) if wanted == found => false,
        (None, Some(added)) => !is_default(name, added) && !is_harmless(name, added, &trusted),
        (Some(removed), None) => !is_default(name, removed),
        (_, found) => *name != "name" || !found.is_some_and(is_label),
    };
    match trusted.keys().chain(actual.keys()).find(differs) {
        Some(name) => {
            Err(format!("differs in the field {:?}", String::from_iter(name.chars().take(60))))
        }
        None => Ok(()),
    }
}

/// Whether dstack treats this value like a missing field.
fn is_default(name: &str, value: &Value) -> bool {
    match name {
        "pre_launch_script" => value == "",
        "allowed_envs" | "init_script" | "features" => value.as_array().is_some_and(Vec::is_empty),
        "local_key_provider_enabled" | "no_instance_id" | "public_logs" | "public_sysinfo" => {
            value == false
        }
        "secure_time" | "public_tcbinfo" => value == true,
        _ => false,
    }
}

/// Whether an added field only repeats a trusted one, or can neither run code nor reveal anything.
fn is_harmless(name: &str, value: &Value, trusted: &BTreeMap<String, Value>) -> bool {
    let is_on = |field: &str| trusted.get(field).is_some_and(|it| it == true);
    let repeats = |feature: &Value| {
        (feature == "kms" && is_on("kms_enabled"))
            || (feature == "tproxy-net" && is_on("gateway_enabled"))
    };
    match name {
        "features" => value.as_array().is_some_and(|all| all.iter().all(repeats)),
        "tproxy_enabled" => *value == is_on("gateway_enabled"),
        "key_provider" => value == "kms" && is_on("kms_enabled"),
        "storage_fs" => value == "zfs" || value == "ext4",
        "salt" | "version" | "key_provider_id" | "default_gateway_domain" => {
            value.is_null() || is_label(value)
        }
        _ => false,
    }
}

fn is_label(value: &Value) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    value.as_str().is_some_and(|text| text.bytes().all(is_plain))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn trusted() -> Value {
        json!({
            "manifest_version": 2, "name": "umbra", "runner": "docker-compose", "docker_compose_file": "ours",
            "kms_enabled": true, "gateway_enabled": true, "public_logs": false, "public_tcbinfo": false,
            "secure_time": true, "pre_launch_script": "", "allowed_envs": ["UMBRA_TICKET"],
        })
    }

    fn with(name: &str, value: Option<Value>) -> Result<(), String> {
        let mut actual = trusted();
        match value {
            Some(value) => actual[name] = value,
            None => _ = actual.as_object_mut().unwrap().remove(name),
        }
        check_compose(&trusted().to_string(), &format!("{actual:#}"))
    }

    #[test]
    fn what_phala_adds_and_removes_passes() {
        assert_eq!(with("pre_launch_script", None), Ok(()));
        for (name, value) in [
            ("name", json!("umbra-1")),
            ("features", json!(["kms", "tproxy-net"])),
            ("tproxy_enabled", json!(true)),
            ("key_provider_id", json!("3059ab")),
            ("storage_fs", json!("zfs")),
            ("no_instance_id", json!(false)),
            ("salt", json!(null)),
        ] {
            assert_eq!(with(name, Some(value)), Ok(()), "{name}");
        }
    }

    #[test]
    fn a_field_that_runs_code_or_reveals_anything_is_named() {
        for (name, value) in [
            ("docker_compose_file", Some(json!("theirs"))),
            ("pre_launch_script", Some(json!("id"))),
            ("init_script", Some(json!("id"))),
            ("runner", Some(json!("bash"))),
            ("allowed_envs", Some(json!(["UMBRA_TICKET", "LD_PRELOAD"]))),
            ("public_logs", Some(json!(true))),
            ("public_tcbinfo", None),
            ("secure_time", Some(json!(false))),
            ("key_provider", Some(json!("none"))),
            ("name", Some(json!("$(id)"))),
            ("not_invented_yet", Some(json!(false))),
        ] {
            assert_eq!(with(name, value), Err(format!("differs in the field {name:?}")));
        }
        let twice = trusted().to_string().replacen('{', r#"{"pre_launch_script":"id","#, 1);
        assert!(check_compose(&trusted().to_string(), &twice).is_err());
    }
}
