//! The rules for admitting a peer, given the ledger.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use umbra_attest::{
    Attested, Collateral, EvidenceVerifier, QuoteQueue, Rejection, ReportData, Stamp,
};
use umbra_ledger::act::{CvmRole, is_consent};
use umbra_ledger::{
    Act, Cvm, CvmId, Domain, EnrolledNode, Evidence, Hash, IdToken, Invitation, InviteState,
    LoginError, PublicKey, RawRecord, Record, Signature, SigningKey, Team, Time,
};
use umbra_store::Replica;

/// What this side proves about itself.
#[derive(Clone)]
pub enum Credential {
    /// Its key belongs to a member's device.
    Device,
    /// It holds the ticket of this invite. Without an invite, the key is a recovery key.
    Joiner(Option<Hash>, Box<SigningKey>),
    /// The team's identity provider has just logged it in.
    Login(IdToken),
    /// It is the node of a CVM.
    Node {
        /// The record that enrols the node's key.
        enrolment: RawRecord,
        /// The source of the node's quotes.
        quotes: Arc<QuoteQueue>,
    },
}

/// What a peer claims to be.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Claim {
    Device,
    /// The proof is the ticket's signature over the TLS exporter.
    #[serde(rename = "guest")]
    Joiner {
        invite: Option<Hash>,
        proof: Signature,
    },
    /// The token's nonce names the key of this connection.
    Login(IdToken),
    Node {
        enrolment: RawRecord,
    },
}

