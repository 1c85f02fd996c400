//! The kinds of record. An [`Act`] is the decoded body of a record: the change that it makes.
//!
//! Each kind has one body type, which refuses unknown fields. Field names are stored in records, so
//! a renamed field needs `#[serde(rename)]`.

mod binding;
mod values;
mod version;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use umbra_rules::{Certificates, Id, Name, Rule};

pub use self::binding::Binding;
pub(crate) use self::values::keywords;
pub use self::values::{Attestation, CvmRole, Edit, Power, Retained, Role, SandboxRecipe, Size};
use crate::cbor::{self, Malformed};
use crate::{
    CvmId, Domain, Evidence, Hash, IdToken, Kept, Measurements, MemberId, Placement, ProfileId,
    PublicKey, Seal, SealedDiskKey, SealingKey, SignOnSetting, Signature, SigningKey, TcbPolicy,
    TeamId, Time,
};

/// A property of a kind of record.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flag {
    /// The body is needed to admit a peer, so it is shown to peers that are not attested yet.
    Public,
    /// The record affects who may sign, so `authority` applies it instead of the fold.
    Charter,
    /// A node signs the record, which needs no member's signature.
    ByNode,
}

/// Declares each kind of record: its name on the wire, its type, its [`Flag`]s and its fields.
macro_rules! acts {
    ($($(#[$doc:meta])* $kind:literal $name:ident [$($flag:ident),*] {
        $($(#[$field_doc:meta])* $field:ident: $type:ty,)*
    })+) => {
        /// The body of a record.
        #[derive(Debug, Clone, PartialEq, Eq)]
        pub enum Act {
            $($(#[$doc])* $name($name),)+
            /// A kind that this version does not know, or a body that was withheld.
            Opaque,
        }

        $(
            $(#[$doc])*
            #[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
            #[serde(deny_unknown_fields)]
            #[allow(missing_docs, reason = "a field such as `cvm: CvmId` needs no comment")]
            pub struct $name { $($(#[$field_doc])* pub $field: $type,)* }

            impl From<$name> for Act {
                fn from(body: $name) -> Self { Self::$name(body) }
            }
        )+

        impl Act {
            #[cfg(test)]
            pub(crate) const KINDS: &[&str] = &[$($kind),+];

            pub(crate) fn encode(&self) -> (&'static str, Vec<u8>) {
                match self {
                    $(Self::$name(body) => ($kind, cbor::encode(body)),)+
                    Self::Opaque => ("opaque", Vec::new()),
                }
            }

            pub(crate) fn decode(kind: &str, body: &[u8]) -> Result<Self, Malformed> {
                match kind {
                    $($kind => cbor::decode(body).map(Self::$name),)+
                    _ => Ok(Self::Opaque),
                }
            }

            pub(crate) fn has(&self, flag: Flag) -> bool {
                match self {
                    $(Self::$name(_) => [$(Flag::$flag),*].contains(&flag),)+
                    Self::Opaque => false,
                }
            }

            pub(crate) fn kind_has(kind: &str, flag: Flag) -> bool {
                match kind {
                    $($kind => [$(Flag::$flag),*].contains(&flag),)+
                    _ => false,
                }
            }
        }
    };
}

acts! {
    /// Creates the team. Its author becomes the first admin's device.
    "team.found" CreateTeam [Public, Charter] {
        name: Name,
        /// Whose quotes the team accepts. This can never be changed.
        attestation: Attestation,
        /// The first admin's name.
        founder: Name,
        /// The name of the author's device.
        device: Name,
        /// The first recovery key.
        recovery: PublicKey,
        /// The images that are trusted from the start.
        images: BTreeMap<Name, Measurements>,
    }
    /// Sets how many admins must sign a change.
    "team.threshold" SetThreshold [Public, Charter] {
        /// From 1 to the number of admins.
        threshold: u16,
    }
    /// Sets how long a gateway may keep forwarding after its last contact with an admin's device.
    "team.staleness" SetStalenessLimit [Public] {
        /// In seconds, or `None` for no limit.
        limit: Option<u64>,
    }
    /// Sets which hardware platforms pass attestation.
    "team.tcb" SetTcbPolicy [Public] {
        /// The whole policy.
        policy: TcbPolicy,
    }
    /// Sets where attestation collateral is fetched from.
    "team.pccs" SetPccs [Public] {
        /// A caching service's URL, or `None` for Intel's own service.
        url: Option<String>,
        /// That service's CA.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        ca: Option<Certificates>,
    }
    /// Sets the image of new sandboxes.
    "team.sandbox" SetSandbox [] {
        recipe: SandboxRecipe,
    }
    /// Sets how long a dev CVM may be idle before it stops itself.
    "team.idle-stop" SetIdleStop [] {
        /// In seconds, or `None` for never.
        after: Option<u64>,
    }
    /// Sets how long nodes keep audit entries.
    "team.retention" SetRetention [] {
        /// In seconds.
        seconds: u64,
    }
    /// Sets a retention period that is shorter than the team's longest so far. It is a separate
    /// kind because version 1 would apply a shorter `team.retention` to earlier entries too.
    "team.shorten-retention" ShortenRetention [] {
        /// In seconds.
        seconds: u64,
    }
    /// Sets how many requests one CVM may log at each gateway before it is throttled.
    "team.log-budget" SetLogBudget [] {
        /// Requests per hour.
        hourly: u32,
    }
    /// Changes one of the settings for single sign-on.
    "team.sign-on" SetSignOn [Public, Charter] {
        /// The setting and its new value.
        setting: SignOnSetting,
    }
    /// Replaces the admins: makes one device an admin's, demotes the other admins, and sets the
    /// threshold to 1. Its author is a recovery key.
    "team.recover" Recover [Public, Charter] {
        /// The new admin's device.
        device: PublicKey,
        /// That device's [`consent`] to the author's key.
        proof: Signature,
        /// The device's name.
        device_name: Name,
        /// The new admin's name, used only if the device does not belong to a member yet.
        name: Name,
        /// Admins who stay admins.
        keep: BTreeSet<MemberId>,
        /// Members who are removed.
        remove: BTreeSet<MemberId>,
        /// The disputed records that win their dispute.
        uphold: BTreeSet<Hash>,
        /// The other recovery keys, each with its signature over the fields above.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        cosignatures: Vec<(PublicKey, Signature)>,
    }
    /// Sets how many dev CVMs a member may have.
    "quota.set" SetQuota [Public] {
        /// The member, or `None` to set the default for members with no quota of their own.
        member: Option<MemberId>,
        /// The most dev CVMs allowed.
        cvms: u32,
    }
    /// Lets the holder of a ticket become a member.
    "member.invite" Invite [Public, Charter] {
        name: Name,
        role: Role,
        /// The ticket's public key.
        ticket: PublicKey,
        /// When the ticket expires.
        expires: Time,
    }
    /// Adds a bot: a developer whose only device is a token.
    "member.add-bot" AddBot [Public, Charter] {
        name: Name,
        /// The token's public key.
        device: PublicKey,
        /// The token's [`consent`] to the author's key.
        proof: Signature,
    }
    /// Changes a member's role.
    "member.role" SetRole [Public, Charter] {
        member: MemberId,
        role: Role,
    }
    /// Removes a member permanently.
    "member.remove" RemoveMember [Public, Charter] {
        member: MemberId,
    }
    /// Lets the holder of a ticket add another device for the author's member.
    "device.invite" InviteDevice [Public, Charter] {
        /// The ticket's public key.
        ticket: PublicKey,
        /// When the ticket expires.
        expires: Time,
    }
    /// Redeems a ticket. Its author is the new device.
    "device.join" Join [Public, Charter] {
        /// The `member.invite` or `device.invite` record.
        invite: Hash,
        /// The device's name.
        device: Name,
        /// The ticket's [`consent`] to the author's key.
        proof: Signature,
    }
    /// Adds its author as a developer's device by single sign-on, or renews that login.
    "device.login" Login [Public, Charter] {
        /// The ID token from the issuer.
        token: IdToken,
        /// The issuer's key that signed the token. It must be in the charter.
        key: String,
        /// The device's name.
        device: Name,
    }
    /// Picks the join that wins, after a ticket was redeemed twice.
    "device.choose" Choose [Public, Charter] {
        /// The winning `device.join` record.
        join: Hash,
    }
    /// Removes a device permanently.
    "device.remove" RemoveDevice [Public, Charter] {
        /// The record that added the device.
        device: Hash,
    }
    /// Adds an admin's signature to a proposal.
    "proposal.approve" Approve [Public] {
        /// The proposed record.
        proposal: Hash,
    }
    /// Closes a proposal to later approvals.
    "proposal.reject" Reject [Public] {
        /// The proposed record.
        proposal: Hash,
    }
    /// Trusts an image.
    "image.trust" TrustImage [Public] {
        /// The image's id.
        image: Name,
        /// The measurements that its quotes must have.
        measurements: Measurements,
    }
    /// Withdraws trust from an image.
    "image.distrust" DistrustImage [Public] {
        /// The image's id.
        image: Name,
    }
    /// Creates a profile.
    "profile.create" CreateProfile [] {
        name: Name,
        /// The profile's first rules and settings.
        edits: Vec<Edit>,
    }
    /// Changes some of a profile's rules and settings.
    "profile.edit" EditProfile [] {
        profile: ProfileId,
        edits: Vec<Edit>,
    }
    /// Deletes a profile permanently.
    "profile.delete" DeleteProfile [] {
        profile: ProfileId,
    }
    /// Grants or withdraws the right to attach a profile.
    "profile.access" SetAccess [] {
        profile: ProfileId,
        /// The member, or `None` for everyone.
        member: Option<MemberId>,
        /// `true` grants, and `false` withdraws.
        allowed: bool,
    }
    /// Sets a secret, sealed to each gateway.
    "secret.set" SetSecret [] {
        /// What the secret is called and where it may go.
        binding: Binding,
        /// The value, sealed separately to each gateway.
        seals: Vec<Seal>,
        /// The fingerprints of those gateways' images and places. The secret may be passed on to
        /// any gateway that matches them.
        images: BTreeSet<Hash>,
    }
    /// Accepts more gateway images or places for all the secrets that the author has set so far.
    "secret.accept" Accept [] {
        /// The fingerprints of the images and places.
        images: BTreeSet<Hash>,
    }
    /// Passes secrets on to other gateways. Its author is a gateway that holds them.
    "secret.reseal" Reseal [ByNode] {
        /// Each new seal, paired with the `secret.set` record of its secret.
        seals: Vec<(Hash, Seal)>,
    }
    /// Removes a secret.
    "secret.remove" RemoveSecret [] {
        name: Id,
        /// The profile that shares it, or `None` for the author's own.
        profile: Option<ProfileId>,
    }
    /// Adds a host: a server that runs the team's CVMs.
    "host.add" AddHost [Public] {
        name: Name,
        /// The multiaddr at which it listens.
        address: String,
        /// The key that the host authenticates with.
        key: PublicKey,
        /// The key to which its CVMs' boot keys are sealed.
        sealing: SealingKey,
    }
    /// Removes a host permanently.
    "host.remove" RemoveHost [Public] {
        /// The `host.add` record.
        host: Hash,
    }
    /// Sets the host on which CVMs are launched by default.
    "team.default-host" SetDefaultHost [] {
        /// The `host.add` record, or `None` for no default.
        host: Option<Hash>,
    }
    /// Creates a CVM. Its provider or host then starts it.
    "cvm.launch" Launch [Public] {
        name: Name,
        role: CvmRole,
        /// The image that it must run.
        image: Name,
        /// The provider that starts it.
        provider: Name,
        size: Size,
        /// The profiles that are attached from the start.
        profiles: BTreeSet<ProfileId>,
        /// The boot ticket's public key.
        ticket: PublicKey,
        /// When a throwaway CVM expires, unless it is terminated first.
        expires: Option<Time>,
        /// The host that runs it, if any.
        placement: Option<Placement>,
        /// Its disk key, sealed to each key holder. Empty for a local CVM.
        #[serde(rename = "kept")]
        disk_keys: Vec<SealedDiskKey>,
    }
    /// Seals a CVM's disk key to more key holders. Its author is the CVM's node.
    "cvm.keep" AddKeyHolders [ByNode] {
        cvm: CvmId,
        /// The disk key, sealed to each new holder.
        #[serde(rename = "kept")]
        disk_keys: Vec<SealedDiskKey>,
    }
    /// Stops a CVM that nobody has used for the team's idle time. Its author is the node.
    "cvm.idle" Idle [Public, ByNode] {
        /// The author's `cvm.enrol` record, which names the CVM.
        enrolment: Hash,
    }
    /// Changes a CVM's image or size, and keeps its disk.
    "cvm.update" Update [Public] {
        cvm: CvmId,
        /// The image that it must run from now on.
        image: Name,
        size: Size,
    }
    /// Starts, stops or terminates a CVM.
    "cvm.power" SetPower [Public] {
        cvm: CvmId,
        /// The desired state.
        power: Power,
    }
    /// Registers a node's keys for a CVM. Its author is the node.
    "cvm.enrol" Enrol [Public, ByNode] {
        cvm: CvmId,
        /// The key to which secrets are sealed. Only a gateway has one.
        sealing: Option<SealingKey>,
        /// A quote that covers the author's key and the sealing key.
        evidence: Arc<Evidence>,
        /// The boot ticket's [`consent`] to the author's key.
        proof: Signature,
    }
    /// Publishes the addresses on which a node listens. Its author is the node.
    "cvm.announce" Announce [Public, ByNode] {
        cvm: CvmId,
        /// Multiaddrs.
        addresses: Vec<String>,
    }
    /// Attaches profiles to a dev CVM, or detaches them.
    "cvm.attach" Attach [] {
        cvm: CvmId,
        profiles: BTreeSet<ProfileId>,
        /// `true` attaches, and `false` detaches.
        attached: bool,
    }
    /// Gives one CVM a temporary allow rule.
    "cvm.allow" AllowCvm [] {
        cvm: CvmId,
        rule: Box<Rule>,
        /// When the rule expires.
        until: Time,
    }
    /// Grants or withdraws a member's right to open sessions in a dev CVM.
    "cvm.share" Share [] {
        cvm: CvmId,
        member: MemberId,
        /// `true` grants, and `false` withdraws.
        shared: bool,
    }
    /// Sets when a throwaway CVM expires, and keeps its disk for a week after that.
    "cvm.retain" Retain [Public] {
        cvm: CvmId,
        /// What exists only on its disk.
        holds: Retained,
        /// The new expiry time.
        expires: Time,
    }
    /// Registers the author's own recovery key, or the team's key for a safe. Either retires the
    /// key that it replaces.
    "team.recovery-key" SetRecoveryKey [Public, Charter] {
        /// The public recovery key.
        key: PublicKey,
        /// That key's [`consent`] to the author's key.
        proof: Signature,
        /// Whether the key can recover the team alone. Registering such a key needs the threshold.
        is_for_safe: bool,
    }
    /// Revokes an invite.
    "invite.revoke" RevokeInvite [Public, Charter] {
        /// The `member.invite` or `device.invite` record.
        invite: Hash,
    }
    /// Certifies that a join arrived before its invite expired. Its author is a gateway.
    "device.witness" Witness [Public, Charter, ByNode] {
        /// The `device.join` record.
        join: Hash,
        /// An admin's signature for that gateway: its launch record, or an approval of the launch.
        sponsor: Hash,
    }
    /// Says that a throwaway CVM is in use only while a device is connected. Its node stops it
    /// once none has been for a while.
    "cvm.attend" Attend [Public] {
        cvm: CvmId,
    }
    /// Lets replicas drop the records in its past, except those that it lists.
    "ledger.checkpoint" Checkpoint [Public] {
        /// The records that still matter, parents first.
        kept: Vec<Kept>,
        /// For each key, the time up to which its records are in the checkpoint's past.
        covered: BTreeMap<PublicKey, Time>,
    }
}

impl Act {
    /// The record that this act approves or rejects.
    pub fn proposal(&self) -> Option<&Hash> {
        match self {
            Self::Approve(Approve { proposal }) | Self::Reject(Reject { proposal }) => {
                Some(proposal)
            }
            _ => None,
        }
    }

    /// The CVM that this act names.
    pub fn cvm(&self) -> Option<CvmId> {
        match self {
            Self::AddKeyHolders(AddKeyHolders { cvm, .. })
            | Self::Update(Update { cvm, .. })
            | Self::SetPower(SetPower { cvm, .. })
            | Self::Enrol(Enrol { cvm, .. })
            | Self::Announce(Announce { cvm, .. })
            | Self::Attach(Attach { cvm, .. })
            | Self::AllowCvm(AllowCvm { cvm, .. })
            | Self::Attend(Attend { cvm })
            | Self::Share(Share { cvm, .. })
            | Self::Retain(Retain { cvm, .. }) => Some(*cvm),
            _ => None,
        }
    }

    /// The edits that this act makes to a profile.
    pub fn edits(&self) -> &[Edit] {
        match self {
            Self::CreateProfile(CreateProfile { edits, .. })
            | Self::EditProfile(EditProfile { edits, .. }) => edits,
            _ => &[],
        }
    }
}

/// Signs that `by`, such as a ticket's key, agrees to be used with `key` in `team`. This proves
/// possession of `by`, and cannot be reused for another key or team.
pub fn consent(by: &SigningKey, team: &TeamId, key: &PublicKey) -> Signature {
    by.sign(Domain::Redemption, &[team.0, key.0].concat())
}

/// Whether `proof` is the [`consent`] of `by`.
pub fn is_consent(by: &PublicKey, team: &TeamId, key: &PublicKey, proof: &Signature) -> bool {
    by.signed(Domain::Redemption, &[team.0, key.0].concat(), proof)
}
