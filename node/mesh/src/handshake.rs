//! The exchange that follows TLS and decides whether the connection may be used. No I/O.
//!
//! ```text
//! dialer                       listener
//! hello                  ->
//!                        <-    hello, outline..., outline_end
//! outline..., proof      ->
//!                        <-    proof
//! accepted               ->
//! ```
//!
//! Either side may send `refused`, `failed` or `busy` in place of its next message. The listener makes
//! its quote last, so a stranger cannot make it spend one.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;
use umbra_attest::{Collateral, Document, Model, QuoteError, Rejection, ReportData, Stamp};
use umbra_ledger::act::CvmRole;
use umbra_ledger::{
    Act, Cvm, Domain, Evidence, PublicKey, RawRecord, Record, RedactedLedger, Summary, Team,
    TeamId, Time,
};
use umbra_store::{Replica, StoreError};

use crate::admission::{Claim, Known};
use crate::wire::{self, Declined};
use crate::{Admitted, Credential, MeshError, Refusal};

const VERSION: u32 = 1;
/// For how long after its last link a node that is gone may come back to hand over its log.
const DEPARTURE: Duration = Duration::from_secs(60);
const MAX_MISSED: usize = 32;
/// The most bytes of outline that a peer may send: enough for some 400,000 records.
const MAX_OUTLINE: usize = 128 << 20;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Message {
    Hello(Hello),
    /// Records that the peer lacks, with every body withheld but the charter's.
    Outline(Vec<RawRecord>),
    OutlineEnd,
    Proof(Proof),
    Accepted,
    Refused(String),
    /// The sender cannot go on, and has not judged the peer.
    Failed(String),
    /// The sender has too many quotes to make.
    Busy,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Hello {
    version: u32,
    team: TeamId,
    #[serde(with = "serde_bytes")]
    nonce: [u8; 32],
    claim: Claim,
    summary: Summary,
    collateral: Vec<Stamp>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Proof {
    /// A node's. A device's is empty.
    pub(crate) evidence: Evidence,
    /// The documents that the peer lacks, which it may need to judge that.
    pub(crate) collateral: Vec<Document>,
}

/// What the driver must do next.
#[derive(Debug)]
pub(crate) enum Step {
    Send(Message),
    /// Get evidence that carries this, and send it in a proof with these documents.
    Quote(ReportData, Vec<Document>),
    /// Store the collateral that an admitted peer has brought.
    Keep(Collateral),
    /// The handshake has passed. The team is the one by which the peer was judged.
    Admit(Admitted, Arc<Team>),
}

/// An end of a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    /// The one that made it.
    Dialer,
    /// The other.
    Listener,
}

/// What TLS has established.
#[derive(Debug, Clone, Copy)]
pub struct Channel {
    /// Which end this is.
    pub side: Side,
    /// A secret that only the two ends have.
    pub exporter: [u8; 32],
    /// This end's key.
    pub local: PublicKey,
    /// The key that the other end has proved.
    pub remote: PublicKey,
}

/// What all of one side's handshakes share.
pub(crate) struct Identity {
    pub(crate) credential: Credential,
    pub(crate) replica: Arc<Replica>,
    /// The models of known peers that were refused for want of current collateral.
    pub(crate) missed: watch::Sender<BTreeSet<Model>>,
    /// Set once a peer has shown this node that its own CVM is gone.
    pub(crate) dismissed: watch::Sender<bool>,
    /// The nodes that have lately had a link to this one, each with when that was last so.
    last_linked: parking_lot::Mutex<HashMap<PublicKey, Instant>>,
}

impl Identity {
    pub(crate) fn new(credential: Credential, replica: Arc<Replica>) -> Self {
        Self {
            credential,
            replica,
            missed: Default::default(),
            dismissed: Default::default(),
            last_linked: Default::default(),
        }
    }

    /// Notes that these nodes have had a link until now.
    pub(crate) fn note_linked(&self, nodes: impl Iterator<Item = PublicKey>) {
        let mut last_linked = self.last_linked.lock();
        last_linked.retain(|_, time| time.elapsed() < DEPARTURE);
        last_linked.extend(nodes.map(|key| (key, Instant::now())));
    }

    fn was_just_linked(&self, node: &PublicKey) -> bool {
        self.last_linked.lock().get(node).is_some_and(|time| time.elapsed() < DEPARTURE)
    }

    /// Evidence of this node for `peer`.
    pub(crate) async fn quote(
        &self,
        peer: &PublicKey,
        data: &ReportData,
    ) -> Result<Evidence, MeshError> {
        let Credential::Node { quotes, .. } = &self.credential else {
            return Err(Refusal::NotANode.into());
        };
        tracing::debug!("a quote is wanted for {peer:?}");
        Ok(quotes.get(peer, data).await?)
    }
}

pub(crate) struct Handshake<'a> {
    identity: &'a Identity,
    channel: Channel,
    nonce: [u8; 32],
    state: State,
    /// The team before the peer added anything.
    stored: Option<Arc<Team>>,
    team: Option<Arc<Team>>,
    /// A scratch ledger with what the peer has added. None of it is stored.
    outline: Option<RedactedLedger>,
    outline_size: usize,
    has_outline: bool,
    /// Whether the peer's hello was recognised, and if so whether it is a dev node's.
    known_as_dev: Option<bool>,
}

