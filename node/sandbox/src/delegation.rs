//! Cgroups for a node that has only a subtree of cgroup v2: one that systemd delegates, or a container's.
//!
//! A node in a system service with `Delegate=yes` uses that service's cgroup, unless the node
//! outlives the service. Any other node asks the user's systemd for a scope. The sandbox's cgroup
//! is created in that subtree, beside a leaf cgroup for the nodes.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::fs::{Access, access};
use umbra_ledger::act::Size;

const MOUNT: &str = "/sys/fs/cgroup";
/// A cgroup that enables controllers for its children may hold no process, so processes move here.
const LEAF: &str = "umbra-nodes";
const SCOPE_PREFIX: &str = "umbra-node-";
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
const SCOPE_TIMEOUT: Duration = Duration::from_secs(5);

/// A cgroup that this user may subdivide.
#[derive(Debug)]
pub(crate) struct Delegated {
    /// The cgroup's path, as `/proc/self/cgroup` gives it.
    name: PathBuf,
    folder: PathBuf,
    controllers: Vec<&'static str>,
}

impl Delegated {
    /// The delegated cgroup that this process is in, if any.
    fn current() -> Option<Self> {
        Self::of(Path::new(MOUNT), &fs::read_to_string("/proc/self/cgroup").ok()?, kill_mode)
    }

    fn of(mount: &Path, membership: &str, kill_mode: impl Fn(&str) -> String) -> Option<Self> {
        let own = Path::new(membership.lines().find_map(|line| line.strip_prefix("0::"))?);
        let name = if own.ends_with(LEAF) { own.parent()? } else { own };
        let has_part = |prefix| name.iter().any(|part| part.to_string_lossy().starts_with(prefix));
        // A user can write to every cgroup under their own systemd, such as a terminal's, even if
        // it is not delegated. So there, only a scope that a node has asked for counts.
        if has_part("user@") && !has_part(SCOPE_PREFIX) {
            return None;
        }
        let folder = mount.join(name.strip_prefix("/").ok()?);
        access(folder.join("cgroup.subtree_control"), Access::WRITE_OK).ok()?;
        // With these kill modes, the sandbox survives the service, and systemd cannot restart a
        // service whose cgroup still has controllers enabled for its children.
        let service =
            name.file_name().and_then(|it| it.to_str()).filter(|it| it.ends_with(".service"));
        if service.is_some_and(|it| matches!(kill_mode(it).trim(), "process" | "none")) {
            return None;
        }
        let controllers = controllers_of(&folder);
        (!controllers.is_empty()).then(|| Self { name: name.to_owned(), folder, controllers })
    }

    /// Like [`Self::current`], and enables the controllers so that a child cgroup can have limits.
    pub(crate) fn prepare() -> Option<Self> {
        let delegated = Self::current()?;
        let enabled = delegated.enable_controllers();
        let warn = |error: &_| {
            tracing::warn!("the sandbox gets no cgroups, and so no limit on memory or CPU: {error}")
        };
        enabled.inspect_err(warn).ok().map(|()| delegated)
    }

    /// Prepares the root of a container's cgroup namespace, if this process is there. Unlike a machine's
    /// root, which alone has no `cgroup.type`, it cannot both hold processes and hand controllers down.
    pub(crate) fn prepare_container() -> std::io::Result<()> {
        let is_containers_root =
            |it: &Self| it.name == Path::new("/") && it.folder.join("cgroup.type").exists();
        Self::current().filter(is_containers_root).map_or(Ok(()), |it| it.enable_controllers())
    }

    fn enable_controllers(&self) -> std::io::Result<()> {
        let leaf = self.folder.join(LEAF);
        fs::create_dir_all(&leaf)?;
        let enable = || {
            for pid in fs::read_to_string(self.folder.join("cgroup.procs"))?.lines() {
                // The process may have exited since it was listed.
                let _ = fs::write(leaf.join("cgroup.procs"), pid);
            }
            let wanted = String::from_iter(self.controllers.iter().map(|it| format!("+{it} ")));
            fs::write(self.folder.join("cgroup.subtree_control"), wanted)
        };
        // A process may fork before it is moved and leave a child behind, so retry.
        (0..4).fold(enable(), |enabled, _| enabled.or_else(|_| enable()))
    }

    pub(crate) fn has(&self, controller: &str) -> bool {
        self.controllers.contains(&controller)
    }

    /// The `cgroupsPath` that tells runc to create the child cgroup `name`.
    pub(crate) fn child(&self, name: &str) -> PathBuf {
        self.name.join(name)
    }
}

fn kill_mode(service: &str) -> String {
    let mut show = Command::new("systemctl");
    show.args(["show", "--property=KillMode", "--value", "--", service]);
    show.output().map(|it| String::from_utf8_lossy(&it.stdout).into_owned()).unwrap_or_default()
}

fn controllers_of(folder: &Path) -> Vec<&'static str> {
    let listed = fs::read_to_string(folder.join("cgroup.controllers")).unwrap_or_default();
    CONTROLLERS.into_iter().filter(|it| listed.split_whitespace().any(|name| name == *it)).collect()
}

