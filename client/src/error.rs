//! The client's errors. Each says what happened; the caller adds what its user can do about it.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use itertools::Itertools;
use umbra_fleet::FleetError;
use umbra_ledger::{Denied, LedgerError, TeamId, Time};
use umbra_mesh::MeshError;
use umbra_rules::{Id, Name, Refusal};
use umbra_store::StoreError;

use crate::image::Blocker;

/// A result with the client's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why the client could not do something.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Error {
    // The home, and membership.
    #[error("this home has no team yet")]
    NoTeam,
    #[error("this home has no team called {0}")]
    NoSuchTeam(String),
    #[error("this device's replica of team {} was damaged, and no node has refilled it yet", .0.short())]
    Emptied(TeamId),
    #[error("this home has a team called {0} already")]
    TeamExists(Name),
    #[error("this device is a member of team {0} already")]
    AlreadyJoined(Name),
    #[error("this is not {0}")]
    WrongTicket(&'static str),
    #[error("UMBRA_TOKEN")]
    Token(#[source] umbra_ledger::TicketError),
    #[error("UMBRA_TOKEN is set, and a bot cannot found a team")]
    BotCannotFound,
    #[error("cannot read {}: {cause}", path.display())]
    Defaults { path: PathBuf, cause: String },
    #[error("the service {name}: {cause}")]
    Service { name: Name, cause: String },
    #[error("this device is not, or is no longer, a member of the team")]
    NotAMember,
    #[error("only an admin {0}")]
    NotAnAdmin(&'static str),
    #[error("there is a member called {0} already")]
    MemberExists(Name),
    #[error("{0} runs the first release, and could not witness a join")]
    OldGateway(Name),
    #[error("there is a {0} called {1} already")]
    Exists(&'static str, Name),
    #[error("there is no {kind} called {name}{}", nearest.iter().map(|it| format!("; the nearest is {it}")).join(""))]
    NotFound { kind: &'static str, name: String, nearest: Option<String> },
    #[error("the change is void: a concurrent record took away its authority")]
    Void,
    #[error("{0} cannot be done offline")]
    Offline(&'static str),

    // Recovery.
    #[error("these recovery keys are of different teams")]
    KeysOfOtherTeams,
    #[error(
        "the threshold is {0}, so it takes the current recovery keys of as many admins, or the key in the team's safe"
    )]
    TooFewKeys(usize),
    #[error("one of these recovery keys has been retired")]
    RetiredKey,
    #[error("contesting a team's records needs a copy of them all")]
    NothingToContest,
    #[error("there is a member called {0}")]
    RecoveryNameTaken(Name),
    #[error("{0} cannot be kept as an admin, because they are not one, or are also to be removed")]
    CannotKeep(Name),
    #[error("{} is void on either side, so choosing it has changed nothing", .0.short())]
    VoidOnBothSides(umbra_ledger::Hash),

    // Profiles and secrets.
    #[error("there is a profile called {0} already")]
    ProfileExists(Name),
    #[error("profile {0} has conflicts")]
    Conflicts(Name),
    #[error("the profile name {0} is reserved for the rules that one CVM is allowed for a time")]
    ReservedName(Name),
    #[error("{member} may not attach profile {profile}")]
    ProfileNotOpen { member: Name, profile: Name },
    #[error("{0}, so they cannot be attached together")]
    Clash(String),
    #[error("{0} has an egress boundary, so only a rule in that profile can allow anything")]
    Boundary(String),
    #[error("its CVM is terminated, so only a rule in a profile would be of use")]
    RequesterTerminated,
    #[error("{0}, and a block beats every allow")]
    Blocked(Box<Refusal>),
    #[error("{0}")]
    Guarded(Box<Refusal>),
    #[error("no rule can name its path")]
    NoRuleForPath,
    #[error("injection {0} would send its value to any host; name the host")]
    InjectionForAnyHost(Id),
    #[error("the file has inline values")]
    InlineSecret(#[source] Box<Error>),
    #[error("a sandbox uses its owner's credentials, so name one of your own")]
    NotOwnSandbox,
    #[error("the team has no gateway to seal a secret to")]
    NoGateway,
    #[error("no gateway runs in a place that you have accepted for your secrets")]
    NoAcceptedPlace,
    #[error("no secret is sealed to gateway {0}, because {1}")]
    Unattested(Name, umbra_attest::Rejection),

    // CVMs.
    #[error("you have no dev CVM")]
    NoDevCvm,
    #[error("an admin has terminated your dev CVM")]
    DevCvmTerminated(String),
    #[error("you have several dev CVMs ({})", .0.iter().join(", "))]
    SeveralDevCvms(Vec<Name>),
    #[error("the default CVM cannot be used")]
    DefaultCvm(#[source] Box<Error>),
    #[error("{0} is a gateway, and has no sandbox")]
    NoSandbox(Name),
    #[error("a gateway has no sandbox, and so takes no profile")]
    GatewayWithProfile,
    #[error("your quota of {0} dev CVMs is used up")]
    Quota(u32),
    #[error("the team trusts no image")]
    NoTrustedImage,
    #[error("the team does not trust the image {0}")]
    UntrustedImage(Name),
    #[error("a local CVM has only emulated quotes, which this TDX team never accepts")]
    LocalInTdxTeam,
    #[error("a machine at gcp is a trust domain, which runs only the CVMs of a TDX team")]
    GcpInEmulatedTeam,
    #[error("a launch at {0} cannot be made offline")]
    CloudOffline(&'static str),
    #[error("image {0} is not a dstack app")]
    NotADstackApp(Name),
    #[error("the provider {0} has no machines of its own")]
    NoMachines(&'static str),
    #[error("a disk can only grow")]
    DiskShrinks,
    #[error("a guest's disk can grow only if it was launched with a disk size")]
    DiskUnsized,
    #[error("{0} cannot take its disk between a process and a guest")]
    DiskCannotMove(Name),
    #[error("the host {host} has deleted the disk of {cvm}")]
    DiskDeleted { host: Name, cvm: Name },
    #[error("this device finds no machine of {cvm} at {provider}")]
    NoMachine { cvm: Name, provider: Name },
    #[error("this device does not hold its disk key")]
    NotAKeyHolder,
    #[error("cannot start {cvm} (its log is {})", log.display())]
    StartLocal { cvm: Name, log: PathBuf, source: Box<Error> },
    #[error("cannot start {cvm} on {host}")]
    StartOnHost { cvm: Name, host: Name, source: Box<Error> },
    #[error("cannot start {cvm}, whose machine may be billing")]
    StartMachine { cvm: String, source: Box<Error> },
    #[error("it is signed for, and it starts when the host is back")]
    HostDown(#[source] MeshError),
    #[error("its node has not come up, probably because {0}")]
    NeverCameUp(String),
    #[error("another `provider test {0}` is running")]
    TestRunning(&'static str),
    #[error("{0}")]
    TestFailed(String),
    #[error(
        "the test's machines at {0} are not all deleted, and may bill until `umbra provider prune` succeeds"
    )]
    TestLeft(&'static str, #[source] Box<Error>),
    #[error("another node answers at its address")]
    WrongNode,
    #[error("{0}")]
    Fault(String),
    #[error("it is not ready after {} s", .0.as_secs())]
    NotReady(Duration),
    #[error("the machine of {cvm} may still be billing")]
    MachineLeft { cvm: Name, source: Box<Error> },
    #[error("a machine belongs to no CVM in this replica, which may be behind")]
    ReplicaMayBeBehind,
    #[error("{}", .0.iter().join(", "))]
    Prune(Vec<FleetError>),
    #[error("another command is using {0}")]
    InUse(Name),

    // Sandboxes.
    #[error("{0} is not running")]
    NotRunning(String),
    #[error("{0} has been stopped")]
    Stopped(Name),
    #[error("cannot enter {0}")]
    Enter(Name, #[source] MeshError),
    #[error("the session is closed")]
    SessionClosed(#[source] MeshError),
    #[error("the session in {0} was closed from its end")]
    HungUp(Name),
    #[error("the node of {0} does not answer: it is paused, overloaded or cut off")]
    Silent(Name),
    #[error("the program ssh is missing")]
    NoSsh,
    #[error("{0}")]
    Ssh(String),
    #[error("the sandbox of {0} is broken: {1}")]
    Broken(String, String),
    #[error("{0} is another member's, and only its owner may do that")]
    NotOwner(String),

    // Tasks.
    #[error("{0} cannot be a task's name: use up to 50 characters that git allows in a branch")]
    TaskName(Name),
    #[error("cannot read {}: it is damaged, or from a newer umbra", .0.display())]
    TaskRecord(PathBuf),
    #[error("task {0} is stopped")]
    TaskStopped(Name),
    #[error("the CVM of task {0} is gone")]
    TaskCvmGone(Name),

    // Images, attestation and logs.
    #[error("the roll waits: {0}")]
    Roll(#[from] Blocker),
    #[error("the machine is refused: {0}")]
    ProbeRefused(umbra_attest::Rejection),
    #[error("interrupted")]
    Interrupted,
    #[error("it is dated in the future")]
    FutureCollateral(Time),
    #[error("no node has enrolled yet")]
    NoPlatform,
    #[error("Intel has no collateral for an emulated team, and it names no PCCS")]
    NoPccs,
    #[error("no node answered, and the log is kept there")]
    NoLogSource,
    #[error("the audit log no longer has the records of that time")]
    PastRetention,
    #[error("the log that you may read has no push of a ref to {0}")]
    NotPushed(String),
    #[error("the receipt from {0} does not verify")]
    BadReceipt(String, #[source] Box<umbra_receipt::ReceiptError>),
    #[error("cannot read the log of {0}")]
    ReadLog(String, #[source] MeshError),

    #[error("cannot {0}")]
    Io(&'static str, #[source] std::io::Error),
    #[error(transparent)]
    Invalid(#[from] umbra_rules::Invalid),
    #[error(transparent)]
    Seal(#[from] umbra_ledger::SealError),
    #[error(transparent)]
    Collateral(#[from] umbra_attest::CollateralError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Mesh(#[from] MeshError),
    #[error(transparent)]
    Fleet(#[from] FleetError),
    #[error(transparent)]
    Image(#[from] umbra_images::ImageError),
    #[error(transparent)]
    Sandbox(#[from] umbra_sandbox::SandboxError),
    #[error(transparent)]
    Transfer(#[from] umbra_transfer::Error),
}

/// The classes of error that a caller may want to treat differently.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    /// The member is not authorized, or attestation refused a node.
    Refused,
    /// No node answered in time, or the work is waiting for somebody else.
    TimedOut,
    /// The request makes no sense with these settings.
    Usage,
    /// Anything else.
    Failed,
}

impl Error {
    /// The error for a `name` that is not among the `known` ones.
    pub fn not_found(
        kind: &'static str,
        name: &str,
        known: impl IntoIterator<Item: ToString>,
    ) -> Self {
        let known = BTreeSet::from_iter(known.into_iter().map(|it| it.to_string()));
        let nearest = umbra_rules::nearest(name, known.iter().map(String::as_str)).map(Into::into);
        Self::NotFound { kind, name: name.into(), nearest }
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::NotAMember
            | Self::NotAnAdmin(_)
            | Self::TooFewKeys(_)
            | Self::RetiredKey
            | Self::ProfileNotOpen { .. }
            | Self::NoAcceptedPlace
            | Self::Unattested(..)
            | Self::Quota(_)
            | Self::NoTrustedImage
            | Self::UntrustedImage(_)
            | Self::NotAKeyHolder
            | Self::NotOwner(_)
            | Self::ProbeRefused(_)
            | Self::Fleet(FleetError::Untrusted(_))
            | Self::Store(StoreError::Ledger(LedgerError::Denied(
                Denied::NotAMember
                | Denied::NotAnAdmin
                | Denied::Auditor
                | Denied::NotTheOwner
                | Denied::Ticket
                | Denied::Login
                | Denied::LoginCannotInvite
                | Denied::RecoveryKeys,
            ))) => ErrorKind::Refused,
            Self::NotReady(_)
            | Self::NeverCameUp(_)
            | Self::ReplicaMayBeBehind
            | Self::Roll(_)
            | Self::NoLogSource => ErrorKind::TimedOut,
            Self::Offline(_) => ErrorKind::Usage,
            Self::InlineSecret(source)
            | Self::StartLocal { source, .. }
            | Self::StartOnHost { source, .. }
            | Self::StartMachine { source, .. }
            | Self::MachineLeft { source, .. } => source.kind(),
            Self::Mesh(error)
            | Self::Fleet(FleetError::Mesh(error))
            | Self::HostDown(error)
            | Self::Enter(_, error)
            | Self::SessionClosed(error)
            | Self::ReadLog(_, error) => match error {
                MeshError::Unreachable(_) => ErrorKind::TimedOut,
                _ if error.is_refusal() => ErrorKind::Refused,
                _ => ErrorKind::Failed,
            },
            _ => ErrorKind::Failed,
        }
    }
}

impl From<umbra_ledger::RecordError> for Error {
    fn from(error: umbra_ledger::RecordError) -> Self {
        Self::Store(LedgerError::from(error).into())
    }
}