enum State {
    AwaitingHello,
    AwaitingOutline(Hello),
    AwaitingProof(Hello),
    AwaitingAcceptance(Admitted, Arc<Team>),
    Over,
}

impl<'a> Handshake<'a> {
    pub(crate) fn start(
        identity: &'a Identity,
        channel: Channel,
        nonce: [u8; 32],
    ) -> (Self, Vec<Step>) {
        let team = identity.replica.team();
        let stored = team.clone();
        let state = State::AwaitingHello;
        let this = Self {
            identity,
            channel,
            nonce,
            state,
            stored,
            team,
            outline: None,
            outline_size: 0,
            has_outline: false,
            known_as_dev: None,
        };
        let steps = (channel.side == Side::Dialer).then(|| this.hello()).into_iter().collect();
        (this, steps)
    }

    /// Whether the peer has a key that the team knows, or records that only the team could have signed.
    pub(crate) fn knows_peer(&self) -> bool {
        self.known_as_dev.is_some() || self.has_outline
    }

    pub(crate) fn receive(&mut self, message: Message, now: Time) -> Result<Vec<Step>, MeshError> {
        let dialing = self.channel.side == Side::Dialer;
        match (std::mem::replace(&mut self.state, State::Over), message) {
            (_, Message::Refused(why)) => Err(Declined::Forbidden(why).into()),
            (_, Message::Failed(why)) => Err(Declined::Failed(why).into()),
            (_, Message::Busy) => Err(MeshError::Busy),
            (State::AwaitingHello, Message::Hello(peer)) => self.greet(peer, now),
            (State::AwaitingOutline(peer), Message::Outline(records)) => {
                self.catch_up(records)?;
                self.state = State::AwaitingOutline(peer);
                Ok(Vec::new())
            }
            (State::AwaitingOutline(peer), Message::OutlineEnd) if dialing => {
                let team = self.caught_up(now)?;
                self.notice_dismissal(&team);
                peer.claim.recognise(&team, &self.channel.remote, &self.channel.exporter, now)?;
                let mut steps = self.outline_for(&peer)?;
                steps.push(self.proof(&peer));
                self.state = State::AwaitingProof(peer);
                Ok(steps)
            }
            (State::AwaitingOutline(peer), Message::Proof(proof)) if !dialing => {
                self.check_queue()?;
                let (admitted, team, keep) = self.judge(&peer, proof, now)?;
                self.state = State::AwaitingAcceptance(admitted, team);
                Ok(vec![keep, self.proof(&peer)])
            }
            (State::AwaitingProof(peer), Message::Proof(proof)) => {
                let (admitted, team, keep) = self.judge(&peer, proof, now)?;
                Ok(vec![Step::Send(Message::Accepted), keep, Step::Admit(admitted, team)])
            }
            (State::AwaitingAcceptance(admitted, team), Message::Accepted) => {
                Ok(vec![Step::Admit(admitted, team)])
            }
            _ => Err(MeshError::Protocol("a handshake message came out of turn".into())),
        }
    }

