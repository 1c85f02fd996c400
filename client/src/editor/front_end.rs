//! The files of VS Code that run in the browser. They come from a sandbox's image, and are used only if
//! they are exactly those of the pinned version.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::process::Stdio;
use std::time::Duration;

use bytes::Bytes;
use sha2::{Digest, Sha256};
use tokio::io::AsyncReadExt;
use umbra_ledger::Hash;
use umbra_store::files;

use super::SCRIPT;
use crate::sandbox::Sandbox;
use crate::{Error, Result};

/// The digest of the files of the code-server that `node/images/sandbox/pin.sh` names.
const DIGEST: &str = "2698bf02919d8becdda2cdab2d2654be62b99d3fb22e8f6bd0146a396af9007c";
const MAX_ARCHIVE: u64 = 256 << 20;
const TIMEOUT: Duration = Duration::from_secs(600);

/// The files, by their paths.
pub(super) struct FrontEnd(BTreeMap<String, Bytes>);

impl FrontEnd {
    /// From this machine's cache, or else from `sandbox`.
    pub(super) async fn load(sandbox: &Sandbox) -> Result<Self> {
        let folder = sandbox.client().config().cache.join("editor");
        let path = folder.join(format!("{DIGEST:.16}.tar"));
        if let Some(cached) = files::read(&path)?.and_then(|archive| Self::unpack(&archive).ok()) {
            return Ok(cached);
        }
        let mut ssh = tokio::process::Command::from(sandbox.ssh(&["-Tn"], &[SCRIPT, "front-end"])?);
        ssh.stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
        let mut archive = Vec::new();
        let fetch = async {
            let mut ssh = ssh.spawn()?;
            let output = ssh.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
            tokio::time::timeout(TIMEOUT, output.take(MAX_ARCHIVE).read_to_end(&mut archive))
                .await??;
            Self::unpack(&archive)
        };
        let front_end =
            fetch.await.map_err(|error| Error::Io("use the sandbox's editor", error))?;
        files::remove(&folder)?;
        files::create_folder(&folder)?;
        files::write(&path, &archive)?;
        Ok(front_end)
    }

    fn unpack(archive: &[u8]) -> io::Result<Self> {
        let mut files = BTreeMap::new();
        for entry in tar::Archive::new(archive).entries()? {
            let mut entry = entry?;
            if entry.header().entry_type().is_file() {
                let mut contents = Vec::new();
                entry.read_to_end(&mut contents)?;
                files.insert(entry.path()?.to_string_lossy().into_owned(), Bytes::from(contents));
            }
        }
        let mut digest = Sha256::new();
        for part in files.iter().flat_map(|(path, contents)| [path.as_bytes(), contents]) {
            digest.update(Sha256::digest(part));
        }
        match Hash(digest.finalize().into()).to_string() {
            found if found == DIGEST => Ok(Self(files)),
            found => Err(io::Error::other(format!(
                "its files have been changed, or are of another version (their digest is {found}); open a new sandbox first"
            ))),
        }
    }

    pub(super) fn file(&self, path: &str) -> Option<Bytes> {
        self.0.get(path).cloned()
    }

    /// The folder below which the server expects every request.
    pub(super) fn prefix(&self) -> String {
        let product = self.file("product.json").unwrap_or_default();
        let product: serde_json::Value = serde_json::from_slice(&product).unwrap_or_default();
        format!("/stable-{}", product["commit"].as_str().unwrap_or_default())
    }
}
