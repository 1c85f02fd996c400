//! Which keys a ledger knows, and how much each has added to it. This only keeps strangers from
//! filling a replica: a record that it accepts can still have no effect.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Dag, Ix, Standing};
use crate::act::{Login, is_consent};
use crate::sign_on::Claims;
use crate::{Act, CvmId, LedgerError, PublicKey, Record};

/// How many records of one key a replica holds at a time.
pub(crate) const MAX_RECORDS_PER_KEY: usize = 250_000;
/// How many bytes of them.
pub(crate) const MAX_BYTES_PER_KEY: usize = 256 << 20;

#[derive(Debug, Clone, Default)]
pub(super) struct Keys {
    /// The records that made each key known to the team, such as a join or an enrolment.
    introductions: HashMap<PublicKey, Vec<Ix>>,
    /// The number and the bytes of each key's records. Obsolete records, which anybody can replay,
    /// share the account `None`.
    used: HashMap<Option<PublicKey>, (usize, usize)>,
}

/// What a record adds to the team's keys.
#[derive(Default)]
pub(super) struct Introduction {
    keys: Vec<PublicKey>,
    pub(super) claims: Option<Arc<Claims>>,
}

impl Keys {
    /// Accounts for `record`, which is about to get the index `ix`.
    pub(super) fn add(
        &mut self,
        record: &Record,
        ix: Ix,
        standing: &Standing,
        introduction: &Introduction,
    ) -> Result<(), LedgerError> {
        let account = (*standing != Standing::Obsolete).then(|| record.author());
        let (records, bytes) = self.used.entry(account).or_default();
        // A checkpoint frees the budget, so a key that has used it up can still sign one.
        let frees = matches!(record.act(), Act::Checkpoint(_) | Act::Approve(_));
        let with_reserve = |limit: usize| if frees { limit + limit / 8 } else { limit };
        let size = record.raw().size();
        if *records >= with_reserve(MAX_RECORDS_PER_KEY)
            || *bytes + size > with_reserve(MAX_BYTES_PER_KEY)
        {
            return Err(LedgerError::OverBudget);
        }
        *records += 1;
        *bytes += size;
        for key in &introduction.keys {
            self.introductions.entry(*key).or_default().push(ix);
        }
        Ok(())
    }

    pub(super) fn knows(&self, key: &PublicKey) -> bool {
        self.introductions.contains_key(key)
    }
}

impl Dag {
    /// What `record` introduces. `None` if no record in its past has introduced its author, or if a
    /// proof is invalid.
    pub(super) fn introduction(&self, record: &Record, parents: &[Ix]) -> Option<Introduction> {
        let in_past = |ix: &Ix| self.is_at_or_before(*ix, parents);
        let earlier = |hash| self.index_of(hash).filter(in_past).map(|ix| self[ix].act());
        let author = record.author();
        let consents = |by, to, proof| is_consent(by, &self.team, to, proof);
        let known = || self.keys.introductions.get(&author).into_iter().flatten().any(in_past);
        let mut claims = None;
        let keys = match record.act() {
            Act::CreateTeam(create) => Some(vec![author, create.recovery]),
            Act::Join(join) => match earlier(&join.invite)? {
                Act::Invite(invite) => consents(&invite.ticket, &author, &join.proof),
                Act::InviteDevice(invite) => consents(&invite.ticket, &author, &join.proof),
                _ => false,
            }
            .then(|| vec![author]),
            Act::Login(login) => {
                claims = Some(self.verify_login(login, &author, parents)?);
                Some(vec![author])
            }
            Act::Enrol(enrol) => {
                let Act::Launch(launch) = earlier(&enrol.cvm.record())? else { return None };
                consents(&launch.ticket, &author, &enrol.proof).then(|| vec![author])
            }
            Act::AddBot(bot) => {
                (known() && consents(&bot.device, &author, &bot.proof)).then(|| vec![bot.device])
            }
            Act::SetRecoveryKey(set) => {
                (known() && consents(&set.key, &author, &set.proof)).then(|| vec![set.key])
            }
            Act::Recover(recover) => (known()
                && consents(&recover.device, &author, &recover.proof)
                && recover.is_cosigned(&self.team))
            .then(|| vec![recover.device]),
            _ => known().then(Vec::new),
        };
        Some(Introduction { keys: keys?, claims })
    }

    /// Verifies a login's token, and returns its claims if any combination of sign-on settings in
    /// its past would admit it. A valid token is not enough, since anybody can get one from a
    /// public issuer.
    fn verify_login(
        &self,
        login: &Login,
        author: &PublicKey,
        parents: &[Ix],
    ) -> Option<Arc<Claims>> {
        let claims = login.token.verify(&login.key, &self.team, author).ok()?;
        let earlier = self.sign_on.iter().filter(|ix| self.is_at_or_before(**ix, parents));
        let settings = Vec::from_iter(earlier.filter_map(|ix| self.sign_on_setting(*ix)));
        claims.may_pass(&settings, &login.key).then(|| claims.into())
    }

    /// The records in which `key` has enrolled for `cvm`.
    pub(crate) fn enrolments(&self, key: &PublicKey, cvm: CvmId) -> impl Iterator<Item = Ix> {
        let introductions = self.keys.introductions.get(key).into_iter().flatten().copied();
        introductions.filter(move |ix| matches!(self[*ix].act(), Act::Enrol(it) if it.cvm == cvm))
    }

    /// The most records, and the most bytes, that any one key has here.
    pub(crate) fn most_used(&self) -> (usize, usize) {
        let used = || self.keys.used.values();
        (used().map(|it| it.0).max().unwrap_or(0), used().map(|it| it.1).max().unwrap_or(0))
    }

    /// Charges `records` to the budget of `key`. Really signing that many would take a minute.
    #[cfg(test)]
    pub(crate) fn charge(&mut self, key: PublicKey, records: usize) {
        self.keys.used.entry(Some(key)).or_default().0 += records;
    }
}
