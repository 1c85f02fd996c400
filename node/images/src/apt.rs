//! Finding the mirrors from which this machine gets Debian.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;
use sha2::{Digest, Sha256};
use umbra_store::files;
use url::Url;
use walkdir::WalkDir;

use crate::ImageError;

const FORMAT: &str = "$(REPO_URI)\t$(RELEASE)\t$(COMPONENT)\t$(ORIGIN)";
/// The release of Debian in sandboxes. `bootstrap.sh` and `lock.sh` repeat it.
const SUITE: &str = "trixie";

/// One `deb` line of apt's sources, for the component `main`. Its `Debug` form is hashed into a sandbox image's id.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AptSource {
    /// The archive, without any credentials.
    pub url: Url,
    /// Such as `bookworm` or `bookworm-security`.
    pub suite: String,
}

impl std::fmt::Display for AptSource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "deb {} {} main", self.url, self.suite)
    }
}

/// This machine's sources of Debian, with the base suite first. Another distribution has none.
///
/// Where apt keeps no package index, as in containers, building one takes a second. If `cache` is
/// given, the index is kept there.
pub fn host_sources(cache: Option<&Path>) -> Vec<AptSource> {
    let release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
    let index = cache
        .filter(|it| it.is_dir())
        .map(|it| format!("-oDir::Cache::pkgcache={}", it.join("apt-index").display()));
    let list = |options: &[&str]| {
        let mut apt = Command::new("apt-get");
        apt.args(["indextargets", "--format", FORMAT]).args(options).args(&index);
        let output = apt.arg("Created-By: Packages").output();
        output.map(|it| String::from_utf8_lossy(&it.stdout).into_owned()).unwrap_or_default()
    };
    let sources = select(&list(&[]), |_, origin| origin == "Debian");
    if !sources.is_empty() || !release.lines().any(|line| line == "ID=debian") {
        return sources;
    }
    // The origin is missing before `apt-get update` has run, and a mirror may have its own
    // origin. So fall back to recognising Debian's suites by their code name.
    let codename = release.lines().find_map(|line| line.strip_prefix("VERSION_CODENAME="));
    let codename = codename.unwrap_or_default().trim_matches('"');
    select(&list(&["--no-release-info"]), |suite, _| pocket(suite, codename).is_some())
}

/// What follows `base` in the name of one of its suites that a sandbox uses.
fn pocket<'a>(suite: &'a str, base: &str) -> Option<&'a str> {
    suite.strip_prefix(base).filter(|rest| ["", "-updates", "-security"].contains(rest))
}

