//! Injecting a fault, checking that it took effect, and healing it.

use std::time::{Duration, Instant};

use itertools::Itertools;
use rustix::process::{Pid, Signal, kill_process};

use crate::cluster::{Cluster, Server};
use crate::evidence::Injected;
use crate::schedule::{Fault, Planned};
use crate::{clock, delay};

/// How often a full disk is filled again, in case the node has freed some space.
const REFILL: Duration = Duration::from_millis(100);
const NO_ROOM: &str = "No space left on device";

impl Cluster {
    /// Returns `None` if the run was stopped before the fault was due.
    pub(crate) fn inject(&self, Planned { fault, during }: &Planned) -> Option<Injected> {
        clock::sleep(during.start)?;
        let from = crate::harness::now();
        let length = during.end - during.start;
        let hosts = |nodes: &[usize]| Vec::from_iter(nodes.iter().map(|it| self.servers[*it].host));
        let took_effect = match fault {
            Fault::Kill(node) => self.servers[*node].kill(length),
            Fault::Pause(node) => self.servers[*node].pause(length),
            Fault::Delay(node, by) => {
                delay::delay_packets(&self.servers[*node].machine, *by, length) > 0
            }
            Fault::FullDisk { node, is_fatal } => self.servers[*node].fill_disk(length, *is_fatal),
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
        Some(Injected { kind, what, during: from..crate::harness::now(), took_effect })
    }

    /// Makes the switch drop frames in each direction, given as (from, to). Returns whether it dropped
    /// any.
    fn cut(&self, name: &str, directions: &[(&[u8], &[u8])], length: Duration) -> bool {
        let ports = |hosts: &[u8]| hosts.iter().map(|host| format!("port{host}")).join(",");
        let mut rules = directions.iter().map(|(from, to)| {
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

    /// Keeps the disk full. Returns whether one of the node's writes failed as a result.
    fn fill_disk(&self, length: Duration, is_fatal: bool) -> bool {
        let disk = self.disk.as_ref().unwrap();
        let end = Instant::now() + length;
        let refusals = || self.whole_log().matches(NO_ROOM).count();
        let before = refusals();
        disk.fill();
        while Instant::now() < end && clock::sleep(REFILL).is_some() {
            disk.fill();
        }
        // This asserts that the node has survived the full disk.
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
