//! The rules that give all access to GitHub, or to some of its repositories.

use serde_json::{Value, json};

/// Entries of `allowed_destinations`.
pub(crate) fn rules(repositories: &[String]) -> Vec<Value> {
    let mut allowed: Vec<Value> = Vec::new();
    for repository in repositories {
        // GitHub reads names in any case, and rules do not.
        let spellings = [repository.clone(), repository.to_lowercase()];
        let paths = |forms: &[(&str, &str)]| -> Vec<String> {
            spellings
                .iter()
                .flat_map(|name| {
                    forms.iter().map(move |(before, after)| format!("{before}/{name}{after}"))
                })
                .collect()
        };
        allowed.extend([
            json!({"host": "github.com", "paths": paths(&[("", ""), ("", ".git")])}),
            json!({"host": "api.github.com", "paths": paths(&[("/repos", "")])}),
            json!({"host": "codeload.github.com", "methods": ["GET"], "paths": paths(&[("", "")])}),
        ]);
    }
    if repositories.is_empty() {
        allowed.extend(["github.com", "api.github.com"].map(|host| json!({"host": host})));
        allowed.extend(
            ["codeload.github.com", "*.githubusercontent.com"]
                .map(|host| json!({"host": host, "methods": ["GET", "HEAD"]})),
        );
    }
    allowed
}

/// `OWNER/REPO`, also as it is copied from a browser or a remote.
pub(crate) fn repository(text: &str) -> Result<String, String> {
    let text =
        text.trim().trim_start_matches("https://github.com/").trim_start_matches("git@github.com:");
    let text = text.trim_end_matches('/').trim_end_matches(".git");
    let is_name = |name: &str| {
        !name.trim_matches('.').is_empty()
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    let fits = text.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name));
    fits.then(|| text.to_owned()).ok_or("give a repository such as acme/shop".into())
}
