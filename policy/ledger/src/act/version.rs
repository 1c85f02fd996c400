//! Which records version 1 of Umbra can read. `docs/specs/formats.md` has the rules for extending.

use umbra_rules::Item;

use super::{Act, Edit};
use crate::Measurements;

impl Act {
    /// The lowest format version that knows every field that this act uses.
    pub(crate) fn version(&self) -> u8 {
        let newest = |edits: &[Edit]| edits.iter().filter_map(Edit::item).map(Item::version).max();
        let is_new = |it: &Measurements| matches!(it, Measurements::Platforms { .. });
        match self {
            Self::CreateProfile(create) => newest(&create.edits).unwrap_or(1),
            Self::EditProfile(edit) => newest(&edit.edits).unwrap_or(1),
            Self::AllowCvm(allow) => Item::Allow((*allow.rule).clone()).version(),
            Self::SetSecret(set) => set.binding.version(),
            Self::Recover(recover) if !recover.cosignatures.is_empty() => 2,
            Self::SetPccs(set) if set.ca.is_some() => 2,
            Self::TrustImage(trust) if is_new(&trust.measurements) => 2,
            Self::CreateTeam(create) if create.images.values().any(is_new) => 2,
            _ => 1,
        }
    }

    /// Whether a gateway that cannot read this act must stop forwarding.
    pub(crate) fn is_critical(&self) -> bool {
        self.version() > 1
            || matches!(self, Self::SetRecoveryKey(_) | Self::RevokeInvite(_) | Self::Checkpoint(_))
    }

    /// Whether `kind` is public but unknown to version 1, which therefore withholds its body.
    pub(crate) fn is_withheld_by_version_1(kind: &str) -> bool {
        [
            "cvm.retain",
            "team.recovery-key",
            "invite.revoke",
            "device.witness",
            "cvm.attend",
            "ledger.checkpoint",
            "team.pccs/2",
            "image.trust/2",
        ]
        .contains(&kind)
    }
}
