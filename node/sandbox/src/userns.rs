//! User namespaces, by which a user without root gets to be root over their subordinate ids.
//!
//! Such a user's dev node runs in a namespace in which the user is 0 and their subordinate ids are
//! 1 and up. The sandbox's is nested in that, and has only the subordinate ones.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{getegid, geteuid};

use crate::ids::IdRange;
use crate::runc::Runc;
use crate::{Doing, SandboxError, delegation, sys};

/// `count` ids from `inside`, which are the user and group ids from `outside`.
struct Extent {
    inside: u32,
    outside: [u32; 2],
    count: u32,
}

/// Whether this process lacks the machine's own root.
pub fn is_rootless() -> bool {
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    !geteuid().is_root() || map.split_whitespace().ne(["0", "0", "4294967295"])
}

/// Makes a user without root the root of a namespace, by starting this program again in it. If the
/// sandbox in `folder` has outlived its node, the namespace is the one that it was started from.
pub fn become_root(folder: &Path) -> Result<(), SandboxError> {
    if geteuid().is_root() {
        return Ok(());
    }
    delegation::enter_scope();
    let surviving = Runc::at(folder)?.running().and_then(|pid| {
        let own = File::open(format!("/proc/{}/ns/user", pid.as_raw_nonzero())).ok()?;
        sys::parent_namespace(own.as_fd()).ok()
    });
    let namespace = surviving.map_or_else(|| with_own_ids([0, 1]), |it| Ok(it.into()))?;
    let mut again = entering(&namespace)?;
    again.arg("--preserve-credentials").arg(std::env::current_exe().doing("find this program")?);
    Err(again.args(std::env::args_os().skip(1)).exec()).doing("run nsenter")
}

/// Calls `run` with a command that runs `program` as the root of a sandbox's files, with this
/// user's own files in reach. For the machine's root that takes nothing special.
pub fn as_owner_of_files<T>(
    program: impl AsRef<OsStr>,
    run: impl FnOnce(Command) -> T,
) -> Result<T, SandboxError> {
    if !is_rootless() {
        return Ok(run(Command::new(program)));
    }
    let namespace = with_own_ids([IdRange::COUNT, 0])?;
    let mut command = entering(&namespace)?;
    command.arg(program);
    Ok(run(command))
}

/// A namespace with nothing in it, whose root is the first of `ids`.
pub(crate) fn mapping(ids: IdRange) -> Result<File, SandboxError> {
    create(&[Extent { inside: 0, outside: [ids.first; 2], count: IdRange::COUNT }])
}

/// A namespace in which this user, and the first of their subordinate ids, have these numbers.
fn with_own_ids([own, subordinate]: [u32; 2]) -> Result<File, SandboxError> {
    let first = match geteuid().is_root() {
        true => [IdRange::SUBORDINATE.first; 2],
        false => [first_subordinate("/etc/subuid")?, first_subordinate("/etc/subgid")?],
    };
    create(&[
        Extent { inside: own, outside: [geteuid().as_raw(), getegid().as_raw()], count: 1 },
        Extent { inside: subordinate, outside: first, count: IdRange::COUNT },
    ])
}

fn first_subordinate(file: &str) -> Result<u32, SandboxError> {
    let name = Command::new("id").arg("-un").output().doing("find this user's name")?.stdout;
    let name = String::from_utf8_lossy(&name).trim().to_owned();
    let number = geteuid().as_raw().to_string();
    let listed = fs::read_to_string(file).unwrap_or_default();
    let first =
        listed.lines().find_map(|line| match line.trim().split(':').collect::<Vec<_>>()[..] {
            [user, first, count] if [&name, &number].iter().any(|it| *it == user) => first
                .parse()
                .ok()
                .filter(|_| count.parse().is_ok_and(|count: u32| count >= IdRange::COUNT)),
            _ => None,
        });
    first.ok_or(SandboxError::NoSubordinateIds(name))
}

fn entering(namespace: &File) -> Result<Command, SandboxError> {
    rustix::io::fcntl_setfd(namespace, rustix::io::FdFlags::empty())
        .doing("pass on a namespace")?;
    let mut command = Command::new("nsenter");
    command.arg(format!("--user=/proc/self/fd/{}", namespace.as_raw_fd()));
    Ok(command)
}

fn create(extents: &[Extent]) -> Result<File, SandboxError> {
    if !geteuid().is_root() {
        crate::program("newuidmap", "uidmap")?;
    }
    let create = || -> io::Result<File> {
        // It waits for input, and so lives until it is waited for.
        let mut command = Command::new("/bin/sh");
        command.stdin(Stdio::piped()).stdout(Stdio::null()).env_clear();
        let mut holder = sys::in_new_user_namespace(&mut command).spawn()?;
        let mapped = ["uid", "gid"].into_iter().enumerate().try_for_each(|(at, kind)| {
            let lines =
                extents.iter().map(|it| format!("{} {} {}\n", it.inside, it.outside[at], it.count));
            write_map(holder.id(), kind, &lines.collect::<String>())
        });
        let namespace = mapped.and_then(|()| File::open(format!("/proc/{}/ns/user", holder.id())));
        holder.wait()?;
        namespace
    };
    create().map_err(|error| crate::host::forbidden(&error))
}

fn write_map(process: u32, kind: &str, map: &str) -> io::Result<()> {
    if geteuid().is_root() {
        return fs::write(format!("/proc/{process}/{kind}_map"), map);
    }
    let mut helper = Command::new(format!("new{kind}map"));
    let output = helper.arg(process.to_string()).args(map.split_whitespace()).output()?;
    output
        .status
        .success()
        .then_some(())
        .ok_or_else(|| io::Error::other(crate::one_line(&output.stderr)))
}
