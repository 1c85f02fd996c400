//! The paths that a sandbox may not write, because git would run what they say.
//!
//! Commits, branches and the index come through. Hooks and configuration do not, wherever they are
//! kept, and no folder is made into a repository that was not one.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// What may change in a repository's own folder.
const HISTORY: [&str; 8] =
    ["objects", "refs", "logs", "packed-refs", "index", "head", "orig_head", "shallow"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Folder,
    File,
    Link,
}

/// The rules for one folder on this machine.
pub(super) struct OffLimits {
    root: PathBuf,
    /// Hooks and included configuration that are kept among the ordinary files.
    named: Vec<PathBuf>,
}

impl OffLimits {
    /// `root` must be canonical.
    pub(super) fn under(root: &Path) -> Self {
        let ask = |words: &[&str]| {
            let said = Command::new("git").arg("-C").arg(root).args(words).output();
            let said = said.map(|said| said.stdout).unwrap_or_default();
            let lines = said.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
            lines.map(|line| PathBuf::from(OsStr::from_bytes(line))).collect::<Vec<_>>()
        };
        let own = |name| ask(&["rev-parse", "--path-format=absolute", "--git-path", name]);
        let (hooks, config) = (own("hooks"), own("config"));
        let includes = ask(&["config", "--type=path", "--get-regexp", r"^include(if\..*)?\.path$"]);
        let includes = includes.iter().filter_map(|line| {
            Some(config.first()?.with_file_name(line.to_str()?.split_once(".path ")?.1))
        });
        let linked =
            hooks.iter().flat_map(|folder| folder.read_dir().into_iter().flatten().flatten());
        // husky's hooks, in `.husky/_`, run the files beside that folder.
        let husky = hooks
            .iter()
            .filter(|it| it.ends_with("_"))
            .filter_map(|it| it.parent().map(Path::to_owned));
        let named =
            includes.chain(linked.map(|hook| hook.path())).chain(husky).chain(hooks.clone());
        let named =
            named.flat_map(|path| [path.canonicalize().ok(), Some(resolved(&path))]).flatten();
        Self {
            root: root.to_owned(),
            named: named.map(|path| folded(path.as_os_str()).into()).collect(),
        }
    }

    /// Why `path`, which is below the root, may not be written or deleted.
    pub(super) fn forbids(&self, path: &Path, kind: Kind) -> Option<&'static str> {
        let whole = PathBuf::from(folded(self.root.join(path).as_os_str()));
        let parts: Vec<String> = path.iter().map(folded).collect();
        let within = self.repository(path, &parts).map(|depth| &parts[depth..]);
        let is_named = |named: &PathBuf| {
            whole.starts_with(named) || (kind != Kind::Folder && named.starts_with(&whole))
        };
        let is_allowed = match within {
            _ if self.named.iter().any(is_named) => false,
            None => kind == Kind::Folder || parts.last().is_none_or(|name| name != "head"),
            Some([]) => kind == Kind::Folder,
            // Through `objects/info/alternates`, git would read another folder.
            Some([first, second, ..]) if first == "objects" && second == "info" => false,
            Some([first, ..]) => kind != Kind::Link && HISTORY.contains(&first.as_str()),
        };
        (!is_allowed).then_some("it could change git's hooks or configuration")
    }

    /// Whether `path` is among a repository's objects, which only ever get added to.
    pub(super) fn is_object(&self, path: &Path) -> bool {
        let parts: Vec<String> = path.iter().map(folded).collect();
        self.repository(path, &parts)
            .is_some_and(|depth| parts.get(depth).is_some_and(|it| it == "objects"))
    }

    /// How many parts of `path` lead to a repository's own folder, if it is in one.
    fn repository(&self, path: &Path, parts: &[String]) -> Option<usize> {
        (0..=parts.len()).find(|depth| {
            let folder = self.root.join(path.iter().take(*depth).collect::<PathBuf>());
            parts[..*depth].last().is_some_and(|name| name == ".git" || name == "git~1")
                || (folder.join("HEAD").exists()
                    && (folder.join("objects").exists() || folder.join("commondir").exists()))
        })
    }
}

/// A name as the most lenient file systems compare it: without case, invisible characters or
/// trailing dots and spaces.
fn folded(name: &OsStr) -> String {
    let is_invisible = |c: &char| matches!(c, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    let name: String =
        name.to_string_lossy().to_lowercase().chars().filter(|c| !is_invisible(c)).collect();
    name.trim_end_matches(['.', ' ']).to_owned()
}

/// `path` without its `..` parts, for one that may not exist yet.
fn resolved(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut so_far, part| {
        if part == std::path::Component::ParentDir {
            so_far.pop();
        } else {
            so_far.push(part);
        }
        so_far
    })
}
