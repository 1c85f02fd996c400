//! A checkout's dev container, which `inside/devcontainer.sh` runs in a sandbox.
//!
//! The device keeps the Docker files of a checkout's first sandbox, from before any command has run there,
//! and gives them to later ones. To the device they are only bytes: it never unpacks them.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use sha2::{Digest, Sha256};
use umbra_ledger::Hash;
use umbra_rules::decode_text;
use umbra_store::files;

use super::Sandbox;
use crate::{Error, Result};

const SCRIPT: &str = "/run/umbra/devcontainer.sh";
const FILES: [&str; 2] = [".devcontainer/devcontainer.json", ".devcontainer.json"];
const MAX_FILE: u64 = 1 << 20;
const MAX_PORTS: usize = 64;
const MAX_SAVED: u64 = 20 << 30;
/// After this time the images are pulled and built again, so that a tag such as `latest` is followed.
const MAX_AGE: Duration = Duration::from_secs(14 * 86_400);

/// The dev container that a folder on this machine describes.
#[derive(Debug, Clone)]
pub struct Devcontainer {
    folder: PathBuf,
    file: PathBuf,
}

impl Devcontainer {
    /// The dev container of `folder`, if it has one.
    pub fn of(folder: &Path) -> Option<Self> {
        let folder = folder.canonicalize().ok()?;
        let nested = || {
            let folders = fs::read_dir(folder.join(".devcontainer")).ok()?.flatten();
            folders
                .map(|it| it.path().join("devcontainer.json"))
                .filter(|file| file.is_file())
                .min()
        };
        let file = FILES
            .iter()
            .map(|file| folder.join(file))
            .find(|file| file.is_file())
            .or_else(nested)?;
        Some(Self { folder, file })
    }

    /// The command line that runs `verb` of the sandbox's script. `run` is followed by a command.
    pub fn script(verb: &str) -> Vec<OsString> {
        vec![SCRIPT.into(), verb.into()]
    }

    /// Its `forwardPorts`, by this machine's own file, since an agent can change the sandbox's.
    pub fn ports(&self) -> Vec<u16> {
        let read = || {
            self.file.metadata().ok().filter(|it| it.len() <= MAX_FILE)?;
            let text = decode_text(&fs::read(&self.file).ok()?).ok()?;
            let parsed = jsonc_parser::parse_to_value(&text, &Default::default()).ok()??;
            let jsonc_parser::JsonValue::Object(settings) = parsed else { return None };
            let ports = settings.get_array("forwardPorts")?.iter().filter_map(|port| match port {
                jsonc_parser::JsonValue::Number(number) => number.parse().ok(),
                jsonc_parser::JsonValue::String(text) => text.rsplit(':').next()?.parse().ok(),
                _ => None,
            });
            Some(ports.filter(|port| *port > 0).take(MAX_PORTS).collect())
        };
        read().unwrap_or_default()
    }

    fn saved(&self, sandbox: &Sandbox) -> PathBuf {
        let team = sandbox.client.team().id.to_string();
        let key = Hash(
            Sha256::digest([team.as_bytes(), self.folder.as_os_str().as_encoded_bytes()].concat())
                .into(),
        );
        sandbox.client.config().cache.join("devcontainers").join(key.short())
    }

    /// Gives a new sandbox the images that an earlier one has built, if there are any.
    pub async fn restore(&self, sandbox: &Sandbox) -> Result<()> {
        let path = self.saved(sandbox);
        let all = path.parent().and_then(|folder| fs::read_dir(folder).ok()).into_iter().flatten();
        for entry in all.flatten() {
            let age = entry.metadata().ok().and_then(|it| it.modified().ok()?.elapsed().ok());
            age.filter(|age| *age > MAX_AGE).map(|_| files::remove(&entry.path())).transpose()?;
        }
        let Ok(file) = File::open(&path) else { return Ok(()) };
        let mut ssh = tokio::process::Command::from(script(sandbox, "restore")?);
        let status = ssh.stdin(file).stdout(Stdio::null()).kill_on_drop(true).status().await;
        // Without them, the sandbox builds its own.
        match status.map_err(|error| Error::Io("run ssh", error))?.success() {
            true => Ok(()),
            false => Ok(files::remove(&path)?),
        }
    }

    /// Keeps the images of a sandbox in which no command has run yet, if it has built or pulled any.
    pub async fn save(&self, sandbox: &Sandbox) -> Result<()> {
        let path = self.saved(sandbox);
        let folder = path.parent().unwrap_or(&path);
        files::create_folder(folder)?;
        let mut ssh = script(sandbox, "save")?;
        let folder = folder.to_owned();
        let save = move || {
            let disk = rustix::fs::statvfs(&folder)?;
            let limit = MAX_SAVED.min(disk.f_bavail * disk.f_frsize / 2);
            let mut draft = tempfile::NamedTempFile::new_in(folder)?;
            let mut ssh = ssh.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
            // Once the pipe is closed, ssh ends.
            let copied =
                ssh.stdout.take().map(|output| io::copy(&mut output.take(limit), &mut draft));
            let status = ssh.wait()?;
            match copied.unwrap_or(Ok(0))? {
                bytes if bytes == limit => {
                    Err(io::Error::other("they are over 20 GiB, or half of the free space"))
                }
                _ if !status.success() => Err(io::Error::other("the sandbox could not pack them")),
                0 => Ok(()),
                _ => {
                    // The new file has the old one's images too, so it keeps that one's age.
                    if let Ok(time) = path.metadata().and_then(|old| old.modified()) {
                        draft.as_file().set_modified(time)?;
                    }
                    Ok(draft.persist(path).map(drop)?)
                }
            }
        };
        let saved = tokio::task::spawn_blocking(save).await.map_err(io::Error::from).flatten();
        saved.map_err(|error| Error::Io("keep the dev container's images", error))
    }
}

fn script(sandbox: &Sandbox, verb: &str) -> Result<Command> {
    let mut ssh = sandbox.ssh(&["-T"], &Devcontainer::script(verb))?;
    ssh.stderr(Stdio::null());
    Ok(ssh)
}
