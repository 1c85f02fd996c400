//! What root in a sandbox cannot do to the machine that it runs on.

use std::io::ErrorKind;
use std::net::{TcpListener, UdpSocket};
use std::process::Command;

use crate::harness::*;

impl Home {
    /// Whether a command succeeds as the sandbox's root.
    pub(crate) fn root_can(&self, script: &str) -> bool {
        let outcome =
            self.run(&format!("ssh -- sudo bash -ec {}", shlex::try_quote(script).unwrap()));
        assert!(outcome.code != Some(255) && outcome.code != Some(127), "{outcome:#?}");
        outcome.code == Some(0)
    }
}

/// A shell command that calls a function of the C library, and fails if the call fails.
fn call(function: &str) -> String {
    format!("python3 -c 'import ctypes; exit(ctypes.CDLL(None).{function} < 0)'")
}

/// Checks that each forbidden operation fails, and that a similar allowed one succeeds.
pub(crate) fn is_confined(home: &Home) {
    home.write("host-file", "on the host");
    let node = home.pid("dev");
    let key = files_in(&home.path()).into_iter().find(|path| path.ends_with("node.key")).unwrap();
    let read = |path: &std::path::Path| {
        format!("cat {}", shlex::try_quote(path.to_str().unwrap()).unwrap())
    };
    let keep =
        |setting: &str| format!("v=$(cat /proc/sys/{setting}); echo \"$v\" >/proc/sys/{setting}");
    let is_filtered = |name: i64| {
        format!(
            "python3 -c 'import ctypes as c; c.CDLL(None, use_errno=True).syscall({name}, -1, 0, 0); exit(c.get_errno() == 38)'"
        )
    };
    for (forbidden, allowed) in [
        (is_filtered(libc::SYS_finit_module), is_filtered(libc::SYS_mount)),
        (is_filtered(libc::SYS_bpf), is_filtered(libc::SYS_ptrace)),
        (keep("kernel/core_pattern"), keep("net/ipv4/ip_forward")),
        (
            format!("unshare -mpf --mount-proc sh -ec '{}'", keep("vm/swappiness")),
            "unshare -m mount -t tmpfs none /mnt".into(),
        ),
        (read(&home.file("host-file")), "cat /etc/hostname".into()),
        (read(&key), "cat /run/umbra/ca.crt".into()),
        ("mount -o remount,bind,rw /run/umbra; touch /run/umbra/x".into(), "touch /etc/x".into()),
        (
            "grep -qa 'ticket-fil[e]' /proc/[0-9]*/cmdline".into(),
            "grep -qa 'catatoni[t]' /proc/[0-9]*/cmdline".into(),
        ),
        // A process in the sandbox may happen to have the same pid as the node.
(format!("kill -0 {node} && ! [ /proc/{node}/ns/pid -ef /proc/self/ns/pid ]"), "sleep 9 & kill $!".into()),
        // Sources of quotes: the TDX guest device, configfs, dstack's agent, and the host's vsock
        // service.
        ("mknod /tmp/misc c 10 125".into(), "mknod /tmp/pipe p".into()),
        (
            "mount -t configfs none /mnt || ls -d /sys/kernel/config/* /dev/tdx* /run/dstack* | grep .".into(), "ls -d /sys/kernel/* /dev/tdx* | grep .".into(),
        ),
        (
            call(&format!("socket({}, 1, 0)", libc::AF_VSOCK)),
            call(&format!("socket({}, 1, 0)", libc::AF_INET)),
        ),
    ] {
        assert!(!home.root_can(&forbidden), "{forbidden}");
        assert!(home.root_can(&allowed), "{allowed}");
    }
    assert!(is_alive(node));
}

#[test]
fn root_can_debug_and_change_its_own_system_and_touch_nothing_of_the_hosts() {
    let home = Home::up();
    is_confined(&home);
    home.sh("strace -e trace=exit_group true 2>&1; gdb -q -batch -ex run /bin/true")
        .ok()
        .has("exit_group(0)")
        .has("exited normally");
    home.sh("echo 'int main(){}' | cc -xc - && ./a.out && gh --version && node -v && npm -v").ok();
}

