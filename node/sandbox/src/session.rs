//! A session: one `sshd` in the sandbox, speaking on one stream.

use std::collections::BTreeMap;
use std::process::Stdio;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use crate::{Doing, Guest, Sandbox, SandboxError};

const TRUST_STORE: &str = "/etc/ssl/certs/ca-certificates.crt";
/// Variables by which tools that bring their own roots are pointed at the system's.
const TRUST_VARIABLES: [&str; 4] =
    ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "PIP_CERT"];
/// sshd refuses to start a shell with more than a thousand.
const MAX_VARIABLES: usize = 900;
/// sshd ends if its settings near 256 KiB, and escaping may double a value.
const MAX_BYTES: usize = 100 << 10;

/// The variables of a session, which are known to be few enough for one to start.
#[derive(Debug)]
pub struct Environment(Vec<(String, String)>);

impl Environment {
    /// Adds `variables` to those that every session has.
    pub fn new<'a>(
        variables: impl Iterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self, &'static str> {
        let mut all = BTreeMap::from(TRUST_VARIABLES.map(|name| (name, TRUST_STORE)));
        all.insert("LANG", "C.UTF-8");
        all.extend(variables.filter(|(_, value)| is_one_line(value)));
        let bytes: usize = all.iter().map(|(name, value)| name.len() + value.len()).sum();
        match all.len() <= MAX_VARIABLES && bytes <= MAX_BYTES {
            true => {
                Ok(Self(all.into_iter().map(|(name, value)| (name.into(), value.into())).collect()))
            }
            false => {
                Err("a session takes at most 900 variables, of 100 KiB in all; detach a profile")
            }
        }
    }
}

impl Sandbox {
    /// Serves one SSH connection on `io`, for a guest or else for the owner.
    pub async fn session(
        &self,
        Environment(variables): Environment,
        guest: Option<Guest>,
        io: impl AsyncRead + AsyncWrite,
    ) -> Result<(), SandboxError> {
        let tmux_folder = guest.map(|Guest(mark)| format!("/run/umbra-tmux/{mark}"));
        let mut variables =
            BTreeMap::from_iter(variables.iter().map(|(name, value)| (&**name, &**value)));
        // Jobs inherit the mark of their tmux server, so a guest must not share one with anybody.
        variables.extend(tmux_folder.as_deref().map(|folder| ("TMUX_TMPDIR", folder)));
        let config =
            guest.map_or("sshd_config".into(), |Guest(mark)| format!("sshd_config-{mark}"));
        self.write_control("gitconfig", &gitconfig(&variables))?;
        self.write_control("cargo.toml", &cargo_config(&variables))?;
        self.write_control(&config, &sshd_config(&variables))?;
        let mut command = self.exec();
        if let Some((guest, tmux_folder)) = guest.zip(tmux_folder.as_deref()) {
            if !self.guests()?.contains(&guest) {
                return Err("the guest could not be noted on the disk").doing("start sshd");
            }
            guest.mark(command.as_std_mut());
            command.args(["sh", "-c", r#"install -d -o dev -m 700 "$0"; exec "$@""#, tmux_folder]);
        }
        command.args(["/usr/sbin/sshd", "-i", "-f", &format!("/run/umbra/{config}")]);
        let mut sshd =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().doing("start sshd")?;
        let (mut input, mut output) =
            sshd.stdin.take().zip(sshd.stdout.take()).ok_or("no pipes").doing("start sshd")?;
        let (mut from_client, mut to_client) = tokio::io::split(io);
        let typing = async move {
            let _ = tokio::io::copy(&mut from_client, &mut input).await;
            // Its input closing is how sshd learns that the client has gone.
            drop(input);
            tokio::time::sleep(std::time::Duration::from_secs(5)).await;
        };
        tokio::select! {
            () = typing => {}
            _ = tokio::io::copy(&mut output, &mut to_client) => {}
        }
        let _ = to_client.shutdown().await;
        Ok(())
    }
}

/// A record's author can put anything in a value, and a line break would end its directive.
fn is_one_line(value: &str) -> bool {
    !value.contains(char::is_control)
}

/// sshd, git and cargo all read a value between double quotes so.
fn escaped(value: &str) -> String {
    value.replace('\\', "\\\\").replace('"', "\\\"")
}

fn sshd_config(variables: &BTreeMap<&str, &str>) -> String {
    let quoted = variables.iter().map(|(name, value)| format!(" \"{name}={}\"", escaped(value)));
    format!("{}SetEnv{}\n", include_str!("../inside/sshd_config"), quoted.collect::<String>())
}

/// The settings that `github connect` leaves in variables. As git's lowest layer of settings, and
/// unlike git's own variables, they give way to whatever is set in the sandbox.
fn gitconfig(variables: &BTreeMap<&str, &str>) -> String {
    let settings = [
        ("UMBRA_GIT_NAME", "[user] name"),
        ("UMBRA_GIT_EMAIL", "[user] email"),
        ("UMBRA_GIT_SSH_REMOTE", r#"[url "https://github.com/"] insteadOf"#),
    ];
    let lines = settings.into_iter().filter_map(|(variable, setting)| {
        Some(format!("{setting} = \"{}\"\n", escaped(variables.get(variable)?)))
    });
    lines.collect()
}

/// The mirror that the `cargo` template leaves in a variable.
fn cargo_config(variables: &BTreeMap<&str, &str>) -> String {
    variables.get("UMBRA_CARGO_MIRROR").map_or_else(String::new, |mirror| {
        let registry = escaped(mirror);
        format!(
            "source.crates-io.replace-with = \"umbra\"\nsource.umbra.registry = \"{registry}\"\n"
        )
    })
}
