//! The container's OCI runtime configuration, which runc reads from `config.json`.

use rustix::process::{Resource, getrlimit};
use serde_json::{Value, json};
use umbra_ledger::act::Size;

use crate::delegation::Delegated;
use crate::fuse;
use crate::ids::IdRange;
use crate::spec::Spec;
use crate::staging::Staging;

const MAX_PROCESSES: u32 = 4096;
const CPU_PERIOD: u64 = 100_000;

/// Every capability. They apply only inside the sandbox's own user namespace.
const CAPABILITIES: &str = "AUDIT_CONTROL AUDIT_READ AUDIT_WRITE BLOCK_SUSPEND BPF CHECKPOINT_RESTORE \
    CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID IPC_LOCK IPC_OWNER KILL LEASE LINUX_IMMUTABLE \
    MAC_ADMIN MAC_OVERRIDE MKNOD NET_ADMIN NET_BIND_SERVICE NET_BROADCAST NET_RAW PERFMON SETFCAP \
    SETGID SETPCAP SETUID SYSLOG SYS_ADMIN SYS_BOOT SYS_CHROOT SYS_MODULE SYS_NICE SYS_PACCT \
    SYS_PTRACE SYS_RAWIO SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG WAKE_ALARM";

/// Which cgroups the node may create.
#[derive(Clone, Copy)]
pub(crate) enum CgroupAccess<'a> {
    /// The node is the machine's real root.
    All,
    Within(&'a Delegated),
    None,
}

/// `folder_limit` is the limit of a disk that is a folder. It also caps the size of each file.
pub(crate) fn config(
    spec: &Spec,
    ids: IdRange,
    staging: &Staging,
    cgroups: CgroupAccess<'_>,
    folder_limit: Option<u64>,
) -> Value {
    // A rootless sandbox may have no `pids` cgroup, and then only `RLIMIT_NPROC` stops a fork bomb.
    let processes = (!matches!(cgroups, CgroupAccess::All)).then_some(MAX_PROCESSES.into());
    // runc cannot raise the node's own limit.
    let hard_limit = getrlimit(Resource::Fsize).maximum.unwrap_or(u64::MAX);
    let file_size = folder_limit.map(|limit| limit.min(hard_limit));
    let rlimits = [("RLIMIT_NPROC", processes), ("RLIMIT_FSIZE", file_size)].into_iter();
    let rlimits = rlimits
        .filter_map(|(kind, limit)| Some(json!({"type": kind, "soft": limit?, "hard": limit})));
    let cgroup = match cgroups {
        CgroupAccess::Within(delegated) => Some(delegated.child(&spec.container_name())),
        CgroupAccess::All | CgroupAccess::None => None,
    };
    let capabilities: Vec<String> =
        CAPABILITIES.split_whitespace().map(|name| format!("CAP_{name}")).collect();
    let mapping = json!([{"containerID": 0, "hostID": ids.first, "size": IdRange::COUNT}]);
    let namespaces = ["user", "pid", "network", "ipc", "uts", "mount", "cgroup"]
        .map(|kind| json!({"type": kind}));
    let mount = |at: &str, kind: &str, options: &str| json!({"destination": at, "type": kind, "source": kind, "options": options.split(',').collect::<Vec<_>>()});
    let mounts = [
        mount("/proc", "proc", "nosuid,noexec,nodev"),
        // Writable, because Docker configures its bridges here. Files that belong to the
        // machine are owned by the real root, so the sandbox cannot change them.
        mount("/sys", "sysfs", "nosuid,noexec,nodev"),
        mount("/sys/fs/cgroup", "cgroup", "nosuid,noexec,nodev"),
        mount("/dev", "tmpfs", "nosuid,mode=755,size=64m"),
        mount("/dev/pts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"),
        mount("/dev/shm", "tmpfs", "nosuid,nodev,mode=1777"),
        mount("/dev/mqueue", "mqueue", "nosuid,noexec,nodev"),
        mount("/run", "tmpfs", "nosuid,nodev,mode=755"),
        json!({"destination": "/run/umbra", "type": "bind", "source": staging.control(), "options": ["bind"]}),
        json!({"destination": "/var/lib/docker", "type": "bind", "source": staging.docker(), "options": ["bind"]}),
    ];
    json!({
        "ociVersion": "1.0.2",
        "hostname": spec.hostname,
        "root": {"path": staging.root()},
        "process": {
            "args": ["catatonit", "-P"],
            "cwd": "/",
            "env": ["PATH=/usr/sbin:/usr/bin:/sbin:/bin"],
            "user": {"uid": 0, "gid": 0, "umask": 0o022},
            "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
            // sudo is a setuid program.
            "noNewPrivileges": false,
            // When memory runs out, the kernel kills the agent's processes before any node.
            "oomScoreAdj": 500,
            "rlimits": Vec::from_iter(rlimits),
        },
        "mounts": Vec::from_iter(mounts.into_iter().chain(fuse::mount(staging))),
        "linux": {
            "namespaces": namespaces,
            "uidMappings": mapping,
            "gidMappings": mapping,
            "cgroupsPath": cgroup,
            "resources": resources(spec.size, cgroups),
            "seccomp": seccomp(),
            "maskedPaths": ["/proc/kcore", "/proc/keys", "/proc/timer_list", "/sys/firmware"],
        },
    })
}

fn resources(size: Size, cgroups: CgroupAccess<'_>) -> Option<Value> {
    let quota = |cpus| json!({"quota": u64::from(cpus) * CPU_PERIOD, "period": CPU_PERIOD});
    let limits = [
        ("pids", json!({"limit": MAX_PROCESSES})),
        ("memory", json!({"limit": size.memory.unwrap_or_else(default_memory_limit)})),
        ("cpu", json!(size.cpus.map(quota))),
    ];
    match cgroups {
        CgroupAccess::All => {
            Some(limits.into_iter().chain([("devices", json!([fuse::device_rule()]))]).collect())
        }
        CgroupAccess::Within(delegated) => {
            Some(limits.into_iter().filter(|(controller, _)| delegated.has(controller)).collect())
        }
        CgroupAccess::None => None,
    }
}

/// Allows only the native architecture: a filter cannot see the arguments of x86's `socketcall`.
fn seccomp() -> Value {
    let listed = include_str!("../inside/syscalls").lines().filter(|line| !line.starts_with('#'));
    let calls: Vec<&str> = listed.flat_map(str::split_whitespace).collect();
    // This must exclude vsock, which ignores network namespaces and reaches the VM's host.
    let families =
        [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK, libc::AF_PACKET];
    let sockets = families.map(|family| {
        let condition = json!([{"index": 0, "op": "SCMP_CMP_EQ", "value": family}]);
        json!({"names": ["socket", "socketpair"], "action": "SCMP_ACT_ALLOW", "args": condition})
    });
    let rules =
        [[json!({"names": calls, "action": "SCMP_ACT_ALLOW"})].as_slice(), &sockets].concat();
    json!({"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": libc::ENOSYS, "syscalls": rules})
}

/// Three quarters of the machine's memory, which leaves room for the nodes.
fn default_memory_limit() -> u64 {
    let machine = rustix::system::sysinfo();
    machine.totalram as u64 * u64::from(machine.mem_unit) / 4 * 3
}
