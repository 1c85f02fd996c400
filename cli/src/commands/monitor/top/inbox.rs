//! The held requests, blocks, access requests and proposals that `top` lists, and signing for the chosen one.
//!
//! A sandbox can change the list at any moment. So the selection is an item's id and not a position, only
//! a key press moves it, and an item can be signed only while the screen shows all of its details.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use umbra_client::Client;
use umbra_client::policy::inbox::{self, Held};
use umbra_client::policy::{self, AccessRequest, AccessRequests, Policies};
use umbra_ledger::act::Approve;
use umbra_ledger::{Act, CvmId, Hash, Ledger, Proposal, RecordStatus};
use umbra_rules::Rule;
use umbra_store::Logged;

use crate::advice::explain;
use crate::commands::policy::request::{COVERS_SUBPATHS, describe_allowance, describe_held};
use crate::commands::team::{auth, proposal};
use crate::input::DAY;

/// No item has this id.
const NOTHING: Hash = Hash([0; 32]);
const MAX_REQUESTS: usize = 200;

pub(super) struct Inbox {
    held: Vec<Held>,
    requests: AccessRequests,
    policies: Policies,
    is_stale: bool,
    pub(super) items: Vec<Item>,
    chosen: Option<Hash>,
    /// Whether the screen had room for the chosen item's details.
    pub(super) is_shown_whole: bool,
}

#[derive(Debug, Clone)]
pub(super) struct Item {
    id: Hash,
    pub(super) kind: &'static str,
    pub(super) from: String,
    pub(super) what: String,
    pub(super) details: Vec<String>,
    action: Action,
    /// The access request, if it can be denied.
    filed: Option<Box<AccessRequest>>,
}

#[derive(Debug, Clone)]
enum Action {
    Propose(CvmId, Box<Rule>),
    Approve,
    Answer(Box<Held>),
    None,
}

impl Inbox {
    pub(super) fn new(client: &Client) -> Self {
        let (requests, items, chosen, is_shown_whole) = Default::default();
        let policies = Policies::current(client);
        Self { held: Vec::new(), requests, policies, is_stale: true, items, chosen, is_shown_whole }
    }

    pub(super) fn add(&mut self, rows: &[Logged]) {
        self.requests.add(rows);
        self.is_stale |= !rows.is_empty();
    }

    pub(super) fn set_held(&mut self, held: &[Held]) {
        // Somebody who hears the bell and presses `a` means the new request, so nothing else stays chosen.
        let is_on_held = self.held.iter().any(|it| Some(it.id) == self.chosen);
        if !is_on_held && held.iter().any(|it| !self.held.contains(it)) {
            self.chosen = self.chosen.map(|_| NOTHING);
        }
        self.held = held.to_vec();
        self.is_stale = true;
    }

    pub(super) fn refresh(&mut self, client: &Client) -> Result<()> {
        let team = client.team();
        if !Arc::ptr_eq(&team, &self.policies.team) {
            self.policies = Policies::new(team.clone(), client.now());
            self.is_stale = true;
        }
        if std::mem::take(&mut self.is_stale) {
            self.items = self.held.iter().filter_map(|it| Item::of_held(client, it)).collect();
            let ledger = client.ledger()?;
            self.items
                .extend(team.proposals.iter().map(|it| Item::of_proposal(client, &ledger, it)));
            drop(ledger);
            let open = self.requests.open(&mut self.policies);
            let requests =
                open.iter().filter_map(|it| Item::of_request(client, &mut self.policies, it));
            self.items.extend(requests.take(MAX_REQUESTS));
            self.chosen = self.chosen.or(self.items.first().map(|item| item.id));
        }
        Ok(())
    }

    pub(super) fn position(&self) -> Option<usize> {
        self.items.iter().position(|item| Some(item.id) == self.chosen)
    }

    /// Moves the selection, and returns an empty notice.
    pub(super) fn step(&mut self, by: isize) -> String {
        let position = self.position().map_or(0, |position| position.saturating_add_signed(by));
        self.chosen = self.items.get(position).map(|item| item.id).or(self.chosen);
        String::new()
    }

    pub(super) fn as_shown(&self) -> Result<Item> {
        let item =
            &self.items[self.position().context("choose something with the arrow keys first")?];
        ensure!(
            self.is_shown_whole,
            "it does not fit here; use a larger terminal, `umbra request list` or `umbra proposal show`"
        );
        Ok(item.clone())
    }
}