    fn hello(&self) -> Step {
        let claim = match &self.identity.credential {
            Credential::Device => Claim::Device,
            Credential::Guest(invite, ticket) => Claim::Guest {
                invite: *invite,
                proof: ticket.sign(Domain::Guest, &self.channel.exporter),
            },
            Credential::Login(token) => Claim::Login(token.clone()),
            Credential::Node { enrolment, .. } => Claim::Node { enrolment: enrolment.clone() },
        };
        let team = self.identity.replica.id();
        let summary = self.identity.replica.summary();
        Step::Send(Message::Hello(Hello {
            version: VERSION,
            team,
            nonce: self.nonce,
            claim,
            summary,
            collateral: self.identity.replica.collateral().get().stamps(),
        }))
    }

    fn greet(&mut self, peer: Hello, now: Time) -> Result<Vec<Step>, MeshError> {
        let mut steps = Vec::new();
        if peer.version != VERSION {
            return Err(Refusal::Version(peer.version).into());
        } else if peer.team != self.identity.replica.id() {
            return Err(Refusal::OtherTeam.into());
        } else if self.channel.side == Side::Listener {
            let Channel { remote, exporter, .. } = &self.channel;
            let known = self
                .team
                .as_ref()
                .map(|team| peer.claim.recognise(team, remote, exporter, now))
                .map(|known| {
                    known.map(|it| matches!(it, Known::Node(cvm, _) if cvm.role == CvmRole::Dev))
                });
            self.known_as_dev = known.clone().and_then(Result::ok);
            self.check_queue()?;
            steps.push(self.hello());
            match (known, &peer.claim) {
                // A node that is gone gets no more records, so this is how it learns to stop.
                (Some(Ok(_) | Err(Refusal::CvmGone)), _) => steps.extend(self.outline_for(&peer)?),
                (Some(Err(refusal)), Claim::Guest { .. } | Claim::Login(_)) => {
                    return Err(refusal.into());
                }
                // A new node has no ledger from which to show that this side is out of date.
                (Some(Err(refusal)), _) if peer.summary.0.is_empty() => return Err(refusal.into()),
                // This side may be the one that is behind.
                _ => {}
            }
            steps.push(Step::Send(Message::OutlineEnd));
        } else if !matches!(peer.claim, Claim::Node { .. }) {
            return Err(Refusal::NotANode.into());
        }
        self.state = State::AwaitingOutline(peer);
        Ok(steps)
    }

    /// When many nodes start at once, the end of the queue for quotes is kept for people and gateways.
    fn check_queue(&self) -> Result<(), QuoteError> {
        match (&self.identity.credential, self.known_as_dev) {
            (Credential::Node { quotes, .. }, Some(true)) if quotes.is_congested() => {
                Err(QuoteError::Busy)
            }
            _ => Ok(()),
        }
    }

    fn outline_for(&self, peer: &Hello) -> Result<Vec<Step>, StoreError> {
        let replica = &self.identity.replica;
        let held = &peer.summary.0;
        let records = match peer.claim {
            // A recovery would void whatever it was not signed on top of, so a guest gets every header.
            Claim::Guest { .. } => {
                replica.beyond(held)?.iter().map(|record| record.redacted()).collect()
            }
            _ => replica.redacted_beyond(held)?,
        };
        let pages = wire::pages(records.into_iter());
        Ok(pages.map(|page| Step::Send(Message::Outline(page))).collect())
    }

    fn catch_up(&mut self, mut records: Vec<RawRecord>) -> Result<(), MeshError> {
        self.outline_size += records.iter().map(RawRecord::size).sum::<usize>();
        if self.outline_size > MAX_OUTLINE {
            return Err(MeshError::Protocol("its outline is larger than 128 MiB".into()));
        }
        let outline = match &mut self.outline {
            Some(outline) => outline,
            None => {
                // A copy of the ledger is not made for what anyone could repeat.
                let ledger = self.identity.replica.ledger()?;
                records.retain(|raw| ledger.get(&raw.hash()).is_none());
                if records.is_empty() {
                    return Ok(());
                }
                self.outline.insert(ledger.redacted())
            }
        };
        self.has_outline = true;
        let inserted = records.into_iter().try_for_each(|record| outline.insert(record));
        inserted.map_err(|error| MeshError::Protocol(error.to_string()))
    }

