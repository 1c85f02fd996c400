//! Error messages: the library says what happened, and this module adds what to do next.

use umbra_client::Error;
use umbra_client::image::Blocker;

use crate::output::clock;

/// An error and its causes on one line, each with its advice.
pub(crate) fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut message = String::new();
    for cause in std::iter::successors(Some(error), |error| error.source()) {
        let text = cause.to_string();
        // Many errors repeat their cause in their own message.
        if !message.contains(&text) {
            message += if message.is_empty() { "" } else { ": " };
            message += &text;
        }
        let boxed = || cause.downcast_ref::<Box<Error>>().map(AsRef::as_ref);
        message.extend(cause.downcast_ref().or_else(boxed).and_then(advice));
    }
    message
}

/// What to do about the broken sandbox of `cvm`.
pub(crate) fn way_into_broken(cvm: &str) -> String {
    format!(
        "`umbra ssh --rescue --cvm {cvm}` reaches its files, and `umbra cvm restore` brings back a snapshot"
    )
}

/// The text that follows the error's own message, with its punctuation.
fn advice(error: &Error) -> Option<String> {
    Some(match error {
        Error::NoTeam => "; start one with `umbra up`, or enter one with `umbra join TICKET`".into(),
        Error::NoSuchTeam(_) => "; `umbra team list` shows those that it has".into(),
        Error::Emptied(_) => ". Run `umbra sync --peer ADDRESS`, or `umbra sync --import FILE` with another device's export. Unsent changes are kept".into(),
        Error::Defaults { .. } => "; fix or delete it".into(),
        Error::MemberExists(_) => "; they can add a device with `umbra invite --device`".into(),
        Error::OldGateway(_) => "; upgrade it first".into(),
        Error::Exists(..) => "; give the new one another name".into(),
        Error::NotFound { kind: "snapshot", .. } => ". `umbra cvm snapshots CVM` shows them all".into(),
        Error::Broken(cvm, _) => format!("; {}", way_into_broken(cvm)),
        Error::TaskStopped(name) => format!("; `umbra task start {name}` starts it again"),
        Error::Transfer(umbra_transfer::Error::NoRepository) => "; `umbra cp` still gets its files, and `umbra cvm restore` a snapshot".into(),
        Error::NotFound { kind, .. } => format!(". `umbra {} list` shows them all", kind.to_lowercase()),
        Error::Offline(_) => "; leave out --offline".into(),
        Error::TooFewKeys(_) => "; any member's `umbra team show` says who has one".into(),
        Error::RetiredKey => "; if a thief has done that, see `umbra team recover --contest`".into(),
        Error::NothingToContest => "; give --import with a member's `umbra sync --export`".into(),
        Error::RecoveryNameTaken(name) => format!("; replace them with --remove {name}, or choose another --name"),
        Error::ProfileExists(name) => format!("; change it with `umbra profile configure {name} --policy-file FILE`"),
        Error::Conflicts(_) => "; settle them first, so that the copy allows no more than the original".into(),
        Error::ReservedName(_) => "; choose another name".into(),
        Error::ProfileNotOpen { member, profile } => format!("; an admin can allow it with `umbra profile members add {profile} {member}`"),
        Error::Blocked(_) => "; see `umbra profile remove-rule`".into(),
        Error::Guarded(_) => "; see `umbra profile edit`".into(),
        Error::NoRuleForPath => "; choose one with `umbra profile allow --path`".into(),
        Error::NoGateway => "; start one with `umbra up` or `umbra cvm launch --role gateway`".into(),
        Error::NoAcceptedPlace => ". `umbra secret reseal` names and accepts the places. If a gateway is on a host, the host must be running and upgraded, to confirm that".into(),
        Error::NoDevCvm => "; start one with `umbra cvm launch`".into(),
        Error::DevCvmTerminated(name) => format!("; `umbra cvm start {name}` brings it back"),
        Error::SeveralDevCvms(_) => "; choose one with --cvm, or with `umbra config set cvm NAME`".into(),
        Error::DefaultCvm(_) => " (choose another default with `umbra config set cvm NAME`)".into(),
        Error::Quota(_) => "; terminate one, or ask for `umbra quota set`".into(),
        Error::NoTrustedImage => "; an admin makes one with `umbra image build cvm` and `umbra image trust`".into(),
        Error::UntrustedImage(_) => "; `umbra image list` shows those that it does, and an admin adds one with `umbra image trust`".into(),
        Error::LocalInTdxTeam => "; give --provider or --on".into(),
        Error::NotADstackApp(_) => "; see docs/specs/clouds.md".into(),
        Error::DiskUnsized => " (--disk)".into(),
        Error::DiskCannotMove(_) => "; launch a new CVM with that image".into(),
        Error::NotAKeyHolder => "; use a device that its owner had when it last ran, or for a gateway an admin's device".into(),
        Error::StartMachine { cvm, .. } => format!(" (`umbra cvm start {cvm}` tries again, and `umbra cvm terminate {cvm}` deletes it)"),
        Error::MachineLeft { .. } => "; `umbra provider prune` tries again".into(),
        Error::ReplicaMayBeBehind => "; try again once a node answers".into(),
        Error::NotRunning(name) => format!("; start it with `umbra cvm start {name}` or `umbra up`"),
        Error::NoSsh => "; install it with `sudo apt-get install openssh-client`".into(),
        Error::FutureCollateral(time) => format!(", at {}; check this machine's clock", clock(*time)),
        Error::NoPlatform => "; name a model with --platform".into(),
        Error::NoLogSource => "; try `umbra up`".into(),
        Error::NotPushed(_) => "; a receipt is for the last commit of a push, whose id also fixes the commits before it. `umbra traffic-logs` shows each push".into(),
        Error::Roll(blocker) => format!("; {}. Then run this again", unblock(blocker)),
        _ => return None,
    })
}

fn unblock(blocker: &Blocker) -> String {
    match blocker {
        Blocker::Proposal(_, id) => {
            format!("it needs `umbra proposal approve {}` from other admins", id.short())
        }
        Blocker::Queued(_) => "start a node".into(),
        Blocker::SuccessorDown(_) => "start it".into(),
        Blocker::CannotLaunch { provider, successor, image, .. } => format!(
            "start its successor with `umbra cvm launch {successor} --role gateway --image {image} --provider {provider}`"
        ),
        Blocker::Consent(_) => "they do so with `umbra secret reseal`".into(),
        Blocker::Secrets { .. } => "see that it runs, or set them again".into(),
        Blocker::Drain(name, _) => format!("if it carries no traffic, run `umbra cvm stop {name}`"),
        Blocker::OthersCvms { image, .. } => {
            format!("they run `umbra cvm update NAME --image {image}`, or you terminate those CVMs")
        }
    }
}
