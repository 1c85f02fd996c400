//! Finding things by the names that people type.

use std::collections::BTreeSet;

use umbra_ledger::act::CvmRole;
use umbra_ledger::{Cvm, CvmId, Host, Member, Team, TeamProfile};
use umbra_rules::Name;

use crate::{Client, Error, Result, cvm, task};

/// The profile called `name`.
pub fn profile<'a>(team: &'a Team, name: &Name) -> Result<&'a TeamProfile> {
    let known = team.profiles.values().map(|profile| &profile.name);
    team.profile(name).ok_or_else(|| Error::not_found("profile", name.as_str(), known))
}

/// The host called `name`.
pub fn host<'a>(team: &'a Team, name: &Name) -> Result<&'a Host> {
    let hosts = || team.hosts.values().filter(|host| !host.removed);
    let known = hosts().map(|host| &host.name);
    hosts()
        .find(|host| host.name == *name)
        .ok_or_else(|| Error::not_found("host", name.as_str(), known))
}

/// The current member called `name`.
pub fn member<'a>(team: &'a Team, name: &Name) -> Result<&'a Member> {
    let known = team.current_members().map(|member| &member.name);
    let found = team.current_members().find(|member| member.name == *name);
    found.ok_or_else(|| Error::not_found("member", name.as_str(), known))
}

impl Client {
    /// What this member calls `cvm`: its name, with the owner's in front if it is another's dev CVM.
    pub fn cvm_name(&self, cvm: &Cvm) -> String {
        let team = self.team();
        let is_own = team.member_with(&self.public_key()).is_some_and(|me| me.id == cvm.owner);
        match is_own || cvm.role == CvmRole::Gateway {
            true => cvm.name.to_string(),
            false => team.full_name(cvm),
        }
    }

    /// The CVM that this member calls `name`, among those that are not terminated.
    pub fn cvm(&self, name: &str) -> Result<Cvm> {
        let team = self.team();
        let is_live = |cvm: &Cvm| team.live_cvms().any(|live| live.id == cvm.id);
        let known = team.live_cvms().map(|cvm| self.cvm_name(cvm));
        self.cvms_called(name)
            .into_iter()
            .find(is_live)
            .ok_or_else(|| Error::not_found("CVM", name, known))
    }

    /// Like [`Client::cvm`], but falls back on the last terminated CVM that may still have its disk.
    pub fn cvm_with_disk(&self, name: &str) -> Result<Cvm> {
        self.cvm(name).or_else(|not_found| {
            let has_disk = |cvm: &Cvm| cvm.termination.is_some() && !cvm.is_deletable(self.now());
            let terminated = self.cvms_called(name).into_iter().filter(has_disk);
            terminated.max_by_key(|cvm| cvm.termination.map(|it| it.time)).ok_or(not_found)
        })
    }

    /// Every CVM that has or had this name. Those of current members come first, and then dev CVMs.
    fn cvms_called(&self, name: &str) -> Vec<Cvm> {
        let team = self.team();
        let name = name.trim().to_ascii_lowercase();
        let has_name =
            |cvm: &&Cvm| [self.cvm_name(cvm), team.full_name(cvm), cvm.id.short()].contains(&name);
        let mut named = Vec::from_iter(team.cvms.values().filter(has_name).cloned());
        named.sort_by_key(|cvm| (cvm.suspended, cvm.role));
        named
    }

    /// The ids of every CVM that has or had this name. It fails if there is none.
    pub async fn cvm_ids(&self, name: &str) -> Result<BTreeSet<CvmId>> {
        self.recall_cvms_called(name).await;
        match self.cvms_called(name) {
            named if named.is_empty() => self.cvm(name).map(|cvm| [cvm.id].into()),
            named => Ok(named.iter().map(|cvm| cvm.id).collect()),
        }
    }

    /// The ids of the member's dev CVMs, with the ended ones that the team still lists.
    pub fn own_cvm_ids(&self) -> Result<BTreeSet<CvmId>> {
        let team = self.team();
        let me = self.member()?.id;
        let own = team.cvms.values().filter(|cvm| cvm.owner == me && cvm.role == CvmRole::Dev);
        Ok(own.map(|cvm| cvm.id).collect())
    }

    /// The member's dev CVMs, without those of `umbra run` and of tasks. A CVM that only looks like one
    /// of those, by its name or its time to live, counts if the member has no other.
    pub fn own_cvms(&self) -> Result<Vec<Cvm>> {
        let me = self.member()?.id;
        let is_own = |cvm: &&Cvm| {
            cvm.role == CvmRole::Dev
                && cvm.owner == me
                && (cvm.expires.is_none() || !cvm.name.as_str().starts_with("run-"))
                && !cvm.has_expired(self.now())
                && !task::owns(self, cvm)
        };
        let (unlikely, likely): (Vec<_>, Vec<_>) =
            (self.team().live_cvms().filter(is_own).cloned()).partition(|cvm| {
                cvm.expires.is_some() || cvm.name.as_str().starts_with(task::PREFIX)
            });
        Ok(if likely.is_empty() { unlikely } else { likely })
    }

    /// The dev CVM called `name`. Without a name, it is the member's default or only one.
    pub fn dev_cvm(&self, name: Option<&str>) -> Result<Cvm> {
        let cvm = match name {
            Some(name) => self.cvm(name)?,
            None if let Some(default) = self.defaults()?.cvm => {
                self.cvm(&default).map_err(|error| Error::DefaultCvm(error.into()))?
            }
            None => match &self.own_cvms()?[..] {
                [only] => only.clone(),
                [] if let Some(last) = cvm::restorable(self).pop() => {
                    return Err(Error::DevCvmTerminated(last.unique_name));
                }
                [] => return Err(Error::NoDevCvm),
                all => {
                    return Err(Error::SeveralDevCvms(
                        all.iter().map(|it| it.name.clone()).collect(),
                    ));
                }
            },
        };
        if cvm.role == CvmRole::Dev { Ok(cvm) } else { Err(Error::NoSandbox(cvm.name)) }
    }
}