/// The controllers of this user's systemd, or none if it cannot be reached over D-Bus.
fn controllers_of_user_manager() -> Vec<&'static str> {
    let user = rustix::process::geteuid().as_raw();
    let has_bus = runtime_folder().join("bus").exists() && which::which("busctl").is_ok();
    let manager = format!("{MOUNT}/user.slice/user-{user}.slice/user@{user}.service");
    if has_bus { controllers_of(Path::new(&manager)) } else { Vec::new() }
}

/// Derived from the user id, because `su` and `sudo` leave `XDG_RUNTIME_DIR` unset or wrong.
fn runtime_folder() -> PathBuf {
    format!("/run/user/{}", rustix::process::geteuid().as_raw()).into()
}

/// Moves this process into a delegated scope, if it needs one and the user's systemd is running.
pub(crate) fn enter_scope() {
    if Delegated::current().is_some() || controllers_of_user_manager().is_empty() {
        return;
    }
    let pid = std::process::id().to_string();
    // A login session ends with its last process, and the user's systemd stops with the last
    // session. So leave a process in the session, or logging out would end the node.
    let mut anchor = Command::new("tail");
    let _ = quiet(&mut anchor).args(["--pid", &pid, "-f", "/dev/null"]).spawn();

    let scope = format!("{SCOPE_PREFIX}{pid}.scope");
    let mut call = Command::new("busctl");
    call.env("XDG_RUNTIME_DIR", runtime_folder()).env_remove("DBUS_SESSION_BUS_ADDRESS");
    // The scope gets no task limit: the default may be below the sandbox's, and starve the node.
    let arguments = format!(
        "--user --timeout=5 call org.freedesktop.systemd1 /org/freedesktop/systemd1
         org.freedesktop.systemd1.Manager StartTransientUnit ssa(sv)a(sa(sv)) {scope} fail
         4 PIDs au 1 {pid} Delegate b true TasksMax t {} CollectMode s inactive-or-failed 0",
        u64::MAX
    );
    call.args(arguments.split_whitespace());
    let is_requested = quiet(&mut call).status().is_ok_and(|status| status.success());
    // systemd replies before it has moved the process, and `busctl call` cannot wait for the job.
    let deadline = Instant::now() + SCOPE_TIMEOUT;
    while is_requested && Delegated::current().is_none() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(5));
    }
    if Delegated::current().is_none() {
        tracing::warn!(
            "systemd did not create a scope, so the sandbox has no limit on memory or CPU"
        );
    }
}

fn quiet(command: &mut Command) -> &mut Command {
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null())
}

/// The flags, such as `--memory`, whose limits in `size` this process could not enforce.
pub fn unenforced_limits(size: Size) -> Vec<&'static str> {
    if !crate::userns::is_rootless() {
        return Vec::new();
    }
    let controllers =
        Delegated::current().map_or_else(controllers_of_user_manager, |it| it.controllers);
    let lacks = |controller| !controllers.contains(&controller);
    let cpus = size.cpus.filter(|_| lacks("cpu")).map(|_| "--cpus");
    let memory = size.memory.filter(|_| lacks("memory")).map(|_| "--memory");
    cpus.into_iter().chain(memory).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sandbox's cgroup and controllers for a process in `group` + `own`, if `group` is usable.
    fn found(group: &str, controllers: &str, own: &str) -> Option<(PathBuf, Vec<&'static str>)> {
        let mount = tempfile::tempdir().unwrap();
        let folder = mount.path().join(group);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("cgroup.controllers"), controllers).unwrap();
        fs::write(folder.join("cgroup.subtree_control"), "").unwrap();
        let kill_mode = |service: &str| match service {
            "umbra-host.service" => "process\n".to_owned(),
            _ => "control-group\n".to_owned(),
        };
        let delegated = Delegated::of(mount.path(), &format!("0::/{group}{own}\n"), kill_mode)?;
        Some((delegated.child("box"), delegated.controllers))
    }

    #[test]
    fn only_a_node_scope_or_a_service_that_kills_its_processes_is_used() {
        assert_eq!(found("system.slice/umbra-host.service", "cpu memory pids", ""), None);
        let service = "system.slice/runner.service";
        let in_service = Some((format!("/{service}/box").into(), vec!["cpu", "memory", "pids"]));
        assert_eq!(found(service, "cpuset cpu io memory pids", ""), in_service);
        assert_eq!(found(service, "cpuset cpu io memory pids", "/umbra-nodes"), in_service);
        assert_eq!(found(service, "cpuset", ""), None);

        let apps = "user.slice/user-1000.slice/user@1000.service/app.slice";
        let scope = format!("{apps}/umbra-node-7.scope");
        let in_scope = Some((format!("/{scope}/box").into(), vec!["memory", "pids"]));
        assert_eq!(found(&scope, "memory pids", ""), in_scope);
        assert_eq!(found(&format!("{apps}/vte-spawn-1.scope"), "memory pids", ""), None);
    }
}
