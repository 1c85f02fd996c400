//! Team state: the result of folding the ledger, as plain data.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use umbra_rules::{Id, Item, Key, Layer, Name, Policy, SecretSource};

use crate::act::{Attestation, Binding, CvmRole, Power, Role, SandboxRecipe};
use crate::{
    Checkpoints, Cvm, CvmId, Hash, Host, Measurements, MemberId, Pccs, ProfileId, PublicKey,
    RecoveryKeys, Retention, Seal, SignOn, TcbPolicy, TeamId, Time,
};

/// How many dev CVMs a member may have by default.
pub(crate) const DEFAULT_QUOTA: u32 = 20;
pub(crate) const DEFAULT_LOG_BUDGET: u32 = 5_000_000;

/// The state of a team at one set of heads.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Team {
    /// The hash of the team's first record.
    pub id: TeamId,
    /// The team's name.
    pub name: Name,
    /// Whose quotes the team accepts.
    pub attestation: Attestation,
    /// The keys that can replace the admins.
    pub recovery: RecoveryKeys,
    /// The newest records, sorted. Replicas with the same heads differ only in ended leases.
    pub heads: Vec<Hash>,
    /// The termination of the lease that has ended last, while the replica has that lease.
    pub last_ended: Option<Hash>,
    /// The parents for a record by which somebody joins or recovers the team.
    pub parents: Vec<Hash>,
    /// Where the replica stands with checkpoints.
    pub checkpoints: Checkpoints,
    /// How many admins must sign a change.
    pub threshold: usize,
    /// Whether the admins have signed a critical record that this version cannot read.
    pub needs_upgrade: bool,
    /// How long a gateway may keep forwarding after its last contact with an admin's device.
    pub staleness_limit: Option<Duration>,
    /// How long a dev CVM may be idle before it stops itself.
    pub idle_stop: Option<Duration>,
    /// Which hardware platforms pass attestation.
    pub tcb: TcbPolicy,
    /// The caching service from which collateral is fetched, if it is not Intel's own.
    pub pccs: Option<Pccs>,
    /// The image of new sandboxes.
    pub sandbox: SandboxRecipe,
    /// Every host, removed ones included.
    pub hosts: BTreeMap<Hash, Host>,
    /// The host on which CVMs are launched by default.
    pub default_host: Option<Hash>,
    /// How long nodes keep audit entries.
    pub retention: Retention,
    /// How many requests per hour a CVM may log at a gateway before it is throttled.
    pub log_budget: u32,
    /// How many dev CVMs a member with no quota of their own may have.
    pub default_quota: u32,
    /// Who may join by single sign-on.
    pub sign_on: SignOn,
    /// Records that void each other, if there are any.
    pub dispute: Option<Dispute>,
    /// Everyone who is or was a member.
    pub members: BTreeMap<MemberId, Member>,
    /// Every device that is or was a member's, oldest first.
    pub devices: Vec<Device>,
    /// Every invite, by its record.
    pub invitations: BTreeMap<Hash, Invitation>,
    /// The open proposals, oldest first.
    pub proposals: Vec<Proposal>,
    /// Removals of admins' devices that too few admins have signed on top of, each with the admins
    /// who have. Until enough do, a record that the removed device backdates stays valid.
    pub unratified: BTreeMap<Hash, Vec<MemberId>>,
    /// Every image that is or was trusted.
    pub images: BTreeMap<Name, Image>,
    /// The profiles.
    pub profiles: BTreeMap<ProfileId, TeamProfile>,
    /// The secrets that can be used.
    pub secrets: Vec<Secret>,
    /// For each member, the fingerprints of the images and places in their `secret.accept` records.
    pub accepted: BTreeMap<MemberId, BTreeSet<Hash>>,
    /// The CVMs. A terminated one stays until its records are dropped.
    pub cvms: BTreeMap<CvmId, Cvm>,
}

