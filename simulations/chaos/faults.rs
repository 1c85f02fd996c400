//! Inflicting a fault, seeing whether it has struck, and healing it.

use std::time::{Duration, Instant};

use itertools::Itertools;
use rustix::process::{Pid, Signal, kill_process};

use crate::evidence::Suffered;
use crate::schedule::{Fault, Planned};
use crate::site::{Server, Site};
use crate::{clock, delay};

/// How soon room that a node has freed on a full disk is taken too.
const REFILL: Duration = Duration::from_millis(100);
const NO_ROOM: &str = "No space left on device";

impl Site {
    /// Gives `None` if the run was stopped before the fault was due.
    pub(crate) fn suffer(&self, Planned { fault, during }: &Planned) -> Option<Suffered> {
        clock::sleep(during.start)?;
        let from = umbra_store::now();
        let length = during.end - during.start;
        let hosts = |nodes: &[usize]| Vec::from_iter(nodes.iter().map(|it| self.servers[*it].host));
        let has_struck = match fault {
            Fault::Kill(node) => self.servers[*node].kill(length),
            Fault::Pause(node) => self.servers[*node].pause(length),
            Fault::Delay(node, by) => {
                delay::hold_back(&self.servers[*node].machine, *by, length) > 0
            }
            Fault::FullDisk { node, is_fatal } => self.servers[*node].cramp(length, *is_fatal),
            Fault::Partition(side) => {
                let rest = Vec::from_iter((0..self.servers.len()).filter(|it| !side.contains(it)));
                let [one, other] = [(side, 0), (&rest, 1)].map(|(nodes, laptop)| {
                    [hosts(nodes), vec![self.laptops[laptop].host]].concat()
                });
                self.cut("partition", &[(&one, &other), (&other, &one)], length)
            }
            Fault::OneWay { from, to } => {
                self.cut("one_way", &[(&hosts(from), &hosts(to))], length)
            }
        };
        let kind = fault.kind();
        let what = format!("{fault:?}");
        Some(Suffered { kind, what, during: from..umbra_store::now(), has_struck })
    }

    /// Has the switch drop frames on these ways between hosts. Says whether it has dropped any.
    fn cut(&self, name: &str, ways: &[(&[u8], &[u8])], length: Duration) -> bool {
        let ports = |hosts: &[u8]| hosts.iter().map(|host| format!("port{host}")).join(",");
        let mut rules = ways.iter().map(|(from, to)| {
            format!("iifname {{ {} }} oifname {{ {} }} counter drop;", ports(from), ports(to))
        });
        let chain = format!("type filter hook forward priority 0; {}", rules.join(" "));
        self.switch.sh(&format!("nft 'table bridge {name} {{ chain cut {{ {chain} }}; }}'"));
        clock::sleep(length);
        let counters = self
            .switch
            .sh(&format!("nft list table bridge {name}; nft delete table bridge {name}"));
        counters.split("counter packets ").skip(1).any(|count| !count.starts_with('0'))
    }
}

impl Server {
    fn kill(&self, length: Duration) -> bool {
        let killed = self.pid();
        self.node.lock().kill();
        clock::sleep(length);
        self.start();
        self.pid() != killed
    }

    fn pause(&self, length: Duration) -> bool {
        let pid = self.pid();
        let send = |signal| kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
        send(Signal::STOP);
        clock::sleep(length);
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        send(Signal::CONT);
        stat.contains(") T ")
    }

    /// Keeps the disk full. Says whether it has refused a write of the node's own.
    fn cramp(&self, length: Duration, is_fatal: bool) -> bool {
        let disk = self.disk.as_ref().unwrap();
        let end = Instant::now() + length;
        let refusals = || self.said().matches(NO_ROOM).count();
        let before = refusals();
        disk.fill();
        while Instant::now() < end && clock::sleep(REFILL).is_some() {
            disk.fill();
        }
        // A node must outlast a full disk.
        self.pid();
        if is_fatal {
            self.node.lock().kill();
            disk.free();
            self.start();
        } else {
            disk.free();
        }
        refusals() > before
    }
}
