//! Tickets and team links: strings that tell a newcomer how to reach a team. They are one word of
//! base32 with a checksum, so that they survive mail and chat.

use std::str::FromStr;

use data_encoding::BASE32_NOPAD;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use umbra_rules::{Certificates, Name};
use zeroize::Zeroizing;

use crate::act::{Attestation, CvmRole};
use crate::{CvmId, Domain, Hash, SigningKey, Team, TeamId, cbor};

const TICKET: &str = "UMBRA";
const LINK: &str = "UMBRATEAM";
const CHECKSUM: usize = 5;
const MAX_TEXT: usize = 64 << 10;
/// Nodes announce their own addresses, so these limits keep one from making tickets too long.
const MAX_PEERS: usize = 64;
const MAX_ADDRESS: usize = 400;

/// A private key that the ledger has authorised for one purpose, and the nodes to present it to.
#[derive(Debug, Clone)]
pub struct Ticket {
    /// The team.
    pub team: TeamId,
    /// What the key may be used for.
    pub purpose: Purpose,
    /// The private key.
    pub key: SigningKey,
    /// The multiaddrs of some nodes.
    pub peers: Vec<String>,
    /// The issuer's side of a dispute. A newcomer adds these records first, to keep the same side.
    pub side: Vec<Hash>,
}

/// What a ticket is for.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// Redeeming this invite, once.
    Join(Hash),
    /// Enrolling a node's key for a CVM, once.
    Boot {
        /// The CVM.
        cvm: CvmId,
        /// Its role.
        role: CvmRole,
        /// The image that it should run.
        image: Name,
        /// Where its quotes come from.
        attestation: Attestation,
        /// Where it fetches collateral until it has the ledger, if not from Intel.
        pccs: Option<String>,
        /// That service's CA.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pccs_ca: Option<Certificates>,
    },
    /// Being a host.
    Host {
        /// The record that added it.
        id: Hash,
        /// The multiaddr at which it listens.
        address: String,
    },
    /// Acting as a bot's device.
    Bot,
    /// Replacing the admins.
    Recovery,
}

impl Purpose {
    /// Booting `cvm` in `team`.
    pub fn boot(team: &Team, cvm: CvmId, role: CvmRole, image: Name) -> Self {
        let pccs = team.pccs.as_ref().map(|it| it.url.clone());
        let pccs_ca = team.pccs.as_ref().and_then(|it| it.ca.clone());
        Self::Boot { cvm, role, image, attestation: team.attestation, pccs, pccs_ca }
    }
}

#[derive(Serialize, Deserialize)]
struct Encoded(TeamId, Purpose, #[serde(with = "serde_bytes")] [u8; 32], Vec<String>, Vec<Hash>);

/// Why a string is not a ticket. The messages never quote the string, which may be a secret.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum TicketError {
    #[error("this is not a ticket: a ticket starts with \"umbra1\"")]
    NotATicket,
    #[error("this is a team link, which is for `umbra auth login`")]
    Link,
    #[error(
        "this is not a team link: one starts with \"umbrateam1\", and `umbra team show` has it"
    )]
    NotALink,
    #[error(
        "the ticket is mistyped or cut short: its checksum does not match. Copy all of it again"
    )]
    Checksum,
    #[error("the ticket was made by a newer umbra; upgrade this one")]
    Newer,
    #[error("this is not a ticket: it is longer than 64 KiB")]
    TooLong,
}

impl Ticket {
    /// The ticket as text. It is a secret.
    pub fn encode(&self) -> Zeroizing<String> {
        let Self { team, purpose, key, peers, side } = self;
        write(
            TICKET,
            &Encoded(*team, purpose.clone(), *key.seed(), limit_peers(peers), side.clone()),
        )
    }

    /// Parses one or more tickets, each starting on a new line. Comments and prose are skipped.
    pub fn parse_all(text: &str) -> Result<Vec<Self>, TicketError> {
        let mut texts: Vec<Zeroizing<String>> = Vec::new();
        for line in text.lines().filter_map(|line| line.split('#').next()) {
            let line = line.trim_matches(|c: char| !c.is_ascii_alphanumeric());
            // Base32 has no 1, so no other line of a ticket starts like this.
            if line.get(..TICKET.len() + 1).is_some_and(|it| it.eq_ignore_ascii_case("umbra1")) {
                texts.push(line.to_owned().into());
            } else if let Some(last) = texts.last_mut().filter(|_| !line.contains(' ')) {
                last.push_str(line);
            }
        }
        match texts.is_empty() {
            true => Ok(vec![text.parse()?]),
            false => texts.iter().map(|it| it.parse()).collect(),
        }
    }
}

impl FromStr for Ticket {
    type Err = TicketError;