/// The sources of a sandbox's release, at the mirrors that this machine uses for its own.
///
/// Every launch needs them, and apt takes 25 ms to answer. So they are kept in `cache` until one of
/// apt's files changes.
pub(crate) fn sandbox_sources(cache: &Path) -> Vec<AptSource> {
    let path = cache.join("apt-sources");
    let version = version_of(["/etc/apt", "/var/lib/apt/lists"].map(PathBuf::from));
    let stored = std::fs::read(&path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
    match stored.filter(|(stored, _): &(String, Vec<(String, String)>)| *stored == version) {
        Some((_, sources)) => {
            let source =
                |(url, suite): (String, _)| Some(AptSource { url: url.parse().ok()?, suite });
            sources.into_iter().filter_map(source).collect()
        }
        None => {
            let sources = for_sandbox(&host_sources(Some(cache)));
            let pairs = Vec::from_iter(sources.iter().map(|it| (it.url.as_str(), &it.suite)));
            // An empty answer may be a passing failure of apt.
            if !sources.is_empty() {
                let _ = files::write(&path, json!([version, pairs]).to_string().as_bytes());
            }
            sources
        }
    }
}

/// A digest that changes whenever a file in `folders`, or the one that `APT_CONFIG` names, does.
fn version_of(folders: impl IntoIterator<Item = PathBuf>) -> String {
    let roots = folders.into_iter().chain(std::env::var_os("APT_CONFIG").map(PathBuf::from));
    let walk = |root| WalkDir::new(root).follow_links(true).sort_by_file_name();
    let mut digest = Sha256::new();
    for file in roots.flat_map(walk).flatten() {
        let changed = file.metadata().ok().map(|it| (it.ctime(), it.ctime_nsec(), it.len()));
        digest.update(format!("{:?} {changed:?}", file.path()));
    }
    data_encoding::HEXLOWER.encode(&digest.finalize())
}

fn for_sandbox(own: &[AptSource]) -> Vec<AptSource> {
    let moved = |AptSource { url, suite }: &AptSource| {
        let suite = format!("{SUITE}{}", pocket(suite, &own.first()?.suite)?);
        Some(AptSource { url: url.clone(), suite })
    };
    own.iter().filter_map(moved).collect()
}

/// The archive from which this machine gets Debian.
pub(crate) fn debian_mirror(cache: &Path) -> Result<Url, ImageError> {
    host_sources(Some(cache)).first().map(|base| base.url.clone()).ok_or(ImageError::NoMirror)
}

/// The archives that `bootstrap.sh` has left in the sources of the image at `root`.
pub(crate) fn archives_in(root: &Path) -> Vec<Url> {
    let files = ["sources.list", "sources.list.d/debian.sources"];
    let read = |file| std::fs::read_to_string(root.join("etc/apt").join(file));
    let text = String::from_iter(files.into_iter().flat_map(read));
    text.lines().filter(|line| !line.starts_with('#')).filter_map(archive).collect()
}

/// Parses lines in [`FORMAT`], and keeps those for which `is_wanted(suite, origin)`. The shortest
/// suite comes first, which is the base suite.
fn select(targets: &str, is_wanted: impl Fn(&str, &str) -> bool) -> Vec<AptSource> {
    let mut found = BTreeSet::new();
    for line in targets.lines() {
        if let [uri, suite, "main", origin] = line.split('\t').collect::<Vec<_>>()[..]
            && is_wanted(suite, origin)
            && let Some(url) = archive(uri)
        {
            found.insert((suite.len(), suite, url));
        }
    }
    found.into_iter().map(|(_, suite, url)| AptSource { url, suite: suite.into() }).collect()
}

/// The archive's URL, without credentials. If `uri` is a file of mirrors, the first is used.
fn archive(uri: &str) -> Option<Url> {
    let listed = uri
        .strip_prefix("mirror+file:")
        .map(|path| std::fs::read_to_string(path.trim_end_matches('/')));
    let listed = listed.transpose().ok()?;
    let mut fields = listed.as_deref().unwrap_or(uri).split_whitespace();
    let mut url = Url::parse(fields.find(|field| field.starts_with("http"))?).ok()?;
    url.set_username("").and_then(|()| url.set_password(None)).ok()?;
    Some(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_of_a_folder_changes_with_its_files() {
        let folder = tempfile::tempdir().unwrap();
        let version = || version_of([folder.path().into()]);
        let mut seen = BTreeSet::new();
        for (name, text) in [("a.list", "one"), ("b.list", "one"), ("a.list", "other")] {
            std::fs::write(folder.path().join(name), text).unwrap();
            assert!(seen.insert(version()) && seen.contains(&version()));
        }
    }

    #[test]
    fn a_sandbox_gets_its_release_from_debians_mirrors_alone_and_never_with_credentials() {
        let targets = "https://me:pw@mirror.test/security/\tbookworm-security\tmain\tDebian\n\
            https://me:pw@mirror.test/debian/\tbookworm-backports\tmain\tDebian\n\
            https://me:pw@mirror.test/debian/\tbookworm\tcontrib\tDebian\n\
            https://me:pw@mirror.test/debian/\tbookworm\tmain\tDebian\n\
            https://vendor.test/\tbookworm\tmain\tVendor\n";
        let sources = for_sandbox(&select(targets, |_, origin| origin == "Debian"));
        let lines: Vec<String> = sources.iter().map(ToString::to_string).collect();
        assert_eq!(
            lines,
            [
                "deb https://mirror.test/debian/ trixie main",
                "deb https://mirror.test/security/ trixie-security main"
            ]
        );
    }
}
