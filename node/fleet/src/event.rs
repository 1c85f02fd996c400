//! Waiting for another process on this machine to exit, or to replace a file.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use rustix::process::Pid;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// A pidfd or an inotify descriptor. If the system cannot provide one, [`Self::wait`] only sleeps,
/// so callers must check their condition in a loop.
pub(crate) struct Event(Option<pipe::Receiver>);

impl Event {
    /// Fires when the process exits.
    pub(crate) fn exit_of(pid: Pid) -> Self {
        Self::new(open_pidfd(pid))
    }

    /// Fires when a file is renamed into `folder`, which is how `files::write` replaces one.
    pub(crate) fn write_in(folder: &Path) -> Self {
        Self::new(open_inotify(folder))
    }

    fn new(descriptor: Option<OwnedFd>) -> Self {
        Self(descriptor.and_then(|it| pipe::Receiver::from_owned_fd_unchecked(it).ok()))
    }

    pub(crate) async fn wait(&mut self) {
        match &mut self.0 {
            // The read waits until the descriptor is readable. On a pidfd, it then fails.
            Some(descriptor) => drop(descriptor.read(&mut [0; 4096]).await),
            None => tokio::time::sleep(POLL_INTERVAL).await,
        }
    }
}

cfg_select! {
    all(target_os = "linux", not(portable)) => {
        fn open_pidfd(pid: Pid) -> Option<OwnedFd> {
            rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::NONBLOCK).ok()
        }

        fn open_inotify(folder: &Path) -> Option<OwnedFd> {
            use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
            let inotify = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).ok()?;
            inotify::add_watch(&inotify, folder, WatchFlags::MOVED_TO).ok().map(|_| inotify)
        }
    }
    _ => {
        fn open_pidfd(_: Pid) -> Option<OwnedFd> { None }
        fn open_inotify(_: &Path) -> Option<OwnedFd> { None }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_event_fires_after_its_cause_and_not_before() {
        let folder = tempfile::tempdir().unwrap();
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let mut events = [Event::exit_of(Pid::from_child(&child)), Event::write_in(folder.path())];
        for event in &mut events {
            assert!(tokio::time::timeout(4 * POLL_INTERVAL, event.wait()).await.is_err());
        }
        child.kill().unwrap();
        events[0].wait().await;
        child.wait().unwrap();
        for _ in 0..2 {
            umbra_store::files::write(&folder.path().join("file"), b"").unwrap();
            events[1].wait().await;
        }
    }
}
