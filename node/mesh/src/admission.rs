//! Who may be at the other end of a connection, by the ledger.

use std::sync::Arc;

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
    /// That its key is a member's device.
    Device,
    /// That it holds a ticket: for this invite, or without one a recovery key.
    Guest(Option<Hash>, Box<SigningKey>),
    /// That the team's issuer has just logged it in.
    Login(IdToken),
    /// That it is a CVM.
    Node {
        /// The record that enrols its key.
        enrolment: RawRecord,
        /// Where its quotes come from.
        quotes: Arc<QuoteQueue>,
    },
}

/// What a peer says that it is.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Claim {
    Device,
    /// The proof is the ticket's signature over the TLS exporter.
    Guest {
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
    /// The replica's heads at the time. The peer may have been judged by newer records than these.
    judged_at: Vec<Hash>,
    /// The editions of the collateral at the time.
    pub(crate) judged_by: Vec<Stamp>,
    /// Until when it may be unknown to the replica: it showed records that have yet to be synced.
    excused_until: Time,
}

/// How long a peer has to bring the records by which it was admitted, or to hand over its log.
const EXCUSE: Time = 60_000;

/// What a peer turned out to be.
#[derive(Debug, Clone, Copy)]
pub enum Peer {
    /// A member's device.
    Device,
    /// The holder of a ticket or an ID token, who may only redeem it.
    Guest,
    /// A node whose CVM has just gone, which may only hand over its log.
    Departing,
    /// A node.
    Node {
        /// Its CVM.
        cvm: CvmId,
        /// Its role.
        role: CvmRole,
    },
}

impl Admitted {
    /// The peer's key.
    pub fn key(&self) -> &PublicKey {
        &self.key
    }

    /// What the peer is.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// The peer's CVM and its role, if it is a node.
    pub fn node(&self) -> Option<(CvmId, CvmRole)> {
        if let Peer::Node { cvm, role } = self.peer { Some((cvm, role)) } else { None }
    }

    /// What a node has last proved.
    pub fn attested(&self) -> Option<Attested> {
        self.attested.as_ref().map(|attested| attested.lock().clone())
    }

    /// The TLS exporter, to which the handshake's quote is bound.
    pub fn exporter(&self) -> &[u8; 32] {
        &self.exporter
    }

    pub(crate) fn renew(&self, newer: Attested) {
        if let Some(attested) = &self.attested {
            *attested.lock() = newer;
        }
    }

    /// Why the ledger has since withdrawn its trust, if it has.
    pub fn withdrawn(&self, replica: &Replica) -> Option<Refusal> {
        let now = replica.now();
        let judge = || self.refused_by(&*replica.team()?, now);
        match judge()? {
            Refusal::Unknown if self.is_excused(replica, now) => None,
            // What ended the excuse may be the peer's own records, which have landed since.
            Refusal::Unknown => judge(),
            why => Some(why),
        }
    }

    /// The fold cannot tell what a newer record means for a peer that it does not know, so any that
    /// could shut one out ends the excuse.
    fn is_excused(&self, replica: &Replica, now: Time) -> bool {
        let is_harmless = |it: &Record| !it.is_public() || matches!(it.act(), Act::Announce(_));
        now <= self.excused_until
            && (replica.beyond(&self.judged_at))
                .is_ok_and(|newer| newer.iter().all(|it| is_harmless(it)))
    }

    pub(crate) fn refused_by(&self, team: &Team, now: Time) -> Option<Refusal> {
        if team.heads == self.judged_at && !matches!(self.peer, Peer::Device | Peer::Departing) {
            return None;
        }
        let standing = match &self.peer {
            Peer::Device => device(team, &self.key, now),
            Peer::Guest => Ok(()),
            Peer::Departing if now <= self.excused_until => Ok(()),
            Peer::Departing => Err(Refusal::CvmGone),
            Peer::Node { cvm, .. } => team.cvms.get(cvm).ok_or(Refusal::Unknown).and_then(|cvm| {
                in_good_standing(team, cvm, &self.key)?;
                let holds = |it: &Mutex<Attested>| it.lock().revalidate(team, cvm, now);
                Ok(self.attested.as_deref().map_or(Ok(()), holds)?)
            }),
        };
        standing.err()
    }
}

