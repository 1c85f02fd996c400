//! Creating a task: finding it a sandbox, and copying its checkout there.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use umbra_images::CvmImage;
use umbra_ledger::Cvm;
use umbra_ledger::act::{CvmRole, Size};
use umbra_rules::Name;
use umbra_store::files;
use umbra_transfer::{Baseline, Earlier, Include, Sent, TaskCheckout};

use super::{PREFIX, SCRIPT, Task, folder, lock};
use crate::cvm::snapshot::{self, Action, Source};
use crate::cvm::{self, Location, Spec};
use crate::sandbox::Sandbox;
use crate::{Client, Error, Result};

const MAX_NAME: usize = 50;
/// This file says that a task's CVM or folder may exist though its record does not.
const UNFINISHED: &str = "unfinished";
/// A *seed* is a checkout as it was first sent to another machine, before any command ran on it. Later
/// tasks there start from it, so that only differences travel. This names the file with its baseline,
/// and the snapshot or the folder that holds it.
pub(super) const SEED: &str = "seed";

/// Where a task runs.
#[derive(Debug, Clone)]
pub enum Place {
    /// In a new CVM of its own.
    Own {
        /// Where that runs.
        location: Location,
        /// Its limits.
        size: Size,
        /// Its profiles.
        profiles: Vec<Name>,
    },
    /// In a folder of this CVM's sandbox.
    Shared(Box<Cvm>),
}

impl Place {
    /// The CVM called `name`. Without one, a new CVM like the member's dev CVM, or that CVM itself if a new
    /// one would be a virtual machine.
    pub fn find(client: &Client, name: Option<&str>) -> Result<Self> {
        if let Some(name) = name {
            return Ok(Self::Shared(snapshot::own_cvm(client, name)?.into()));
        }
        let team = client.team();
        let me = client.member()?.id;
        let dev =
            client.dev_cvm(None).or_else(|error| client.dev_cvm(Some("dev")).map_err(|_| error));
        let dev = dev.and_then(|dev| if dev.owner == me { Ok(dev) } else { Err(Error::NoDevCvm) });
        let location = match dev.as_ref().map(|dev| Location::of(&team, dev)) {
            Ok(Location::Manual) | Err(_) => Location::host_or_default(&team, None)?,
            Ok(location) => location,
        };
        let image = dev
            .as_ref()
            .map(|dev| dev.image.clone())
            .or_else(|_| cvm::default_image(&team, &location))?;
        let is_elsewhere =
            dev.as_ref().is_ok_and(|dev| Location::of(&team, dev) == Location::Manual);
        let is_emulated = team.attestation == umbra_ledger::act::Attestation::Emulated;
        if CvmImage::is_id(&image) || location.is_managed() || is_elsewhere || !is_emulated {
            return Ok(Self::Shared(dev?.into()));
        }
        let mut profiles = client.defaults()?.profiles;
        if profiles.is_empty() {
            profiles.extend(dev.iter().flat_map(|dev| cvm::profiles_of(&team, dev)));
        }
        Ok(Self::Own { location, size: dev.map(|dev| dev.size).unwrap_or_default(), profiles })
    }
}

/// What to create.
pub struct Plan {
    /// The task's name.
    pub name: Name,
    /// The top of the checkout, as an absolute path without links.
    pub checkout: PathBuf,
    /// The folder in the checkout in which its command starts.
    pub subfolder: PathBuf,
    /// The files to send although git ignores them or they hold a key.
    pub include: Include,
    /// Where it runs.
    pub place: Place,
}

/// A name for a new task in `checkout`: the folder's, with a number if `is_taken` says that its branch exists.
pub fn free_name(
    client: &Client,
    checkout: &Path,
    is_taken: impl Fn(&str) -> bool,
) -> Result<Name> {
    let folder = checkout.file_name().unwrap_or_default().to_string_lossy();
    let words =
        folder.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|it| !it.is_empty());
    let stem = Vec::from_iter(words).join("-");
    let stem =
        Some(stem.trim_start_matches(['_', '-'])).filter(|it| !it.is_empty()).unwrap_or("work");
    for number in 1.. {
        let suffix = if number == 1 { String::new() } else { format!("-{number}") };
        let name: Name = format!("{stem:.40}{suffix}").parse()?;
        let has_cvm = client.cvm(&format!("{PREFIX}{name}")).is_ok();
        if Task::load(client, &name)?.is_none() && !has_cvm && !is_taken(&branch(client, &name)?) {
            return Ok(name);
        }
    }
    unreachable!("the numbers never end")
}

fn branch(client: &Client, name: &Name) -> Result<String> {
    let text = name.as_str();
    if text.len() > MAX_NAME
        || text.contains("..")
        || text.ends_with('.')
        || text.ends_with(".lock")
    {
        return Err(Error::TaskName(name.clone()));
    }
    Ok(format!("umbra/{}/{name}", client.member()?.name))
}

