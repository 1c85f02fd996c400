//! The terminal, time zone, locale and git identity of this device, which its sessions get too.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};

pub(super) fn variables() -> BTreeMap<String, String> {
    let is_passed =
        |name: &str| ["COLORTERM", "LANG", "TERM"].contains(&name) || name.starts_with("LC_");
    let all = std::env::vars_os();
    let all = all.filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let mut variables = BTreeMap::from_iter(all.filter(|(name, _)| is_passed(name)));
    variables.extend(time_zone().map(|zone| ("TZ".into(), zone)));
    variables.extend(git_identity());
    variables
}

/// The zone's name, such as `Europe/Berlin`.
fn time_zone() -> Option<String> {
    let system = jiff::tz::TimeZone::system().iana_name().map(str::to_owned);
    system.or_else(|| Some(std::env::var("TZ").ok()?.trim_start_matches(':').to_owned()))
}

/// git runs in the root folder, where no repository's own identity applies.
fn git_identity() -> Vec<(String, String)> {
    let mut git = Command::new("git");
    git.args(["config", "-z", "--get-regexp", r"^user\.(name|email)$"]).current_dir("/");
    let listed = git.stdin(Stdio::null()).output().map(|it| it.stdout).unwrap_or_default();
    let variable = |setting: &str| {
        let (key, value) = setting.strip_prefix("user.")?.split_once('\n')?;
        Some((format!("UMBRA_OWN_GIT_{}", key.to_uppercase()), value.to_owned()))
    };
    String::from_utf8_lossy(&listed).split('\0').filter_map(variable).collect()
}