    /// The team by everything that this side has and the peer has shown.
    fn caught_up(&mut self, now: Time) -> Result<Arc<Team>, Refusal> {
        if let Some(outline) = self.outline.take() {
            // A node takes a join for an invite that it knows to have lapsed only from a peer that is
            // admitted without it. Version 1 made no witnesses, and an old gateway's key could make one.
            let is_node = matches!(self.identity.credential, Credential::Node { .. });
            let invitations = self.stored.iter().flat_map(|team| &team.invitations);
            let lapsed = invitations.filter(|(_, it)| is_node && it.has_lapsed(now));
            let lapsed = lapsed.map(|(invite, _)| *invite).collect();
            self.team = outline.team_without_joins(&lapsed).map(Arc::new);
            self.identity.replica.set_handshake_team(self.team.clone());
        } else if !self.has_outline {
            // The peer has left out whatever this side's hello said it holds, which may be more than at the start.
            self.stored = self.identity.replica.team();
            self.team = self.stored.clone();
        }
        self.team.clone().ok_or(Refusal::Unknown)
    }

    fn notice_dismissal(&self, team: &Team) {
        if let Credential::Node { enrolment, .. } = &self.identity.credential
            && let Ok(record) = Record::verify(enrolment.clone())
            && let Act::Enrol(enrol) = record.act()
            && team.cvms.get(&enrol.cvm).is_some_and(Cvm::is_decommissioned)
        {
            self.identity.dismissed.send_replace(true);
        }
    }

    fn judge(
        &mut self,
        peer: &Hello,
        Proof { evidence, collateral }: Proof,
        now: Time,
    ) -> Result<(Admitted, Arc<Team>, Step), MeshError> {
        let team = self.caught_up(now)?;
        let replica = &self.identity.replica;
        let Channel { side, remote, exporter, .. } = self.channel;
        let sender = if side == Side::Dialer { Side::Listener } else { Side::Dialer };
        let known = match peer.claim.recognise(&team, &remote, &exporter, now) {
            Err(Refusal::CvmGone)
                if side == Side::Listener && self.identity.was_just_linked(&remote) =>
            {
                Known::Departing
            }
            known => known?,
        };
        let offered =
            Collateral::authenticate(replica.verifier().root(team.attestation), collateral)?;
        let mut collateral = Collateral::clone(&replica.collateral().get());
        collateral.merge(&offered, now);
        let admitted = known.admit(
            (replica.verifier(), &team, &collateral),
            (remote, exporter),
            (&evidence, &self.report_data(sender, peer)),
            self.stored.as_deref(),
            now,
        );
        if let Err(Refusal::Attestation(Rejection::NoCollateral(_) | Rejection::Expired(..))) =
            admitted
            && let Ok(model) = Model::of_quote(&evidence.quote)
        {
            self.identity
                .missed
                .send_if_modified(|all| all.len() < MAX_MISSED && all.insert(model));
        }
        Ok((admitted?, team, Step::Keep(offered)))
    }

    fn proof(&self, peer: &Hello) -> Step {
        let collateral = self.identity.replica.collateral().get().beyond(&peer.collateral);
        match self.identity.credential {
            Credential::Node { .. } => {
                Step::Quote(self.report_data(self.channel.side, peer), collateral)
            }
            _ => Step::Send(Message::Proof(Proof { evidence: Evidence::default(), collateral })),
        }
    }

    /// What the quote of `sender` carries. It is good for this connection and that side alone.
    fn report_data(&self, sender: Side, peer: &Hello) -> ReportData {
        let Channel { side, exporter, local, remote } = &self.channel;
        let ours = (&self.nonce, local);
        let theirs = (&peer.nonce, remote);
        let (dialer, listener) =
            if *side == Side::Dialer { (ours, theirs) } else { (theirs, ours) };
        let sender = [u8::from(sender == Side::Listener)];
        ReportData::over(
            "umbra/1/connection",
            &[&peer.team.0, &sender, exporter, dialer.0, listener.0, &dialer.1.0, &listener.1.0],
        )
    }
}
