//! User namespaces, which let an ordinary user act as root over their subordinate ids.
//!
//! A rootless dev node runs in a namespace in which the user is id 0 and the subordinate ids start
//! at 1. The sandbox's namespace is nested in that one, and maps only the subordinate ids.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{getegid, geteuid};

use crate::failure::{Context, check_exit};
use crate::ids::IdRange;
use crate::{SandboxError, sys};

/// Sysctls that forbid user namespaces, as `[name, forbidding value, allowing value]`.
const RESTRICTIONS: [[&str; 3]; 3] = [
    ["user.max_user_namespaces", "0", "15000"],
    ["kernel.unprivileged_userns_clone", "0", "1"],
    // Ubuntu 24.04 allows the namespace to be created, but gives it no capabilities.
    ["kernel.apparmor_restrict_unprivileged_userns", "1", "0"],
];

/// One line of an id map: `count` ids from `inside` map to those from `outside`, as `[uid, gid]`.
struct Extent {
    inside: u32,
    outside: [u32; 2],
    count: u32,
}

/// Whether this process is not the machine's real root. Root in a user namespace is rootless too.
pub fn is_rootless() -> bool {
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    !geteuid().is_root() || map.split_whitespace().ne(["0", "0", "4294967295"])
}

/// Calls `run` with a command that runs `program` as root over both a sandbox's files and this
/// user's own. For the machine's real root, that is an ordinary command.
pub fn as_owner_of_files<T>(
    program: impl AsRef<OsStr>,
    run: impl FnOnce(Command) -> T,
) -> Result<T, SandboxError> {
    if !is_rootless() {
        return Ok(run(Command::new(program)));
    }
    let namespace = with_own_ids(IdRange::COUNT, 0)?;
    let mut command = nsenter(&namespace)?;
    command.arg(program);
    Ok(run(command))
}

/// Creates an empty user namespace that maps `ids`, with the first of them as its root.
pub(crate) fn mapping(ids: IdRange) -> Result<File, SandboxError> {
    create(&[Extent { inside: 0, outside: [ids.first; 2], count: IdRange::COUNT }])
}

/// Creates a namespace that maps this user to `own`, and their subordinate ids from `subordinate`.
pub(crate) fn with_own_ids(own: u32, subordinate: u32) -> Result<File, SandboxError> {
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
    let name = Command::new("id").arg("-un").output().context("find this user's name")?.stdout;
    let name = String::from_utf8_lossy(&name).trim().to_owned();
    let number = geteuid().as_raw().to_string();
    let listed = fs::read_to_string(file).unwrap_or_default();
    let first = listed.lines().find_map(|line| {
        let [user, first, count] = Vec::from_iter(line.trim().split(':'))[..] else { return None };
        let is_enough = count.parse().is_ok_and(|count: u32| count >= IdRange::COUNT);
        first.parse().ok().filter(|_| is_enough && (user == name || user == number))
    });
    first.ok_or(SandboxError::NoSubordinateIds(name))
}

/// An `nsenter` command that enters `namespace`. The caller adds the program to run.
pub(crate) fn nsenter(namespace: &File) -> Result<Command, SandboxError> {
    rustix::io::fcntl_setfd(namespace, rustix::io::FdFlags::empty())
        .context("pass on a namespace")?;
    let mut command = Command::new("nsenter");
    command.arg(format!("--user=/proc/self/fd/{}", namespace.as_raw_fd()));
    Ok(command)
}

fn create(extents: &[Extent]) -> Result<File, SandboxError> {
    if !geteuid().is_root() {
        crate::program("newuidmap", "uidmap")?;
    }
    let create = || -> io::Result<File> {
        // The shell keeps the namespace alive until `wait` closes its standard input.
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
    create().map_err(|error| forbidden(&error))
}

fn write_map(process: u32, kind: &str, map: &str) -> io::Result<()> {
    if geteuid().is_root() {
        return fs::write(format!("/proc/{process}/{kind}_map"), map);
    }
    let mut helper = Command::new(format!("new{kind}map"));
    check_exit(helper.arg(process.to_string()).args(map.split_whitespace()).output()?)
}

/// Explains why a user namespace does not work, and names the sysctl that forbids it if one does.
pub(crate) fn forbidden(error: &io::Error) -> SandboxError {
    for [sysctl, forbidding, allowing] in RESTRICTIONS {
        let value = fs::read_to_string(Path::new("/proc/sys").join(sysctl.replace('.', "/")));
        if value.is_ok_and(|value| value.trim() == forbidding) {
            let fix = format!("Allow them with `sudo sysctl -w {sysctl}={allowing}`");
            return SandboxError::UserNamespaces {
                cause: format!("{sysctl} is {forbidding}"),
                fix,
            };
        }
    }
    let fix = "Try it with sudo. If this is a container, make it a privileged one, or run umbra on its host";
    SandboxError::UserNamespaces { cause: error.to_string(), fix: fix.into() }
}
