//! Printing the client's events: notes, warnings and progress bars.

use std::collections::BTreeSet;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use umbra_client::{Event, Progress};
use umbra_store::Clock;

use crate::advice::explain;
use crate::output::{age, clock, counted, list, note, sanitize, some_of, warn};
use crate::summary;

const BUILD_BAR: &str = "{spinner} [{bar:30}] {elapsed:>3} {wide_msg}";
const TRANSFER_BAR: &str = "[{bar:30}] {bytes}/{total_bytes} {bytes_per_sec} {eta}";

#[derive(Default)]
pub(crate) struct Printer {
    bar: Mutex<Option<ProgressBar>>,
}

impl Printer {
    /// The bar that is being shown, or else a new one.
    fn bar(&self, template: &str) -> ProgressBar {
        let new = || {
            let style = ProgressStyle::with_template(template).expect("the templates are valid");
            let bar = ProgressBar::new(0).with_style(style.progress_chars("=> "));
            bar.enable_steady_tick(Duration::from_millis(100));
            bar
        };
        self.bar.lock().get_or_insert_with(new).clone()
    }
}

impl Progress for Printer {
    fn report(&self, event: Event<'_>) {
        match event {
            Event::Founded(file) => note(format_args!(
                "The recovery key is in {}\nIt makes a new device the team's admin if this one is lost, so keep it elsewhere. Once there is a second admin, it is deleted from here.",
                file.display()
            )),
            Event::Damaged(error) => warn(error),
            Event::Refilled => warn("this device's replica has been refilled"),
            Event::WorkingOffline { error, last_synced, has_cvms } => {
                if error.is_refusal() {
                    warn(
                        "this replica may be behind; while no node is admitted, `umbra sync --export` and `--import` carry records between devices",
                    );
                }
                match last_synced.map(|time| age(time, Clock::system().now())) {
                    Some(age) => {
                        warn(format_args!("{error}; working from the replica, last synced {age}"))
                    }
                    None if has_cvms => {
                        warn("no node has answered yet; working from this device's replica")
                    }
                    // A team that is being set up has no node yet, and that is no cause for a warning.
                    None => {}
                }
            }
            Event::UpkeepFailed(error) => warn(format_args!(
                "cannot ratify a removal, revoke an expired invite or sign a checkpoint: {}",
                explain(&error)
            )),
            Event::Unconfirmed { name: Some(name), error } => {
                warn(format_args!("{name} has not confirmed the change: {error}"))
            }
            Event::Unconfirmed { name: None, error } => {
                warn(format_args!("the node did not confirm the change: {error}"))
            }

            Event::BuildingSandboxImage => {
                note("Building the sandbox image. This is done once, and takes a minute or two.")
            }
            Event::Building(progress) => {
                let bar = self.bar(BUILD_BAR);
                if bar.is_hidden() && bar.message() != progress.stage {
                    note(format_args!("  {}", progress.stage));
                }
                bar.set_length(progress.total.max(1));
                bar.set_position(progress.done);
                bar.set_message(progress.stage.clone());
            }
            Event::TransferGrew(bytes) => self.bar(TRANSFER_BAR).inc_length(bytes),
            Event::Transferred(bytes) => self.bar(TRANSFER_BAR).inc(bytes),
            Event::Finished => drop(self.bar.lock().take().inspect(ProgressBar::finish_and_clear)),

            Event::LimitUnenforced(flag) => warn(format_args!(
                "{flag} is not enforced here: it needs root, or a cgroup that systemd delegates to this user"
            )),
            Event::LaunchProposed(name) => {
                note(format_args!("Once it is approved, start it with `umbra cvm start {name}`."))
            }
            Event::StartingMachine(cvm) => {
                note(format_args!("Starting the machine of {} at {}.", cvm.name, cvm.provider))
            }
            Event::Prerequisite(text) => {
                note(format_args!("{text}\nThe start waits for that, for ten minutes."))
            }
            Event::HostMayBeBuilding => note(
                "The host may be building the sandbox image. That is done once, and takes a minute or two.",
            ),
            Event::NoGateway(cvm) => {
                warn(format_args!("{} has no gateway, so its sandbox is closed", cvm.name))
            }
            Event::NoMachineToStart(cvm) => warn(format_args!(
                "this device does not have its machine at {}; run this on one that does",
                cvm.provider
            )),
            Event::NoMachineToStop(cvm) => warn(format_args!(
                "this device finds no machine of {} at {}; if another has one, run `umbra provider prune` there",
                cvm.name, cvm.provider
            )),
            Event::HostUnreachable(error) => {
                warn(format_args!("{error}; a node tells it when it is back"))
            }
            Event::RestartNeeded => {
                note("Its node is refused until it has been started with the new image.")
            }
            Event::SandboxImageKept => warn(
                "the sandbox keeps its image, because it has installed packages that would break a newer \
                 release of the system. For the new image, launch another CVM and bring your files with `umbra cp`",
            ),
            Event::StillLocked { cvm, error } => {
                warn(format_args!("{} is locked: {}", cvm.name, explain(error)))
            }

            Event::SettingsWithheld(names) => note(sanitize(&format!(
                "Of your agent's settings, these stayed here, since they may hold a key: {}.",
                some_of(names, 20)
            ))),
            Event::SettingsUnsent(why) => {
                warn(format_args!("the agent starts without your own settings: {why}"))
            }
            Event::UsingRescue(cvm) => warn(format_args!(
                "the sandbox of {0} is broken, so its files were read with the image's own tools; `umbra ssh --rescue --cvm {0}` lets you in",
                cvm.name
            )),
            Event::TasksUnknown { cvm, error } => warn(format_args!(
                "the state of the tasks in {} is the last one known: {error}",
                cvm.name
            )),

            Event::SecretSealed { team, gateways } => {
                let places =
                    BTreeSet::from_iter(gateways.iter().filter_map(|it| summary::place(team, it)));
                if !places.is_empty() {
                    note(format_args!(
                        "Attestation is emulated: whoever controls a gateway's machine can read this secret. It goes to those {}.",
                        list(places)
                    ));
                }
            }
            Event::InlineSecretSealed(id) => note(format_args!(
                "The value of {id} is sealed as a shared secret. Take it out of the file."
            )),
            Event::ProfileUpdated { profile, template, proposal: Some(id) } => note(format_args!(
                "Profile {profile} is behind the {template} template until an admin runs `umbra proposal approve {}`.",
                id.short()
            )),
            Event::ProfileUpdated { profile, template, proposal: None } => note(format_args!(
                "Profile {profile} is now up to date with the {template} template."
            )),

            Event::LogUnavailable { name, error } => warn(format_args!(
                "{name} is unreachable, so what only it has logged is left out: {error}"
            )),
            Event::FollowInterrupted { name, error } => {
                warn(format_args!("{name} is unreachable: {error}"))
            }
            Event::FollowEnded { name, reason } => {
                warn(format_args!("{name} is no longer followed: {reason}"))
            }
            Event::HistoryUnavailable { before } => warn(format_args!(
                "no gateway answered, so what had ended or been replaced by {} is left out",
                clock(before)
            )),
            Event::LogTruncated { count, since } => warn(format_args!(
                "this goes by the newest {count} requests alone, which began at {}",
                clock(since)
            )),

            Event::Rolled(step) => note(format_args!("done: {step}")),
            Event::DrainTimedOut { gateway, open } => warn(format_args!(
                "{} still carries {}, which now end",
                gateway.name,
                counted(open, "connection")
            )),
        }
    }
}
