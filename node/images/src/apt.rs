//! Finding the apt sources of this machine's own distribution.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use url::Url;

use crate::ImageError;

const FORMAT: &str = "$(REPO_URI)\t$(RELEASE)\t$(COMPONENT)\t$(ORIGIN)";
const DISTRIBUTIONS: [&str; 2] = ["Debian", "Ubuntu"];

/// One `deb` line of apt's sources. Its `Debug` form is hashed into a sandbox image's id.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AptSource {
    /// The archive, without any credentials.
    pub url: Url,
    /// Such as `bookworm` or `bookworm-security`.
    pub suite: String,
    /// Such as `main`.
    pub components: BTreeSet<String>,
}

impl std::fmt::Display for AptSource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "deb {} {}", self.url, self.suite)?;
        self.components.iter().try_for_each(|component| write!(f, " {component}"))
    }
}

/// The distribution's own apt sources, with the base suite first. Third-party sources are left out.
///
/// Where apt keeps no package index, as in containers, building one takes a second. If `cache` is
/// given, the index is kept there.
pub fn host_sources(cache: Option<&Path>) -> Result<Vec<AptSource>, ImageError> {
    let apt = umbra_sandbox::program("apt-get", "apt")?;
    let index = cache
        .filter(|it| it.is_dir())
        .map(|it| format!("-oDir::Cache::pkgcache={}", it.join("apt-index").display()));
    let list = |options: &[&str]| {
        let mut apt = Command::new(&apt);
        apt.args(["indextargets", "--format", FORMAT]).args(options).args(&index);
        let output = apt.arg("Created-By: Packages").output();
        output.map(|it| String::from_utf8_lossy(&it.stdout).into_owned()).unwrap_or_default()
    };
    let mut sources = select(&list(&[]), |_, origin| DISTRIBUTIONS.contains(&origin));
    if sources.is_empty() {
        // The origin is missing before `apt-get update` has run, and a mirror may have its own
        // origin. So fall back to recognising the distribution's suites by their code name.
        let release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
        let codename = release.lines().find_map(|line| line.strip_prefix("VERSION_CODENAME="));
        let codename = codename.unwrap_or_default().trim_matches('"');
        sources = select(&list(&["--no-release-info"]), |suite, _| {
            matches!(suite.strip_prefix(codename), Some("" | "-updates" | "-security"))
        });
    }
    if sources.is_empty() { Err(ImageError::NoSources) } else { Ok(sources) }
}

/// The archive from which this machine gets Debian.
pub(crate) fn debian_mirror(cache: &Path) -> Result<Url, ImageError> {
    let is_debian = std::fs::read_to_string("/etc/os-release")
        .is_ok_and(|it| it.lines().any(|line| line == "ID=debian"));
    let sources = host_sources(Some(cache)).ok().filter(|_| is_debian);
    sources.and_then(|all| Some(all.first()?.url.clone())).ok_or(ImageError::NoMirror)
}

/// Parses lines in [`FORMAT`], keeps those for which `is_wanted(suite, origin)`, and merges the
/// components of each source. The shortest suite comes first, which is the base suite.
fn select(targets: &str, is_wanted: impl Fn(&str, &str) -> bool) -> Vec<AptSource> {
    let mut found: BTreeMap<(usize, &str, Url), BTreeSet<String>> = BTreeMap::new();
    for line in targets.lines() {
        if let [uri, suite, component, origin] = line.split('\t').collect::<Vec<_>>()[..]
            && is_wanted(suite, origin)
            && ["main", "universe", "contrib"].contains(&component)
            && let Some(url) = archive(uri)
        {
            found.entry((suite.len(), suite, url)).or_default().insert(component.to_owned());
        }
    }
    let sources = found.into_iter().map(|((_, suite, url), components)| AptSource {
        url,
        suite: suite.into(),
        components,
    });
    sources.collect()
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
    fn only_the_distribution_is_taken_and_never_with_credentials() {
        let targets = "https://me:pw@mirror.test/ubuntu/\tnoble-updates\tmain\tUbuntu\n\
            https://me:pw@mirror.test/ubuntu/\tnoble\tuniverse\tUbuntu\n\
            https://me:pw@mirror.test/ubuntu/\tnoble\tmain\tUbuntu\n\
            https://vendor.test/\tnoble\tmain\tVendor\n";
        let sources = select(targets, |_, origin| DISTRIBUTIONS.contains(&origin));
        let lines: Vec<String> = sources.iter().map(ToString::to_string).collect();
        assert_eq!(
            lines,
            [
                "deb https://mirror.test/ubuntu/ noble main universe",
                "deb https://mirror.test/ubuntu/ noble-updates main"
            ]
        );
    }
}
