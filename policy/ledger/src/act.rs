//! What a record can say. Each kind of record has one body type, which refuses unknown fields.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use umbra_rules::{Id, Item, Key, Name, Rule};

pub use crate::binding::Binding;
use crate::cbor::{self, Malformed};
use crate::{
    CvmId, Domain, Evidence, Hash, IdToken, Measurements, MemberId, Placement, ProfileId,
    PublicKey, Seal, SealedDiskKey, SealingKey, SignOnSetting, Signature, SigningKey, TcbPolicy,
    TeamId, Time,
};

/// Declares each kind of record: its name on the wire, whether its body may be shown to a peer
/// that is catching up and not yet attested, and its body.
macro_rules! acts {
    ($($(#[$doc:meta])* $kind:literal $access:ident $name:ident {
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

            pub(crate) fn is_public(kind: &str) -> bool {
                match kind {
                    $($kind => stringify!($access) == "public",)+
                    _ => false,
                }
            }
        }
    };
}

acts! {
    /// The first record. Its author is the first admin's device.
    "team.found" public Found {
        /// The team's name.
        name: Name,
        /// Whose quotes the team accepts, for good.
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
    "team.threshold" public SetThreshold {
        /// From 1 to the number of admins.
        threshold: u16,
    }
    /// Sets how long a gateway may go without word from an admin's device.
    "team.staleness" public SetStalenessLimit {
        /// In seconds, or `None` for no limit.
        limit: Option<u64>,
    }
    /// Sets which platforms are accepted.
    "team.tcb" public SetTcbPolicy {
        /// The whole policy.
        policy: TcbPolicy,
    }
    /// Sets where collateral is fetched.
    "team.pccs" public SetPccs {
        /// A caching service's URL, or `None` for Intel's own service.
        url: Option<String>,
    }
    /// Says what new sandboxes are made of.
    "team.sandbox" private SetSandbox {
        /// The recipe.
        recipe: SandboxRecipe,
    }
    /// Sets after how long without use a dev CVM stops itself.
    "team.idle-stop" private SetIdleStop {
        /// In seconds, or `None` for never.
        after: Option<u64>,
    }
    /// Sets how long nodes keep audit entries.
    "team.retention" private SetRetention {
        /// In seconds.
        seconds: u64,
    }
    /// The same, for a period below the team's longest. Version 1 ignores this kind, where it would
    /// apply a shorter `team.retention` to earlier entries too.
    "team.shorten-retention" private ShortenRetention {
        /// In seconds.
        seconds: u64,
    }
    /// Sets how much of each gateway's log one CVM may fill before it is slowed.
    "team.log-budget" private SetLogBudget {
        /// Requests an hour.
        hourly: u32,
    }
    /// Changes one of the settings for single sign-on.
    "team.sign-on" public SetSignOn {
        /// Which, and to what.
        setting: SignOnSetting,
    }
    /// Signed by recovery keys: makes one admin, demotes the rest, and sets the threshold to 1.
    "team.recover" public Recover {
        /// The admin's device.
        device: PublicKey,
        /// That device's consent.
        proof: Signature,
        /// The device's name.
        device_name: Name,
        /// The admin's name, if the device is not a member's already.
        name: Name,
        /// Admins who stay admins.
        keep: BTreeSet<MemberId>,
        /// Members who are removed.
        remove: BTreeSet<MemberId>,
        /// The side that holds in each dispute.
        uphold: BTreeSet<Hash>,
        /// The other recovery keys, each with its signature over the fields above.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        cosignatures: Vec<(PublicKey, Signature)>,
    }
    /// Sets how many dev CVMs a member may have.
    "quota.set" public SetQuota {
        /// The member, or `None` for all who have no quota of their own.
        member: Option<MemberId>,
        /// The number.
        cvms: u32,
    }
    /// Lets the holder of a ticket become a member.
    "member.invite" public Invite {
        /// The member's name.
        name: Name,
        /// The member's role.
        role: Role,
        /// The ticket's public key.
        ticket: PublicKey,
        /// When nodes stop taking the ticket.
        expires: Time,
    }
    /// Adds a developer whose one device is a token.
    "member.add-bot" public AddBot {
        /// The bot's name.
        name: Name,
        /// The token's public key.
        device: PublicKey,
        /// That key's consent.
        proof: Signature,
    }
    /// Changes a member's role.
    "member.role" public SetRole {
        /// The member.
        member: MemberId,
        /// The new role.
        role: Role,
    }
    /// Removes a member for good.
    "member.remove" public RemoveMember {
        /// The member.
        member: MemberId,
    }
    /// Lets the holder of a ticket become another device of the author's.
    "device.invite" public InviteDevice {
        /// The ticket's public key.
        ticket: PublicKey,
        /// When nodes stop taking the ticket.
        expires: Time,
    }
    /// Redeems a ticket. Its author is the new device.
    "device.join" public Join {
        /// The invite.
        invite: Hash,
        /// The device's name.
        device: Name,
        /// The ticket's consent to the author's key.
        proof: Signature,
    }
    /// Makes its author a developer's device for a time, or renews that.
    "device.login" public Login {
        /// The issuer's word for it.
        token: IdToken,
        /// The one of the issuer's keys in the charter that signed the token.
        key: String,
        /// The device's name.
        device: Name,
    }
    /// Says which use counts, of a ticket that was redeemed twice.
    "device.choose" public Choose {
        /// The record of that use.
        join: Hash,
    }
    /// Removes a device for good.
    "device.remove" public RemoveDevice {
        /// The record that added the device.
        device: Hash,
    }
    /// Adds an admin's signature to a proposal.
    "proposal.approve" public Approve {
        /// The proposed record.
        proposal: Hash,
    }
    /// Closes a proposal to later approvals.
    "proposal.reject" public Reject {
        /// The proposed record.
        proposal: Hash,
    }
    /// Trusts an image.
    "image.trust" public TrustImage {
        /// The image's id.
        image: Name,
        /// What its quotes show.
        measurements: Measurements,
    }
    /// Withdraws trust from an image.
    "image.distrust" public DistrustImage {
        /// The image's id.
        image: Name,
    }
    /// Creates a profile.
    "profile.create" private CreateProfile {
        /// Its name.
        name: Name,
        /// Its first rules and settings.
        edits: Vec<Edit>,
    }
    /// Changes some of a profile's rules and settings.
    "profile.edit" private EditProfile {
        /// The profile.
        profile: ProfileId,
        /// The changes.
        edits: Vec<Edit>,
    }
    /// Deletes a profile for good.
    "profile.delete" private DeleteProfile {
        /// The profile.
        profile: ProfileId,
    }
    /// Says whether someone may attach a profile.
    "profile.access" private SetAccess {
        /// The profile.
        profile: ProfileId,
        /// The member, or `None` for everyone.
        member: Option<MemberId>,
        /// Whether they may.
        allowed: bool,
    }
    /// Sets a secret, sealed to each gateway.
    "secret.set" private SetSecret {
        /// What the secret is called and where it may go.
        binding: Binding,
        /// The value, once for each gateway.
        seals: Vec<Seal>,
        /// The fingerprints of those gateways' images and places. Another such gateway may be given it too.
        images: BTreeSet<Hash>,
    }
    /// Lets gateways with more images, or in more places, be given the secrets that the author has set so far.
    "secret.accept" private Accept {
        /// The fingerprints of the images and places.
        images: BTreeSet<Hash>,
    }
    /// Passes secrets on to other gateways. Its author is a gateway that holds them.
    "secret.reseal" private Reseal {
        /// Each new seal, and the record that set its secret.
        seals: Vec<(Hash, Seal)>,
    }
    /// Removes a secret.
    "secret.remove" private RemoveSecret {
        /// Its name.
        name: Id,
        /// The profile that shares it, or `None` for the author's own.
        profile: Option<ProfileId>,
    }
    /// Lets a server be asked to run CVMs.
    "host.add" public AddHost {
        /// Its name.
        name: Name,
        /// The multiaddr at which it listens.
        address: String,
        /// The key that it proves there.
        key: PublicKey,
        /// The key to which its CVMs' boot keys are sealed.
        sealing: SealingKey,
    }
    /// Removes a host for good.
    "host.remove" public RemoveHost {
        /// The record that added it.
        host: Hash,
    }
    /// Says where CVMs are launched if nobody says otherwise.
    "team.default-host" private SetDefaultHost {
        /// The record that added that host.
        host: Option<Hash>,
    }
    /// Asks for a CVM.
    "cvm.launch" public Launch {
        /// Its name.
        name: Name,
        /// Its role.
        role: CvmRole,
        /// The image that it must run.
        image: Name,
        /// What starts it.
        provider: Name,
        /// Its size.
        size: Size,
        /// The profiles that are attached from the start.
        profiles: BTreeSet<ProfileId>,
        /// The boot ticket's public key.
        ticket: PublicKey,
        /// When a throwaway CVM ends, if nobody has terminated it by then.
        expires: Option<Time>,
        /// The host that is to run it.
        placement: Option<Placement>,
        /// Its disk key, for each who may release it. A local CVM has none.
        kept: Vec<SealedDiskKey>,
    }
    /// Seals a CVM's disk key to more keepers. Its author is the node.
    "cvm.keep" private KeepKey {
        /// The CVM.
        cvm: CvmId,
        /// The new seals.
        kept: Vec<SealedDiskKey>,
    }
    /// Stops a CVM that nobody has used for the team's idle time. Its author is the node.
    "cvm.idle" public Idle {
        /// A record that enrols the author for that CVM.
        enrolment: Hash,
    }
    /// Moves a CVM to another image or size, with its disk.
    "cvm.update" public Update {
        /// The CVM.
        cvm: CvmId,
        /// The image that it must run from now on.
        image: Name,
        /// Its size.
        size: Size,
    }
    /// Says whether a CVM should run.
    "cvm.power" public SetPower {
        /// The CVM.
        cvm: CvmId,
        /// The state that it should be in.
        power: Power,
    }
    /// Gives a CVM's keys. Its author is the node.
    "cvm.enrol" public Enrol {
        /// The CVM.
        cvm: CvmId,
        /// The key to which secrets are sealed. Only a gateway has one.
        sealing: Option<SealingKey>,
        /// A quote over both keys.
        evidence: Arc<Evidence>,
        /// The boot ticket's consent to the author's key.
        proof: Signature,
    }
    /// Says where a node listens. Its author is the node.
    "cvm.announce" public Announce {
        /// The CVM.
        cvm: CvmId,
        /// Multiaddrs.
        addresses: Vec<String>,
    }
    /// Attaches profiles to a dev CVM, or detaches them.
    "cvm.attach" private Attach {
        /// The CVM.
        cvm: CvmId,
        /// The profiles.
        profiles: BTreeSet<ProfileId>,
        /// Which of the two.
        attached: bool,
    }
    /// Gives one CVM an allow rule of its own, for a time.
    "cvm.allow" private AllowCvm {
        /// The CVM.
        cvm: CvmId,
        /// The rule.
        rule: Box<Rule>,
        /// When it lapses.
        until: Time,
    }
    /// Says whether a member may enter a dev CVM.
    "cvm.share" private Share {
        /// The CVM.
        cvm: CvmId,
        /// The member.
        member: MemberId,
        /// Whether they may.
        shared: bool,
    }
    /// Keeps a throwaway CVM's disk for a week past its time to live, and sets when that ends.
    "cvm.retain" public Retain {
        /// The CVM.
        cvm: CvmId,
        /// What its disk has that is nowhere else.
        holds: Retained,
        /// The new end of its time to live.
        expires: Time,
    }
    /// Gives the author a recovery key, or the team one for its safe, and retires the one before.
    "team.recovery-key" public SetRecoveryKey {
        /// The public half.
        key: PublicKey,
        /// That key's consent.
        proof: Signature,
        /// Whether it is to recover the team alone, which needs the threshold.
        is_for_safe: bool,
    }
    /// Withdraws an invite.
    "invite.revoke" public RevokeInvite {
        /// The invite.
        invite: Hash,
    }
    /// Says that an invite had not expired when a join reached the author, which is a gateway.
    "device.witness" public Witness {
        /// The join.
        join: Hash,
        /// An admin's signature for that gateway: its launch, or an approval of that.
        sponsor: Hash,
    }
}

/// Why a throwaway CVM's disk is kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Retained {
    /// It may have work that has not been collected.
    Work,
    /// Its work has been collected, but for files that git ignores.
    IgnoredFiles,
}

impl Act {
    /// The first version of the formats that knows every field that it uses.
    pub(crate) fn version(&self) -> u8 {
        let newest = |edits: &[Edit]| edits.iter().filter_map(Edit::item).map(Item::version).max();
        match self {
            Self::CreateProfile(create) => newest(&create.edits).unwrap_or(1),
            Self::EditProfile(edit) => newest(&edit.edits).unwrap_or(1),
            Self::AllowCvm(allow) => Item::Allow((*allow.rule).clone()).version(),
            Self::SetSecret(set) => set.binding.version(),
            Self::Recover(recover) if !recover.cosignatures.is_empty() => 2,
            _ => 1,
        }
    }

    /// Whether a node that cannot read it must close.
    pub(crate) fn is_critical(&self) -> bool {
        self.version() > 1 || matches!(self, Self::SetRecoveryKey(_) | Self::RevokeInvite(_))
    }

    /// Whether version 1 takes this public kind for a private one, and so withholds its body.
    pub(crate) fn is_withheld_by_version_1(kind: &str) -> bool {
        ["cvm.retain", "team.recovery-key", "invite.revoke", "device.witness"].contains(&kind)
    }

    /// Whether a node signs it, and so no ballot is held on it.
    pub(crate) fn is_a_nodes(&self) -> bool {
        matches!(
            self,
            Self::Enrol(_)
                | Self::Announce(_)
                | Self::Reseal(_)
                | Self::KeepKey(_)
                | Self::Idle(_)
                | Self::Witness(_)
        )
    }
}

/// A ticket's or a device's consent to being used for `key` in `team`.
pub fn consent(by: &SigningKey, team: &TeamId, key: &PublicKey) -> Signature {
    by.sign(Domain::Redemption, &[team.0, key.0].concat())
}

/// Whether `proof` is the [`consent`] of `by`.
pub fn is_consent(by: &PublicKey, team: &TeamId, key: &PublicKey, proof: &Signature) -> bool {
    by.signed(Domain::Redemption, &[team.0, key.0].concat(), proof)
}

/// Declares an enum of keywords that records store and people type.
macro_rules! choices {
    ($($(#[$doc:meta])* $name:ident { $($(#[$each:meta])* $variant:ident $text:literal,)+ })+) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum $name { $($(#[$each])* #[serde(rename = $text)] $variant,)+ }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self { $(Self::$variant => $text,)+ })
            }
        }

        impl std::str::FromStr for $name {
            type Err = umbra_rules::Invalid;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                match text.trim().replace(['-', '_'], "") {
                    $(text if text.eq_ignore_ascii_case($text) => Ok(Self::$variant),)+
                    _ => Err(umbra_rules::Invalid(format!("use {}", [$($text),+].join(" or ")))),
                }
            }
        }
    )+};
}