/// Records that void each other, as when two admins remove each other. The outcome depends on the
/// order of arrival, so replicas can differ.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dispute {
    /// The records that hold on this replica, normally because they arrived first.
    pub kept: BTreeSet<Hash>,
    /// The records that are void on this replica.
    pub voided: BTreeSet<Hash>,
    /// A replica that receives these records and their past before any others keeps the same side.
    pub signatures: BTreeSet<Hash>,
}

/// A person or a bot.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// The member's id.
    pub id: MemberId,
    /// The member's name, unique among current members.
    pub name: Name,
    /// `None` once the member is removed, and while they have no valid device.
    pub role: Option<Role>,
    /// Whether the member is a bot, whose only device is a token.
    pub bot: bool,
    /// How many dev CVMs they may have.
    pub quota: u32,
}

impl Member {
    /// Whether they count toward the threshold.
    pub fn is_admin(&self) -> bool {
        self.role == Some(Role::Admin)
    }

    /// Whether they may see a CVM's traffic and metrics.
    pub fn may_watch(&self, cvm: &Cvm) -> bool {
        self.role.is_some_and(|role| role != Role::Developer || cvm.owner == self.id)
    }
}

/// A member's computer, with its own signing key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Device {
    /// The record that added the device.
    pub id: Hash,
    /// The device's public key.
    pub key: PublicKey,
    /// The device's name.
    pub name: Name,
    /// The member who owns the device.
    pub member: MemberId,
    /// Whether the device may sign and connect.
    pub active: bool,
    /// Whether its ticket was redeemed twice, and the invite's issuer has not chosen a join yet.
    pub waiting: bool,
    /// The device's login, if it joined by single sign-on.
    pub login: Option<DeviceLogin>,
}

/// A device's login. The fold has no clock, so each user of this value checks the expiry itself.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceLogin {
    /// The account at the issuer.
    pub account: String,
    /// When the login expires.
    pub expires: Time,
}

/// An invite for a member or a device.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Invitation {
    /// The ticket's public key.
    pub ticket: PublicKey,
    /// When the ticket expires.
    pub expires: Time,
    /// The new member's name, or `None` for another device of the issuer's.
    pub name: Option<Name>,
    /// The member who signed the invite.
    pub issuer: MemberId,
    /// Whether the invite can be redeemed, ignoring its expiry.
    pub state: InviteState,
    /// Whether a join needs a gateway's witness. Invites from version 1 do not.
    pub needs_witness: bool,
    /// Whether a join has arrived, and lacks only its witness.
    pub awaits_witness: bool,
}

impl Invitation {
    /// Whether the invite is open and has not expired.
    pub fn can_be_redeemed(&self, now: Time) -> bool {
        self.state == InviteState::Open && now <= self.expires
    }

    /// Whether the invite has expired or become void without being used or revoked.
    pub fn has_lapsed(&self, now: Time) -> bool {
        match self.state {
            InviteState::Open | InviteState::Proposed => self.expires < now,
            InviteState::Void => true,
            InviteState::Used | InviteState::Revoked => false,
        }
    }
}

/// Whether an invite can be redeemed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum InviteState {
    /// The invite can be redeemed.
    Open,
    /// The invite needs more approvals.
    Proposed,
    /// The invite has been redeemed.
    Used,
    /// The invite has been revoked.
    Revoked,
    /// The invite was rejected, its issuer was removed, or the threshold has risen since.
    Void,
}

/// A record that needs more approvals.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proposal {
    /// The record's hash.
    pub id: Hash,
    /// Who proposed it.
    pub author: MemberId,
    /// The admins who have signed.
    pub approvals: Vec<MemberId>,
    /// How many admins must sign.
    pub needed: usize,
    /// Whether passing would leave the team with fewer admins than its threshold.
    pub locks_out: bool,
    /// Whether it sets the issuer for single sign-on, or that issuer's keys.
    #[serde(default)]
    pub sets_issuer: bool,
}

/// The team's latest decision to trust or distrust an image.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    /// The measurements that its quotes must have, or `None` if the image is not trusted.
    pub measurements: Option<Measurements>,
    /// The record of the decision.
    pub record: Hash,
    /// That record's author.
    pub by: PublicKey,
    /// The admins whose signatures passed it.
    pub signers: Vec<MemberId>,
    /// The time of signing, as the author claims it.
    pub time: Time,
}