/// A peer whose key the team knows. It may be shown the charter, and asked for its quote.
pub(crate) enum Known<'a> {
    Device,
    Guest,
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
            Self::Device => device(team, key, now).map(|()| Known::Device),
            Self::Login(token) => may_log_in(team, token, key, now).map(|()| Known::Guest),
            Self::Guest { invite: Some(invite), proof } => {
                let invitation = team.invitations.get(invite).ok_or(Refusal::TicketUnknown)?;
                if !invitation.ticket.signed(Domain::Guest, exporter, proof) {
                    return Err(Refusal::Unknown);
                }
                may_redeem(invitation, now).map(|()| Known::Guest)
            }
            Self::Guest { invite: None, proof } => {
                let has_signed = |key: &PublicKey| key.signed(Domain::Guest, exporter, proof);
                if team.recovery.current.iter().any(|it| has_signed(&it.key)) {
                    Ok(Known::Guest)
                } else if team.recovery.retired.iter().any(has_signed) {
                    Err(Refusal::RecoveryKeyRetired)
                } else {
                    Err(Refusal::Unknown)
                }
            }
            Self::Node { enrolment } => {
                let record = Record::verify(enrolment.clone()).map_err(|_| Refusal::Unknown)?;
                let Act::Enrol(enrol) = record.act() else { return Err(Refusal::Unknown) };
                let cvm = team.cvms.get(&enrol.cvm).ok_or(Refusal::Unknown)?;
                if record.author() != *key || !is_consent(&cvm.ticket, &team.id, key, &enrol.proof)
                {
                    return Err(Refusal::Unknown);
                }
                in_good_standing(team, cvm, key)?;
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

impl Known<'_> {
    /// Completes the judgement. A node needs a quote that carries `expected`. `stored` is the
    /// team without what the peer has shown.
    pub(crate) fn admit(
        self,
        (judge, team, collateral): (&EvidenceVerifier, &Team, &Collateral),
        (key, exporter): (PublicKey, [u8; 32]),
        proof: (&Evidence, &ReportData),
        stored: Option<&Team>,
        now: Time,
    ) -> Result<Admitted, Refusal> {
        let (peer, attested) = match self {
            Self::Device => (Peer::Device, None),
            Self::Guest => (Peer::Guest, None),
            Self::Departing => (Peer::Departing, None),
            Self::Node(cvm, enrolled) => {
                let attested = judge.attest(team, collateral, cvm, proof.0, proof.1, now)?;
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
        let judged_at = stored.map_or_else(Vec::new, |stored| stored.heads.clone());
        Ok(Admitted {
            key,
            peer,
            attested,
            exporter,
            judged_at,
            judged_by: collateral.stamps(),
            excused_until: if is_stored { 0 } else { now + EXCUSE },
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
    let (member, _) = team.sign_on.judge(token, &team.id, key, now)?;
    let is_removed = team.members.get(&member).is_some_and(|it| it.role.is_none())
        || device(team, key, now) == Err(Refusal::Removed);
    match team.member_with(key) {
        _ if is_removed => Err(Refusal::Removed),
        Some(holder) if holder.id != member => Err(Refusal::OtherMember),
        _ => Ok(()),
    }
}

fn device(team: &Team, key: &PublicKey, now: Time) -> Result<(), Refusal> {
    match team.devices.iter().rfind(|device| device.key == *key) {
        _ if team.login_of(key).is_some_and(|it| it.expires <= now) => Err(Refusal::LoginExpired),
        _ if team.member_with(key).is_some() => Ok(()),
        Some(device) if device.waiting => Err(Refusal::Waiting),
        Some(_) => Err(Refusal::Removed),
        None => Err(Refusal::Unknown),
    }
}

fn in_good_standing(team: &Team, cvm: &Cvm, key: &PublicKey) -> Result<(), Refusal> {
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
