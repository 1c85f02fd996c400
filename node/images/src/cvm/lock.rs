//! The lock file, which pins by digest every package that is in a CVM image or is used to build it.

use crate::ImageError;

const BUILT_IN: &str = include_str!("../../cvm/lock");
const VERSION: &str = "version 1";
/// A package from each of the sources that `customize.sh` installs from.
const TOOLS: [&str; 4] = ["py-rattler", "nodejs", "code-server", "@devcontainers/cli"];

/// A parsed lock. Every field has been checked to be safe in the recipes' commands and paths.
#[derive(Debug, Clone)]
pub struct Lock(Vec<Pin>);

#[derive(Debug, Clone)]
pub(super) struct Pin {
    /// `deb`, `conda`, `npm` or `pypi`.
    pub(super) kind: String,
    pub(super) name: String,
    pub(super) version: String,
    pub(super) algorithm: String,
    pub(super) digest: String,
    /// The package's path, which is appended to the mirror's URL.
    path: String,
    /// The comma-separated sets that include the package, such as `dev,tools`.
    pub(super) sets: String,
}

impl Default for Lock {
    fn default() -> Self {
        BUILT_IN.parse().expect("a test reads the built-in lock")
    }
}

impl std::str::FromStr for Lock {
    type Err = ImageError;

    fn from_str(text: &str) -> Result<Self, ImageError> {
        let numbered = (1..).zip(text.lines().map(str::trim));
        let mut lines = numbered.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
        let (number, first) = lines.next().unwrap_or((1, ""));
        if first != VERSION {
            return Err(ImageError::Lock(number, "it is not a lock of version 1"));
        }
        let pin = |(number, line)| {
            Pin::read(line).ok_or(ImageError::Lock(number, "it is not a pinned package"))
        };
        lines.map(pin).collect::<Result<_, _>>().map(Self)
    }
}

impl std::fmt::Display for Lock {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        writeln!(f, "{VERSION}")?;
        self.0.iter().try_for_each(|Pin { kind, name, version, algorithm, digest, path, sets }| {
            writeln!(f, "{kind} {name} {version} {algorithm}:{digest} {path} {sets}")
        })
    }
}

impl Lock {
    pub(super) fn pins(&self) -> &[Pin] {
        &self.0
    }

    /// Checks that the lock pins the tools that are not Debian's, as one from an earlier release may not.
    pub(super) fn check_tools(&self) -> Result<(), ImageError> {
        let is_pinned = |name: &&str| self.0.iter().any(|it| it.name == *name && it.kind != "deb");
        let missing = TOOLS.into_iter().find(|name| !is_pinned(name));
        missing.map_or(Ok(()), |name| Err(ImageError::NotPinned(name.into())))
    }
}

impl Pin {
    fn read(line: &str) -> Option<Self> {
        let has_safe_characters =
            line.chars().all(|c| c.is_ascii_alphanumeric() || " \t+-.,:~_%@/".contains(c));
        let fields = Vec::from_iter(line.split_whitespace());
        let [kind, name, version, digest, path, sets] = fields[..] else { return None };
        let (algorithm, digest) = digest.split_once(':')?;
        let is_valid = matches!(
            (kind, algorithm, digest.len()),
            ("deb" | "conda" | "pypi", "sha256", 64) | ("npm", "sha512", 128)
        ) && digest.bytes().all(|it| it.is_ascii_hexdigit())
            && !name.starts_with('-')
            && match kind {
                "deb" => path.starts_with("/pool/") || path.starts_with("-security/pool/"),
                "conda" => path.starts_with("/linux-64/") || path.starts_with("/noarch/"),
                _ => true,
            };
        let fields = [kind, name, version, algorithm, path, sets];
        let [kind, name, version, algorithm, path, sets] = fields.map(Into::into);
        let digest = digest.to_ascii_lowercase();
        (has_safe_characters && is_valid).then_some(Self {
            kind,
            name,
            version,
            algorithm,
            digest,
            path,
            sets,
        })
    }

    pub(super) fn is_in(&self, set: &str) -> bool {
        self.sets.split(',').any(|it| it == set)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_built_in_lock_pins_all_that_the_recipes_name() {
        let lock = Lock::default();
        let has = |set: &str, name: &str| lock.0.iter().any(|it| it.name == name && it.is_in(set));
        let entries = |text: &'static str| {
            text.lines().filter(|it| !it.starts_with('#')).map(str::split_whitespace)
        };
        for mut line in entries(include_str!("../../cvm/packages")) {
            let set = line.next().unwrap_or_default();
            line.filter(|it| !it.starts_with('?'))
                .for_each(|name| assert!(has(set, name), "{name}"));
        }
        let sandbox = entries(include_str!("../../sandbox/packages")).flatten();
        sandbox.for_each(|name| assert!(has("sandbox", name), "{name}"));
        let versions = include_str!("../../sandbox/pin.sh").split([' ', '=', '@', '\n']);
        let is_version =
            |it: &&str| it.split('.').filter_map(|n| n.parse::<u32>().ok()).count() == 3;
        for version in versions.filter(is_version) {
            assert!(lock.0.iter().any(|it| it.version == version && it.kind != "deb"), "{version}");
        }
        lock.check_tools().unwrap();
        let older = Lock(lock.0.iter().filter(|it| it.kind != "conda").cloned().collect());
        assert!(older.check_tools().unwrap_err().to_string().contains("does not pin nodejs"));
    }

    #[test]
    fn a_lock_is_normalised_and_unsafe_fields_are_refused() {
        let line = format!("deb bash 5.2 sha256:{} /pool/main/b/bash.deb tools", "ab".repeat(32));
        let read = |line: &str| format!("# mine\r\n {VERSION} \r\n\r\n{line}\r\n").parse::<Lock>();
        assert_eq!(
            read(&line.replace("ab", "AB").replace(' ', "  ")).unwrap().to_string(),
            format!("{VERSION}\n{line}\n")
        );
        for (from, to) in [
            ("sha256", "md5"),
            ("/pool", "@elsewhere/pool"),
            ("bash 5", "--bash 5"),
            ("5.2", "$(id)"),
            ("abab", "../."),
        ] {
            assert!(matches!(read(&line.replace(from, to)), Err(ImageError::Lock(4, _))), "{to}");
        }
    }
}
