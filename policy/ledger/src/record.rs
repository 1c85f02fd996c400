//! One signed entry of the ledger.

use serde::{Deserialize, Serialize};

use crate::act::Flag;
use crate::cbor::{self, Malformed};
use crate::{Act, Domain, Hash, ProfileId, PublicKey, Signature, SigningKey, TeamId, Time};

const VERSION: u32 = 1;
/// The largest body of a record, in bytes.
pub const MAX_BODY: usize = 8 << 20;
/// The largest body of a public record, which a peer may be sent before it is attested.
const MAX_PUBLIC_BODY: usize = 256 << 10;
pub(crate) const MAX_PARENTS: usize = 256;
const MAX_HEADER: usize = 16 << 10;
/// The suffix on the kind of a record whose body has a field that version 1 would refuse. Version 1
/// sees an unknown kind instead, so it stays in sync. The record is also critical, so a gateway of
/// version 1 stops forwarding.
const EXTENDED: &str = "/2";
const CHECKPOINT: &str = "ledger.checkpoint";

/// A record as it is sent and stored. Hashes and the signature cover exactly these bytes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RawRecord {
    #[serde(with = "serde_bytes")]
    header: Vec<u8>,
    signature: Signature,
    /// `None` in a redacted record, whose body is withheld from a peer that is not attested yet.
    #[serde(with = "serde_bytes")]
    body: Option<Vec<u8>>,
}

impl RawRecord {
    /// The record's hash, which is its id.
    pub fn hash(&self) -> Hash {
        Hash::of(Domain::Record, &self.header)
    }

    /// Whether a list of records starts with a checkpoint. It may then offer that as a base, and must
    /// be given to a ledger in one piece.
    pub fn offers_base(records: &[Self]) -> bool {
        let header = records.first().and_then(|it| cbor::decode::<Header>(&it.header).ok());
        header.is_some_and(|header| header.kind == CHECKPOINT)
    }

    /// Whether it has its body, or is of a kind whose body a redacted ledger leaves out.
    pub fn is_whole_if_public(&self) -> bool {
        let is_public = |header: Header| Act::kind_has(header.base_kind(), Flag::Public);
        self.body.is_some() || !cbor::decode(&self.header).is_ok_and(is_public)
    }

    /// The approximate size on the wire, in bytes.
    pub fn size(&self) -> usize {
        self.header.len() + self.body.as_ref().map_or(0, Vec::len) + 100
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Header {
    version: u32,
    /// `None` only in the first record, whose own hash is the team's id.
    team: Option<TeamId>,
    author: PublicKey,
    parents: Vec<Hash>,
    time: Time,
    kind: String,
    critical: bool,
    body: Hash,
}

impl Header {
    fn base_kind(&self) -> &str {
        self.kind.strip_suffix(EXTENDED).unwrap_or(&self.kind)
    }
}

/// Why a record is invalid.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum RecordError {
    #[error("the record is malformed: {0}")]
    Malformed(#[from] Malformed),
    #[error(
        "the record is too large: the limits are 8 MiB for a body (256 KiB if it is about members, \
         images, hosts or a CVM's node), 16 KiB for a header, and 256 parents"
    )]
    TooLarge,
    #[error("the record is of version {0}; upgrade umbra to read it")]
    Version(u32),
    #[error("the record's signature does not match its author's key")]
    Signature,
    #[error("the record's body is missing, or is not the one that was signed")]
    Body,
    #[error(
        "only a team's first record may create the team, and only that record may have no parents"
    )]
    Genesis,
    #[error("the record has a field that its kind does not declare")]
    Unmarked,
}

/// A record whose signature and body have been verified. That does not mean that it has any effect:
/// see [`Ledger::status`](crate::Ledger::status).
#[derive(Debug)]
pub struct Record {
    raw: RawRecord,
    hash: Hash,
    header: Header,
    act: Act,
}

impl Record {
    /// Signs `act`. Only a team's first record has no `team` and no `parents`.
    pub fn sign(
        key: &SigningKey,
        team: Option<TeamId>,
        parents: Vec<Hash>,
        time: Time,
        act: &Act,
    ) -> Result<Self, RecordError> {
        let (kind, body) = act.encode();
        let kind = if act.version() > 1 { format!("{kind}{EXTENDED}") } else { kind.to_owned() };
        Self::sign_bytes(key, team, parents, time, &kind, act.is_critical(), body)
    }

    pub(crate) fn sign_bytes(
        key: &SigningKey,
        team: Option<TeamId>,
        parents: Vec<Hash>,
        time: Time,
        kind: &str,
        critical: bool,
        body: Vec<u8>,
    ) -> Result<Self, RecordError> {
        let header = cbor::encode(&Header {
            version: VERSION,
            team,
            author: key.public(),
            parents,
            time,
            kind: kind.to_owned(),
            critical,
            body: Hash::of(Domain::Body, &body),
        });
        let signature = key.sign(Domain::Record, &header);
        Self::parse(RawRecord { header, signature, body: Some(body) })
    }

