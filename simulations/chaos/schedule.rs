//! Which faults are injected where and when. The seed alone determines the schedule.

use std::ops::Range;
use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

/// Each minute is a fault period, in which each fault is injected and healed, a time to recover, and a
/// quiet period.
pub(crate) const FAULT_PERIOD: Duration = Duration::from_secs(40);
pub(crate) const RECOVERY: Duration = Duration::from_secs(15);
pub(crate) const QUIET_PERIOD: Duration = Duration::from_secs(5);

/// The number of gateways. They are the nodes with the lowest numbers.
pub(crate) const GATEWAYS: usize = 3;
/// The gateway and the dev node whose disks can be filled.
pub(crate) const SMALL_DISK_NODES: [usize; 2] = [0, GATEWAYS];

/// Every fault period has each kind of fault.
pub(crate) const KINDS: [&str; 6] =
    ["kill -9", "pause", "delay", "full disk", "partition", "one-way cut"];

#[derive(Debug, Clone)]
pub(crate) enum Fault {
    /// The node is started again afterwards.
    Kill(usize),
    Pause(usize),
    /// Each of the node's packets, in either direction, is delayed by this much.
    Delay(usize, Duration),
    /// If `is_fatal`, the node is also killed before it has room again.
    FullDisk {
        node: usize,
        is_fatal: bool,
    },
    /// These nodes are with the first laptop, and the others with the second.
    Partition(Vec<usize>),
    /// What `from` sends to `to` is lost. The other nodes can relay.
    OneWay {
        from: Vec<usize>,
        to: Vec<usize>,
    },
}

#[derive(Debug)]
pub(crate) struct Planned {
    pub(crate) fault: Fault,
    /// Measured from the start of the fault period.
    pub(crate) during: Range<Duration>,
}

impl Fault {
    pub(crate) fn kind(&self) -> &'static str {
        let [kill, pause, delay, full_disk, partition, one_way] = KINDS;
        match self {
            Self::Kill(_) => kill,
            Self::Pause(_) => pause,
            Self::Delay(..) => delay,
            Self::FullDisk { .. } => full_disk,
            Self::Partition(_) => partition,
            Self::OneWay { .. } => one_way,
        }
    }

    fn node(&self) -> Option<usize> {
        match self {
            Self::Kill(node) | Self::Pause(node) | Self::Delay(node, _) => Some(*node),
            Self::FullDisk { node, .. } => Some(*node),
            Self::Partition(_) | Self::OneWay { .. } => None,
        }
    }

    fn milliseconds(&self) -> Range<u64> {
        match self {
            // Time for each side to make an edit.
            Self::Partition(_) => 20_000..30_000,
            // Time for a dev node to spend its reserve.
            Self::FullDisk { .. } => 15_000..25_000,
            Self::Delay(..) | Self::OneWay { .. } => 5_000..25_000,
            Self::Kill(_) | Self::Pause(_) => 500..20_000,
        }
    }
}

impl Planned {
    /// A node has at most one fault of its own at a time. Network faults may overlap with it.
    fn clashes_with(&self, other: &Self) -> bool {
        self.fault.node().is_some_and(|node| other.fault.node() == Some(node))
            && self.during.start < other.during.end
            && other.during.start < self.during.end
    }
}

pub(crate) fn plan(nodes: usize, random: &mut StdRng) -> Vec<Planned> {
    loop {
        let plan = Vec::from_iter(faults(nodes, random).into_iter().map(|fault| {
            let length = random.random_range(fault.milliseconds());
            let start = random.random_range(0..FAULT_PERIOD.as_millis() as u64 - length);
            let during = Duration::from_millis(start)..Duration::from_millis(start + length);
            Planned { fault, during }
        }));
        if !(0..plan.len()).any(|at| plan[..at].iter().any(|it| it.clashes_with(&plan[at]))) {
            return plan;
        }
    }
}

fn faults(nodes: usize, random: &mut StdRng) -> Vec<Fault> {
    let gateways = 0..GATEWAYS;
    let devs = GATEWAYS..nodes;
    let mut faults = Vec::new();
    for role in [&gateways, &devs] {
        // Every third node is never killed, so that a leak in it would show.
        let killable = Vec::from_iter(role.clone().filter(|node| node % 3 != 1));
        for _ in 0..role.len().div_ceil(10) {
            let delay = Duration::from_millis(random.random_range(20..400));
            faults.push(Fault::Kill(*killable.choose(random).unwrap()));
            faults.push(Fault::Pause(random.random_range(role.clone())));
            faults.push(Fault::Delay(random.random_range(role.clone()), delay));
        }
    }
    faults.extend(SMALL_DISK_NODES.map(|node| Fault::FullDisk { node, is_fatal: random.random() }));

    let mut side = || {
        let gateway = vec![random.random_range(gateways.clone())];
        let one = random.random_range(devs.clone());
        (gateway, Vec::from_iter(devs.clone().filter(|dev| *dev == one || random.random())))
    };
    let (gateway, with_it) = side();
    let (from, to) = side();
    faults.push(Fault::Partition([gateway, with_it].concat()));
    let (from, to) = if random.random() { (from, to) } else { (to, from) };
    faults.push(Fault::OneWay { from, to });
    faults
}
