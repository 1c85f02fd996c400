//! The exchange that follows TLS and decides whether the connection may be used.
//!
//! This state machine reads the replica but never the network. `handshaker.rs` does its I/O.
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
//! The `outline` messages carry the redacted ledger. Either side may send `refused`, `failed` or
//! `busy` in place of its next message. The listener makes its quote last, so that an unknown peer
//! cannot make it spend time on one.
//!
//! A device that has lately verified a quote of the same boot can *resume*. The node then proves this
//! connection with a key that it named on the earlier one, and makes no quote.

use std::sync::Arc;

use umbra_attest::{Collateral, Model, QuoteError, Rejection, ReportData};
use umbra_ledger::act::CvmRole;
use umbra_ledger::{
    Act, Cvm, Domain, LedgerError, MAX_REDACTED, PublicKey, RawRecord, Record, RedactedLedger,
    Team, Time,
};
use umbra_store::{StoreError, VerifiedQuote};

use crate::attested::admission::{Claim, Known, Verification};
use crate::attested::identity::Identity;
use crate::attested::messages::{Hello, Message, Proof};
use crate::wire::{self, Declined};
use crate::{Admitted, Credential, MeshError, Refusal};

const VERSION: u32 = 1;
const MAX_MISSED_MODELS: usize = 32;

/// What the driver must do next.
#[derive(Debug)]
pub(crate) enum Step {
    Send(Message),
    /// Get a quote over this report data, and send it in this proof.
    Quote(ReportData, Proof),
    /// Store the collateral that an admitted peer has sent.
    Keep(Collateral),
    /// The handshake has succeeded. The peer was verified against this team.
    Admit(Admitted, Arc<Team>),
}

/// An end of a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    /// The end that opened the connection.
    Dialer,
    /// The end that accepted the connection.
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

pub(crate) struct Handshake<'a> {
    identity: &'a Identity,
    channel: Channel,
    nonce: [u8; 32],
    state: State,
    /// The team by this side's replica alone.
    stored: Option<Arc<Team>>,
    /// The team by the replica plus the records that the peer has shown.
    team: Option<Arc<Team>>,
    /// A temporary ledger with the records that the peer has shown. They are never stored.
    shown_ledger: Option<RedactedLedger>,
    /// Shown records that offer a base, which can be checked only once they are complete.
    shown_base: Vec<RawRecord>,
    shown_size: usize,
    has_shown_records: bool,
    /// `None` until the peer is recognised, and then whether the peer is a dev node.
    known_as_dev: Option<bool>,
    /// The peer's quote from an earlier connection, if that is recent enough to resume by.
    earlier: Option<VerifiedQuote>,
}

enum State {
    AwaitingHello,
    AwaitingRedacted(Hello),
    AwaitingProof(Hello),
    AwaitingAcceptance(Admitted, Arc<Team>),
    Done,
}

impl<'a> Handshake<'a> {
    pub(crate) fn start(
        identity: &'a Identity,
        channel: Channel,
        nonce: [u8; 32],
    ) -> (Self, Vec<Step>) {
        let team = identity.replica.team();
        let interval = team.as_ref().map_or(0, |team| team.tcb.interval.saturating_mul(1000));
        let now = identity.replica.now();
        let earlier = identity.quotes.get().and_then(|quotes| quotes.get(&channel.remote));
        let this = Self {
            earlier: earlier
                .filter(|it| now.checked_sub(it.time).is_some_and(|age| age < interval)),
            identity,
            channel,
            nonce,
            state: State::AwaitingHello,
            stored: team.clone(),
            team,
            shown_ledger: None,
            shown_base: Vec::new(),
            shown_size: 0,
            has_shown_records: false,
            known_as_dev: None,
        };
        let steps = (channel.side == Side::Dialer).then(|| this.hello()).into_iter().collect();
        (this, steps)
    }

    /// Whether the peer has a key that the team knows, or has shown new records of the team.
    pub(crate) fn knows_peer(&self) -> bool {
        self.known_as_dev.is_some() || self.has_shown_records
    }