/// Creates a task, and does not start a command yet. If this fails, nothing of the task is left.
pub async fn create(client: &Client, plan: Plan) -> Result<(Task, Sent)> {
    let Plan { name, checkout, subfolder, include, place } = plan;
    let chosen = client.defaults()?.checkout(&checkout).snapshot.clone();
    let seed = find_seed(client, &checkout, &place);
    let source = match (&place, &seed) {
        (Place::Shared(_), _) => None,
        (_, Some((cvm, ..))) if chosen.is_none() => {
            Some(Source { cvm: cvm.id.short(), snapshot: Some(SEED.parse()?) })
        }
        _ => chosen.clone(),
    };
    let is_from_snapshot = source.is_some() && chosen.is_some();
    let seed = seed.filter(|_| !is_from_snapshot);
    let draft = Draft::open(client, &name, place, source.as_ref(), checkout.file_name()).await?;
    let sandbox = &draft.sandbox;
    let fill = async {
        let scanner = sandbox.scanner();
        let is_remote = Location::of(&client.team(), &sandbox.cvm()) != Location::Local;
        let wants_seed = is_remote && seed.is_none() && !is_from_snapshot;
        let remote = draft.remote.clone();
        let has_own_cvm = draft.has_own_cvm;
        let send = move |transfer: &umbra_transfer::Transfer<'_>| {
            let seed_folder = seed.as_ref().map(|(_, task, _)| seed_folder(task));
            let earlier = match &seed {
                Some((.., sent)) => {
                    Earlier::Seed { sent, folder: seed_folder.as_deref().filter(|_| !has_own_cvm) }
                }
                None if is_from_snapshot => Earlier::Snapshot,
                None => Earlier::Unknown,
            };
            transfer.send_folder(&checkout.join("."), &remote, &scanner, earlier)
        };
        if is_from_snapshot {
            sandbox.run(&["rm", "-rf", ".umbra/tasks"]).await?;
        }
        let connection = sandbox.connect().await?;
        let sent = sandbox.transfer_over(connection.clone(), include, send).await?;
        if wants_seed && sent.baseline.can_seed() {
            // A seed only saves time, and may not fit on the disk.
            let _ = draft.keep_seed(&sent.baseline).await;
        }
        let remote = draft.remote.clone();
        let branch = draft.branch.clone();
        let name = name.clone();
        let begin = move |transfer: &umbra_transfer::Transfer<'_>| {
            Ok((transfer.begin_task(&sent.baseline, &remote, name.as_str(), &branch)?, sent))
        };
        let (checkout, sent) = sandbox.transfer_over(connection, Include::default(), begin).await?;
        Ok((draft.finish(checkout, subfolder.into(), Vec::new())?, sent))
    };
    let outcome = fill.await;
    draft.discard_after_failure(outcome).await
}

/// Creates a second task from the files of `original` as they are now. It has the same command, and is stopped.
pub async fn fork(client: &Client, original: &Task, name: &Name) -> Result<Task> {
    let from = original.cvm(client)?;
    let team = client.team();
    let place = match original.has_own_cvm {
        true => Place::Own {
            location: Location::of(&team, &from),
            size: from.size,
            profiles: cvm::profiles_of(&team, &from),
        },
        false => Place::Shared(from.clone().into()),
    };
    let source = Source { cvm: from.id.short(), snapshot: None };
    let draft =
        Draft::open(client, name, place, Some(&source), original.checkout.remote().file_name())
            .await?;
    let fill = async {
        let copy_to = (!draft.has_own_cvm).then(|| draft.remote.clone());
        let checkout = original.checkout.clone();
        let branch = draft.branch.clone();
        let name = name.clone();
        let fork = move |transfer: &umbra_transfer::Transfer<'_>| {
            transfer.fork_task(&checkout, copy_to.as_deref(), name.as_str(), &branch)
        };
        let checkout = draft.sandbox.transfer(Include::default(), fork).await?;
        let inherited = if draft.has_own_cvm { original.name.as_str() } else { "" };
        let arguments = [SCRIPT, "fork", draft.name.as_str(), inherited].map(Path::new);
        draft.sandbox.run(&[&arguments[..], &[&draft.remote]].concat()).await?;
        let task = draft.finish(checkout, original.subfolder.clone(), original.command.clone())?;
        let task = Task { has_devcontainer: original.has_devcontainer, ..task };
        task.save(client).map(|()| task)
    };
    let outcome = fill.await;
    draft.discard_after_failure(outcome).await
}

/// A running CVM at `place` that has a seed of `checkout`, the task that keeps the seed, and its baseline.
fn find_seed(client: &Client, checkout: &Path, place: &Place) -> Option<(Cvm, Name, Baseline)> {
    let team = client.team();
    let mut tasks = Task::all(client).into_iter().filter(|task| task.checkout.local() == checkout);
    tasks.find_map(|task| {
        let cvm = task.cvm(client).ok().filter(|cvm| cvm.should_be_reachable(client.now()))?;
        let is_there = match place {
            Place::Own { location, .. } => {
                task.has_own_cvm && Location::of(&team, &cvm) == *location
            }
            Place::Shared(shared) => !task.has_own_cvm && shared.id == cvm.id,
        };
        let baseline = is_there.then(|| Baseline::load(&folder(client, &task.name).join(SEED)))?;
        Some((cvm, task.name, baseline.ok()??))
    })
}

