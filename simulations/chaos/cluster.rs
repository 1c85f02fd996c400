//! The team: its nodes and two admins' laptops, each a machine on one switch, and the origin.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use http::Response;
use parking_lot::Mutex;

use crate::clock;
use crate::disk::SmallDisk;
use crate::evidence::Usage;
use crate::harness::network::{Machine, Node};
use crate::harness::origin::{Origin, whole};
use crate::harness::{HOST, Home, INJECT, TOKEN, eventually, kibibytes};
use crate::schedule::{GATEWAYS, SMALL_DISK_NODES};

/// Every other path is unlisted. During the run, edits block one path after another below `/late`.
const RULES: &str = r#"
allowed_destinations = [{ host = "api.example.test", paths = ["/open", "/blocked", "/leak", "/late"] }]
blocked_destinations = [{ host = "api.example.test", paths = ["/blocked"] }]"#;
/// How many times usage is measured in a quiet period.
const SAMPLES: u32 = 5;

pub(crate) struct Cluster {
    pub(crate) servers: Vec<Server>,
    pub(crate) laptops: [Laptop; 2],
    /// Faults never affect the origin, so a gateway that is cut off from the team can still forward to
    /// it.
    pub(crate) origin: Origin,
    pub(crate) switch: Machine,
}

pub(crate) struct Laptop {
    pub(crate) name: &'static str,
    /// The last byte of its address.
    pub(crate) host: u8,
    pub(crate) home: Home,
    pub(crate) machine: Machine,
}

/// A machine that runs a node.
pub(crate) struct Server {
    pub(crate) name: String,
    /// The last byte of its address.
    pub(crate) host: u8,
    /// The file that accumulates the node's log from earlier boots.
    log: PathBuf,
    pub(crate) disk: Option<SmallDisk>,
    pub(crate) node: Mutex<Node>,
    pub(crate) machine: Machine,
}

impl Cluster {
    /// Returns `None` if the run was interrupted.
    pub(crate) fn build(nodes: usize, logs: &Path) -> Option<Self> {
        let switch = Machine::switch();
        // It echoes the credential, which gives the gateways something to mask.
        let origin = switch.serve(|| {
            Origin::answering(true, |seen| {
                Response::new(whole(seen.header("authorization").unwrap_or_default().to_owned()))
            })
        });
        let laptops = [("alice", 2), ("bob", 3)].map(|(name, host)| {
            let machine = switch.plug(host);
            Laptop { name, host, home: machine.home(), machine }
        });
        let mut cluster = Self { servers: Vec::new(), laptops, origin, switch };
        let [alice, bob] = cluster.laptops.each_ref().map(|laptop| &laptop.home);
        alice.ok("init acme --name alice --attestation emulated");
        alice.ok(&format!("quota set {nodes}"));
        alice.write("work.toml", format!("{RULES}{INJECT}\n{}", cluster.origin.listed_as(HOST)));
        alice.ok("profile create work --policy-file work.toml");
        for number in 0..nodes {
            clock::sleep(Duration::ZERO)?;
            cluster.servers.push(Server::launch(alice, &cluster.switch, number, logs));
        }
        alice.set_token(&cluster.origin, TOKEN);
        bob.feed("join -", alice.ok("invite bob --role admin")).ok();
        for server in &cluster.servers[GATEWAYS..] {
            eventually("its sandbox runs", || server.node.lock().home.running_sandbox().is_some());
        }
        Some(cluster)
    }

    /// Each node's usage, as the minimum of several samples, since only a leak raises the minimum.
    pub(crate) fn usage_over(&self, time: Duration) -> Option<BTreeMap<String, Usage>> {
        let mut minimum = BTreeMap::new();
        for _ in 0..SAMPLES {
            clock::sleep(time / SAMPLES)?;
            for server in &self.servers {
                let now = server.usage();
                let minimum = minimum.entry(server.name.clone()).or_insert(now);
                minimum.kibibytes = minimum.kibibytes.min(now.kibibytes);
                minimum.descriptors = minimum.descriptors.min(now.descriptors);
            }
        }
        Some(minimum)
    }
}

impl Server {
    fn launch(admin: &Home, switch: &Machine, number: usize, logs: &Path) -> Self {
        let (name, kind) = match number < GATEWAYS {
            true => (format!("gateway{number}"), "--role gateway"),
            false => (format!("dev{number}"), "--profile work"),
        };
        let host = 10 + number as u8;
        let machine = switch.plug(host);
        let home = machine.home();
        let disk = SMALL_DISK_NODES.contains(&number).then(|| SmallDisk::at(home.path()));
        let listen = "--listen /ip4/0.0.0.0/tcp/4001";
        let node = Mutex::new(Node::launch_in(admin, home, &format!("{name} {kind}"), listen));
        Self { log: logs.join(format!("{name}.log")), name, host, disk, node, machine }
    }

    /// The node's pid. Panics if the node has exited by itself.
    pub(crate) fn pid(&self) -> i32 {
        let process = &mut self.node.lock().process;
        assert!(!process.has_ended(), "{} has ended by itself", self.name);
        process.0.id() as i32
    }

    /// Starts its node again.
    pub(crate) fn start(&self) {
        self.keep_log();
        self.node.lock().start();
    }

    /// The node's log from all its boots.
    pub(crate) fn whole_log(&self) -> String {
        let logs = [self.log.clone(), self.node.lock().home.file("node.log")];
        logs.map(|log| std::fs::read_to_string(log).unwrap_or_default()).concat()
    }

    fn keep_log(&self) {
        let text = std::fs::read(self.node.lock().home.file("node.log")).unwrap();
        let mut log = File::options().create(true).append(true).open(&self.log).unwrap();
        log.write_all(&text).unwrap();
    }

    fn usage(&self) -> Usage {
        let pid = self.pid();
        let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count() as u64;
        Usage { pid, kibibytes: kibibytes(pid, "VmRSS"), descriptors }
    }
}

impl Drop for Server {
    /// `down` finds the sandbox through files on the disk, so it runs before the disk is unmounted.
    fn drop(&mut self) {
        self.node.get_mut().kill();
        self.node.get_mut().home.run("down");
        self.keep_log();
    }
}
