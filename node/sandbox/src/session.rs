//! Sessions. Each SSH connection is served by its own `sshd -i` inside the sandbox.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Pid;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use crate::container::Sandbox;
use crate::exec::Exec;
use crate::failure::Context;
use crate::guests::Guest;
use crate::processes::{self, Namespace};
use crate::runc::Runc;
use crate::{SandboxError, control, personal};

const TRUST_STORE: &str = "/etc/ssl/certs/ca-certificates.crt";
const DEFAULTS: [(&str, &str); 5] = [
    ("LANG", "C.UTF-8"),
    // Debian keeps pip out of the system's Python. A sandbox is there to be changed.
    ("PIP_BREAK_SYSTEM_PACKAGES", "1"),
    ("UV_BREAK_SYSTEM_PACKAGES", "1"),
    // `trust.sh` writes these files.
    ("JAVA_TOOL_OPTIONS", "-Djavax.net.ssl.trustStore=/etc/ssl/umbra.p12"),
    ("PLAYWRIGHT_FIREFOX_POLICIES_JSON", "/etc/firefox/policies/policies.json"),
];
/// sshd refuses to start a shell with more than 1,000 variables. The rest are for the defaults and the device's.
const MAX_VARIABLES: usize = 900;
/// sshd exits if its configuration nears 256 KiB, and escaping may double a value's size.
const MAX_BYTES: usize = 100 << 10;
/// How long sshd may take to exit after the client has disconnected, before it is killed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// How much of a command line is read to find its session's name.
const START_OF_COMMAND: u64 = 200;

/// A session's environment variables, checked against sshd's limits.
#[derive(Debug)]
pub struct Environment(BTreeMap<String, String>);

impl Environment {
    /// Adds the member's `personal` variables to the defaults, and then `variables`. A value that has a
    /// control character is left out.
    pub fn new<'a>(
        sandbox: &'a Sandbox,
        personal: &'a BTreeMap<String, String>,
        variables: impl Iterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self, &'static str> {
        let given = BTreeMap::from_iter(variables.filter(|(_, value)| is_one_line(value)));
        let bytes: usize = given.iter().map(|(name, value)| name.len() + value.len()).sum();
        if given.len() > MAX_VARIABLES || bytes > MAX_BYTES {
            return Err(
                "a session takes at most 900 variables, of 100 KiB in all; detach a profile",
            );
        }
        let mut all =
            BTreeMap::from_iter(control::TRUST_VARIABLES.lines().map(|name| (name, TRUST_STORE)));
        all.extend(DEFAULTS);
        let personal = personal::usable(personal, &sandbox.spec.image);
        all.extend(personal.filter(|(_, value)| is_one_line(value)).chain(given));
        Ok(Self(all.into_iter().map(|(name, value)| (name.into(), value.into())).collect()))
    }
}

