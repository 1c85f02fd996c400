//! Finding things by the names that people type, and saying what there is when there is no match.

use std::collections::BTreeSet;

use anyhow::{Context as _, Result, anyhow, bail};
use umbra_ledger::act::CvmRole;
use umbra_ledger::{Cvm, CvmId, Hash, Member, Team, TeamProfile};
use umbra_rules::{Name, nearest};

use crate::context::Session;
use crate::defaults::Defaults;
use crate::output::list;

/// The shortest start of a hash that is taken to name it.
const MIN_PREFIX: usize = 4;

pub(crate) fn unknown(
    kind: &str,
    typed: &str,
    known: impl IntoIterator<Item = String>,
    lister: &str,
) -> anyhow::Error {
    let known: Vec<String> = known.into_iter().collect();
    let guess = nearest(typed, known.iter().map(String::as_str))
        .map(|name| format!("; the nearest is {name}"));
    anyhow!(
        "there is no {kind} called {typed}{}. `umbra {lister}` shows them all",
        guess.unwrap_or_default()
    )
}

pub(crate) fn profile<'a>(team: &'a Team, name: &Name) -> Result<&'a TeamProfile> {
    let known = team.profiles.values().map(|profile| profile.name.to_string());
    team.profile(name).ok_or_else(|| unknown("profile", name.as_str(), known, "profile list"))
}

pub(crate) fn host<'a>(team: &'a Team, name: &Name) -> Result<&'a umbra_ledger::Host> {
    let hosts = || team.hosts.values().filter(|host| !host.removed);
    hosts().find(|host| host.name == *name).ok_or_else(|| {
        unknown("host", name.as_str(), hosts().map(|it| it.name.to_string()), "host list")
    })
}

pub(crate) fn member<'a>(team: &'a Team, name: &Name) -> Result<&'a Member> {
    let known = team.current_members().map(|member| member.name.to_string());
    let found = team.current_members().find(|member| member.name == *name);
    found.ok_or_else(|| unknown("member", name.as_str(), known, "member list"))
}

/// The one of `hashes` that starts with `typed`.
pub(crate) fn by_prefix(
    kind: &str,
    typed: &str,
    hashes: impl IntoIterator<Item = Hash>,
    lister: &str,
) -> Result<Hash> {
    let typed = typed.trim().to_ascii_lowercase();
    let starts = |hash: &Hash| typed.len() >= MIN_PREFIX && hash.to_string().starts_with(&typed);
    match hashes.into_iter().filter(starts).collect::<Vec<_>>()[..] {
        [only] => Ok(only),
        [] => bail!("there is no {kind} with the id {typed}. `umbra {lister}` shows them all"),
        _ => bail!("more than one {kind} has an id that starts with {typed}; give more of it"),
    }
}

impl Session<'_> {
    /// What this member calls `cvm`.
    pub(crate) fn cvm_name(&self, cvm: &Cvm) -> String {
        let team = self.team();
        let own = team.member_with(&self.device.public_key()).is_some_and(|me| me.id == cvm.owner);
        match own || cvm.role == CvmRole::Gateway {
            true => cvm.name.to_string(),
            false => team.full_name(cvm),
        }
    }

    /// The CVM that this member calls `typed`, among those that are not terminated.
    pub(crate) fn cvm(&self, typed: &str) -> Result<Cvm> {
        let team = self.team();
        let mut named = self
            .cvms_called(typed)
            .into_iter()
            .filter(|cvm| team.live_cvms().any(|live| live.id == cvm.id));
        let known = team.live_cvms().map(|cvm| self.cvm_name(cvm));
        named.next().ok_or_else(|| unknown("CVM", typed, known, "cvm list"))
    }

    /// Every CVM that goes or went by `typed`: those of present members and dev CVMs first.
    pub(crate) fn cvms_called(&self, typed: &str) -> Vec<Cvm> {
        let team = self.team();
        let typed = typed.trim().to_ascii_lowercase();
        let is_it =
            |cvm: &&Cvm| [self.cvm_name(cvm), team.full_name(cvm), cvm.id.short()].contains(&typed);
        let mut named: Vec<Cvm> = team.cvms.values().filter(is_it).cloned().collect();
        named.sort_by_key(|cvm| (cvm.suspended, cvm.role));
        named
    }

    /// The ids of every CVM that goes or went by `typed`, of which there must be one.
    pub(crate) fn cvm_ids(&self, typed: &str) -> Result<BTreeSet<CvmId>> {
        match self.cvms_called(typed) {
            named if named.is_empty() => self.cvm(typed).map(|cvm| [cvm.id].into()),
            named => Ok(named.iter().map(|cvm| cvm.id).collect()),
        }
    }

    /// Those, or without a name every dev CVM that the member has or had.
    pub(crate) fn cvm_ids_or_own(&self, typed: Option<&str>) -> Result<BTreeSet<CvmId>> {
        let team = self.team();
        let me = self.device.member()?.id;
        let own = team.cvms.values().filter(|cvm| cvm.owner == me && cvm.role == CvmRole::Dev);
        typed.map_or_else(|| Ok(own.map(|cvm| cvm.id).collect()), |typed| self.cvm_ids(typed))
    }

    /// The member's dev CVMs, but for throwaway ones.
    pub(crate) fn own_cvms(&self) -> Result<Vec<Cvm>> {
        let team = self.team();
        let me = self.device.member()?;
        let is_own = |cvm: &&Cvm| {
            cvm.role == CvmRole::Dev
                && cvm.owner == me.id
                && (cvm.expires.is_none() || !cvm.name.as_str().starts_with("run-"))
                && !cvm.has_expired(umbra_store::now())
        };
        Ok(team.live_cvms().filter(is_own).cloned().collect())
    }

    /// The dev CVM called `typed`, or without a name the member's default or only one.
    pub(crate) fn dev_cvm(&self, typed: Option<&str>) -> Result<Cvm> {
        let cvm = match typed {
            Some(typed) => self.cvm(typed)?,
            None if let Some(default) = Defaults::of(&self.device)?.cvm => self
                .cvm(&default)
                .context("choose another default with `umbra config set cvm NAME`")?,
            None => {
                let own = self.own_cvms()?;
                match &own[..] {
                    [only] => only.clone(),
                    [] if let Some(last) = self.restorable().last() => {
                        bail!(
                            "an admin has terminated your dev CVM; `{}` brings it back",
                            last.command
                        )
                    }
                    [] => bail!("you have no dev CVM; start one with `umbra cvm launch`"),
                    _ => bail!(
                        "you have several dev CVMs ({}); choose one with --cvm, or with `umbra config set cvm NAME`",
                        list(own.iter().map(|it| &it.name))
                    ),
                }
            }
        };
        if cvm.role != CvmRole::Dev {
            bail!("{} is a gateway, and has no sandbox", cvm.name);
        }
        Ok(cvm)
    }
}