impl Item {
    fn of_held(client: &Client, held: &Held) -> Option<Self> {
        let from = client.cvm_name(client.team().cvms.get(&held.request.cvm)?);
        let offer = format!("Key a lets this one request of {from} go on, and d refuses it:");
        let details =
            [offer, held.request.request.clone()].into_iter().chain(held.request.actions.phrases());
        Some(Self {
            id: held.id,
            kind: "held",
            from,
            what: describe_held(held),
            details: details.collect(),
            action: Action::Answer(held.clone().into()),
            filed: None,
        })
    }

    fn of_proposal(client: &Client, ledger: &Ledger, proposal: &Proposal) -> Self {
        let team = client.team();
        let id = proposal.id;
        let what = proposal::describe(ledger, &team, proposal);
        let signed = format!(
            "{} has {} of {} signatures. Key a adds yours to:",
            id.short(),
            proposal.approvals.len(),
            proposal.needed
        );
        let diff = ledger.get(&id).into_iter().flat_map(|record| proposal::diff(&team, record));
        let lock_out =
            proposal.locks_out.then(|| "It leaves fewer admins than the threshold.".into());
        let details = [signed, what.clone()].into_iter().chain(diff).chain(lock_out).collect();
        Self {
            id,
            kind: "proposal",
            from: team.name_of(&proposal.author),
            what,
            details,
            action: Action::Approve,
            filed: None,
        }
    }

    /// `None` if its CVM is gone, or if it stands in the list as a proposal.
    fn of_request(
        client: &Client,
        policies: &mut Policies,
        request: &AccessRequest,
    ) -> Option<Self> {
        let from = client
            .cvm_name(policies.team.cvms.get(&request.cvm).filter(|cvm| !cvm.is_decommissioned())?);
        let (offer, action) = match request.rule(policies.get(request.cvm)) {
            Ok(rule) if request.proposal(client, &rule).is_some() => return None,
            Ok(rule) => (
                format!("Key p allows {from}, for 24 h: {rule}, {COVERS_SUBPATHS}"),
                Action::Propose(request.cvm, rule.into()),
            ),
            Err(why) => (explain(&why), Action::None),
        };
        let reason = request.reason.iter().map(|reason| format!("The sandbox says: {reason}"));
        let kind = request.reason.as_ref().map_or("blocked", |_| "request");
        let details = [offer].into_iter().chain(reason).collect();
        let filed = request.reason.as_ref().map(|_| request.clone().into());
        Some(Self {
            id: request.id,
            kind,
            from,
            what: request.target.to_string(),
            details,
            action,
            filed,
        })
    }

    /// Signs the action for `key`. The record is sent by whichever node's watcher next takes a sample.
    pub(super) async fn sign(self, client: &Client, key: char) -> Result<String> {
        if let ('d', Some(request)) = (key, &self.filed) {
            inbox::deny(client, request).await?;
            return Ok(format!("denied: {}", self.what));
        }
        let (act, what): (Act, _) = match (key, self.action) {
            ('a' | 'd', Action::Answer(held)) => {
                inbox::answer(client, &held, key == 'a').await?;
                return Ok(format!(
                    "{}: {}",
                    if key == 'a' { "approved" } else { "denied" },
                    self.what
                ));
            }
            ('p', Action::Propose(cvm, rule)) => {
                let act = policy::allowance(client, cvm, *rule, Duration::from_millis(DAY))?;
                let what = describe_allowance(client, &act);
                (act.into(), what)
            }
            ('a', Action::Approve) => {
                let team = client.team();
                let me = client.member()?.id;
                let is_signed =
                    team.proposals.iter().any(|it| it.id == self.id && it.approvals.contains(&me));
                ensure!(!is_signed, "you have signed it already");
                auth::keys::check_proposed(client, self.id).await?;
                (Approve { proposal: self.id }.into(), self.what)
            }
            _ => bail!(
                "p proposes a rule for a request that lacks one, a approves a held request or a proposal, and d denies a request"
            ),
        };
        let passed = client.queue(act)? == RecordStatus::Passed;
        Ok(format!("{}: {what}", if passed { "signed" } else { "proposed" }))
    }
}
