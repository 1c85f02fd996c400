//! The part of a ledger that shows a stranger which nodes belong to the team.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use super::{Ledger, RedactedLedger};
use crate::act::Flag;
use crate::{Act, CvmId, Hash, LedgerError, RawRecord, Record, Team, TeamId};

impl Ledger {
    /// Every record's header, and only the bodies that prove who runs `cvms` and with which image:
    /// the charter, the images, and the launch and enrolment of those CVMs. Of the logins, which hold
    /// people's accounts, it has only those of the devices that signed one of these records.
    pub fn excerpt(&self, mut cvms: BTreeSet<CvmId>) -> Vec<RawRecord> {
        let mut signers = HashSet::<_>::from_iter(self.bases().iter().map(|base| base.author()));
        let mut excerpt = Vec::new();
        // A key is introduced before it signs, so going backwards finds every introduction needed.
        for record in self.stored_form().iter().rev() {
            let is_signer = signers.contains(&record.author());
            let is_needed = match record.act() {
                Act::Login(_) => is_signer,
                Act::Enrol(enrol) => {
                    cvms.extend(is_signer.then_some(enrol.cvm));
                    cvms.contains(&enrol.cvm)
                }
                Act::Launch(_) => cvms.contains(&CvmId::of(record.hash())),
                Act::Update(update) => cvms.contains(&update.cvm),
                Act::TrustImage(_) | Act::DistrustImage(_) | Act::SetTcbPolicy(_) => true,
                Act::Approve(_) | Act::Reject(_) | Act::Checkpoint(_) => true,
                act => act.has(Flag::Charter),
            };
            signers.extend(is_needed.then(|| record.author()));
            excerpt.push(if is_needed { record.raw().clone() } else { record.header_only() });
        }
        excerpt.reverse();
        excerpt
    }
}

/// A verified [`Ledger::excerpt`]. It cannot show that no later record exists, such as a removal.
#[derive(Debug)]
pub struct Excerpt(Ledger);

impl Excerpt {
    /// Verifies that the records descend from the first record of `team`, and every signature.
    pub fn verify(team: TeamId, records: Vec<RawRecord>) -> Result<Self, LedgerError> {
        let RedactedLedger(mut ledger) = RedactedLedger::new(team, Default::default());
        ledger.dag.admits_strangers = true;
        let records = records.into_iter().map(|raw| Record::verify_from_excerpt(raw).map(Arc::new));
        ledger.extend(records.collect::<Result<Vec<_>, _>>()?)?;
        Ok(Self(ledger))
    }

    /// The team after every record.
    pub fn team(&self) -> Option<Arc<Team>> {
        self.0.team.clone()
    }

    /// The team as it was at `heads`, or `None` if the excerpt lacks one of them.
    pub fn team_at(&self, heads: &[Hash]) -> Option<Arc<Team>> {
        self.0.at(heads)?.team
    }
}
