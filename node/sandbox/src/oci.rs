//! The container's configuration, as runc reads it.

use serde_json::{Value, json};

use crate::Spec;
use crate::rootfs::{CONTROL, ROOT};

const MAX_PROCESSES: u32 = 8192;
const CPU_PERIOD: u64 = 100_000;

/// Every capability. They count only inside the sandbox's own user namespace.
const CAPABILITIES: &str = "AUDIT_CONTROL AUDIT_READ AUDIT_WRITE BLOCK_SUSPEND BPF CHECKPOINT_RESTORE \
    CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID IPC_LOCK IPC_OWNER KILL LEASE LINUX_IMMUTABLE \
    MAC_ADMIN MAC_OVERRIDE MKNOD NET_ADMIN NET_BIND_SERVICE NET_BROADCAST NET_RAW PERFMON SETFCAP \
    SETGID SETPCAP SETUID SYSLOG SYS_ADMIN SYS_BOOT SYS_CHROOT SYS_MODULE SYS_NICE SYS_PACCT \
    SYS_PTRACE SYS_RAWIO SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG WAKE_ALARM";

/// The host's user and group ids that a sandbox's own stand for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct IdRange {
    pub(crate) first: u32,
}

impl IdRange {
    pub(crate) const COUNT: u32 = 1 << 16;

    /// One of 24,000 ranges far above those that people and `useradd` are given. It follows from
    /// the name, since the files on a sandbox's disk are owned by it.
    pub(crate) fn for_sandbox(name: &str) -> Self {
        let digest = name
            .bytes()
            .fold(0_u32, |digest, byte| digest.wrapping_mul(31).wrapping_add(byte.into()));
        Self { first: (0x1000 + digest % 24_000) * Self::COUNT }
    }
}

pub(crate) fn config(spec: &Spec, ids: IdRange) -> Value {
    let capabilities: Vec<String> =
        CAPABILITIES.split_whitespace().map(|name| format!("CAP_{name}")).collect();
    let mapping = json!([{"containerID": 0, "hostID": ids.first, "size": IdRange::COUNT}]);
    let namespaces = ["user", "pid", "network", "ipc", "uts", "mount", "cgroup"]
        .map(|kind| json!({"type": kind}));
    let mount = |at: &str, kind: &str, options: &str| json!({"destination": at, "type": kind, "source": kind, "options": options.split(',').collect::<Vec<_>>()});
    json!({
        "ociVersion": "1.0.2",
        "hostname": spec.hostname,
        "root": {"path": ROOT},
        "process": {
            "args": ["/usr/bin/catatonit", "-P"],
            "cwd": "/",
            "env": ["PATH=/usr/sbin:/usr/bin:/sbin:/bin"],
            "user": {"uid": 0, "gid": 0, "umask": 0o022},
            "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
            // sudo is a setuid program.
            "noNewPrivileges": false,
            // When memory runs out, the kernel ends the agent's processes before a node.
            "oomScoreAdj": 500,
        },
        "mounts": [
            mount("/proc", "proc", "nosuid,noexec,nodev"),
            mount("/sys", "sysfs", "nosuid,noexec,nodev,ro"),
            mount("/dev", "tmpfs", "nosuid,mode=755,size=64m"),
            mount("/dev/pts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"),
            mount("/dev/shm", "tmpfs", "nosuid,nodev,mode=1777"),
            mount("/dev/mqueue", "mqueue", "nosuid,noexec,nodev"),
            mount("/run", "tmpfs", "nosuid,nodev,mode=755"),
            {"destination": "/run/umbra", "type": "bind", "source": CONTROL, "options": ["bind", "ro"]},
        ],
        "linux": {
            "namespaces": namespaces,
            "uidMappings": mapping,
            "gidMappings": mapping,
            "resources": {
                "pids": {"limit": MAX_PROCESSES},
                "memory": {"limit": spec.memory.unwrap_or_else(most_of_the_memory)},
                "cpu": spec.cpus.map(|cpus| json!({"quota": u64::from(cpus) * CPU_PERIOD, "period": CPU_PERIOD})),
            },
            "maskedPaths": ["/proc/kcore", "/proc/keys", "/proc/timer_list", "/sys/firmware"],
        },
    })
}

/// Three quarters of the machine's memory, which leaves room for the nodes.
fn most_of_the_memory() -> u64 {
    let machine = rustix::system::sysinfo();
    machine.totalram as u64 * u64::from(machine.mem_unit) / 4 * 3
}
