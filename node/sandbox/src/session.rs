//! A session: one `sshd` in the sandbox, speaking on one stream.

use std::collections::BTreeMap;
use std::process::Stdio;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use crate::{Doing, Sandbox, SandboxError};

const TRUST_STORE: &str = "/etc/ssl/certs/ca-certificates.crt";
/// Variables by which tools that bring their own roots are pointed at the system's.
const TRUST_VARIABLES: [&str; 4] =
    ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "PIP_CERT"];
/// sshd refuses to start a shell with more than a thousand.
const MAX_VARIABLES: usize = 900;

impl Sandbox {
    /// Serves one SSH connection on `io`, with `variables` in its environment.
    pub async fn session<'a>(
        &self,
        variables: impl Iterator<Item = (&'a str, &'a str)>,
        io: impl AsyncRead + AsyncWrite,
    ) -> Result<(), SandboxError> {
        self.write_control("sshd_config", &sshd_config(variables)?)?;
        let mut command = self.exec();
        command.args(["/usr/sbin/sshd", "-i", "-f", "/run/umbra/sshd_config"]);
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

fn sshd_config<'a>(
    variables: impl Iterator<Item = (&'a str, &'a str)>,
) -> Result<String, SandboxError> {
    let mut all = BTreeMap::from(TRUST_VARIABLES.map(|name| (name, TRUST_STORE)));
    all.insert("LANG", "C.UTF-8");
    // A record's author can put anything in a value, and a line break would end the directive.
    all.extend(variables.filter(|(_, value)| !value.contains(char::is_control)));
    if all.len() > MAX_VARIABLES {
        return Err("the attached profiles set more than 900 variables").doing("start a session");
    }
    let quoted = all.iter().map(|(name, value)| {
        format!(" \"{name}={}\"", value.replace('\\', "\\\\").replace('"', "\\\""))
    });
    Ok(format!("{}SetEnv{}\n", include_str!("../inside/sshd_config"), quoted.collect::<String>()))
}
