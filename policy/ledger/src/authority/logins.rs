//! Replaying logins. The sign-on settings act like an invite that stays open.

use std::mem::discriminant;

use super::membership::{Effect, MemberEntry, Membership, View};
use crate::act::{Login, Role};
use crate::dag::{Dag, Ix};
use crate::{Denied, DeviceLogin, SignOn, SignOnSetting};

impl Membership {
    /// The sign-on settings as the author of `at` saw them.
    pub(crate) fn sign_on(&self, dag: &Dag, at: Ix) -> SignOn {
        SignOn::of(self.sign_on_settings(dag, at).into_iter())
    }

    fn sign_on_settings<'a>(&self, dag: &'a Dag, at: Ix) -> Vec<&'a SignOnSetting> {
        let passed =
            self.passed.iter().filter_map(|(it, _)| Some((*it, dag.sign_on_setting(*it)?)));
        let known = Vec::from_iter(passed.filter(|(it, _)| self.passed_before(dag, *it, at)));
        let is_current = |(record, value): &&(Ix, &SignOnSetting)| {
            !known.iter().rev().any(|(later, other)| {
                discriminant(*other) == discriminant(*value)
                    && self.passed_before(dag, *record, *later)
            })
        };
        known.iter().filter(is_current).map(|(_, value)| *value).collect()
    }

    pub(super) fn log_in(&mut self, dag: &Dag, at: Ix, login: &Login) -> Result<(), Denied> {
        let claims = dag.claims(at).ok_or(Denied::Login)?;
        let key = dag[at].author();
        // The login must also pass under every concurrent setting, so backdating gains nothing.
        let concurrent = self.assumed.iter().filter(|it| {
            it.effect == Effect::SignOn && it.ballot.passed_concurrently_with(dag, at)
        });
        let concurrent = concurrent.filter_map(|it| dag.sign_on_setting(it.ballot.record));
        let known = self.sign_on_settings(dag, at);
        for sign_on in [SignOn::of(known.iter().copied()), SignOn::of(concurrent.chain(known))] {
            sign_on.admits(claims, &login.key).or(Err(Denied::Login))?;
        }

        let member = claims.member();
        let name = claims.name().ok_or(Denied::Login)?;
        let devices = self.devices_by_key.get(&key).into_iter().flatten();
        let earlier = Vec::from_iter(devices.copied().filter(|device| dag.precedes(*device, at)));
        let is_theirs = |device: &Ix| {
            self.device_signer(dag, *device, at, View::Past).is_some_and(|it| it.member == member)
        };
        // A key that has been removed, or that belongs to another member, cannot log in.
        if !earlier.iter().all(is_theirs) {
            return Err(Denied::Login);
        }
        self.logins.entry((member, key)).or_default().push(at);
        if earlier.is_empty() {
            let entry = MemberEntry::new(at, &name, Role::Developer, false);
            let entry = self.members.entry(member).or_insert(entry);
            entry.logins.push(at);
            // Of concurrent first logins, every replica must take the name from the same one.
            if dag.rank(at) < dag.rank(entry.first.0) {
                entry.first.0 = at;
                entry.name = name;
            }
            self.add_device(at, key, &login.device, member);
        }
        Ok(())
    }

    /// The device's login that expires last, if any. `device` is the record that added it.
    pub(crate) fn longest_login(&self, dag: &Dag, device: Ix) -> Option<DeviceLogin> {
        let logins = self.logins.get(&(dag.claims(device)?.member(), dag[device].author()))?;
        let each = logins.iter().filter_map(|at| {
            let claims = dag.claims(*at)?;
            let lifetime = self.lifetime(dag, *at).saturating_mul(1000);
            Some((claims.issued().saturating_add(lifetime), claims.account()))
        });
        each.max().map(|(expires, account)| DeviceLogin { account: account.into(), expires })
    }

    /// The shortest lifetime that has been set since `login`, in seconds. So raising the lifetime
    /// never revives an expired login.
    fn lifetime(&self, dag: &Dag, login: Ix) -> u64 {
        let since =
            self.passed.iter().filter_map(|(record, _)| match dag.sign_on_setting(*record)? {
                SignOnSetting::Lifetime(it) if !self.passed_before(dag, *record, login) => {
                    Some(*it)
                }
                _ => None,
            });
        since.fold(self.sign_on(dag, login).lifetime, u64::min)
    }
}
