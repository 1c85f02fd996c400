//! What a gateway does for a sandbox's owner: it lists what waits for them, and takes their verdicts.

use std::collections::BTreeMap;

use futures::Stream;
use umbra_ledger::audit::Event;
use umbra_ledger::{CvmId, HeldRequest, PublicKey, Time, Verdict};
use umbra_rules::{Endpoint, Scheme};

use crate::Gateway;
use crate::access_request::INTERNAL_HOST;
use crate::services::Services;
use crate::traffic_log::request_span;

/// The most held requests that one device is told of. It gets the oldest.
const MAX_LISTED: usize = 512;

/// Why a gateway has not taken a verdict.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum VerdictError {
    #[error("only a sandbox's owner can answer its requests")]
    NotTheOwner,
    #[error("the request is no longer held: it has been answered, withdrawn or timed out")]
    NotHeld,
    #[error("{0}")]
    Log(String),
}

impl Gateway {
    /// Yields whenever [`Self::held_for`] or [`Self::last_filed_for`] may have changed.
    pub fn inbox_changes(&self) -> impl Stream<Item = ()> + use<> {
        futures::stream::unfold(self.services.inbox.subscribe(), async |mut inbox| {
            inbox.changed().await.ok().map(|()| ((), inbox))
        })
    }

    /// The held requests of the sandboxes that the member with `device` owns, oldest first. Nobody
    /// else sees them, because they show a URL's query, which the traffic log does not keep.
    pub fn held_for(&self, device: &PublicKey) -> Vec<HeldRequest> {
        let Some(team) = self.services.contexts.team.borrow().clone() else { return Vec::new() };
        let member = team.member_with(device).map(|member| member.id);
        let inbox = self.services.inbox.subscribe();
        let inbox = inbox.borrow();
        let is_own =
            |it: &&HeldRequest| team.cvms.get(&it.cvm).is_some_and(|cvm| Some(cvm.owner) == member);
        let mut held = Vec::from_iter(inbox.held().filter(is_own));
        held.sort_by_key(|request| (request.time, request.nonce));
        held.into_iter().take(MAX_LISTED).cloned().collect()
    }

    /// When each CVM whose traffic the member with `device` may see last filed an access request here.
    pub fn last_filed_for(&self, device: &PublicKey) -> BTreeMap<CvmId, Time> {
        let Some(team) = self.services.contexts.team.borrow().clone() else {
            return BTreeMap::new();
        };
        let may_watch = |cvm: &CvmId| {
            let both = team.member_with(device).zip(team.cvms.get(cvm));
            both.is_some_and(|(member, cvm)| member.may_watch(cvm))
        };
        self.services
            .inbox
            .subscribe()
            .borrow()
            .last_filed()
            .filter(|(cvm, _)| may_watch(cvm))
            .collect()
    }

    /// Lets a held request of `cvm` go on, or refuses it.
    pub fn answer_held(&self, cvm: CvmId, verdict: Verdict) -> Result<(), VerdictError> {
        let event = self.check_verdict(cvm, &verdict)?;
        if !self.services.inbox.answer(cvm, verdict) {
            return Err(VerdictError::NotHeld);
        }
        self.services.log.audit.record(event);
        Ok(())
    }

    /// Closes an access request of `cvm`. The denial goes into the CVM's traffic log, beside the request.
    pub fn deny_filed(&self, cvm: CvmId, verdict: Verdict) -> Result<(), VerdictError> {
        let Services { inbox, log, .. } = &self.services;
        let event = self.check_verdict(cvm, &verdict)?;
        let host = INTERNAL_HOST
            .parse()
            .ok()
            .filter(|_| !verdict.approved)
            .ok_or(VerdictError::NotHeld)?;
        let span = request_span();
        let endpoint = Endpoint { scheme: Scheme::Http, host, port: 80 };
        let mut entry = log.begin(&span, cvm, Some(&endpoint), "DELETE", "/request");
        entry.set_verdict(verdict);
        entry.answered(Vec::new()).map_err(|failure| VerdictError::Log(failure.to_string()))?;
        log.audit.record(event);
        inbox.deny_filed(cvm, verdict.request);
        Ok(())
    }

    /// Returns the event to log. It has no URL, because every node gets a copy of events.
    fn check_verdict(&self, cvm: CvmId, verdict: &Verdict) -> Result<Event, VerdictError> {
        let team = self.services.contexts.team.borrow().clone();
        let team =
            team.filter(|team| verdict.is_by_owner(team, &cvm)).ok_or(VerdictError::NotTheOwner)?;
        let Verdict { request, approved, device, signature } = verdict;
        let action = if *approved { "request.approve" } else { "request.deny" };
        let detail = format!("request {request}, device {device}, signature {signature}");
        Ok(Event::by(&team, device, action, team.full_name(&team.cvms[&cvm]), detail))
    }
}
