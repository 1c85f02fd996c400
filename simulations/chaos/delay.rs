//! Delaying a machine's packets, including those of open connections. Not every kernel has netem, so
//! netfilter queues the packets to this process.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use nfq::{Queue, Verdict};

use crate::clock;
use crate::harness::network::Machine;

const TICK: Duration = Duration::from_millis(5);

/// Delays each packet to and from `machine` for the period `length`. Returns the number of packets.
pub(crate) fn delay_packets(machine: &Machine, delay: Duration, length: Duration) -> usize {
    let mut queue = machine.inside(Queue::open).unwrap();
    queue.bind(0).unwrap();
    // The kernel keeps each packet, so its contents need not be copied.
    queue.set_copy_range(0, 0).unwrap();
    queue.set_nonblocking(true);
    machine.sh("iptables -A INPUT -i eth0 -j NFQUEUE; iptables -A OUTPUT -o eth0 -j NFQUEUE");
    let end = Instant::now() + length;
    let mut held = VecDeque::new();
    let mut count = 0;
    while Instant::now() < end && clock::sleep(TICK).is_some() {
        let now = Instant::now();
        held.extend(std::iter::from_fn(|| queue.recv().ok()).map(|packet| (now + delay, packet)));
        while let Some((_, mut packet)) = held.pop_front_if(|(due, _)| *due <= now) {
            packet.set_verdict(Verdict::Accept);
            queue.verdict(packet).unwrap();
            count += 1;
        }
    }
    machine.sh("iptables -F");
    // A process that was started meanwhile may have inherited the socket.
    queue.unbind(0).unwrap();
    count
}