fn seed_folder(task: &Name) -> PathBuf {
    format!(".umbra/tasks/{task}/{SEED}").into()
}

/// A task that has a sandbox, and no record yet.
struct Draft {
    name: Name,
    branch: String,
    sandbox: Sandbox,
    has_own_cvm: bool,
    /// Where its checkout goes, in the sandbox's home.
    remote: PathBuf,
    _lock: std::fs::File,
}

impl Draft {
    /// Launches a CVM with the files of `source`, or reserves a folder in a shared one.
    async fn open(
        client: &Client,
        name: &Name,
        place: Place,
        source: Option<&Source>,
        folder_name: Option<&OsStr>,
    ) -> Result<Self> {
        let branch = branch(client, name)?;
        let lock = lock(client, name)?;
        if Task::load(client, name)?.is_some() {
            return Err(Error::Exists("task", name.clone()));
        }
        let folder = folder(client, name);
        let was_interrupted = folder.join(UNFINISHED).exists();
        let mark = || {
            files::remove(&folder)?;
            files::create_folder(&folder)?;
            files::write(&folder.join(UNFINISHED), b"")
        };
        let has_own_cvm = matches!(place, Place::Own { .. });
        let (cvm, remote) = match place {
            Place::Own { location, size, profiles } => {
                let cvm_name: Name = format!("{PREFIX}{name}").parse()?;
                match client.cvm(cvm_name.as_str()) {
                    Ok(left_over) if was_interrupted => cvm::discard(client, &left_over).await?,
                    Ok(_) => return Err(Error::Exists("CVM", cvm_name)),
                    Err(_) => {}
                }
                mark()?;
                let spec =
                    Spec { size, profiles, ..Spec::new(cvm_name.clone(), CvmRole::Dev, location) };
                let launched = match source {
                    Some(source) => snapshot::launch_from(client, spec, source).await,
                    None => cvm::launch(client, spec).await,
                };
                if let Err(error) = launched {
                    if let Ok(cvm) = client.cvm(cvm_name.as_str()) {
                        cvm::discard(client, &cvm).await?;
                    }
                    return Err(files::remove(&folder).map_or_else(Error::from, |()| error));
                }
                // A name that starts with a dot could be one of the home's own folders.
                let visible = folder_name.filter(|it| !it.as_encoded_bytes().starts_with(b"."));
                (client.cvm(cvm_name.as_str())?, PathBuf::from(visible.unwrap_or("work".as_ref())))
            }
            Place::Shared(cvm) => {
                cvm::ensure_running(client, &cvm).await?;
                let sandbox = Sandbox::new(client, (*cvm).clone());
                let remote = format!("tasks/{name}");
                if was_interrupted {
                    sandbox.run(&[SCRIPT, "remove", name.as_str(), &remote]).await?;
                }
                sandbox.run(&[SCRIPT, "reserve", name.as_str(), &remote]).await?;
                mark()?;
                (*cvm, remote.into())
            }
        };
        let sandbox = Sandbox::new(client, cvm);
        Ok(Self { name: name.clone(), branch, sandbox, has_own_cvm, remote, _lock: lock })
    }

    async fn keep_seed(&self, baseline: &Baseline) -> Result<()> {
        let client = self.sandbox.client();
        if self.has_own_cvm {
            snapshot::apply(client, &self.sandbox.cvm(), Action::Take(SEED.parse()?)).await?;
        } else {
            let copy = ["cp", "-aT", "--reflink=auto"].map(Path::new);
            self.sandbox
                .run(&[&copy[..], &[&self.remote, &seed_folder(&self.name)]].concat())
                .await?;
        }
        Ok(baseline.save(&folder(client, &self.name).join(SEED))?)
    }

    fn finish(
        &self,
        checkout: TaskCheckout,
        subfolder: OsString,
        command: Vec<OsString>,
    ) -> Result<Task> {
        let client = self.sandbox.client();
        let task = Task {
            name: self.name.clone(),
            branch: self.branch.clone(),
            has_own_cvm: self.has_own_cvm,
            command,
            started: client.now(),
            checkout,
            has_devcontainer: false,
            cvm: self.sandbox.cvm().id,
            subfolder,
            is_stopped: true,
        };
        task.save(client)?;
        files::remove(&folder(client, &self.name).join(UNFINISHED))?;
        Ok(task)
    }

    async fn discard_after_failure<T>(&self, outcome: Result<T>) -> Result<T> {
        if outcome.is_err() {
            // If this fails too, the next task of this name removes what is left.
            let _ = super::work::remove(
                &self.sandbox,
                &self.name,
                (!self.has_own_cvm).then_some(&self.remote),
            )
            .await;
        }
        outcome
    }
}