/// A profile, with every concurrent value of each rule.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TeamProfile {
    /// The profile's id.
    pub id: ProfileId,
    /// The profile's name, unique in the team.
    pub name: Name,
    /// Who may attach it besides the admins. `None` is everyone.
    pub access: BTreeSet<Option<MemberId>>,
    /// Whether a voided record deleted the profile, so that only its restrictions count.
    pub is_withdrawn: bool,
    /// Each rule's or setting's value, or its concurrent values sorted by record hash.
    pub places: Arc<BTreeMap<Key, Arc<[Version]>>>,
}

/// One value of a rule or setting in a profile.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    /// The record that set the value.
    pub record: Hash,
    /// That record's author.
    pub author: PublicKey,
    /// The value, or `None` for a removal.
    pub item: Option<Item>,
}

impl TeamProfile {
    /// The keys whose concurrent values differ.
    pub fn conflicts(&self) -> impl Iterator<Item = (&Key, &[Version])> {
        let places = self.places.iter().map(|(key, versions)| (key, &versions[..]));
        places.filter(|(_, versions)| versions.iter().any(|other| other.item != versions[0].item))
    }

    /// One value for each key, for display. In a conflict, a restriction is preferred.
    pub fn items(&self) -> BTreeMap<Key, Item> {
        let shown = self.places.iter().filter_map(|(key, versions)| {
            let items = versions.iter().filter_map(|version| version.item.as_ref());
            Some((key.clone(), items.min_by_key(|item| !item.only_restricts())?.clone()))
        });
        shown.collect()
    }

    /// The profile as a layer for [`Policy::compose`].
    pub fn layer(&self, restrictions_only: bool) -> Layer<'_> {
        let places = self.places.values().map(|all| all.iter().map(|v| v.item.as_ref()).collect());
        let restrictions_only = restrictions_only || self.is_withdrawn;
        Layer { name: self.name.clone(), places: places.collect(), restrictions_only }
    }

    /// Whether `member` may attach it.
    pub fn is_open_to(&self, member: &Member) -> bool {
        member.is_admin() || self.access.contains(&None) || self.access.contains(&Some(member.id))
    }
}

/// A sealed secret.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret {
    /// The record that set it.
    pub record: Hash,
    /// The time of signing, as the setter claims it.
    pub time: Time,
    /// The member who set the secret. A personal secret belongs to them.
    pub setter: MemberId,
    /// Its name, and where it may go.
    pub binding: Binding,
    /// The value, sealed separately to each gateway.
    pub seals: Vec<Seal>,
    /// The fingerprints of the images, and of the places, that its setter has accepted for it.
    pub images: BTreeSet<Hash>,
}

impl Secret {
    /// Whether the secret is sealed to the current sealing key of `gateway`.
    pub fn is_held_by(&self, gateway: &Cvm) -> bool {
        gateway.node().is_some_and(|node| {
            self.seals.iter().any(|seal| (seal.node, Some(seal.to)) == (node.key, node.sealing))
        })
    }

    /// Whether the secret was ever sealed to the node of `gateway`, which then has it in escrow.
    pub fn was_sealed_to(&self, gateway: &Cvm) -> bool {
        gateway.node().is_some_and(|node| self.seals.iter().any(|seal| seal.node == node.key))
    }
}

/// Why a CVM has no policy. Gateways refuse all requests from such a CVM.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum PolicyError {
    #[error("the team has signed a record that this version of umbra cannot read; upgrade it")]
    NeedsUpgrade,
    #[error("the ledger's checkpoint is void, until the admins' devices have signed another")]
    VoidCheckpoint,
    #[error("the ledger does not list this dev CVM as running")]
    NotRunning,
    #[error("its owner's login has expired, which they renew with `umbra auth login`")]
    LoginExpired,
}

