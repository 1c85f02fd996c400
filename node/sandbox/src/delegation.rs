//! Cgroups for a node without root: those that systemd delegates, under cgroup v2.
//!
//! A node that is part of a system service with `Delegate=yes` uses that service's cgroup, unless
//! it outlives the service. Any other asks the user's own systemd for a scope. The sandbox's
//! cgroup is made inside, beside the nodes'.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::fs::{Access, access};
use umbra_ledger::act::Size;

const MOUNT: &str = "/sys/fs/cgroup";
/// A cgroup that passes controllers on may hold no process, so those that were in it go here.
const LEAF: &str = "umbra-nodes";
const SCOPE_PREFIX: &str = "umbra-node-";
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
const SCOPE_TIMEOUT: Duration = Duration::from_secs(5);

/// A cgroup that this user may divide.
#[derive(Debug)]
pub(crate) struct Delegated {
    /// As `/proc/self/cgroup` gives it.
    name: PathBuf,
    folder: PathBuf,
    controllers: Vec<&'static str>,
}

impl Delegated {
    /// The one that this process is in.
    fn current() -> Option<Self> {
        Self::of(Path::new(MOUNT), &fs::read_to_string("/proc/self/cgroup").ok()?, kill_mode)
    }

    fn of(mount: &Path, membership: &str, kill_mode: impl Fn(&str) -> String) -> Option<Self> {
        let own = Path::new(membership.lines().find_map(|line| line.strip_prefix("0::"))?);
        let name = if own.ends_with(LEAF) { own.parent()? } else { own };
        let has_part = |prefix| name.iter().any(|part| part.to_string_lossy().starts_with(prefix));
        // A user owns every cgroup under their own systemd, such as a terminal's, delegated or not.
        if has_part("user@") && !has_part(SCOPE_PREFIX) {
            return None;
        }
        let folder = mount.join(name.strip_prefix("/").ok()?);
        access(folder.join("cgroup.subtree_control"), Access::WRITE_OK).ok()?;
        // systemd cannot start a service in a cgroup that still passes controllers on to survivors.
        let service =
            name.file_name().and_then(|it| it.to_str()).filter(|it| it.ends_with(".service"));
        if service.is_some_and(|it| matches!(kill_mode(it).trim(), "process" | "none")) {
            return None;
        }
        let controllers = controllers_of(&folder);
        (!controllers.is_empty()).then(|| Self { name: name.to_owned(), folder, controllers })
    }

    /// The one that this process is in, made ready for a child with limits.
    pub(crate) fn prepare() -> Option<Self> {
        let delegated = Self::current()?;
        let passed_on = delegated.pass_controllers_on();
        let warn = |error: &_| {
            tracing::warn!("the sandbox gets no cgroups, and so no limit on memory or CPU: {error}")
        };
        passed_on.inspect_err(warn).ok().map(|()| delegated)
    }

    fn pass_controllers_on(&self) -> std::io::Result<()> {
        let leaf = self.folder.join(LEAF);
        fs::create_dir_all(&leaf)?;
        let enable = || {
            for pid in fs::read_to_string(self.folder.join("cgroup.procs"))?.lines() {
                // It may have ended since.
                let _ = fs::write(leaf.join("cgroup.procs"), pid);
            }
            let wanted = String::from_iter(self.controllers.iter().map(|it| format!("+{it} ")));
            fs::write(self.folder.join("cgroup.subtree_control"), wanted)
        };
        // A process may fork before it is moved.
        (0..4).fold(enable(), |enabled, _| enabled.or_else(|_| enable()))
    }

    pub(crate) fn has(&self, controller: &str) -> bool {
        self.controllers.contains(&controller)
    }

    /// What runc calls a cgroup inside it.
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

/// The controllers that this user's own systemd has, if it is running and can be asked.
fn controllers_of_user_manager() -> Vec<&'static str> {
    let user = rustix::process::geteuid().as_raw();
    let has_bus = runtime_folder().join("bus").exists() && which::which("busctl").is_ok();
    let manager = format!("{MOUNT}/user.slice/user-{user}.slice/user@{user}.service");
    if has_bus { controllers_of(Path::new(&manager)) } else { Vec::new() }
}

/// By the user's id, since `su` and `sudo` leave `XDG_RUNTIME_DIR` unset or another's.
fn runtime_folder() -> PathBuf {
    format!("/run/user/{}", rustix::process::geteuid().as_raw()).into()
}

/// Moves this process into a delegated scope of the user's systemd, unless it needs none or there is none.
pub(crate) fn enter_scope() {
    if Delegated::current().is_some() || controllers_of_user_manager().is_empty() {
        return;
    }
    let pid = std::process::id().to_string();
    // A login session lasts while it has a process, and with the last one the user's systemd stops.
    // So something must stay behind, or logging out would end the node.
    let mut anchor = Command::new("tail");
    let _ = quiet(&mut anchor).args(["--pid", &pid, "-f", "/dev/null"]).spawn();

    let scope = format!("{SCOPE_PREFIX}{pid}.scope");
    let mut call = Command::new("busctl");
    call.env("XDG_RUNTIME_DIR", runtime_folder()).env_remove("DBUS_SESSION_BUS_ADDRESS");
    call.args([
        "--user",
        "--timeout=5",
        "call",
        "org.freedesktop.systemd1",
        "/org/freedesktop/systemd1",
    ]);
    call.args([
        "org.freedesktop.systemd1.Manager",
        "StartTransientUnit",
        "ssa(sv)a(sa(sv))",
        &scope,
        "fail",
    ]);
    call.args(["4", "PIDs", "au", "1", &pid, "Delegate", "b", "true"]);
    // By default a scope may have fewer tasks than its sandbox, which could then leave the node none.
    call.args(["TasksMax", "t", &u64::MAX.to_string()]);
    call.args(["CollectMode", "s", "inactive-or-failed", "0"]);
    let is_asked = quiet(&mut call).status().is_ok_and(|status| status.success());
    // systemd answers before it has moved the process.
    let deadline = Instant::now() + SCOPE_TIMEOUT;
    while is_asked && Delegated::current().is_none() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(5));
    }
    if Delegated::current().is_none() {
        tracing::warn!("systemd has given no scope, so the sandbox has no limit on memory or CPU");
    }
}

fn quiet(command: &mut Command) -> &mut Command {
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null())
}

/// The flags of `size` that nothing would enforce on a sandbox which this process starts.
pub fn unenforced_limits(size: Size) -> Vec<&'static str> {
    if !crate::is_rootless() {
        return Vec::new();
    }
    let controllers =
        Delegated::current().map_or_else(controllers_of_user_manager, |it| it.controllers);
    let asked =
        [("--cpus", "cpu", size.cpus.is_some()), ("--memory", "memory", size.memory.is_some())];
    let unenforced = asked
        .into_iter()
        .filter(|(_, controller, is_set)| *is_set && !controllers.contains(controller));
    unenforced.map(|(flag, ..)| flag).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is found for a process in `own`, where `group` has these controllers.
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
    fn a_service_and_a_nodes_own_scope_are_used_but_not_a_terminals_or_a_service_that_nodes_outlive()
     {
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
