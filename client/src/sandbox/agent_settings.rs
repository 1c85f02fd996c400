//! Giving an agent the user's own instructions, settings, skills and commands.
//!
//! Only the files that are listed here are read, so credentials and history are never sent.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use umbra_rules::{Scanner, decode_text};
use umbra_transfer::{Include, assigns_key, may_hold_key};
use walkdir::WalkDir;

use super::Sandbox;
use crate::catalog::{Agent, SettingsFolder};
use crate::{Error, Event, Result};

const MAX_FILES: usize = 20_000;
const MAX_BYTES: u64 = 256 << 20;
/// Folders that are never part of a skill: its history, what it has installed, and an agent's own skills.
const SKIPPED: [&str; 5] = [".git", "node_modules", ".venv", "__pycache__", ".system"];
/// Where agents keep their credentials and history. Not even a link to one of these is followed.
const PRIVATE: [&str; 7] = [
    ".credentials.json",
    "oauth_creds.json",
    "../.claude.json",
    "auth.json",
    "history.jsonl",
    "projects",
    "sessions",
];

impl Sandbox {
    /// Installs the user's settings for these agents, if the sandbox is their own. An agent works without
    /// them, so a failure is only reported.
    pub async fn install_agent_settings(&self, agents: &[Agent]) {
        let is_own = self.client.member().is_ok_and(|me| me.id == self.cvm.owner);
        if let Some(home) = std::env::home_dir().filter(|_| is_own)
            && let Err(error) = self.install_settings(&home, agents).await
        {
            let cause = std::error::Error::source(&error).map(|cause| format!(": {cause}"));
            self.client
                .report(Event::SettingsUnsent(&format!("{error}{}", cause.unwrap_or_default())));
        }
    }

    async fn install_settings(&self, home: &Path, agents: &[Agent]) -> Result<()> {
        let scanner = self.scanner();
        let stage = || {
            let mut staging =
                Staging { folder: tempfile::tempdir()?, files: 0, bytes: 0, withheld: Vec::new() };
            for folder in agents.iter().flat_map(|agent| &agent.settings) {
                let moved =
                    folder.variable.as_ref().and_then(std::env::var_os).filter(|it| !it.is_empty());
                staging.add(
                    folder,
                    &moved.map_or_else(|| home.join(&folder.folder), PathBuf::from),
                    &scanner,
                )?;
            }
            Ok(staging)
        };
        let Staging { folder, files, mut withheld, .. } =
            stage().map_err(|error| Error::Io("read them", error))?;
        if files > 0 {
            let to =
                format!(".umbra/settings-{}", umbra_ledger::Hash(umbra_ledger::random()).short());
            let sent =
                self.send(folder.path().join("."), to.clone().into(), Include::default()).await?;
            withheld.extend(
                sent.iter().flat_map(|sent| &sent.withheld).map(|path| format!("~/{path}")),
            );
            Self::new(&self.client, self.cvm()).run(&["/run/umbra/settings.sh", &to]).await?;
        }
        if !withheld.is_empty() {
            self.client.report(Event::SettingsWithheld(&withheld));
        }
        Ok(())
    }
}

/// A copy of what is to be sent, in the layout of a home. Links are resolved, since they often lead to
/// a repository of dotfiles.
struct Staging {
    folder: tempfile::TempDir,
    files: usize,
    bytes: u64,
    withheld: Vec<String>,
}

impl Staging {
    fn add(&mut self, folder: &SettingsFolder, from: &Path, scanner: &Scanner) -> io::Result<()> {
        let to = self.folder.path().join(&folder.folder);
        let is_wanted = |entry: &walkdir::DirEntry| {
            let name = entry.file_name().to_string_lossy();
            match entry.depth() {
                1 => {
                    name.ends_with(".md")
                        || name.starts_with("statusline")
                        || folder.contents.iter().any(|it| *it == name)
                }
                _ => !SKIPPED.contains(&&*name),
            }
        };
        let entries =
            WalkDir::new(from).follow_links(true).min_depth(1).into_iter().filter_entry(is_wanted);
        let private = Vec::from_iter(PRIVATE.iter().flat_map(|it| from.join(it).canonicalize()));
        for file in entries.flatten().filter(|entry| entry.file_type().is_file()) {
            self.files += 1;
            self.bytes += file.metadata()?.len();
            if self.files > MAX_FILES || self.bytes > MAX_BYTES {
                return Err(io::Error::other("they are over 20,000 files or 256 MiB"));
            }
            let name = file.path().strip_prefix(from).map_err(io::Error::other)?;
            let target = file.path().canonicalize()?;
            if private.iter().any(|it| target.starts_with(it)) || assigns_key(&fs::read(&target)?) {
                self.withheld.push(format!("~/{}/{}", folder.folder, name.display()));
                continue;
            }
            let copy = to.join(name);
            copy.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::copy(file.path(), copy)?;
        }
        if let Some(file) = &folder.file
            && let path = from.join(file)
            && path.is_file()
        {
            let invalid =
                |cause| io::Error::other(format!("{} is not valid: {cause}", path.display()));
            let text =
                decode_text(&fs::read(&path)?).map_err(|cause| invalid(cause.to_string()))?;
            // Hooks and status lines name their scripts by absolute paths.
            let text =
                text.replace(&*from.to_string_lossy(), &format!("/home/dev/{}", folder.folder));
            let (text, withheld) = folder.shareable(&text, scanner).map_err(invalid)?;
            self.withheld.extend(withheld.iter().map(|name| format!("{name} in {file}")));
            self.files += 1;
            fs::create_dir_all(&to)?;
            fs::write(to.join(file), text)?;
        }
        Ok(())
    }
}

