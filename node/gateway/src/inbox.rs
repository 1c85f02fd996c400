//! What waits for a person: requests that are held, and access requests that sandboxes have filed.
//!
//! All of this is in memory. A held request ends with its connection, and the traffic log keeps
//! the access requests.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use tokio::sync::watch;
use umbra_ledger::{CvmId, Hash, HeldRequest, Team, Time, Verdict};
use umbra_rules::{Reason, Refusal, Target};

use crate::access_request::AccessRequest;

/// How long a request is held.
pub(crate) const HOLD_TIMEOUT: Duration = Duration::from_secs(300);
/// How long the outcome of a held request is remembered at least, in milliseconds.
const ANSWER_KEPT: Time = 3_600_000;
const MAX_HELD_PER_CVM: usize = 64;
/// The most bytes of URL and actions that an owner is asked to read.
const MAX_SHOWN: usize = 16 << 10;
/// How many of one CVM's access requests are remembered, for `umbra request --wait`.
const MAX_FILED_PER_CVM: usize = 64;

#[derive(Default)]
pub(crate) struct Inbox(watch::Sender<State>);

#[derive(Default)]
pub(crate) struct State {
    held: HashMap<Hash, (HeldRequest, Option<Verdict>)>,
    /// Oldest first.
    filed: BTreeMap<CvmId, VecDeque<Filed>>,
    /// Each CVM's held request that has ended last, and whether it was approved.
    last_ended: BTreeMap<CvmId, (HeldRequest, bool)>,
}

struct Filed {
    target: Target,
    time: Time,
    is_denied: bool,
}

impl State {
    /// The requests that wait for an answer.
    pub(crate) fn held(&self) -> impl Iterator<Item = &HeldRequest> {
        self.held.values().filter(|(_, verdict)| verdict.is_none()).map(|(request, _)| request)
    }

    /// When each CVM last filed an access request.
    pub(crate) fn last_filed(&self) -> impl Iterator<Item = (CvmId, Time)> {
        self.filed.iter().filter_map(|(cvm, filed)| Some((*cvm, filed.back()?.time)))
    }

    /// The held request of `cvm` that has ended last, unless the CVM has filed an access request since.
    pub(crate) fn last_held(&self, cvm: CvmId) -> Option<&(HeldRequest, bool)> {
        let filed = self.filed.get(&cvm).and_then(|filed| Some(filed.back()?.time));
        self.last_ended.get(&cvm).filter(|(request, _)| filed < Some(request.time))
    }

    fn note_end(&mut self, request: HeldRequest, is_approved: bool) {
        // This forgets the CVMs that are long gone.
        self.last_ended.retain(|_, (old, _)| old.time + ANSWER_KEPT > request.time);
        self.last_ended.insert(request.cvm, (request, is_approved));
    }

    pub(crate) fn newest_filed(&self, cvm: CvmId) -> Option<&Target> {
        Some(&self.filed.get(&cvm)?.back()?.target)
    }

    pub(crate) fn is_denied(&self, cvm: CvmId, target: &Target) -> bool {
        self.filed.get(&cvm).into_iter().flatten().any(|it| it.target == *target && it.is_denied)
    }
}

impl Inbox {
    pub(crate) fn subscribe(&self) -> watch::Receiver<State> {
        self.0.subscribe()
    }

    /// Lists `request` until the result is dropped.
    pub(crate) fn hold(&self, request: HeldRequest) -> Result<Held<'_>, Refusal> {
        let refuse = |why| Err(Refusal::new(Reason::NotApproved, why));
        if request.request.len() + request.actions.size() > MAX_SHOWN {
            return refuse(
                "it must be approved, and its URL and actions take more than 16 KiB to show",
            );
        }
        let id = request.id();
        let was_added = self.0.send_if_modified(|state| {
            let has_room =
                state.held().filter(|it| it.cvm == request.cvm).count() < MAX_HELD_PER_CVM;
            state.held.extend(has_room.then_some((id, (request, None))));
            has_room
        });
        match was_added {
            true => Ok(Held { inbox: self, id }),
            false => {
                refuse("it must be approved, and 64 requests of this sandbox are held already")
            }
        }
    }

    /// Passes on a verdict whose signature has been checked. Returns whether its request was held.
    pub(crate) fn answer(&self, cvm: CvmId, verdict: Verdict) -> bool {
        self.0.send_if_modified(|state| match state.held.get_mut(&verdict.request) {
            Some((request, answer @ None)) if request.cvm == cvm => {
                *answer = Some(verdict);
                let request = request.clone();
                state.note_end(request, verdict.approved);
                true
            }
            _ => false,
        })
    }

    pub(crate) fn file(&self, team: &Team, cvm: CvmId, target: Target, time: Time) {
        self.0.send_modify(|state| {
            state.filed.retain(|cvm, _| team.cvms.get(cvm).is_some_and(|cvm| cvm.should_run()));
            let filed = state.filed.entry(cvm).or_default();
            filed.retain(|it| it.target != target);
            filed.drain(..filed.len().saturating_sub(MAX_FILED_PER_CVM - 1));
            filed.push_back(Filed { target, time, is_denied: false });
        });
    }

    pub(crate) fn deny_filed(&self, cvm: CvmId, id: Hash) {
        self.0.send_modify(|state| {
            for filed in state.filed.get_mut(&cvm).into_iter().flatten() {
                filed.is_denied |= AccessRequest::id(cvm, &filed.target) == id;
            }
        });
    }
}

/// A request in the inbox.
pub(crate) struct Held<'a> {
    inbox: &'a Inbox,
    id: Hash,
}

impl Held<'_> {
    /// The owner's verdict, or `None` after [`HOLD_TIMEOUT`].
    pub(crate) async fn verdict(self) -> Option<Verdict> {
        let verdict = |state: &State| state.held.get(&self.id)?.1;
        let mut changes = self.inbox.subscribe();
        let answered = async { changes.wait_for(|state| verdict(state).is_some()).await.is_ok() };
        let _ = tokio::time::timeout(HOLD_TIMEOUT, answered).await;
        // Taking the verdict out in one step means that a device is never told that its approval
        // counted when it came too late.
        self.remove()
    }

    fn remove(&self) -> Option<Verdict> {
        let mut removed = None;
        self.inbox.0.send_if_modified(|state| {
            removed = state.held.remove(&self.id);
            if let Some((request, None)) = &removed {
                state.note_end(request.clone(), false);
            }
            removed.is_some()
        });
        removed?.1
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.remove();
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    fn request(cvm: u8, length: usize) -> HeldRequest {
        let nonce = Hash(umbra_ledger::random());
        let request = "a".repeat(length);
        HeldRequest {
            nonce,
            cvm: CvmId([cvm; 32]),
            time: 0,
            expires: 0,
            request,
            actions: Default::default(),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn requests_are_held_up_to_their_limits_and_silence_ends_a_hold() {
        let inbox = Inbox::default();
        assert!(inbox.hold(request(1, MAX_SHOWN + 1)).is_err());
        let held = Vec::from_iter((0..1000).filter_map(|_| inbox.hold(request(1, MAX_SHOWN)).ok()));
        assert_eq!(held.len(), 64);
        drop(held);
        let start = Instant::now();
        assert_eq!(inbox.hold(request(1, 1)).unwrap().verdict().await, None);
        assert_eq!(start.elapsed(), Duration::from_secs(300));
        assert_eq!(inbox.subscribe().borrow().held().count(), 0);
    }
}