    fn from_str(text: &str) -> Result<Self, TicketError> {
        let Encoded(team, purpose, seed, peers, side) = read(TICKET, text)?;
        Ok(Self { team, purpose, key: SigningKey::from_seed(&Zeroizing::new(seed)), peers, side })
    }
}

/// How to find a team and log in to it. It holds no secret.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TeamLink {
    /// The team.
    pub team: TeamId,
    /// The URL of the team's OpenID issuer.
    pub issuer: String,
    /// The team's client id at that issuer.
    pub client: String,
    /// Whether the team admits by group, so that a login must request the `groups` claim.
    pub groups: bool,
    /// The multiaddrs of some nodes.
    pub peers: Vec<String>,
    /// The same as [`Ticket::side`].
    pub side: Vec<Hash>,
}

impl std::fmt::Display for TeamLink {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&write(LINK, &Self { peers: limit_peers(&self.peers), ..self.clone() }))
    }
}

impl FromStr for TeamLink {
    type Err = TicketError;

    fn from_str(text: &str) -> Result<Self, TicketError> {
        read(LINK, text)
    }
}

fn limit_peers(peers: &[String]) -> Vec<String> {
    peers.iter().filter(|it| it.len() <= MAX_ADDRESS).take(MAX_PEERS).cloned().collect()
}

fn write(prefix: &str, value: &impl Serialize) -> Zeroizing<String> {
    let mut bytes = Zeroizing::new(cbor::encode(value));
    let checksum = Hash::of(Domain::Ticket, &bytes);
    bytes.extend_from_slice(&checksum.0[..CHECKSUM]);
    format!("{prefix}1{}", BASE32_NOPAD.encode(&bytes)).to_ascii_lowercase().into()
}

/// Parses a ticket or link that mail or chat may have wrapped, indented, quoted or changed in case.
/// Lines that start with `#` are comments.
fn read<T: DeserializeOwned>(prefix: &str, text: &str) -> Result<T, TicketError> {
    let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let symbols = lines.flat_map(str::chars).filter(char::is_ascii_alphanumeric).take(MAX_TEXT + 1);
    let text = Zeroizing::new(symbols.map(|c| c.to_ascii_uppercase()).collect::<String>());
    let text = match text.strip_prefix(prefix).and_then(|it| it.split_at_checked(1)) {
        _ if text.len() > MAX_TEXT => return Err(TicketError::TooLong),
        Some(("1", text)) => text,
        Some((version, _)) if version.parse::<u8>().is_ok() => return Err(TicketError::Newer),
        _ if prefix == LINK => return Err(TicketError::NotALink),
        _ if text.starts_with(LINK) => return Err(TicketError::Link),
        _ => return Err(TicketError::NotATicket),
    };
    let bytes =
        Zeroizing::new(BASE32_NOPAD.decode(text.as_bytes()).or(Err(TicketError::Checksum))?);
    let (body, checksum) = bytes.split_last_chunk::<CHECKSUM>().ok_or(TicketError::Checksum)?;
    if !Hash::of(Domain::Ticket, body).0.starts_with(checksum) {
        return Err(TicketError::Checksum);
    }
    cbor::decode(body).or(Err(TicketError::Newer))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrapped_ticket_reads_whole_and_a_mistyped_one_does_not_read() {
        let key = SigningKey::from_seed(&[7; 32]);
        let team = TeamId([1; 32]);
        let peers = vec!["/ip4/127.0.0.1/tcp/1".to_owned()];
        let text = Ticket { team, purpose: Purpose::Bot, key, peers, side: Vec::new() }.encode();
        let lines: Vec<_> = text.as_bytes().chunks(40).map(String::from_utf8_lossy).collect();
        let wrapped = format!("# mine\n> `{}`\n", lines.join("\r\n>  ").to_uppercase());
        assert_eq!(wrapped.parse::<Ticket>().unwrap().encode(), text);

        for at in TICKET.len() + 1..text.len() {
            let other = if &text[at..=at] == "a" { "b" } else { "a" };
            let mistyped = format!("{}{other}{}", &text[..at], &text[at + 1..]);
            assert_eq!(mistyped.parse::<Ticket>().unwrap_err(), TicketError::Checksum);
            assert_eq!(text[..at].parse::<Ticket>().unwrap_err(), TicketError::Checksum);
        }
        assert_eq!(Ticket::parse_all(&format!("\n{wrapped}\n{wrapped}")).unwrap().len(), 2);
        let joined = format!("Alice's key\n{0}\u{feff}# next\n{0}\nBob's key:\n{0}", *text);
        assert_eq!(Ticket::parse_all(&joined).unwrap().len(), 3);
        assert_eq!(Ticket::parse_all("# none\n").unwrap_err(), TicketError::NotATicket);
        assert_eq!("hello".parse::<Ticket>().unwrap_err(), TicketError::NotATicket);
    }
}