impl SettingsFolder {
    /// The file of settings without those that must stay here, and the names of those that may hold a key.
    fn shareable(&self, text: &str, scanner: &Scanner) -> Result<(String, Vec<String>), String> {
        let is_toml = self.file.as_ref().is_some_and(|it| it.ends_with(".toml"));
        // A parser's full message quotes the line, which may have a key.
        let mut settings: Map<String, Value> = match is_toml {
            true => toml::from_str(text).map_err(|error| error.message().to_owned())?,
            false if text.trim().is_empty() => Map::new(),
            false => {
                serde_json::from_str(text).map_err(|error| format!("see line {}", error.line()))?
            }
        };
        settings.retain(|name, _| !self.local.contains(name));
        // Approvals are off, and a command that was approved once may well have had a token in it.
        if let Some(Value::Object(permissions)) = settings.get_mut("permissions") {
            permissions.retain(|name, _| name == "deny");
        }
        let mut withheld = Vec::new();
        if let Some(Value::Object(variables)) = settings.get_mut("env") {
            variables.retain(|name, value| {
                let is_shared = is_plain_variable(name, value);
                withheld.extend((!is_shared).then(|| format!("env.{name}")));
                is_shared
            });
        }
        let events = settings.get_mut("hooks").and_then(Value::as_object_mut).into_iter().flatten();
        for (event, hooks) in events.filter_map(|(event, it)| Some((event, it.as_array_mut()?))) {
            let count = hooks.len();
            hooks.retain(|hook| !has_key(event, hook, scanner));
            withheld.extend((hooks.len() < count).then(|| format!("a hook for {event}")));
        }
        settings.retain(|name, value| {
            let has_key = has_key(name, value, scanner);
            withheld.extend(has_key.then(|| name.clone()));
            !has_key
        });
        let text = match is_toml {
            true => toml::to_string(&settings).map_err(|error| error.to_string())?,
            false => format!("{:#}\n", Value::Object(settings)),
        };
        Ok((text, withheld))
    }
}

/// A variable's value can be a key of any format. So only switches, limits and names of models are shared,
/// and none that picks another provider.
fn is_plain_variable(name: &str, value: &Value) -> bool {
    let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let is_number = value.len() <= 7 && value.bytes().all(|byte| byte.is_ascii_digit());
    let is_switch = ["true", "false"].contains(&value.as_str());
    let is_secret_name = name
        .split('_')
        .any(|part| ["KEY", "PASSWORD", "PASS", "PIN", "SECRET", "TOKEN"].contains(&part));
    (is_number || is_switch || name.ends_with("_MODEL"))
        && !is_secret_name
        && !name.starts_with("CLAUDE_CODE_USE_")
}

fn has_key(name: &str, value: &Value, scanner: &Scanner) -> bool {
    let is_random = |word: &str| word.len() >= 20 && word.contains(|c: char| c.is_ascii_digit());
    match value {
        Value::Object(fields) => fields.iter().any(|(name, value)| has_key(name, value, scanner)),
        Value::Array(items) => items.iter().any(|item| has_key(name, item, scanner)),
        Value::String(text) => {
            may_hold_key(scanner, &format!("{name}={text}"))
                || text.to_lowercase().contains("bearer ")
                || text.split(|c: char| !c.is_ascii_alphanumeric()).any(is_random)
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn shareable(agent: &str, text: &str) -> (String, Vec<String>) {
        let agent = crate::catalog::Entry::built_in(agent).unwrap().agent.unwrap();
        agent.settings[0].shareable(text, &umbra_rules::Policy::default().file_scanner()).unwrap()
    }

    #[test]
    fn settings_that_may_hold_a_key_stay_and_the_others_are_shared() {
        let hook =
            |command: &str| json!({"Stop": [{"hooks": [{"type": "command", "command": command}]}]});
        let shared = json!({
            "model": "claude-opus-4-1-20250805",
            "env": {"MAX_THINKING_TOKENS": "8000", "ANTHROPIC_MODEL": "opus"},
            "permissions": {"deny": ["Read(./.env)"]},
            "hooks": hook("npx prettier --write ."),
        });
        let mut all = shared.clone();
        all["apiKeyHelper"] = json!("echo hunter2");
        all["env"]["GH_PAT"] = json!("hunter2");
        all["env"]["DB_PASSWORD"] = json!("1234");
        all["permissions"]["allow"] = json!(["Bash(curl -u me:hunter2 *)"]);
        all["other"] = json!({"apiKey": "hunter2"});
        let (text, withheld) = shareable("claude", &all.to_string());
        assert_eq!(serde_json::from_str::<Value>(&text).unwrap(), shared);
        assert_eq!(withheld, ["env.GH_PAT", "env.DB_PASSWORD", "other"]);
        for command in [
            "curl https://hooks.test/T0/x7Kq2mPz9Lw4Rt8Yb3Nc6Vd1",
            "curl -H 'Authorization: Bearer abc'",
            "psql postgres://me:pw@db",
        ] {
            let mut hooks = hook("make");
            hooks["Stop"].as_array_mut().unwrap().push(hook(command)["Stop"][0].take());
            let (text, withheld) = shareable("claude", &json!({"hooks": hooks}).to_string());
            assert_eq!(serde_json::from_str::<Value>(&text).unwrap()["hooks"], hook("make"));
            assert_eq!(withheld, ["a hook for Stop"]);
        }

        let codex = "model = 'gpt-5.5'\n[mcp_servers.a]\nenv = { A = 'hunter2' }\n[profiles.b]\nexperimental_bearer_token = 'hunter2'\n[tui]\ntheme = 'dark'";
        assert_eq!(shareable("codex", codex).0, "model = \"gpt-5.5\"\n\n[tui]\ntheme = \"dark\"\n");
    }
}
