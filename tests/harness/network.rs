//! Simulated machines. Each is a network namespace that can reach only the other machines.

use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use super::origin::Origin;
use super::{Home, Running, eventually};

/// A network namespace, which is deleted when this value is dropped.
pub(crate) struct Machine(Running);

impl Machine {
    pub(crate) fn new() -> Self {
        // A machine cannot download packages, so the sandbox image is built outside it first.
        static IMAGE: OnceLock<String> = OnceLock::new();
        IMAGE.get_or_init(|| Home::new().ok("image build sandbox"));
        // A separate process group shields the namespace from Ctrl-C, so its nodes can still be
        // stopped.
        let machine = Self(Running::without_timeout(
            Command::new("unshare").args(["--net", "cat"]).stdin(Stdio::piped()).process_group(0),
        ));
        let namespace = |path: &str| std::fs::read_link(path).unwrap();
        eventually("it has its namespace", || {
            namespace(&machine.path()) != namespace("/proc/self/ns/net")
        });
        machine.sh("ip link set lo up");
        machine
    }

    /// A switch with the address 192.0.2.1. Moving a port to its second bridge, `apart`, partitions the
    /// network.
    pub(crate) fn switch() -> Self {
        let switch = Self::new();
        switch.sh("for it in lan apart; do ip link add $it up type bridge; done; ip address add 192.0.2.1/24 dev lan");
        switch
    }

    fn path(&self) -> String {
        format!("/proc/{}/ns/net", self.0.0.id())
    }

    #[track_caller]
    pub(crate) fn sh(&self, script: &str) -> String {
        let output = Command::new("nsenter")
            .args([&format!("--net={}", self.path()), "sh", "-ec", script])
            .output()
            .unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// Connects two machines with a veth pair called `name`. This one is `NET.1`, and `other` is
    /// `NET.2`.
    pub(crate) fn cable(&self, other: &Self, name: &str, net: &str) {
        self.sh(&format!("ip link add {name} up type veth peer name {name} netns {}; ip address add {net}.1/24 dev {name}", other.0.0.id()));
        other.sh(&format!("ip address add {net}.2/24 dev {name}; ip link set {name} up"));
    }

    /// A new machine at 192.0.2.`host` on this switch, whose port is called `port<host>`.
    pub(crate) fn plug(&self, host: u8) -> Self {
        let machine = Self::new();
        self.sh(&format!(
            "ip link add port{host} up master lan type veth peer name eth0 netns {}",
            machine.0.0.id()
        ));
        machine.sh(&format!("ip address add 192.0.2.{host}/24 dev eth0; ip link set eth0 up"));
        machine
    }

    /// A home whose commands run on this machine.
    pub(crate) fn home(&self) -> Home {
        let mut home = Home::new();
        home.umbra.splice(..0, ["nsenter".into(), format!("--net={}", self.path()).into()]);
        home
    }

    /// A home for which `host` is a public server, with a certificate from a public root. `origin` plays
    /// that server, and must run on this machine, so nothing leaves it.
    pub(crate) fn home_with_public(&self, host: &str, origin: &Origin) -> Home {
        self.sh(&format!(
            "ip address add 11.0.0.1/32 dev lo
            nft 'table nat {{ chain out {{ type nat hook output priority 0; ip daddr 11.0.0.1 tcp dport 443 dnat to 127.0.0.1:{}; }}; }}'",
            origin.address.port()
        ));
        self.home_with_hosts(&format!("127.0.0.1 localhost\n11.0.0.1 {host}\n"), origin)
    }

    /// A home with its own `/etc/hosts`, for which the CA of `origin` is a public root.
    pub(crate) fn home_with_hosts(&self, hosts: &str, origin: &Origin) -> Home {
        let mut home = self.home();
        home.write("hosts", hosts);
        home.write("roots.pem", &origin.ca);
        let mount =
            ["unshare", "--mount", "sh", "-c", r#"mount --bind "$0" /etc/hosts && exec "$@""#];
        let hosts = home.file("hosts").into();
        home.umbra.splice(..0, mount.into_iter().map(Into::into).chain([hosts]));
        let roots = home.file("roots.pem");
        home.with("SSL_CERT_FILE", roots.display()).with("NO_PROXY", "*")
    }

    /// Runs `work` in this machine's network. The threads and processes that it starts stay there.
    pub(crate) fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let network = std::fs::File::open(self.path()).unwrap();
        let inside = || {
            rustix::thread::move_into_link_name_space(network.as_fd(), None).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    /// Starts an origin on this switch, which every machine on it can reach.
    pub(crate) fn serve(&self, start: impl FnOnce() -> Origin + Send) -> Origin {
        let mut origin = self.inside(start);
        self.sh(&format!(
            "echo 1 >/proc/sys/net/ipv4/conf/lan/route_localnet
            nft 'table nat {{ chain in {{ type nat hook prerouting priority 0; ip daddr 192.0.2.1 tcp dport {} dnat to 127.0.0.1; }}; }}'",
            origin.address.port()
        ));
        origin.address.set_ip([192, 0, 2, 1].into());
        origin
    }
}

/// Runs a test in a network of its own, where no other test can take a port that this one has freed.
pub(crate) fn in_private_network(test: impl FnOnce() + Send) {
    Machine::new().inside(test);
}

/// A node that was started without a provider. It is killed when this value is dropped.
pub(crate) struct Node {
    pub(crate) process: Running,
    pub(crate) home: Home,
    ticket: String,
    options: String,
}

impl Node {
    /// Has `admin` launch a CVM, runs its node on `machine`, and waits until `admin` can reach it.
    pub(crate) fn launch(admin: &Home, machine: &Machine, launch: &str, options: &str) -> Self {
        Self::launch_in(admin, machine.home(), launch, options)
    }

    /// Like [`Self::launch`], but runs the node in the given home.
    pub(crate) fn launch_in(admin: &Home, home: Home, launch: &str, options: &str) -> Self {
        let is_first = admin.json("--offline cvm list")[0].is_null();
        let ticket = admin.ok(&format!("cvm launch {launch} --provider manual"));
        let node =
            Self { process: home.node(&ticket, options), home, ticket, options: options.into() };
        if is_first {
            admin.ok(&format!(
                "sync --peer {}",
                node.home.logged("listening on ").split(' ').next().unwrap()
            ));
        }
        eventually("the node is admitted", || {
            admin.cvm(launch.split(' ').next().unwrap())["state"] == "running"
        });
        node
    }

    pub(crate) fn kill(&mut self) {
        self.process.0.kill().unwrap();
        self.process.0.wait().unwrap();
    }

    pub(crate) fn start(&mut self) {
        self.process = self.home.node(&self.ticket, &self.options);
    }
}
