//! What waits for a person in `top`, and signing for it.
//!
//! A sandbox can change the list at any moment. So the choice is of an item and not of a place,
//! it moves only by a key, and a key signs only what the screen has shown whole.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use umbra_ledger::act::Approve;
use umbra_ledger::{Act, CvmId, Hash, Ledger, Proposal, RecordStatus};
use umbra_rules::Rule;
use umbra_store::Logged;

use crate::commands::proposal;
use crate::context::Session;
use crate::replay::Policies;
use crate::wishes::{BELOW, DAY, Wish, Wishes};

const MAX_WISHES: usize = 200;

pub(super) struct Inbox {
    wishes: Wishes,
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
}

#[derive(Debug, Clone)]
enum Action {
    Propose(CvmId, Box<Rule>),
    Approve,
    None,
}

impl Inbox {
    pub(super) fn new(session: &Session<'_>) -> Self {
        let (wishes, items, chosen, is_shown_whole) = Default::default();
        let policies = Policies::of(session.team());
        Self { wishes, policies, is_stale: true, items, chosen, is_shown_whole }
    }

    pub(super) fn add(&mut self, rows: &[Logged]) {
        self.wishes.add(rows);
        self.is_stale |= !rows.is_empty();
    }

    pub(super) fn refresh(&mut self, session: &Session<'_>) -> Result<()> {
        let team = session.team();
        if !Arc::ptr_eq(&team, &self.policies.team) {
            (self.policies, self.is_stale) = (Policies::of(team.clone()), true);
        }
        if std::mem::take(&mut self.is_stale) {
            let ledger = session.device.replica().ledger()?;
            let open = self.wishes.open(&mut self.policies);
            let proposals = team.proposals.iter().map(|it| Item::of_proposal(session, &ledger, it));
            let wishes = open
                .iter()
                .filter_map(|it| Item::of_wish(session, (&ledger, &mut self.policies), it));
            self.items = proposals.chain(wishes.take(MAX_WISHES)).collect();
            self.chosen = self.chosen.or(self.items.first().map(|item| item.id));
        }
        Ok(())
    }

    pub(super) fn place(&self) -> Option<usize> {
        self.items.iter().position(|item| Some(item.id) == self.chosen)
    }

    /// Moves the choice. There is nothing to say of that.
    pub(super) fn step(&mut self, by: isize) -> String {
        let place = self.place().map_or(0, |place| place.saturating_add_signed(by));
        self.chosen = self.items.get(place).map(|item| item.id).or(self.chosen);
        String::new()
    }

    pub(super) fn as_shown(&self) -> Result<Item> {
        let item =
            &self.items[self.place().context("choose something with the arrow keys first")?];
        ensure!(
            self.is_shown_whole,
            "it does not fit here; use a larger terminal, or `umbra proposal show`"
        );
        Ok(item.clone())
    }
}

impl Item {
    fn of_proposal(session: &Session<'_>, ledger: &Ledger, proposal: &Proposal) -> Self {
        let team = session.team();
        let id = proposal.id;
        let what = proposal::words(ledger, &team, proposal);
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
        }
    }

    /// `None` if its CVM is gone, or if it stands in the list as a proposal.
    fn of_wish(
        session: &Session<'_>,
        (ledger, policies): (&Ledger, &mut Policies),
        wish: &Wish,
    ) -> Option<Self> {
        let from =
            session.cvm_name(policies.team.cvms.get(&wish.cvm).filter(|cvm| !cvm.is_gone())?);
        let (offer, action) = match wish.rule(policies.get(wish.cvm)) {
            Ok(rule) if wish.proposal(ledger, &rule).is_some() => return None,
            Ok(rule) => (
                format!("Key p allows {from}, for 24 h: {rule}, {BELOW}"),
                Action::Propose(wish.cvm, rule.into()),
            ),
            Err(why) => (why.to_string(), Action::None),
        };
        let reason = wish.reason.iter().map(|reason| format!("The sandbox says: {reason}"));
        let kind = wish.reason.as_ref().map_or("blocked", |_| "request");
        let details = [offer].into_iter().chain(reason).collect();
        Some(Self { id: wish.id, kind, from, what: wish.target.to_string(), details, action })
    }

    /// Signs what `key` stands for. The nodes' watchers send it.
    pub(super) async fn sign(self, session: &Session<'_>, key: char) -> Result<String> {
        let (act, what): (Act, _) = match (key, self.action) {
            ('p', Action::Propose(cvm, rule)) => {
                let (act, what) = session.allowance(cvm, *rule, Duration::from_millis(DAY))?;
                (act.into(), what)
            }
            ('a', Action::Approve) => {
                let team = session.team();
                let me = session.device.member()?.id;
                let is_signed =
                    team.proposals.iter().any(|it| it.id == self.id && it.approvals.contains(&me));
                ensure!(!is_signed, "you have signed it already");
                session.check_keys(self.id).await?;
                (Approve { proposal: self.id }.into(), self.what)
            }
            _ => bail!("p proposes a rule for a request that lacks one, and a approves a proposal"),
        };
        let record = session.device.sign(|_| anyhow::Ok(act))?;
        let passed = session.device.replica().ledger()?.standing(&record) == RecordStatus::Passed;
        Ok(format!("{}: {what}", if passed { "signed" } else { "proposed" }))
    }
}