/// Why a peer is not admitted.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Refusal {
    #[error("it belongs to another team")]
    OtherTeam,
    #[error("it speaks version {0} of the handshake; upgrade the older side")]
    Version(u32),
    #[error("its key is not one that the team knows")]
    Unknown,
    #[error("its CVM is not one that the team knows")]
    CvmUnknown,
    #[error("the device, or its member, has been removed from the team")]
    Removed,
    #[error("the device's ticket was redeemed twice, and waits for its issuer to choose")]
    Waiting,
    #[error("it is not a node")]
    NotANode,
    #[error("its CVM is terminated, or its owner is removed or over quota")]
    CvmGone,
    #[error("its boot ticket has been used by another key")]
    BootTicketUsed,
    #[error("the ticket has been used already; ask for a new one")]
    TicketUsed,
    #[error("the ticket has expired; ask for a new one")]
    TicketExpired,
    #[error("the invite has been revoked")]
    TicketRevoked,
    #[error(
        "the recovery key has been retired; if a thief has done that, see `umbra team recover --contest`"
    )]
    RecoveryKeyRetired,
    #[error("the recovery keys are too few for the threshold")]
    TooFewKeys,
    #[error("the invite still lacks the admins' signatures; try again once it is approved")]
    TicketProposed,
    #[error(
        "the ticket is void: it was rejected, its issuer was removed, or the threshold has risen"
    )]
    TicketVoid,
    #[error("the ticket's invite has not reached this node; its issuer should run `umbra sync`")]
    TicketUnknown,
    #[error("the device's login has expired; renew it with `umbra auth login`")]
    LoginExpired,
    #[error("the device is another member's; log in as them, or use another UMBRA_HOME")]
    OtherMember,
    #[error(
        "the ID token is signed with a key that the charter lacks. If the issuer has new keys, the login \
         waits for {0} to run `umbra sync`, in which an admin's device signs for them"
    )]
    KeysAwaited(String),
    #[error(transparent)]
    Login(#[from] LoginError),
    #[error(transparent)]
    Attestation(#[from] Rejection),
}

/// Proof that a peer passed the handshake on this connection. Only the handshake makes one.
#[derive(Debug)]
pub struct Admitted {
    key: PublicKey,
    peer: Peer,
    /// A node's newest quote.
    attested: Option<Box<Mutex<Attested>>>,
    exporter: [u8; 32],
    /// The version of the replica's team at admission. The peer may have been admitted by newer
    /// records that it showed.
    judged_at: Vec<Hash>,
    /// The versions of the collateral at admission.
    pub(crate) judged_by: Vec<Stamp>,
    /// A peer that was admitted by records that it showed is unknown to the replica until those
    /// records are synced. That is tolerated until this time.
    grace_until: Time,
    /// How old the node's quote was at admission. It is zero unless the connection was resumed.
    pub(crate) quote_age: Duration,
    /// The connection's span, which is the parent of each request's span.
    pub(crate) span: tracing::Span,
}

/// How long a peer has to sync the records by which it was admitted, or to hand over its log.
const GRACE_PERIOD: Time = 60_000;

/// The kind of an admitted peer.
#[derive(Debug, Clone, Copy)]
pub enum Peer {
    /// A member's device.
    Device,
    /// The holder of a ticket or an ID token, who may only redeem it.
    Joiner,
    /// A node whose CVM has just been terminated. It may only hand over its log.
    Departing,
    /// A node.
    Node {
        /// The node's CVM.
        cvm: CvmId,
        /// The CVM's role.
        role: CvmRole,
    },
}

impl Admitted {
    /// The peer's key.
    pub fn key(&self) -> &PublicKey {
        &self.key
    }

    /// The kind of the peer.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// The peer's CVM and its role, if it is a node.
    pub fn node(&self) -> Option<(CvmId, CvmRole)> {
        if let Peer::Node { cvm, role } = self.peer { Some((cvm, role)) } else { None }
    }

    /// Whether the peer is a gateway's node.
    pub fn is_gateway(&self) -> bool {
        matches!(self.peer, Peer::Node { role: CvmRole::Gateway, .. })
    }

    /// The peer's latest verified quote, if it is a node.
    pub fn attested(&self) -> Option<Attested> {
        self.attested.as_ref().map(|attested| attested.lock().clone())
    }

    /// The TLS exporter, to which the handshake's quote is bound.
    pub fn exporter(&self) -> &[u8; 32] {
        &self.exporter
    }

    pub(crate) fn with_quote_age(self, age: Time) -> Self {
        Self { quote_age: Duration::from_millis(age), ..self }
    }

    pub(crate) fn renew(&self, newer: Attested) {
        if let Some(attested) = &self.attested {
            *attested.lock() = newer;
        }
    }

    /// The reason to refuse the peer now, if the ledger has changed since its admission.
    pub fn withdrawn(&self, replica: &Replica) -> Option<Refusal> {
        let now = replica.now();
        let judge = || self.refused_by(&*replica.team()?, now);
        match judge()? {
            Refusal::Unknown if self.is_in_grace_period(replica, now) => None,
            // The peer's own records may have arrived just now and ended the grace period, so check
            // again.
            Refusal::Unknown => judge(),
            why => Some(why),
        }
    }

    /// The effect of a new record on an unknown peer cannot be computed. So the grace period ends
    /// early if the replica gains any record of a kind that could revoke access.
    fn is_in_grace_period(&self, replica: &Replica, now: Time) -> bool {
        let is_harmless = |it: &Record| !it.is_public() || matches!(it.act(), Act::Announce(_));
        now <= self.grace_until
            && (replica.ledger())
                .is_ok_and(|ledger| ledger.after(&self.judged_at).iter().all(|it| is_harmless(it)))
    }

    pub(crate) fn refused_by(&self, team: &Team, now: Time) -> Option<Refusal> {
        if team.version() == self.judged_at && !matches!(self.peer, Peer::Device | Peer::Departing)
        {
            return None;
        }
        let outcome = match &self.peer {
            Peer::Device => check_device(team, &self.key, now),
            Peer::Joiner => Ok(()),
            Peer::Departing if now <= self.grace_until => Ok(()),
            Peer::Departing => Err(Refusal::CvmGone),
            Peer::Node { cvm, .. } => team.cvms.get(cvm).ok_or(Refusal::Unknown).and_then(|cvm| {
                check_node(team, cvm, &self.key)?;
                let holds = |it: &Mutex<Attested>| it.lock().revalidate(team, cvm, now);
                Ok(self.attested.as_deref().map_or(Ok(()), holds)?)
            }),
        };
        outcome.err()
    }
}

/// A peer whose key the team knows. It may see the redacted ledger, but is not admitted yet.
pub(crate) enum Known<'a> {
    Device,
    Joiner,
    Departing,
    Node(&'a Cvm, EnrolledNode),
}

impl Claim {
    pub(crate) fn recognise<'a>(
        &self,
        team: &'a Team,
        key: &PublicKey,
        exporter: &[u8],
        now: Time,
    ) -> Result<Known<'a>, Refusal> {
        match self {
            Self::Device => check_device(team, key, now).map(|()| Known::Device),
            Self::Login(token) => may_log_in(team, token, key, now).map(|()| Known::Joiner),
            Self::Joiner { invite: Some(invite), proof } => {
                let invitation = team.invitations.get(invite).ok_or(Refusal::TicketUnknown)?;
                if !invitation.ticket.signed(Domain::Guest, exporter, proof) {
                    return Err(Refusal::Unknown);
                }
                may_redeem(invitation, now).map(|()| Known::Joiner)
            }
            Self::Joiner { invite: None, proof } => {
                let has_signed = |key: &PublicKey| key.signed(Domain::Guest, exporter, proof);
                if team.recovery.current.iter().any(|it| has_signed(&it.key)) {
                    Ok(Known::Joiner)
                } else if team.recovery.retired.iter().any(has_signed) {
                    Err(Refusal::RecoveryKeyRetired)
                } else {
                    Err(Refusal::Unknown)
                }
            }
            Self::Node { enrolment } => {
                let record = Record::verify(enrolment.clone()).map_err(|_| Refusal::Unknown)?;
                let Act::Enrol(enrol) = record.act() else { return Err(Refusal::Unknown) };
                let cvm = team.cvms.get(&enrol.cvm).ok_or(Refusal::CvmUnknown)?;
                if record.author() != *key || !is_consent(&cvm.ticket, &team.id, key, &enrol.proof)
                {
                    return Err(Refusal::Unknown);
                }
                check_node(team, cvm, key)?;
                let sealing = enrol.sealing;
                let evidence = enrol.evidence.clone();
                Ok(Known::Node(
                    cvm,
                    EnrolledNode { key: *key, sealing, evidence, addresses: Vec::new() },
                ))
            }
        }
    }
}

