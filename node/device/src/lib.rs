//! A device: its key, its replicas, what it has queued, and its connections to nodes.
//!
//! A home may be used by many commands at once. Its database is opened briefly under a file lock,
//! and never held across a wait on the network.

mod connect;
mod device;
mod home;
mod join;
mod recovery;
mod refill;
mod secrets;

pub use connect::Connection;
pub use device::Device;
pub use home::Home;
pub use recovery::{Recovery, recovery_key_text};
use umbra_rules::Name;

/// Why a device could not do something.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum DeviceError {
    #[error(
        "this home has no team yet; start one with `umbra up`, or enter one with `umbra join TICKET`"
    )]
    NoTeam,
    #[error("this home has no team called {0}; `umbra team list` shows those that it has")]
    NoSuchTeam(String),
    #[error(
        "this device's replica of team {} was damaged, and no node has refilled it yet. Run `umbra sync --peer \
         ADDRESS`, or `umbra sync --import FILE` with another device's export. Unsent changes are kept",
        .0.short()
    )]
    Emptied(umbra_ledger::TeamId),
    #[error("this home has a team called {0} already")]
    TeamExists(Name),
    #[error("this device is a member of team {0} already")]
    AlreadyJoined(Name),
    #[error("this is not {0}")]
    WrongTicket(&'static str),
    #[error("this device is not, or is no longer, a member of the team")]
    NotAMember,
    #[error(
        "the team has no gateway to seal a secret to; start one with `umbra up` or `umbra cvm launch --role gateway`"
    )]
    NoGateway,
    #[error(
        "this device does not keep its disk key; use a device that its owner had when it last ran, or \
         for a gateway an admin's"
    )]
    NotAKeeper,
    #[error(
        "no gateway runs in a place that you have accepted for your secrets. `umbra secret reseal` names and \
         accepts the places. If a gateway is on a host, that must be running and upgraded, to confirm it"
    )]
    NoAcceptedPlace,
    #[error("these recovery keys are of different teams")]
    KeysOfOtherTeams,
    #[error(
        "the threshold is {0}, so it takes the current recovery keys of as many admins, or the key in the \
         team's safe; any member's `umbra team show` says who has one"
    )]
    TooFewKeys(usize),
    #[error(
        "one of these recovery keys has been retired; if a thief has done that, see `umbra team recover --contest`"
    )]
    RetiredKey,
    #[error(
        "to contest a team's records it takes them all; give --import with a member's `umbra sync --export`"
    )]
    NothingToContest,
    #[error("no secret is sealed to gateway {0}, because {1}")]
    Unattested(Name, umbra_attest::Rejection),
    #[error(transparent)]
    Seal(#[from] umbra_ledger::SealError),
    #[error(transparent)]
    Mesh(#[from] umbra_mesh::MeshError),
    #[error(transparent)]
    Store(#[from] umbra_store::StoreError),
}