#[test]
fn no_route_or_firewall_rule_gets_a_packet_out() {
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
    let tcp_port = tcp.local_addr().unwrap().port();
    let udp_port = udp.local_addr().unwrap().port();
    let home = Home::up();
    assert!(home.root_can(&format!(
        "nft flush ruleset
        ip link add near type veth peer name far netns 1
        ip link set near up; ip link set far up
        ip route add default dev near
        echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet
        ip route flush table local
        timeout 1 bash -c 'echo leak >/dev/udp/127.0.0.1/{udp_port}; echo leak >/dev/tcp/127.0.0.1/{tcp_port}' || true
        [ $(cat /sys/class/net/near/statistics/tx_packets) -gt 0 ]"
    )));
    // Process 1 is the sandbox's own, so both ends stayed inside.
    assert!(
        home.root_can("ip link show far") && !std::path::Path::new("/sys/class/net/far").exists()
    );
    tcp.set_nonblocking(true).unwrap();
    udp.set_nonblocking(true).unwrap();
    assert_eq!(tcp.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(udp.recv(&mut [0; 64]).unwrap_err().kind(), ErrorKind::WouldBlock);
}

/// Forks until a fork fails, reports whether it hit a limit, and keeps the children until its input
/// ends.
pub(crate) const FORK_BOMB: &str = r#"cc -xc -o bomb - <<<'#include <stdio.h>
#include <unistd.h>
int main() { int n = 0, p; while (n < 6000 && (p = fork()) > 0) n++;
  if (p) printf("%s made\n", n < 6000 ? "some" : "all"), fflush(stdout);
  getchar(); }' && exec ./bomb"#;

#[test]
fn a_fork_bomb_a_memory_hog_and_a_full_disk_meet_their_limits_and_the_node_goes_on() {
    let home = Home::founded();
    home.ok("cvm launch --memory 1G --cpus 1 --disk 200M");
    let hog = |mebibytes: u32| format!("python3 -c \"b'x' * ({mebibytes} << 20)\"");
    assert!(home.root_can(&hog(200)) && !home.root_can(&format!("{}; true", hog(2000))));
    let limits = "/sys/fs/cgroup/{memory/memory.limit_in_bytes,memory.max,pids/pids.max,pids.max}";
    assert!(home.root_can(&format!("cat {limits} 2>/dev/null | grep -x 1073741824")));
    assert!(!home.root_can(&format!(
        "for limit in {limits}; do [ -e $limit ] && cat $limit >$limit && exit; done"
    )));
    home.sh("cat /sys/fs/cgroup/{cpu/cpu.cfs_quota_us,cpu.max} || true").ok().has("100000");

    assert!(
        home.root_can("head -c 100M /dev/zero >/some")
            && !home.root_can("head -c 300M /dev/zero >/all")
    );
    home.ok("cvm update dev --disk 800M");
    assert!(home.root_can("test -s /some; head -c 300M /dev/zero >/all"));

    let mut bomb = home.spawn(&format!("ssh -- bash -c {}", shlex::try_quote(FORK_BOMB).unwrap()));
    bomb.expect(" made").has("some made");
    home.ok("cvm verify dev");
    drop(bomb);
    eventually("there is room again", || home.sh("true").code == Some(0));
    // Under cgroup v1, a frozen process does not die when it is killed. Until it has become `sleep`,
    // it holds the session's output open.
    home.root_can(
        "cd /sys/fs/cgroup/freezer; mkdir own; sleep 999 &>/dev/null &
        until grep -qx sleep /proc/$!/comm; do :; done; echo $! >own/tasks; echo FROZEN >own/freezer.state",
    );
    let first = home.sandbox_pid();
    home.ok("cvm stop dev");
    assert!(!is_alive(first));
}

/// A small file system, which is unmounted when this value is dropped.
struct SmallDisk(tempfile::TempDir);

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(self.0.path().join("mount")).status();
    }
}

#[test]
fn a_sandbox_that_fills_its_disk_or_the_machines_stops_no_neighbour_and_no_node() {
    let disk = SmallDisk(tempfile::tempdir().unwrap());
    let make = "mkdir mount && mkfs.ext4 -qm0 image 400M && mount -o loop image mount";
    let made = Command::new("sh").args(["-c", make]).current_dir(disk.0.path()).status();
    assert!(made.unwrap().success());
    let [home, neighbour] = [(); 2].map(|()| Home::within(&disk.0.path().join("mount")));
    home.ok("up");
    neighbour.ok("up");
    let bystander = neighbour.sandbox_pid();

    let first = home.sandbox_pid();
    home.sh("head -c 50M /dev/zero >some; sync; cat /dev/zero >hoard").fails(1, "No space left");
    home.sh("sync").ok();
    // Both defaults fit on the machine's disk.
    neighbour.sh("cat /dev/zero >hoard").fails(1, "No space left");
    neighbour.sh("sync; rm hoard; head -c 20M /dev/zero >some; sync").ok();
    assert!(is_alive(first) && is_alive(bystander));

    // This one's disk is larger than the machine's.
    home.ok("cvm terminate dev --yes");
    home.ok("cvm launch dev --disk 2G");
    home.sh("echo kept >some; sync").ok();
    let first = home.sandbox_pid();
    // The writer pauses, because a small disk has only a small safety margin. Its writes stay in the
    // page cache.
    home.sh("while head -c 2M /dev/zero >>hoard; do sleep 0.01; done");
    home.sh("true").ok();
    neighbour.sh("dd if=/dev/zero of=more bs=1M count=8 conv=fsync").ok();
    assert!(!is_alive(first));
    home.ok("profile create still-works --wait");
    home.curl("https://api.example.test/").refused("destination_not_allowed");
    home.ok("audit events --action sandbox.restart").has("filling the machine's disk");
    home.sh("test -s some && rm hoard").ok();
    assert!(is_alive(bystander));
}

#[test]
fn each_sandbox_has_ids_of_its_own_and_keeps_its_files_if_they_must_change() {
    let home = Home::up();
    let other = Home::up();
    let first_id = |home: &Home| home.sh("awk '{print $2}' /proc/self/uid_map").ok();
    let own = first_id(&home);
    let others = first_id(&other);
    assert!(own != others && own.trim().parse::<u32>().unwrap() >= 1 << 28);
    home.sh("echo mine >file; sudo install -m 4755 /usr/bin/id /opt/id").ok();
    home.ok("down");
    // Simulate a home that was moved from a machine where it had the other sandbox's id range.
    let note = |home: &Home| {
        files_in(&home.path()).into_iter().find(|path| path.ends_with("sandbox/ids")).unwrap()
    };
    std::fs::write(note(&home), std::fs::read(note(&other)).unwrap()).unwrap();
    let _third = Home::up();
    home.ok("up");
    assert_ne!(first_id(&home), others);
    assert_eq!(home.sh("stat -c %U file; /opt/id -u").ok(), "dev\n0\n");
}
