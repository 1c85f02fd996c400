//! This machine's apt sources for its own distribution.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use url::Url;

use crate::ImageError;

const FORMAT: &str = "$(REPO_URI)\t$(RELEASE)\t$(COMPONENT)\t$(ORIGIN)";
const DISTRIBUTIONS: [&str; 2] = ["Debian", "Ubuntu"];

/// One `deb` line.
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

/// The sources of the distribution itself, its base suite first. Third parties' are left out.
///
/// Where apt keeps no index, as in containers, making one takes it a second; `cache` may keep that.
pub fn host_sources(cache: Option<&Path>) -> Result<Vec<AptSource>, ImageError> {
    let apt = umbra_sandbox::program("apt-get", "apt")?;
    let index = cache
        .filter(|it| it.is_dir())
        .map(|it| format!("-oDir::Cache::pkgcache={}", it.join("apt-index").display()));
    let list = |options: &[&str]| {
        let mut command = Command::new(&apt);
        command
            .args(["indextargets", "--format", FORMAT])
            .args(options)
            .args(&index)
            .arg("Created-By: Packages");
        command
            .output()
            .map(|output| String::from_utf8_lossy(&output.stdout).into_owned())
            .unwrap_or_default()
    };
    let mut sources = select(&list(&[]), |_, origin| DISTRIBUTIONS.contains(&origin));
    if sources.is_empty() {
        // Until `apt-get update` has run, or under a mirror's own name, only the suite tells.
        let release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
        let codename = release
            .lines()
            .find_map(|line| line.strip_prefix("VERSION_CODENAME="))
            .unwrap_or_default();
        sources = select(&list(&["--no-release-info"]), |suite, _| {
            matches!(
                suite.strip_prefix(codename.trim_matches('"')),
                Some("" | "-updates" | "-security")
            )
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

/// Cloud images name a file that lists mirrors. The first of them is taken.
fn archive(uri: &str) -> Option<Url> {
    let listed = uri
        .strip_prefix("mirror+file:")
        .map(|path| std::fs::read_to_string(path.trim_end_matches('/')));
    let listed = listed.transpose().ok()?;
    let mut words = listed.as_deref().unwrap_or(uri).split_whitespace();
    let mut url = Url::parse(words.find(|word| word.starts_with("http"))?).ok()?;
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
