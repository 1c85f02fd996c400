//! What the client reports while it works.

use std::fmt::Display;
use std::path::Path;

use umbra_ledger::{Cvm, Hash, Team, Time};
use umbra_mesh::MeshError;
use umbra_rules::{Id, Name};
use umbra_store::StoreError;

use crate::Error;
use crate::image::Step;

/// A sink for progress and warnings.
pub trait Progress: Send + Sync {
    /// Receives one event. It must return quickly, and must not call back into the client.
    fn report(&self, event: Event<'_>);
}

/// Discards every event.
impl Progress for () {
    fn report(&self, _: Event<'_>) {}
}

/// Progress, or a problem that does not stop the work. A CVM's `name` is as this member types it.
#[expect(missing_docs, reason = "the variants' docs cover their fields")]
pub enum Event<'a> {
    /// A team was founded, and its recovery key written to this file.
    Founded(&'a Path),
    /// A damaged file was set aside.
    Damaged(StoreError),
    /// The replica was empty after damage, and has been refilled.
    Refilled,
    /// No node could be synced with, so the client works from its replica.
    WorkingOffline { error: &'a MeshError, last_synced: Option<Time>, has_cvms: bool },
    /// The records that an admin's device signs by itself could not be signed.
    UpkeepFailed(Error),
    /// A node did not acknowledge a change. Without a name, no node did.
    Unconfirmed { name: Option<&'a str>, error: &'a MeshError },

    /// The sandbox image is missing, and is being built.
    BuildingSandboxImage,
    /// How far the build of an image has come.
    Building(&'a umbra_images::Progress),
    /// A transfer has this many more bytes to move.
    TransferGrew(u64),
    /// A transfer has moved this many more bytes.
    Transferred(u64),
    /// The build or the transfer has ended.
    Finished,

    /// This machine cannot enforce the named limit on a sandbox's size.
    LimitUnenforced(&'a str),
    /// The launch is only a proposal, so the CVM has to be started once that is approved.
    LaunchProposed(&'a Name),
    /// A provider is starting the CVM's machine.
    StartingMachine(&'a Cvm),
    /// What somebody must do by hand before that machine can finish its boot.
    Prerequisite(&'a str),
    /// The CVM is slow to start, probably because its host is building the sandbox image.
    HostMayBeBuilding,
    /// The dev CVM runs, but reaches no gateway.
    NoGateway(&'a Cvm),
    /// The CVM was not started, because this device's provider does not have its machine.
    NoMachineToStart(&'a Cvm),
    /// The CVM's machine was not turned off, because this device's provider does not have it.
    NoMachineToStop(&'a Cvm),
    /// A host could not be told to stop a CVM. A node will tell it later.
    HostUnreachable(MeshError),
    /// The CVM has a new image, but this device cannot restart it.
    RestartNeeded,
    /// An updated CVM's sandbox has kept its image, because it has packages of that image's release.
    SandboxImageKept,
    /// The CVM's disk could not be unlocked.
    StillLocked { cvm: &'a Cvm, error: &'a Error },

    /// These files and settings of an agent were not sent, because they may hold a key.
    SettingsWithheld(&'a [String]),
    /// An agent's settings were not sent.
    SettingsUnsent(&'a dyn Display),
    /// The sandbox is broken, so its files are read through its rescue container.
    UsingRescue(&'a Cvm),
    /// The sandbox could not be asked about its tasks, so their last known states are used.
    TasksUnknown { cvm: &'a Cvm, error: &'a MeshError },

    /// A secret was sealed to these gateways.
    SecretSealed { team: &'a Team, gateways: &'a [&'a Cvm] },
    /// The inline value of this injection was sealed as a secret of its profile.
    InlineSecretSealed(&'a Id),
    /// An update of a profile to its template was signed. It may be only a proposal.
    ProfileUpdated { profile: &'a Name, template: &'a Name, proposal: Option<Hash> },

    /// A node's log could not be read, so entries that only it holds are left out.
    LogUnavailable { name: &'a str, error: &'a MeshError },
    /// No gateway could be asked for the records that the checkpoint of this date has dropped.
    HistoryUnavailable { before: Time },
    /// The connection to a node whose log is followed was lost. It is retried.
    FollowInterrupted { name: &'a str, error: &'a Error },
    /// A node's log is no longer followed.
    FollowEnded { name: &'a str, reason: &'a dyn Display },
    /// Only the newest `count` requests were read, the oldest of which is from `since`.
    LogTruncated { count: usize, since: Time },

    /// One step of a roll is done.
    Rolled(&'a Step),
    /// An old gateway still has open connections at the end of its time to drain.
    DrainTimedOut { gateway: &'a Cvm, open: usize },
}