pub(crate) use choices;

choices! {
    /// Whose quotes a team accepts.
    Attestation {
        /// Intel's.
        Tdx "tdx",
        /// The emulator's, which prove nothing about hardware.
        Emulated "emulated",
    }
    /// What a member may sign for, the least first.
    Role {
        /// Reads everything, and runs nothing.
        Auditor "auditor",
        /// Runs their own CVMs.
        Developer "developer",
        /// Also counts toward the threshold.
        Admin "admin",
    }
    /// What a CVM is for.
    CvmRole {
        /// Holds one sandbox.
        Dev "dev",
        /// Enforces policy on egress.
        Gateway "gateway",
    }
    /// The state that a CVM should be in, the strictest first.
    Power {
        /// Gone for good.
        Terminated "terminated",
        /// Off, with its disk kept.
        Stopped "stopped",
        /// On.
        Running "running",
    }
}

/// What a team's sandboxes are made of.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SandboxRecipe {
    /// The default image, and these packages of its distribution.
    Packages(BTreeSet<String>),
    /// An OCI image, named as skopeo names them.
    Oci(String),
}

impl Default for SandboxRecipe {
    fn default() -> Self {
        Self::Packages(BTreeSet::new())
    }
}

/// A CVM's size. What is left out is the provider's default.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Size {
    /// Processors.
    pub cpus: Option<u32>,
    /// Bytes of memory.
    pub memory: Option<u64>,
    /// Bytes of disk.
    pub disk: Option<u64>,
}

/// One change to a profile.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Edit {
    /// Puts an item in its place.
    Put(Box<Item>),
    /// Empties a place.
    Remove(Key),
}

impl Edit {
    /// The edit that puts `item`.
    pub fn put(item: Item) -> Self {
        Self::Put(Box::new(item))
    }

    /// The place that it changes.
    pub fn key(&self) -> Key {
        match self {
            Self::Put(item) => item.key(),
            Self::Remove(key) => key.clone(),
        }
    }

    /// What it leaves there.
    pub fn item(&self) -> Option<&Item> {
        match self {
            Self::Put(item) => Some(item),
            Self::Remove(_) => None,
        }
    }
}