impl Sandbox {
    /// Serves one SSH connection on `io`. `guest` is `None` for the owner.
    pub async fn session(
        &self,
        Environment(mut variables): Environment,
        guest: Option<Guest>,
        io: impl AsyncRead + AsyncWrite,
    ) -> Result<(), SandboxError> {
        let tmux_folder = guest.map(|Guest(mark)| format!("/run/umbra-tmux/{mark}"));
        // Jobs inherit the mark of their tmux server, so each guest needs a separate server.
        variables.extend(tmux_folder.clone().map(|folder| ("TMUX_TMPDIR".into(), folder)));
        let config =
            guest.map_or("sshd_config".into(), |Guest(mark)| format!("sshd_config-{mark}"));
        let identity = git_identity(&variables);
        match guest {
            None => {
                control::write(&self.spec.folder, "git-identity", &identity)?;
                control::write(&self.spec.folder, "profile.sh", &login_profile(&variables))?;
            }
            // The sandbox's settings have the owner's name, so a guest's come after them.
            Some(Guest(mark)) => {
                let name = format!("gitconfig-{mark}");
                control::write(
                    &self.spec.folder,
                    &name,
                    &format!("[include] path = /etc/gitconfig\n{identity}"),
                )?;
                variables.insert("GIT_CONFIG_SYSTEM".into(), format!("/run/umbra/{name}"));
            }
        }
        control::write(&self.spec.folder, "gitconfig", &gitconfig(&variables))?;
        control::write(&self.spec.folder, "cargo.toml", &cargo_config(&variables))?;
        control::write(&self.spec.folder, &config, &sshd_config(&variables))?;
        let mut command = self.exec_on_own_pipes();
        if let Some((guest, tmux_folder)) = guest.zip(tmux_folder.as_deref()) {
            if !self.guests()?.contains(&guest) {
                return Err("the guest could not be recorded on the disk").context("start sshd");
            }
            guest.mark(command.as_std_mut());
            command.args(["sh", "-c", r#"install -d -o dev -m 700 "$0"; exec "$@""#, tmux_folder]);
        }
        command.args(["/usr/sbin/sshd", "-i", "-f", &format!("/run/umbra/{config}")]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut sshd = Exec::spawn(&mut command).context("start sshd")?;
        let (mut input, mut output) =
            sshd.stdin.take().zip(sshd.stdout.take()).ok_or("no pipes").context("start sshd")?;
        let (mut from_client, mut to_client) = tokio::io::split(io);
        let from_client_to_sshd = async move {
            let _ = tokio::io::copy(&mut from_client, &mut input).await;
            // Closing sshd's input tells it that the client has disconnected.
            drop(input);
            tokio::time::sleep(EXIT_TIMEOUT).await;
        };
        tokio::select! {
            () = from_client_to_sshd => {}
            _ = tokio::io::copy(&mut output, &mut to_client) => {}
        }
        let _ = to_client.shutdown().await;
        Ok(())
    }
}

/// A record's author can put anything in a value, and a line break would inject an sshd directive.
fn is_one_line(value: &str) -> bool {
    !value.contains(char::is_control)
}

/// Escapes a value for use between double quotes. sshd, git and cargo share this syntax.
fn escaped(value: &str) -> String {
    value.replace('\\', "\\\\").replace('"', "\\\"")
}

fn sshd_config(variables: &BTreeMap<String, String>) -> String {
    let quoted = variables.iter().map(|(name, value)| format!(" \"{name}={}\"", escaped(value)));
    format!("{}SetEnv{}\n", include_str!("../inside/sshd_config"), quoted.collect::<String>())
}

/// Has a login shell set each of the `variables` that it lacks.
fn login_profile(variables: &BTreeMap<String, String>) -> String {
    let export = |(name, value): (&String, &String)| {
        format!("[ -n \"${{{name}+set}}\" ] || export {name}='{}'\n", value.replace('\'', r"'\''"))
    };
    variables.iter().map(export).collect()
}

/// Turns the variables that `umbra github connect` sets into git settings. They are included from
/// `/etc/gitconfig`, so unlike `GIT_*` variables they yield to any setting made in the sandbox.
fn gitconfig(variables: &BTreeMap<String, String>) -> String {
    let over_https = |variable: &str| {
        let remote = variables.get(variable).map_or("", String::as_str);
        let host = remote.trim_start_matches("git@").trim_end_matches(':');
        format!(r#"[url "https://{}/"] insteadOf"#, escaped(host))
    };
    let settings = [
        ("UMBRA_GIT_NAME", "[user] name"),
        ("UMBRA_GIT_EMAIL", "[user] email"),
        ("UMBRA_GIT_SSH_REMOTE", &over_https("UMBRA_GIT_SSH_REMOTE")),
        ("UMBRA_GIT_ENTERPRISE_REMOTE", &over_https("UMBRA_GIT_ENTERPRISE_REMOTE")),
        ("UMBRA_GIT_GITLAB_REMOTE", &over_https("UMBRA_GIT_GITLAB_REMOTE")),
    ];
    // Over HTTP/2, git with curl 7.88 can hang at the end of a large push that has had to wait.
    let fixed = "[http] version = HTTP/1.1\n[include] path = git-identity\n";
    format!("{fixed}{}", git_settings(variables, &settings))
}

/// The name and address that git has on the member's device.
fn git_identity(variables: &BTreeMap<String, String>) -> String {
    git_settings(
        variables,
        &[("UMBRA_OWN_GIT_NAME", "[user] name"), ("UMBRA_OWN_GIT_EMAIL", "[user] email")],
    )
}

/// A line for each of the `settings` whose variable is set.
fn git_settings(variables: &BTreeMap<String, String>, settings: &[(&str, &str)]) -> String {
    let line = |(variable, setting): &(&str, &str)| {
        Some(format!("{setting} = \"{}\"\n", escaped(variables.get(*variable)?)))
    };
    settings.iter().filter_map(line).collect()
}

/// Turns the variable that the `cargo` template sets into cargo's source replacement.
fn cargo_config(variables: &BTreeMap<String, String>) -> String {
    variables.get("UMBRA_CARGO_MIRROR").map_or_else(String::new, |mirror| {
        let registry = escaped(mirror);
        format!(
            "source.crates-io.replace-with = \"umbra\"\nsource.umbra.registry = \"{registry}\"\n"
        )
    })
}

/// The names of the persistent sessions that are running in the sandbox in `folder`.
pub fn running_sessions(folder: &Path) -> Vec<String> {
    let init = Runc::at(folder).ok().and_then(|runc| runc.init_pid());
    let inside =
        init.and_then(|pid| Namespace::of(pid).ok()).into_iter().flat_map(Namespace::processes);
    Vec::from_iter(BTreeSet::from_iter(inside.filter_map(session_of)))
}

/// `sessions.sh` starts each session as `dtach -c /run/umbra-sessions/NAME/socket ...`, or with `-n`.
fn session_of(pid: Pid) -> Option<String> {
    let mut command = Vec::new();
    let file = File::open(processes::path(pid).join("cmdline")).ok()?;
    file.take(START_OF_COMMAND).read_to_end(&mut command).ok()?;
    let [b'c' | b'n', rest @ ..] = command.strip_prefix(b"dtach\0-")? else { return None };
    let rest = rest.strip_prefix(b"\0/run/umbra-sessions/")?;
    Some(String::from_utf8_lossy(rest.split(|byte| *byte == b'/').next()?).into_owned())
}
