//! `cvm terminate`, and the week in which an owner can undo what one admin has terminated.

use anyhow::{Result, bail};
use umbra_ledger::act::{CvmRole, Power, SetPower};
use umbra_ledger::{Cvm, Termination, Time};

use super::fleet::Fleet;
use super::hosted::Hosted;
use super::launch::check_quota;
use super::reseal::held_only_by;
use crate::change::State;
use crate::context::Session;
use crate::input;
use crate::output::{self, list};

/// A CVM of this member's that an admin has terminated.
pub(crate) struct Restorable {
    pub(super) cvm: String,
    pub(super) by: String,
    pub(super) until: Time,
    pub(crate) command: String,
}

pub(super) async fn terminate(mut session: Session<'_>, name: &str) -> Result<()> {
    let cvm = session.cvm_with_disk(name)?;
    let team = session.team();
    let me = session.device.member()?.id;
    let is_own = cvm.owner == me || cvm.role == CvmRole::Gateway;
    let adds_signature = cvm.termination.is_some_and(|it| it.by != me && team.threshold > 1);
    let lost = held_only_by(&team, &cvm);
    let consequence = if !lost.is_empty() {
        format!("delete the secrets that only it holds ({})", list(lost))
    } else if is_own {
        "delete its disk".into()
    } else if adds_signature {
        format!("delete its disk once {} admins have", team.threshold)
    } else {
        "delete its disk in 7 days, unless its owner starts it again".into()
    };
    let ending = session.what_ends_with(&cvm).await;
    input::confirm(session.context.yes, &format!("terminate {name} and {consequence}{ending}"))?;

    let is_news = cvm.power != Power::Terminated || is_own || adds_signature;
    let act = SetPower { cvm: cvm.id, power: Power::Terminated };
    let record = session.sign(|_| Ok(is_news.then(|| act.into())))?;
    let change = session.send(record).await?;
    let is_kept = session.team().cvms.get(&cvm.id).is_some_and(|it| it.termination.is_some());
    if change.state != State::Proposed {
        session.turn_off(&cvm, if is_kept { Power::Stopped } else { Power::Terminated }).await?;
        super::retained::forget(&session.device, &cvm)?;
    }
    session.report(change, format_args!("terminate {name}"))?;
    if is_kept {
        let others = match team.threshold {
            1 => String::new(),
            count => format!(
                " It goes at once when {count} admins have run `umbra cvm terminate {}`.",
                cvm.id.short()
            ),
        };
        let owner = team.name_of(&cvm.owner);
        output::note(format_args!(
            "Its disk stays for 7 days, in which {owner} can bring it back.{others}"
        ));
    }
    Ok(())
}

impl Session<'_> {
    /// The CVM called `typed`, or else the last terminated one of that name or id whose disk may be left.
    pub(super) fn cvm_with_disk(&self, typed: &str) -> Result<Cvm> {
        self.cvm(typed).or_else(|unknown| {
            let named = self.cvms_called(typed).into_iter();
            let kept =
                named.filter(|it| it.termination.is_some() && !it.is_over(umbra_store::now()));
            kept.max_by_key(|it| it.termination.map(|it| it.time)).ok_or(unknown)
        })
    }

    /// Checks that a terminated CVM can be brought back. One that is not terminated passes.
    pub(super) async fn check_restorable(&self, cvm: &Cvm) -> Result<()> {
        let team = self.team();
        if cvm.termination.is_none() {
            return Ok(());
        } else if let Some(owner) =
            team.members.get(&cvm.owner).filter(|_| cvm.role == CvmRole::Dev)
        {
            check_quota(&team, owner)?;
        }
        if let Some(host) = team.host_of(cvm).filter(|_| !self.context.offline) {
            let hosted = Hosted { device: self.device.clone(), host: host.clone(), cvm: cvm.id };
            if hosted.report().await?.is_none() {
                bail!("the host {} has deleted the disk of {}", host.name, cvm.name);
            }
        } else if Fleet::of(cvm).is_some() && self.provider(cvm).await?.is_none() {
            bail!("this device finds no machine of {} at {}", cvm.name, cvm.provider);
        }
        Ok(())
    }

    /// About when this device heard of `termination`, whose own date may be a lie.
    fn time_of(&self, termination: &Termination) -> Time {
        let previous = self.device.replica().ledger().ok().and_then(|ledger| {
            let mut earlier =
                ledger.records().rev().skip_while(|it| it.hash() != termination.record);
            earlier.nth(1).map(|record| record.time())
        });
        termination.time.max(previous.unwrap_or(0))
    }

    pub(crate) fn restorable(&self) -> Vec<Restorable> {
        let team = self.team();
        let now = umbra_store::now();
        let me = self.device.member().ok().map(|me| me.id);
        let own = team.cvms.values().filter(|cvm| Some(cvm.owner) == me && !cvm.is_over(now));
        let describe = |cvm: &Cvm| {
            let termination = cvm.termination?;
            let until = Termination::kept_until(self.time_of(&termination));
            let is_unique = self.cvm_with_disk(cvm.name.as_str()).is_ok_and(|it| it.id == cvm.id);
            let name = if is_unique { cvm.name.to_string() } else { cvm.id.short() };
            (now < until).then(|| Restorable {
                cvm: cvm.name.to_string(),
                by: team.name_of(&termination.by),
                until,
                command: format!("umbra cvm start {name}"),
            })
        };
        own.filter_map(describe).collect()
    }
}