    /// Parses a received record, and verifies its signature and the hash of its body.
    pub fn verify(raw: RawRecord) -> Result<Self, RecordError> {
        let record = Self::verify_from_excerpt(raw)?;
        let may_lack_body =
            !record.is_public() || Act::is_withheld_by_version_1(&record.header.kind);
        if record.has_body() || may_lack_body { Ok(record) } else { Err(RecordError::Body) }
    }

    /// Like [`Self::verify`], but a public record may lack its body too.
    pub fn verify_from_excerpt(raw: RawRecord) -> Result<Self, RecordError> {
        let record = Self::parse(raw)?;
        let RawRecord { header, signature, .. } = &record.raw;
        match record.author().signed(Domain::Record, header, signature) {
            true => Ok(record),
            false => Err(RecordError::Signature),
        }
    }

    /// Parses a record that this machine has verified before, and has kept on a disk that it trusts.
    pub fn verified_earlier(raw: RawRecord) -> Result<Self, RecordError> {
        Self::parse(raw)
    }

    fn parse(raw: RawRecord) -> Result<Self, RecordError> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        if raw.header.len() > MAX_HEADER {
            return Err(RecordError::TooLarge);
        }
        let header = match cbor::decode::<Header>(&raw.header) {
            Ok(header) if header.version == VERSION => header,
            decoded => match cbor::decode::<Versioned>(&raw.header)?.version {
                VERSION => decoded?,
                other => return Err(RecordError::Version(other)),
            },
        };
        let is_small = Act::kind_has(header.base_kind(), Flag::Public) && header.kind != CHECKPOINT;
        let limit = if is_small { MAX_PUBLIC_BODY } else { MAX_BODY };
        if header.parents.len() > MAX_PARENTS || raw.body.as_ref().is_some_and(|b| b.len() > limit)
        {
            return Err(RecordError::TooLarge);
        }
        let act = match &raw.body {
            Some(body) if Hash::of(Domain::Body, body) == header.body => {
                Act::decode(header.base_kind(), body)?
            }
            None => Act::Opaque,
            Some(_) => return Err(RecordError::Body),
        };
        let is_marked = header.critical && header.kind.ends_with(EXTENDED);
        if act.version() > 1 && !is_marked {
            return Err(RecordError::Unmarked);
        }
        let creates_team = matches!(act, Act::CreateTeam(_));
        if creates_team != header.team.is_none() || creates_team != header.parents.is_empty() {
            return Err(RecordError::Genesis);
        }
        Ok(Self { hash: raw.hash(), raw, header, act })
    }

    /// The record's hash, which is its id.
    pub fn hash(&self) -> Hash {
        self.hash
    }

    /// The team that the record belongs to.
    pub fn team(&self) -> TeamId {
        self.header.team.unwrap_or(TeamId::of(self.hash))
    }

    /// The key that signed the record.
    pub fn author(&self) -> PublicKey {
        self.header.author
    }

    /// The heads of the author's replica when they signed, or so they claim.
    pub fn parents(&self) -> &[Hash] {
        &self.header.parents
    }

    /// The latest records of the charter in its past: the parents before the team's id. `None` for a
    /// record of version 1, which does not declare them.
    pub(crate) fn charter_parents(&self) -> Option<&[Hash]> {
        let first = self.header.team?.record();
        Some(&self.parents()[..self.parents().iter().position(|parent| *parent == first)?])
    }

    /// The time of signing, as the author claims it.
    pub fn time(&self) -> Time {
        self.header.time
    }

    /// The record's kind, such as `profile.edit`.
    pub fn kind(&self) -> &str {
        self.header.base_kind()
    }

    /// The decoded body.
    pub fn act(&self) -> &Act {
        &self.act
    }

    /// The profile that the record creates or edits.
    pub fn edited_profile(&self) -> Option<ProfileId> {
        match &self.act {
            Act::CreateProfile(_) => Some(ProfileId::of(self.hash)),
            Act::EditProfile(edit) => Some(edit.profile),
            _ => None,
        }
    }

    /// The record as it is sent and stored.
    pub fn raw(&self) -> &RawRecord {
        &self.raw
    }

    /// The record without its body, unless the body is public.
    pub fn redacted(&self) -> RawRecord {
        if self.is_public() { self.raw.clone() } else { self.header_only() }
    }

    pub(crate) fn redacted_size(&self) -> usize {
        let withheld = self.raw.body.as_ref().filter(|_| !self.is_public());
        self.raw.size() - withheld.map_or(0, Vec::len)
    }

    /// The record without its body.
    pub fn header_only(&self) -> RawRecord {
        RawRecord { header: self.raw.header.clone(), signature: self.raw.signature, body: None }
    }

    /// Whether a peer that is not attested yet may see the body.
    pub fn is_public(&self) -> bool {
        Act::kind_has(self.kind(), Flag::Public)
    }

    /// Whether the body is present.
    pub fn has_body(&self) -> bool {
        self.raw.body.is_some()
    }

    /// Whether this version does not know the record's kind, and may not ignore it either.
    pub(crate) fn is_critical_unknown(&self) -> bool {
        self.header.critical && self.has_body() && self.act == Act::Opaque
    }
}
