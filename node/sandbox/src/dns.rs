//! The sandbox's DNS. Each name gets a fake address that leads to the forwarder; no query leaves.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::Ipv4Addr;

use hickory_proto::op::{Message, MessageType, OpCode, ResponseCode};
use hickory_proto::rr::{RData, Record, RecordType};
use parking_lot::Mutex;
use umbra_rules::Host;

/// The fake addresses are 198.18.0.0/15, without its first 256 addresses and its last.
const FIRST: u32 = u32::from_be_bytes([198, 18, 1, 0]);
const COUNT: u32 = (1 << 17) - 257;
/// At this many names the table is cleared. Clients look names up again when their TTL expires.
const MAX_NAMES: usize = 60_000;
const TIME_TO_LIVE: u32 = 10;

/// Maps each fake address back to its name.
#[derive(Debug, Default)]
pub(crate) struct FakeDns(Mutex<HashMap<Ipv4Addr, Host>>);

impl FakeDns {
    /// The name behind a fake address, or any other address as it is. Returns `None` for a fake
    /// address that is not in the table.
    pub(crate) fn host(&self, address: Ipv4Addr) -> Option<Host> {
        match address.to_bits().wrapping_sub(FIRST) < COUNT {
            true => self.0.lock().get(&address).cloned(),
            false => Some(std::net::IpAddr::V4(address).into()),
        }
    }

    /// Assigns a fake address. It is a hash of the name, so an address that a client has cached is
    /// still right after the node restarts. A collision takes the next free address.
    fn address(&self, host: Host) -> Ipv4Addr {
        let mut names = self.0.lock();
        if names.len() >= MAX_NAMES {
            names.clear();
        }
        let mut slot = BuildHasherDefault::<DefaultHasher>::default().hash_one(&host) as u32;
        loop {
            let address = Ipv4Addr::from_bits(FIRST + slot % COUNT);
            if *names.entry(address).or_insert_with(|| host.clone()) == host {
                return address;
            }
            slot = slot.wrapping_add(1);
        }
    }

    /// The response to a datagram, if it is a query.
    pub(crate) fn respond(&self, datagram: &[u8]) -> Option<Vec<u8>> {
        let query = Message::from_vec(datagram)
            .ok()
            .filter(|it| it.metadata.message_type == MessageType::Query)?;
        let mut response = Message::response(query.metadata.id, query.metadata.op_code);
        response.metadata.recursion_desired = query.metadata.recursion_desired;
        response.metadata.recursion_available = true;
        match &query.queries[..] {
            [question] if query.metadata.op_code == OpCode::Query => {
                response.add_query(question.clone());
                match question.name.to_ascii().parse::<Host>() {
                    Ok(host) if question.query_type == RecordType::A => {
                        let address = RData::A(self.address(host).into());
                        let name = question.name.clone();
                        response.add_answer(Record::from_rdata(name, TIME_TO_LIVE, address));
                    }
                    Ok(_) => {}
                    Err(_) => response.metadata.response_code = ResponseCode::NXDomain,
                }
            }
            _ => response.metadata.response_code = ResponseCode::NotImp,
        }
        response.to_vec().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_name_has_an_address_of_its_own_that_leads_back_to_it() {
        let dns = FakeDns::default();
        let hosts: Vec<Host> = (0..5000).map(|n| format!("h{n}.test").parse().unwrap()).collect();
        let addresses: Vec<Ipv4Addr> = hosts.iter().map(|host| dns.address(host.clone())).collect();
        for (host, address) in hosts.iter().zip(addresses) {
            assert_eq!(dns.host(address).as_ref(), Some(host));
            assert_eq!(dns.address(host.clone()), address);
            assert!(matches!(address.octets(), [198, 18 | 19, ..]));
        }
        assert_eq!(dns.respond(b"not a query"), None);
    }

    #[test]
    fn the_dns_table_is_cleared_at_its_limit() {
        let dns = FakeDns::default();
        for count in 0..150_000 {
            dns.address(format!("h{count}.test").parse().unwrap());
            assert_eq!(dns.0.lock().len(), count % 60_000 + 1);
        }
    }
}
