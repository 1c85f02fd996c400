//! A TCP proxy on loopback that adds latency. It limits neither rate nor window.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

/// The most chunks in the queue. At 256 KiB each, no benchmark has this much in flight.
const IN_FLIGHT: usize = 16_384;

pub(crate) struct Delay {
    pub(crate) port: u16,
}

impl Delay {
    pub(crate) fn before(target: u16, round_trip: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                if let Ok(far) = TcpStream::connect(("127.0.0.1", target)) {
                    carry(near.try_clone().unwrap(), far.try_clone().unwrap(), round_trip / 2);
                    carry(far, near, round_trip / 2);
                }
            }
        });
        Self { port }
    }
}

fn carry(mut from: TcpStream, mut to: TcpStream, delay: Duration) {
    let (send, receive) = mpsc::sync_channel(IN_FLIGHT);
    to.set_nodelay(true).unwrap();
    thread::spawn(move || {
        let mut buffer = vec![0; 256 << 10];
        while let Ok(read @ 1..) = from.read(&mut buffer)
            && send.send((Instant::now() + delay, buffer[..read].to_vec())).is_ok()
        {}
    });
    thread::spawn(move || {
        let _ = receive.iter().try_for_each(|(due, bytes): (Instant, Vec<u8>)| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)
        });
        to.shutdown(Shutdown::Both)
    });
}
