//! Paths as git stores them: bytes, with `/` as the separator. A copy's root folder is the empty path.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use bstr::{BStr, BString, ByteSlice};
use rustix::io::Errno;

use crate::Result;
use crate::error::IoContext;

pub(crate) fn to_path(path: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(path))
}

pub(crate) fn from_path(path: impl AsRef<OsStr>) -> BString {
    path.as_ref().as_bytes().into()
}

/// The local path of `path`, which is relative to `root`.
pub(crate) fn under(root: &Path, path: &[u8]) -> PathBuf {
    if path.is_empty() { root.to_owned() } else { root.join(to_path(path)) }
}

pub(crate) fn join(folder: &[u8], name: &[u8]) -> BString {
    let separator: &[u8] = if folder.is_empty() || name.is_empty() { b"" } else { b"/" };
    [folder, separator, name].concat().into()
}

/// Appends the slash that marks a folder for git's ignore rules.
pub(crate) fn with_slash(path: &[u8]) -> BString {
    [path, b"/"].concat().into()
}

pub(crate) fn without_slash(path: &[u8]) -> &BStr {
    path.strip_suffix(b"/").unwrap_or(path).as_bstr()
}

/// Encodes a list of paths as `git -z` and `tar --null` read it.
pub(crate) fn nul_terminated(paths: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    paths.into_iter().flat_map(|path| [path.as_ref(), b"\0"].concat()).collect()
}

/// The ancestors of `path`, outermost first: `a/b/c` yields `a` and `a/b`.
pub(crate) fn parents(path: &[u8]) -> impl Iterator<Item = &BStr> {
    path.find_iter("/").map(|end| path[..end].as_bstr())
}

pub(crate) fn parent(path: &[u8]) -> &BStr {
    path.rsplit_once_str("/").unwrap_or_default().0.as_bstr()
}

pub(crate) fn file_name(path: &[u8]) -> &BStr {
    path.rsplit_once_str("/").map_or(path, |(_, name)| name).as_bstr()
}

/// Strips `folder` from `path`. Returns `None` if `path` is not inside `folder`.
pub(crate) fn relative_to<'a>(path: &'a [u8], folder: &[u8]) -> Option<&'a BStr> {
    let rest = path.strip_prefix(folder)?;
    Some(if folder.is_empty() { rest } else { rest.strip_prefix(b"/")? }.as_bstr())
}

/// The name that `path` gets when copied into a folder. As with `cp`, `folder/.` means its contents.
pub(crate) fn destination_name(path: &Path) -> &OsStr {
    let is_contents = path.as_os_str().as_bytes().ends_with(b"/.");
    path.file_name().filter(|_| !is_contents).unwrap_or(".".as_ref())
}

/// Normalizes a name as the most lenient file systems do: no case, invisible characters, or trailing dots
/// and spaces.
pub(crate) fn folded(name: &[u8]) -> String {
    let is_invisible = |c: &char| matches!(c, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    let lowercase = name.to_str_lossy().to_lowercase();
    let visible: String = lowercase.chars().filter(|c| !is_invisible(c)).collect();
    visible.trim_end_matches(['.', ' ']).to_owned()
}

/// Whether any file system would treat `name` as `.git`.
pub(crate) fn is_dot_git(name: &[u8]) -> bool {
    [".git", "git~1"].contains(&folded(name).as_str())
}

/// Removes the `..` components lexically, so `path` need not exist.
pub(crate) fn normalized(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir {
            normal.pop();
        } else {
            normal.push(part);
        }
    }
    normal
}

/// Makes `path` absolute, and resolves the links in the part of it that exists.
pub(crate) fn resolved(path: &Path) -> Result<PathBuf> {
    let absolute = std::path::absolute(path).reading(path)?;
    let existing = absolute.ancestors().find(|above| above.exists()).unwrap_or(&absolute);
    let rest = absolute.strip_prefix(existing).unwrap_or(Path::new(""));
    Ok(normalized(&existing.canonicalize().reading(existing)?.join(rest)))
}

/// The metadata of `path`, without following a final link. Returns `None` if it does not exist.
pub(crate) fn lstat(path: &Path) -> Result<Option<Metadata>> {
    let absent = [Errno::NOENT, Errno::NOTDIR, Errno::LOOP].map(Some);
    match path.symlink_metadata() {
        Err(error) if absent.contains(&Errno::from_io_error(&error)) => Ok(None),
        found => found.map(Some).reading(path),
    }
}

/// The paths of the entries of `folder`, which is relative to `root`.
pub(crate) fn children(root: &Path, folder: &[u8]) -> Result<Vec<BString>> {
    let local = under(root, folder);
    let entries = std::fs::read_dir(&local).reading(&local)?;
    entries.map(|entry| Ok(join(folder, entry.reading(&local)?.file_name().as_bytes()))).collect()
}

/// Whether `path` is a folder, and not a link to one.
pub(crate) fn is_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_dir())
}

/// A cache of absolute paths that are folders and have no link among their components.
#[derive(Debug, Default)]
pub(crate) struct RealFolders(HashSet<PathBuf>);

impl RealFolders {
    pub(crate) fn contains(&mut self, folder: &Path) -> bool {
        if self.0.contains(folder) {
            return true;
        }
        let is_real = self.is_reachable(folder) && is_folder(folder);
        is_real && self.0.insert(folder.to_owned())
    }

    /// Whether every ancestor of `path` is a real folder, so that writing to `path` follows no link.
    pub(crate) fn is_reachable(&mut self, path: &Path) -> bool {
        path.parent().is_none_or(|folder| self.contains(folder))
    }

    /// Creates the missing ancestors of `path`. Returns false if a file or a link is in the way.
    pub(crate) fn create_parents(&mut self, path: &Path) -> Result<bool> {
        let Some(folder) = path.parent().filter(|it| !self.contains(it)) else { return Ok(true) };
        if !self.create_parents(folder)? || lstat(folder)?.is_some() {
            return Ok(false);
        }
        std::fs::create_dir(folder).writing(folder).map(|()| true)
    }
}
