//! One machine of a stand-in: a network namespace in which a node starts as it would in that cloud.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::process::Signal;
use tempfile::TempDir;
use tokio::task::JoinSet;
use umbra_attest::Emulator;
use umbra_ledger::{DiskKey, OpeningKey, Purpose, Ticket};
use umbra_mesh::unlock::{KeyRequest, await_key, report_data};

use super::guest_agent::GuestAgent;
use crate::harness::network::Machine;
use crate::harness::*;

/// Gives the guest its own `/run`, and adds its own files to `/etc`.
const MOUNTS: &str = r#"mount -t tmpfs tmpfs /run
ln -s "$0/dstack.sock" /run/dstack.sock
mount -t overlay overlay -o "lowerdir=$0/etc:/etc" /etc
exec sh -c "$1""#;

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Boot {
    /// The container of `packaging/dstack/`. `number` counts the machine's boots.
    Dstack {
        number: usize,
        compose: String,
        user_config: String,
        environment: Vec<(String, String)>,
    },
    /// The CVM image, which first waits for the key to its disk.
    Image { ticket: String, address: String },
}

pub(super) struct Guest {
    pub(super) address: SocketAddr,
    boot: Option<Boot>,
    /// The guest agent, or the wait for the disk's key.
    tasks: JoinSet<()>,
    system: Arc<System>,
}

struct System {
    node: Mutex<Option<Running>>,
    home: Home,
    files: TempDir,
    machine: Machine,
}

impl Guest {
    pub(super) fn new(switch: &Machine, host: u8, hosts: &str, roots: &str) -> Self {
        let machine = switch.plug(host);
        machine.sh("ip route add default via 192.0.2.1");
        let files = TempDir::new().unwrap();
        fs::create_dir_all(files.path().join("etc/umbra")).unwrap();
        let system = System { node: Mutex::default(), home: machine.home(), files, machine };
        system.write("etc/hosts", hosts);
        system.write("etc/resolv.conf", "nameserver 127.0.0.1\n");
        system.write("etc/roots.pem", roots);
        Self {
            address: ([192, 0, 2, host], 4001).into(),
            boot: None,
            tasks: JoinSet::new(),
            system: system.into(),
        }
    }

    /// Turns the guest off or on, unless it is already running `boot`.
    pub(super) fn run(&mut self, boot: Option<Boot>) {
        if boot == self.boot {
            return;
        }
        self.power_off();
        match boot.clone() {
            Some(Boot::Dstack { compose, user_config, environment, .. }) => {
                let agent = GuestAgent::of(compose);
                let variables = agent.container_environment(environment);
                self.tasks.spawn(agent.serve(&self.system.files.path().join("dstack.sock")));
                self.system.write("etc/umbra/ticket", user_config);
                let (_, command) =
                    include_str!("../../packaging/dstack/Dockerfile").split_once("\nCMD ").unwrap();
                self.system.start(command, variables);
            }
            Some(Boot::Image { ticket, address }) => {
                self.system.machine.sh(&format!("ip address replace {address}/24 dev eth0"));
                self.tasks.spawn(self.system.clone().unlock_and_start(ticket, address));
            }
            None => {}
        }
        self.boot = boot;
    }

    fn power_off(&mut self) {
        self.tasks.abort_all();
        if let Some(mut node) = self.system.node.lock().take()
            && !node.has_ended()
        {
            signal(node.0.id() as i32, Signal::TERM);
            eventually("the node has ended", || node.has_ended());
        }
        if let Some(Boot::Image { address, .. }) = self.boot.take() {
            self.system.machine.sh(&format!("ip address delete {address}/24 dev eth0"));
        }
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.power_off();
    }
}

impl System {
    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.files.path().join(name), contents).unwrap();
    }

    fn start(&self, script: &str, variables: Vec<(String, String)>) {
        let programs = Path::new(env!("CARGO_BIN_EXE_umbra")).parent().unwrap().display();
        let mut command = self.home.program("unshare");
        command
            .args(["--mount", "sh", "-ec", MOUNTS])
            .arg(self.files.path())
            .arg(script)
            .envs(variables);
        command.env("PATH", format!("{programs}:{}", std::env::var("PATH").unwrap()));
        command.env("SSL_CERT_FILE", "/etc/roots.pem").env("NO_PROXY", "*");
        command.stderr(fs::File::create(self.home.file("node.log")).unwrap()).stdout(Stdio::null());
        *self.node.lock() = Some(self.machine.inside(|| Running::without_timeout(&mut command)));
    }

    /// Stands in for `umbra node unlock`, which needs the kernel's dm-crypt. The disk opens only with its first key.
    async fn unlock_and_start(self: Arc<Self>, text: String, address: String) {
        let ticket: Ticket = text.parse().unwrap();
        let Purpose::Boot { cvm, role, image, .. } = &ticket.purpose else {
            panic!("not a boot ticket")
        };
        let opening = OpeningKey::from_seed(&umbra_ledger::random());
        let key = opening.public();
        let evidence = Emulator::boot(&ticket.team, cvm, *role, image, None)
            .evidence(&report_data(&ticket.team, &key));
        let listener = self.machine.inside(|| std::net::TcpListener::bind("0.0.0.0:4001")).unwrap();
        listener.set_nonblocking(true).unwrap();
        let open = |key: &DiskKey, is_first| match fs::read(self.files.path().join("etc/umbra/key"))
        {
            Ok(first) if first == key.expose() => Ok(()),
            Err(_) if is_first => Ok(()),
            _ => Err("the disk does not open".to_owned()),
        };
        let disk_key = await_key(
            listener.try_into().unwrap(),
            &KeyRequest { key, evidence },
            &opening,
            cvm,
            open,
        )
        .await;
        self.write("etc/umbra/key", disk_key.expose());
        self.write("etc/umbra/ticket", text);
        let script = format!(
            "exec umbra node run --ticket-file /etc/umbra/ticket --disk-key-file /etc/umbra/key \
             --listen /ip4/0.0.0.0/tcp/4001 --announce /ip4/{address}/tcp/4001"
        );
        self.start(&script, Vec::new());
    }
}