impl Team {
    /// Identifies this state. The end of a lease restores earlier heads, so those alone would not.
    pub fn version(&self) -> Vec<Hash> {
        self.heads.iter().copied().chain(self.last_ended).collect()
    }

    /// The member for whom `key` may sign and connect.
    pub fn member_with(&self, key: &PublicKey) -> Option<&Member> {
        let device = self.devices.iter().find(|device| device.key == *key && device.active)?;
        self.members.get(&device.member)
    }

    /// The login of the device with `key`, if it joined by single sign-on.
    pub fn login_of(&self, key: &PublicKey) -> Option<&DeviceLogin> {
        self.devices.iter().find(|device| device.key == *key && device.active)?.login.as_ref()
    }

    /// When the member's last login expires, or `None` if one of their devices needs no login.
    pub fn logged_in_until(&self, member: &MemberId) -> Option<Time> {
        let mut devices = self.devices.iter().filter(|it| it.member == *member && it.active);
        devices.try_fold(0, |until, device| Some(device.login.as_ref()?.expires.max(until)))
    }

    /// The name of a member, present or past.
    pub fn name_of(&self, member: &MemberId) -> String {
        self.members.get(member).map_or_else(|| member.short(), |member| member.name.to_string())
    }

    /// The CVM's name as other members see it: `OWNER/NAME`.
    pub fn full_name(&self, cvm: &Cvm) -> String {
        format!("{}/{}", self.name_of(&cvm.owner), cvm.name)
    }

    /// The name of whoever holds or held `key`: a member, a node or a recovery key.
    pub fn signer_name(&self, key: &PublicKey) -> String {
        match self.devices.iter().rfind(|device| device.key == *key) {
            Some(device) => self.name_of(&device.member),
            None if self.recovery.current.iter().any(|it| it.key == *key)
                || self.recovery.retired.contains(key) =>
            {
                "recovery key".into()
            }
            None => self.cvm_with(key).map_or_else(|| key.short(), |cvm| cvm.name.to_string()),
        }
    }

    /// The host to which `cvm` is assigned.
    pub fn host_of(&self, cvm: &Cvm) -> Option<&Host> {
        self.hosts.get(&cvm.placement.as_ref()?.host)
    }

    /// The CVM for which `key` is or was enrolled.
    pub fn cvm_with(&self, key: &PublicKey) -> Option<&Cvm> {
        self.cvms.values().find(|cvm| cvm.nodes.iter().any(|node| node.key == *key))
    }

    /// A hash of a trusted image's name and measurements. It covers both, because admins can give
    /// the same name other measurements.
    pub fn fingerprint(&self, image: &Name) -> Option<Hash> {
        Some(Hash::of(crate::Domain::Body, &crate::cbor::encode(&(image, self.trusted(image)?))))
    }

    /// The members who have not been removed and have a valid device.
    pub fn current_members(&self) -> impl Iterator<Item = &Member> {
        self.members.values().filter(|member| member.role.is_some())
    }

    /// Whether fewer admins are left than the threshold, so that no change that needs it can pass.
    pub fn is_frozen(&self) -> bool {
        self.current_members().filter(|m| m.is_admin()).count() < self.threshold
    }

    /// The CVMs that are not terminated.
    pub fn live_cvms(&self) -> impl Iterator<Item = &Cvm> {
        self.cvms.values().filter(|cvm| cvm.power != Power::Terminated)
    }

    /// The gateways that are not terminated.
    pub fn gateways(&self) -> impl Iterator<Item = &Cvm> {
        self.live_cvms().filter(|cvm| cvm.role == CvmRole::Gateway)
    }

    /// The measurements of `image`, if it is trusted.
    pub fn trusted(&self, image: &Name) -> Option<&Measurements> {
        self.images.get(image)?.measurements.as_ref()
    }

    /// The profile of that name.
    pub fn profile(&self, name: &Name) -> Option<&TeamProfile> {
        self.profiles.values().find(|profile| profile.name == *name)
    }

