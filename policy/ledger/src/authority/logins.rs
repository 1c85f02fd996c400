//! Reading logins into a roll. The settings for single sign-on are an invite that stays open.

use std::mem::discriminant;

use super::roll::Seat;
use super::{Denied, Effect, Roll, View};
use crate::act::{Login, Role};
use crate::dag::{Dag, Ix};
use crate::{SignOn, SignOnSetting, SignedOn};

impl Roll {
    /// The settings that stand in the past of `at`.
    pub(crate) fn sign_on(&self, dag: &Dag, at: Ix) -> SignOn {
        SignOn::of(self.sign_on_settings(dag, at).into_iter())
    }

    fn sign_on_settings<'a>(&self, dag: &'a Dag, at: Ix) -> Vec<&'a SignOnSetting> {
        let passed = self
            .passed
            .iter()
            .filter_map(|(record, _)| Some((*record, dag.sign_on_setting(*record)?)));
        let known = Vec::from_iter(passed.filter(|(it, _)| self.tally.passed_before(dag, *it, at)));
        let stands = |(record, value): &&(Ix, &SignOnSetting)| {
            !known.iter().rev().any(|(later, other)| {
                discriminant(*other) == discriminant(*value)
                    && self.tally.passed_before(dag, *record, *later)
            })
        };
        known.iter().filter(stands).map(|(_, value)| *value).collect()
    }

    pub(super) fn log_in(&mut self, dag: &Dag, at: Ix, login: &Login) -> Result<(), Denied> {
        let claims = dag.claims(at).ok_or(Denied::Login)?;
        let key = dag[at].author();
        // Backdating gains nothing: it must also pass under each setting that did not know of it.
        let concurrent = self.assumed.iter().filter(|curb| {
            curb.effect == Effect::SignOn
                && !curb.ballot.passed_before(dag, at)
                && curb.ballot.passed_unaware_of(dag, at)
        });
        let concurrent = concurrent.filter_map(|curb| dag.sign_on_setting(curb.ballot.record));
        let known = self.sign_on_settings(dag, at);
        for sign_on in [SignOn::of(known.iter().copied()), SignOn::of(concurrent.chain(known))] {
            sign_on.admits(claims, &login.key).or(Err(Denied::Login))?;
        }

        let member = claims.member();
        let name = claims.name().ok_or(Denied::Login)?;
        let grants = self.by_key.get(&key).into_iter().flatten();
        let earlier = Vec::from_iter(grants.copied().filter(|grant| dag.precedes(*grant, at)));
        let is_theirs = |grant: &Ix| {
            self.through(dag, *grant, at, View::Past).is_some_and(|it| it.member == member)
        };
        if !earlier.iter().all(is_theirs) {
            return Err(Denied::Login);
        }
        self.logins.entry((member, key)).or_default().push(at);
        if earlier.is_empty() {
            let seat = Seat::new(at, &name, Role::Developer, false);
            let seat = self.seats.entry(member).or_insert(seat);
            seat.logins.push(at);
            // Of concurrent first logins, every replica must take the same one for the first.
            if dag.rank(at) < dag.rank(seat.first.0) {
                (seat.first.0, seat.name) = (at, name);
            }
            self.grant(at, key, &login.device, member, false);
        }
        Ok(())
    }

    /// The longest-lasting login of the device that `device` added, if it came in by one.
    pub(crate) fn best_login(&self, dag: &Dag, device: Ix) -> Option<SignedOn> {
        let logins = self.logins.get(&(dag.claims(device)?.member(), dag[device].author()))?;
        let each = logins.iter().filter_map(|at| {
            let claims = dag.claims(*at)?;
            let lifetime = self.lifetime(dag, *at).saturating_mul(1000);
            Some((claims.issued().saturating_add(lifetime), claims.account()))
        });
        each.max().map(|(expires, account)| SignedOn { account: account.into(), expires })
    }

    /// The shortest that has held since `login`, so that a longer one revives nobody.
    fn lifetime(&self, dag: &Dag, login: Ix) -> u64 {
        let since =
            self.passed.iter().filter_map(|(record, _)| match dag.sign_on_setting(*record)? {
                SignOnSetting::Lifetime(seconds)
                    if !self.tally.passed_before(dag, *record, login) =>
                {
                    Some(*seconds)
                }
                _ => None,
            });
        since.fold(self.sign_on(dag, login).lifetime, u64::min)
    }
}
