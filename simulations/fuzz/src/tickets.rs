//! Tickets and team links, as any text and as any bytes under a good checksum.

use data_encoding::BASE32_NOPAD;
use umbra_ledger::act::{Attestation, CvmRole};
use umbra_ledger::{Domain, Hash, Purpose, TeamLink, Ticket};

use crate::samples::{HASH, key, parsed};

const PREFIX: &str = "umbra1";
const CHECKSUM: usize = 5;

/// A ticket that reads is the same when it is written anew, and when mail has passed it on.
pub fn check(input: &[u8]) -> bool {
    let summed = [input, &Hash::of(Domain::Ticket, input).0[..CHECKSUM]].concat();
    let texts = [
        String::from_utf8_lossy(input).into(),
        format!("{PREFIX}{}", BASE32_NOPAD.encode(&summed)),
    ];
    if let Ok(link) = texts[1].replacen(PREFIX, "umbrateam1", 1).parse::<TeamLink>() {
        assert_eq!(parsed::<TeamLink>(&link.to_string()).team, link.team);
        return true;
    }
    let Some(ticket) = texts.iter().find_map(|text| text.parse::<Ticket>().ok()) else {
        return false;
    };
    let text = ticket.encode();
    let lines: Vec<_> = text.as_bytes().chunks(input.len()).map(String::from_utf8_lossy).collect();
    let mailed = format!("# yours\n> {}\n", lines.join("\r\n> ").to_uppercase());
    for text in [&*text, &mailed] {
        let Ticket { team, purpose, key, peers, side } = parsed(text);
        assert_eq!(
            (team, purpose, key.seed()),
            (ticket.team, ticket.purpose.clone(), ticket.key.seed())
        );
        assert_eq!((&peers, &side), (&ticket.peers, &ticket.side));
    }
    assert!(text[..text.len() - 1].parse::<Ticket>().is_err(), "a ticket that is cut short reads");
    true
}

/// A ticket for each purpose, as text and as bytes.
pub fn seeds() -> Vec<Vec<u8>> {
    let boot = Purpose::Boot {
        cvm: HASH,
        role: CvmRole::Dev,
        image: parsed("image"),
        attestation: Attestation::Tdx,
        pccs: Some("https://a.test".into()),
    };
    let address = "/ip4/127.0.0.1/tcp/1".to_owned();
    let host = Purpose::Host { id: HASH, address: address.clone() };
    let both = |purpose| {
        let peers = vec![address.clone()];
        let text = Ticket { team: HASH, purpose, key: key(0), peers, side: vec![HASH] }.encode();
        let bytes = BASE32_NOPAD.decode(text[PREFIX.len()..].to_uppercase().as_bytes()).unwrap();
        [text.as_bytes().to_vec(), bytes[..bytes.len() - CHECKSUM].to_vec()]
    };
    let purposes = [Purpose::Join(HASH), boot, host, Purpose::Bot, Purpose::Recovery];
    let (issuer, client, peers) = ("https://a.test".into(), "umbra".into(), vec![address.clone()]);
    let link = TeamLink { team: HASH, issuer, client, groups: true, peers, side: vec![HASH] };
    purposes.into_iter().flat_map(both).chain([umbra_ledger::cbor::encode(&link)]).collect()
}