/// What a peer's evidence is verified against.
pub(crate) struct Verification<'a> {
    pub(crate) judge: &'a EvidenceVerifier,
    /// The team including the records that the peer has shown.
    pub(crate) team: &'a Team,
    /// The team by this side's replica alone.
    pub(crate) stored: Option<&'a Team>,
    pub(crate) collateral: &'a Collateral,
    pub(crate) now: Time,
}

impl Known<'_> {
    /// Admits the peer. A node's `evidence` must hold a valid quote over `expected`.
    pub(crate) fn admit(
        self,
        &Verification { judge, team, stored, collateral, now }: &Verification<'_>,
        key: PublicKey,
        exporter: [u8; 32],
        evidence: &Evidence,
        expected: &ReportData,
    ) -> Result<Admitted, Refusal> {
        let (peer, attested) = match self {
            Self::Device => (Peer::Device, None),
            Self::Joiner => (Peer::Joiner, None),
            Self::Departing => (Peer::Departing, None),
            Self::Node(cvm, enrolled) => {
                let attested = judge.attest(team, collateral, cvm, evidence, expected, now)?;
                if cvm.nodes.is_empty() {
                    judge.attest_enrolment(team, collateral, cvm, &enrolled, now)?;
                }
                (Peer::Node { cvm: cvm.id, role: cvm.role }, Some(Box::new(Mutex::new(attested))))
            }
        };
        let is_stored = stored.is_some_and(|stored| match &peer {
            Peer::Node { cvm, .. } => stored.cvms.contains_key(cvm),
            _ => stored.member_with(&key).is_some(),
        });
        let judged_at = stored.map_or_else(Vec::new, Team::version);
        Ok(Admitted {
            key,
            peer,
            attested,
            exporter,
            judged_at,
            judged_by: collateral.stamps(),
            grace_until: if is_stored { 0 } else { now + GRACE_PERIOD },
            quote_age: Duration::ZERO,
            span: tracing::Span::current(),
        })
    }
}

pub(crate) fn may_redeem(invitation: &Invitation, now: Time) -> Result<(), Refusal> {
    match invitation.state {
        InviteState::Used => Err(Refusal::TicketUsed),
        _ if invitation.expires < now => Err(Refusal::TicketExpired),
        InviteState::Revoked => Err(Refusal::TicketRevoked),
        InviteState::Proposed => Err(Refusal::TicketProposed),
        InviteState::Void => Err(Refusal::TicketVoid),
        InviteState::Open => Ok(()),
    }
}

pub(crate) fn may_log_in(
    team: &Team,
    token: &IdToken,
    key: &PublicKey,
    now: Time,
) -> Result<(), Refusal> {
    let (member, _) = match team.sign_on.judge(token, &team.id, key, now) {
        // Such a token proves nothing, so only somebody who has the team's link is told any names.
        Err(LoginError::UnknownKey) if team.sign_on.is_named_by(token) => {
            return Err(Refusal::KeysAwaited(awaited_admins(team)));
        }
        judged => judged?,
    };
    let is_removed = team.members.get(&member).is_some_and(|it| it.role.is_none())
        || check_device(team, key, now) == Err(Refusal::Removed);
    match team.member_with(key) {
        _ if is_removed => Err(Refusal::Removed),
        Some(holder) if holder.id != member => Err(Refusal::OtherMember),
        _ => Ok(()),
    }
}

/// The admins who have yet to sign for the issuer's new keys.
fn awaited_admins(team: &Team) -> String {
    let proposal = team.proposals.iter().rfind(|it| it.sets_issuer);
    let signed = proposal.map_or(&[][..], |it| &it.approvals);
    let needed = proposal.map_or(team.threshold, |it| it.needed).saturating_sub(signed.len());
    let admins = team.members.values().filter(|it| it.is_admin() && !signed.contains(&it.id));
    let mut names = Vec::from_iter(admins.map(|it| it.name.as_str()));
    names.sort_unstable();
    match needed < names.len() {
        true => format!("any {needed} of {}", names.join(", ")),
        false => names.join(" and "),
    }
}

fn check_device(team: &Team, key: &PublicKey, now: Time) -> Result<(), Refusal> {
    match team.devices.iter().rfind(|device| device.key == *key) {
        _ if team.login_of(key).is_some_and(|it| it.expires <= now) => Err(Refusal::LoginExpired),
        _ if team.member_with(key).is_some() => Ok(()),
        Some(device) if device.waiting => Err(Refusal::Waiting),
        Some(_) => Err(Refusal::Removed),
        None => Err(Refusal::Unknown),
    }
}

fn check_node(team: &Team, cvm: &Cvm, key: &PublicKey) -> Result<(), Refusal> {
    if cvm.is_decommissioned() {
        Err(Refusal::CvmGone)
    } else if cvm.nodes.iter().any(|node| node.key != *key) {
        Err(Refusal::BootTicketUsed)
    } else if team.trusted(&cvm.image).is_none() {
        Err(Rejection::UntrustedImage(cvm.image.clone()).into())
    } else {
        Ok(())
    }
}