    /// The secret that `source` refers to, in an injection of `profile` for a CVM of `owner`.
    pub fn secret(
        &self,
        source: &SecretSource,
        profile: &Name,
        owner: &MemberId,
    ) -> Option<&Secret> {
        let named = |name: &Id, profile: Option<ProfileId>| {
            self.secrets.iter().find(|Secret { binding, setter, .. }| {
                binding.name == *name
                    && binding.profile == profile
                    && (profile.is_some() || setter == owner)
            })
        };
        match source {
            SecretSource::UserSecret(name) => named(name, None),
            SecretSource::ProfileSecret(name) => named(name, Some(self.profile(profile)?.id)),
        }
    }

    /// The policy of a dev CVM at `now`.
    pub fn policy_for(&self, cvm: &CvmId, now: Time) -> Result<Policy, PolicyError> {
        if self.needs_upgrade {
            return Err(PolicyError::NeedsUpgrade);
        } else if self.checkpoints.void.is_some() {
            return Err(PolicyError::VoidCheckpoint);
        }
        let cvm = self.cvms.get(cvm).filter(|cvm| cvm.role == CvmRole::Dev && cvm.should_run());
        let cvm = cvm.filter(|cvm| !cvm.has_expired(now)).ok_or(PolicyError::NotRunning)?;
        if self.logged_in_until(&cvm.owner).is_some_and(|until| until <= now) {
            return Err(PolicyError::LoginExpired);
        }
        Ok(self.compose(cvm, now))
    }

    /// The environment of a CVM's new sessions: variables from its secrets, then from its profiles.
    /// Later ones override earlier ones.
    pub fn environment<'a>(
        &'a self,
        cvm: &'a Cvm,
        policy: &'a Policy,
    ) -> impl Iterator<Item = (&'a str, &'a str)> {
        let secrets = policy.injections().filter_map(|(profile, injection)| {
            self.secret(&injection.value_from, profile, &cvm.owner)
        });
        let variables = secrets.flat_map(|secret| &secret.binding.environment);
        let variables = variables.map(|(name, value)| (name.as_str(), value.as_str()));
        let live_search = policy.allows_live_search().then_some(("UMBRA_CODEX_LIVE_SEARCH", "1"));
        variables.chain(live_search).chain(policy.environment())
    }

    /// Composes the policy of `cvm`.
    pub fn compose(&self, cvm: &Cvm, now: Time) -> Policy {
        let policy = Policy::compose(&self.layers_of(cvm, &cvm.temporary_rules(now)));
        match self.members.get(&cvm.owner) {
            Some(owner) => policy.owned_by(owner.name.clone()),
            None => Policy::default(),
        }
    }

    /// The required profiles, the attached profiles and the CVM's `temporary` rules. Only a profile's
    /// restrictions count if it was concurrently detached, or if the owner may no longer attach it.
    pub fn layers_of<'a>(
        &'a self,
        cvm: &Cvm,
        temporary: &'a BTreeMap<Key, Item>,
    ) -> Vec<Layer<'a>> {
        let owner = self.members.get(&cvm.owner);
        let mut layers = self.layers(|profile| {
            let permitted = owner.is_some_and(|owner| profile.is_open_to(owner));
            cvm.profiles.get(&profile.id).map(|undisputed| *undisputed && permitted)
        });
        layers.extend((!temporary.is_empty()).then(|| Layer::allowances(temporary)));
        layers
    }

    /// The layers of the required and the attached profiles. `attached` returns `None` for a
    /// profile that is not attached, and `Some(false)` if only its restrictions count.
    pub fn layers(&self, attached: impl Fn(&TeamProfile) -> Option<bool>) -> Vec<Layer<'_>> {
        let layers = self.profiles.values().filter_map(|profile| {
            let required = profile.places.get(&Key::Required);
            let required = required.map(|all| all.iter().all(|version| version.item.is_some()));
            Some(profile.layer(!required.max(attached(profile))?))
        });
        let mut layers: Vec<Layer<'_>> = layers.collect();
        layers.sort_by(|a, b| a.name.cmp(&b.name));
        layers
    }
}
