//! A second container, for when an agent has broken its sandbox. It runs on the unchanged image, has no
//! network, and has the sandbox's files at `/sandbox`.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::CWD;
use rustix::mount::{MountFlags, MoveMountFlags, OpenTreeFlags, mount, move_mount, open_tree};
use rustix::process::Pid;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use umbra_store::files;

use crate::container::on_own_thread;
use crate::disk::Disk;
use crate::failure::Context;
use crate::ids::IdRange;
use crate::runc::{self, RESCUES};
use crate::staging::Staging;
use crate::{
    CertificateAuthority, Sandbox, SandboxError, Spec, control, launch, processes, rootfs, sys,
};

/// A running rescue container. Dropping this removes it, and removing its sandbox ends it.
#[derive(Debug)]
pub struct Rescue(Sandbox);

impl Rescue {
    /// Starts one for the sandbox of `spec`. Unless that is `running`, the caller must not start it
    /// while the rescue container exists, because its files can be mounted only once.
    pub async fn start(
        spec: &Spec,
        running: Option<&Sandbox>,
        ca: &CertificateAuthority,
    ) -> Result<Self, SandboxError> {
        let ids = IdRange::of(&spec.folder)?;
        let disk = Disk::find(spec)?;
        let folder_limit = disk.folder_limit();
        let init = running.map(|sandbox| sandbox.init.pid);
        let broken = spec.clone();
        let files = on_own_thread(move || match init {
            Some(init) => root_of(init).context("find the sandbox's files"),
            None => mount_root(&broken, &disk, ids),
        });
        let files = files.await?;

        let name = umbra_ledger::Hash(umbra_ledger::random()).short();
        let own = Spec {
            folder: spec.folder.join(RESCUES).join(&name),
            id: format!("{}-{name}", spec.id),
            hostname: "rescue".into(),
            ..spec.clone()
        };
        let folder = own.folder.clone();
        let started = Sandbox::start_with(own, ca, move |runc, own| {
            launch::run(runc, own, ids, folder_limit, |staging| {
                let in_memory =
                    |at: &Path| Ok(mount("umbra", at, "tmpfs", MountFlags::empty(), c"size=256m")?);
                rootfs::assemble(
                    staging,
                    &own.image,
                    in_memory,
                    &control::folder(&own.folder),
                    ids,
                )?;
                attach(&files, &staging.root().join("sandbox")).map_err(SandboxError::Mount)
            })
        });
        started.await.map(Self).inspect_err(|_| remove(&folder))
    }

    /// The container, in which sessions are opened as in a sandbox.
    pub fn container(&self) -> &Sandbox {
        &self.0
    }
}

impl Drop for Rescue {
    fn drop(&mut self) {
        tokio::task::block_in_place(|| remove(&self.0.spec.folder));
    }
}

fn remove(folder: &Path) {
    if let Err(error) = runc::remove(folder).and_then(|()| Ok(files::remove(folder)?)) {
        tracing::warn!("{error}");
    }
}

/// A copy of the mount at `path`, without the mounts below it.
fn detached(path: &Path) -> io::Result<OwnedFd> {
    Ok(open_tree(CWD, path, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?)
}

fn attach(tree: &OwnedFd, at: &Path) -> io::Result<()> {
    fs::create_dir(at)?;
    Ok(move_mount(tree, "", CWD, at, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

/// The root of a running container. This moves the calling thread into its mount namespace.
fn root_of(init: Pid) -> io::Result<OwnedFd> {
    let namespace = File::open(processes::path(init).join("ns/mnt"))?;
    // A thread can enter a mount namespace only once it has a root folder of its own.
    sys::unshare_mounts()?;
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount))?;
    detached(Path::new("/"))
}

fn mount_root(spec: &Spec, disk: &Disk, ids: IdRange) -> Result<OwnedFd, SandboxError> {
    let staging = Staging::create().map_err(SandboxError::Mount)?;
    rootfs::assemble(
        &staging,
        &spec.image,
        |at| disk.mount(at),
        &control::folder(&spec.folder),
        ids,
    )?;
    detached(&staging.root()).map_err(SandboxError::Mount)
}