    /// Whether this is the hello of a peer that the replica does not know, and that has no ledger with
    /// which to show that the replica is out of date.
    pub(crate) fn is_from_unknown_newcomer(&self, message: &Message) -> bool {
        let Channel { side, remote, exporter, .. } = &self.channel;
        let replica = &self.identity.replica;
        let (Side::Listener, Message::Hello(peer), Some(team)) = (side, message, replica.team())
        else {
            return false;
        };
        let refusal = peer.claim.recognise(&team, remote, exporter, replica.now()).err();
        peer.team == team.id
            && peer.summary.0.is_empty()
            && matches!(
                refusal,
                Some(Refusal::Unknown | Refusal::CvmUnknown | Refusal::TicketUnknown)
            )
    }

    pub(crate) fn receive(&mut self, message: Message, now: Time) -> Result<Vec<Step>, MeshError> {
        let dialing = self.channel.side == Side::Dialer;
        match (std::mem::replace(&mut self.state, State::Done), message) {
            (_, Message::Refused(why)) => Err(Declined::Forbidden(why).into()),
            (_, Message::Failed(why)) => Err(Declined::Failed(why).into()),
            (_, Message::Busy) => Err(MeshError::Busy),
            (State::AwaitingHello, Message::Hello(peer)) => self.on_hello(peer, now),
            (State::AwaitingRedacted(peer), Message::Redacted(records)) => {
                self.add_shown(records)?;
                self.state = State::AwaitingRedacted(peer);
                Ok(Vec::new())
            }
            (State::AwaitingRedacted(peer), Message::RedactedEnd) if dialing => {
                let team = self.current_team(now)?;
                self.check_own_cvm(&team);
                peer.claim.recognise(&team, &self.channel.remote, &self.channel.exporter, now)?;
                let mut steps = self.redacted_for(&peer)?;
                steps.push(self.proof(&peer));
                self.state = State::AwaitingProof(peer);
                Ok(steps)
            }
            (State::AwaitingRedacted(peer), Message::Proof(proof)) if !dialing => {
                self.check_queue()?;
                let (admitted, team, store) = self.judge(&peer, proof, now)?;
                self.state = State::AwaitingAcceptance(admitted, team);
                Ok(vec![store, self.proof(&peer)])
            }
            (State::AwaitingProof(peer), Message::Proof(proof)) => {
                let (admitted, team, store) = self.judge(&peer, proof, now)?;
                Ok(vec![Step::Send(Message::Accepted), store, Step::Admit(admitted, team)])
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
            Credential::Joiner(invite, ticket) => Claim::Joiner {
                invite: *invite,
                proof: ticket.sign(Domain::Guest, &self.channel.exporter),
            },
            Credential::Login(token) => Claim::Login(token.clone()),
            Credential::Node { enrolment, .. } => Claim::Node { enrolment: enrolment.clone() },
        };
        let replica = &self.identity.replica;
        Step::Send(Message::Hello(Hello {
            version: VERSION,
            team: replica.id(),
            nonce: self.nonce,
            claim,
            summary: replica.summary(),
            collateral: replica.collateral().get().stamps(),
            resume: self.earlier.as_ref().map(|quote| quote.session_key),
        }))
    }

    fn on_hello(&mut self, peer: Hello, now: Time) -> Result<Vec<Step>, MeshError> {
        let mut steps = Vec::new();
        if peer.version != VERSION {
            return Err(Refusal::Version(peer.version).into());
        } else if peer.team != self.identity.replica.id() {
            return Err(Refusal::OtherTeam.into());
        } else if self.channel.side == Side::Listener {
            self.use_stored_team();
            let Channel { remote, exporter, .. } = &self.channel;
            let is_dev = |it| matches!(it, Known::Node(cvm, _) if cvm.role == CvmRole::Dev);
            let recognise = |team| peer.claim.recognise(team, remote, exporter, now).map(is_dev);
            let known = self.team.as_deref().map(recognise);
            self.known_as_dev = known.clone().and_then(Result::ok);
            self.check_queue()?;
            steps.push(self.hello());
            match (known, &peer.claim) {
                // A node whose CVM is gone can no longer sync, so it learns here that it must stop.
                (Some(Ok(_) | Err(Refusal::CvmGone)), _) => steps.extend(self.redacted_for(&peer)?),
                (Some(Err(refusal)), Claim::Joiner { .. } | Claim::Login(_)) => {
                    return Err(refusal.into());
                }
                // A peer with an empty ledger cannot show that this side is out of date.
                (Some(Err(refusal)), _) if peer.summary.0.is_empty() => return Err(refusal.into()),
                // This side may be out of date, so let the peer show its records.
                _ => {}
            }
            steps.push(Step::Send(Message::RedactedEnd));
        } else if !matches!(peer.claim, Claim::Node { .. }) {
            return Err(Refusal::NotANode.into());
        }
        self.state = State::AwaitingRedacted(peer);
        Ok(steps)
    }

    /// Turns a dev node away while the queue for quotes is long. When many nodes start at once,
    /// this keeps the last places in the queue free for devices and gateways.
    fn check_queue(&self) -> Result<(), QuoteError> {
        match (&self.identity.credential, self.known_as_dev) {
            (Credential::Node { quotes, .. }, Some(true)) if quotes.is_congested() => {
                Err(QuoteError::Busy)
            }
            _ => Ok(()),
        }
    }

    fn redacted_for(&self, peer: &Hello) -> Result<Vec<Step>, MeshError> {
        let replica = &self.identity.replica;
        let held = &peer.summary.0;
        let records: Vec<RawRecord> = match peer.claim {
            // A recovery voids every record that is not its ancestor, so a joiner needs all headers.
            Claim::Joiner { .. } => {
                replica.beyond(held)?.iter().map(|record| record.redacted()).collect()
            }
            _ => replica.redacted_beyond(held)?,
        };
        if records.iter().map(RawRecord::size).sum::<usize>() > MAX_REDACTED {
            // A peer that knows this node from earlier can still connect, and then sync in batches.
            return if held.is_empty() { Err(MeshError::LedgerTooLarge) } else { Ok(Vec::new()) };
        }
        let pages = wire::pages(records.into_iter());
        Ok(pages.map(|page| Step::Send(Message::Redacted(page))).collect())
    }

    fn add_shown(&mut self, mut records: Vec<RawRecord>) -> Result<(), MeshError> {
        self.shown_size += records.iter().map(RawRecord::size).sum::<usize>();
        if self.shown_size > MAX_REDACTED {
            return Err(MeshError::Protocol("its redacted ledger is over 128 MiB".into()));
        }
        if !self.shown_base.is_empty() || RawRecord::offers_base(&records) {
            self.shown_base.append(&mut records);
        }
        self.extend_shown(records)
    }

    fn extend_shown(&mut self, records: Vec<RawRecord>) -> Result<(), MeshError> {
        let shown_ledger = match &mut self.shown_ledger {
            _ if records.is_empty() => return Ok(()),
            Some(shown_ledger) => shown_ledger,
            None => {
                // Copying the ledger is costly, and anyone can replay known records. So copy it
                // only for a new record.
                let ledger = self.identity.replica.ledger()?;
                if records.iter().all(|raw| ledger.get(&raw.hash()).is_some()) {
                    return Ok(());
                }
                self.shown_ledger.insert(ledger.redacted())
            }
        };
        let before = shown_ledger.summary();
        let extended = shown_ledger.extend(records);
        self.has_shown_records |= shown_ledger.summary() != before;
        extended.map_err(|error| match error {
            LedgerError::VoidCheckpoint(_) => StoreError::from(error).into(),
            _ => MeshError::Protocol(error.to_string()),
        })
    }

    /// The team by this side's records plus those that the peer has shown.
    fn current_team(&mut self, now: Time) -> Result<Arc<Team>, MeshError> {
        let shown_base = std::mem::take(&mut self.shown_base);
        self.extend_shown(shown_base)?;
        if let Some(shown_ledger) = self.shown_ledger.take() {
            self.has_shown_records = true;
            // A peer must not get into a node by showing its own join for a lapsed invite, so such
            // joins are ignored here. The node still accepts them from a peer that is admitted
            // without them. A witness is not enough: version 1 made none, and an old gateway's key
            // could forge one.
            let is_node = matches!(self.identity.credential, Credential::Node { .. });
            let invitations = self.stored.iter().flat_map(|team| &team.invitations);
            let lapsed = invitations.filter(|(_, it)| is_node && it.has_lapsed(now));
            let lapsed = lapsed.map(|(invite, _)| *invite).collect();
            self.team = shown_ledger.team_without_joins(&lapsed);
            self.identity.replica.set_handshake_team(self.team.clone());
        } else if !self.has_shown_records {
            // The peer omitted every record that this side's hello listed, and the replica may have
            // gained some of those since the handshake began.
            self.use_stored_team();
        }
        Ok(self.team.clone().ok_or(Refusal::Unknown)?)
    }

    fn use_stored_team(&mut self) {
        self.stored = self.identity.replica.team();
        self.team = self.stored.clone();
    }

    fn check_own_cvm(&self, team: &Team) {
        if let Credential::Node { enrolment, .. } = &self.identity.credential
            && let Ok(record) = Record::verify(enrolment.clone())
            && let Act::Enrol(enrol) = record.act()
            && team.cvms.get(&enrol.cvm).is_some_and(Cvm::is_decommissioned)
        {
            self.identity.cvm_gone.send_replace(true);
        }
    }

    fn judge(
        &mut self,
        peer: &Hello,
        Proof { mut evidence, collateral, session_key, resumed }: Proof,
        now: Time,
    ) -> Result<(Admitted, Arc<Team>, Step), MeshError> {
        let team = self.current_team(now)?;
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
        let context = Verification {
            judge: replica.verifier(),
            team: &team,
            stored: self.stored.as_deref(),
            collateral: &collateral,
            now,
        };
        let mut expected = self.report_data(sender, peer);
        let is_same_boot = |quote: &&VerifiedQuote| {
            resumed.is_some_and(|it| quote.session_key.signed(Domain::Resumption, &expected.0, &it))
        };
        // The earlier quote is judged again, by the ledger and the collateral as they are now.
        let earlier = self.earlier.as_ref().filter(is_same_boot);
        if let Some(quote) = earlier {
            evidence.clone_from(&quote.evidence);
            expected = ReportData(quote.report_data);
        }
        let quoted = earlier.map_or(now, |quote| quote.time);
        let admitted = known.admit(&context, remote, exporter, &evidence, &expected);
        let admitted = admitted.map(|it| it.with_quote_age(now.saturating_sub(quoted)));
        match (self.identity.quotes.get(), &admitted, session_key) {
            (Some(quotes), Err(_), _) => quotes.remove(&remote),
            (Some(quotes), Ok(_), Some(session_key)) if earlier.is_none() => {
                let evidence = evidence.clone();
                quotes.set(
                    &remote,
                    &VerifiedQuote { evidence, report_data: expected.0, session_key, time: now },
                )
            }
            _ => {}
        }
        if let Err(Refusal::Attestation(Rejection::NoCollateral(_) | Rejection::Expired(..))) =
            admitted
            && let Ok(model) = Model::of_quote(&evidence.quote)
        {
            self.identity
                .missed_models
                .send_if_modified(|all| all.len() < MAX_MISSED_MODELS && all.insert(model));
        }
        match admitted {
            Err(Refusal::Attestation(_)) if earlier.is_some() => Err(MeshError::Resumption),
            admitted => Ok((admitted?, team, Step::Keep(offered))),
        }
    }

    fn proof(&self, peer: &Hello) -> Step {
        let collateral = self.identity.replica.collateral().get().beyond(&peer.collateral);
        let proof = Proof { collateral, ..Proof::default() };
        let report_data = self.report_data(self.channel.side, peer);
        let key = &self.identity.session_key;
        let session_key = matches!(peer.claim, Claim::Device).then(|| key.public());
        match self.identity.credential {
            Credential::Node { .. } if peer.resume.is_some() && peer.resume == session_key => {
                let resumed = Some(key.sign(Domain::Resumption, &report_data.0));
                Step::Send(Message::Proof(Proof { resumed, ..proof }))
            }
            Credential::Node { .. } => Step::Quote(report_data, Proof { session_key, ..proof }),
            _ => Step::Send(Message::Proof(proof)),
        }
    }

    /// The report data that `sender`'s quote must carry. It binds the quote to this connection and
    /// to that side, so the quote cannot be replayed, relayed or reflected.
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
