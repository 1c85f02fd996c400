//! Atomically moving a file, a link or a tree into place, also across file systems.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::Result;
use crate::error::IoContext;

const SET_GROUP_ID: u32 = 0o2000;

/// The temporary name from which `path` is renamed. Copies hold the store's lock, so a fixed name is
/// enough, and it lets a later replay clean up after one that was killed.
pub(super) fn temp_beside(path: &Path) -> PathBuf {
    path.with_file_name(".umbra-draft")
}

/// Moves a file or a tree from the store to `to`, replacing any file there.
pub(crate) fn install(from: &Path, to: &Path) -> Result<()> {
    inherit_owner(from, to);
    move_tree(from, to).writing(to)
}

pub(super) fn install_link(target: &Path, to: &Path) -> Result<()> {
    replace(to, |temp| symlink(target, temp).inspect(|()| inherit_owner(temp, to))).writing(to)
}

pub(super) fn install_copy(from: &Path, to: &Path) -> Result<()> {
    replace(to, |temp| copy_tree(from, temp).inspect(|()| inherit_owner(temp, to))).writing(to)
}

pub(super) fn move_tree(from: &Path, to: &Path) -> io::Result<()> {
    match fs::rename(from, to) {
        Err(error) if error.kind() == ErrorKind::CrossesDevices => {
            replace(to, |temp| copy_tree(from, temp))?;
            let discarded = temp_beside(from);
            remove(&discarded)?;
            fs::rename(from, &discarded)?;
            remove(&discarded)
        }
        moved => moved,
    }
}

fn replace(to: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let temp = temp_beside(to);
    remove(&temp)?;
    make(&temp).and_then(|()| fs::rename(&temp, to)).inspect_err(|_| drop(remove(&temp)))
}

/// Copies a file or a tree without links, and syncs each file to disk.
pub(super) fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    for entry in WalkDir::new(from) {
        let entry = entry?;
        let below = entry.path().strip_prefix(from).ok().filter(|_| entry.depth() > 0);
        let copy = below.map_or(to.to_owned(), |below| to.join(below));
        if entry.file_type().is_dir() {
            fs::create_dir(&copy)?;
        } else {
            fs::copy(entry.path(), &copy)?;
            File::open(&copy)?.sync_all()?;
        }
        // Changing the owner fails unless this is root.
        let owner = entry.metadata()?;
        let _ = lchown(&copy, Some(owner.uid()), Some(owner.gid()));
    }
    Ok(())
}

pub(super) fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

/// Creates a folder and its missing parents, for the owner of the folder above them.
pub(crate) fn create_folders(path: &Path) -> Result<()> {
    let top = path.ancestors().take_while(|folder| !folder.exists()).last();
    fs::create_dir_all(path).writing(path)?;
    top.inspect(|top| inherit_owner(top, top));
    Ok(())
}

/// Gives `new` the owner of the folder that `to` is in, so that files copied under sudo stay the user's and
/// a setgid folder keeps its group. Where that is not permitted, nothing changes.
pub(super) fn inherit_owner(new: &Path, to: &Path) {
    let Some(Ok(folder)) = to.parent().map(Path::metadata) else { return };
    let is_root = rustix::process::geteuid().is_root();
    let is_shared = folder.mode() & SET_GROUP_ID != 0;
    if (is_root && folder.uid() != 0) || is_shared {
        for entry in WalkDir::new(new).follow_root_links(false).into_iter().flatten() {
            let _ = lchown(entry.path(), is_root.then_some(folder.uid()), Some(folder.gid()));
        }
    }
}
