//! Secrets that lapse, and renewing them with a command while this device has a task or a session.
//!
//! The command is stored on the device and never in the ledger, so no record can make a device run one.

use std::fs::File;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use umbra_client::{Client, sandbox, secret};
use umbra_ledger::act::Binding;
use umbra_ledger::{Secret, Time};
use umbra_rules::{SecretValue, decode_text};
use umbra_store::files;
use zeroize::Zeroizing;

use crate::commands::policy::connect::chatgpt;
use crate::context::Context;
use crate::{background, input, output};

const MIN_INTERVAL: Duration = Duration::from_secs(10);
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);
/// How soon a failed command is run again, and how often the background process looks for sessions.
const CHECK: Time = 30_000;
const WARNING: Time = 7 * 86_400_000;

/// The flags by which a secret comes from a command.
#[derive(Debug, Clone, Default, clap::Args)]
pub(crate) struct RenewalArgs {
    /// Take the value from this shell command, which runs in your home folder
    #[arg(long, value_name = "COMMAND", requires = "every")]
    pub(crate) command: Option<String>,
    /// Run it again this often, while this device has a task or a session
    #[arg(long, value_name = "DURATION", requires = "command", value_parser = interval)]
    pub(crate) every: Option<Duration>,
}

pub(crate) fn interval(text: &str) -> Result<Duration, String> {
    let every = input::duration(text)?;
    (every >= MIN_INTERVAL).then_some(every).ok_or_else(|| "give at least 10s".into())
}

/// What this device knows of a secret that it has set.
#[derive(Serialize, Deserialize)]
struct Note {
    version: u32,
    /// A secret that has since been set with other limits is not renewed.
    binding: Binding,
    /// When the value was set.
    time: Time,
    /// When it ends, if it says so.
    expires: Option<Time>,
    /// The command, and its interval.
    renewal: Option<(String, Time)>,
    /// When the command last failed, and how.
    failure: Option<(Time, String)>,
}

/// When a secret lapses, for `secret list` and `doctor`.
pub(crate) struct Lapse {
    pub(crate) time: Time,
    pub(crate) text: String,
    pub(crate) needs_attention: bool,
}

impl RenewalArgs {
    /// The command's output, or else standard input.
    pub(crate) async fn read(&self, prompt: &str) -> Result<Zeroizing<String>> {
        match &self.command {
            Some(command) => run(command, Stdio::inherit()).await,
            None => super::read(prompt),
        }
    }

    /// Records how the secret that has just been set to `value` is renewed, and when it ends. A JWT says that itself.
    pub(crate) fn remember(
        &self,
        client: &Client,
        binding: Binding,
        value: &SecretValue,
        expires: Option<Time>,
    ) -> Result<()> {
        let renewal = self.command.clone().zip(self.every.map(|it| it.as_millis() as Time));
        let expires = expires.or_else(|| chatgpt::expiry(value.expose()));
        let note =
            Note { version: 1, binding, time: client.now(), expires, renewal, failure: None };
        if note.renewal.is_none() && expires.is_none() {
            return Ok(files::remove(&note.path(client))?);
        }
        note.save(client)?;
        if note.renewal.is_some() {
            start_in_background(client);
        }
        Ok(())
    }
}

async fn run(command: &str, errors: Stdio) -> Result<Zeroizing<String>> {
    let mut shell = tokio::process::Command::new("sh");
    shell.args(["-c", command]).current_dir(std::env::home_dir().unwrap_or("/".into()));
    shell.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(errors).kill_on_drop(true);
    let finish = async {
        let mut child = shell.spawn()?;
        let mut bytes = Zeroizing::new(Vec::new());
        let output = child.stdout.take().context("it has no output")?;
        output.take(super::MAX_INPUT as u64).read_to_end(&mut bytes).await?;
        let status = child.wait().await?;
        ensure!(status.success(), "it ended with {status}");
        Ok(Zeroizing::new(Zeroizing::new(decode_text(&bytes)?).trim().to_owned()))
    };
    let finished = tokio::time::timeout(COMMAND_TIMEOUT, finish).await;
    finished.context("it did not end within 60 s").flatten().context("the secret's command failed")
}

fn folder(client: &Client) -> PathBuf {
    client.folder().join("renewals")
}

impl Note {
    /// The notes of the secrets that are still as this device has set them.
    fn all(client: &Client) -> Vec<(Self, Secret)> {
        let entries = std::fs::read_dir(folder(client)).into_iter().flatten().flatten();
        let notes =
            entries.filter_map(|it| serde_json::from_slice(&std::fs::read(it.path()).ok()?).ok());
        let with_secret = |note: Self| {
            let team = client.team();
            let mut own = secret::own_secrets(&team, client.member().ok()?.id);
            let secret = own.find(|it| it.binding == note.binding && it.time <= note.time)?;
            Some((note, secret.clone()))
        };
        notes.filter_map(with_secret).collect()
    }

    fn path(&self, client: &Client) -> PathBuf {
        let profile = self.binding.profile.map_or("own".into(), |id| id.short());
        folder(client).join(format!("{profile}-{}.json", self.binding.name))
    }

    fn save(&self, client: &Client) -> Result<()> {
        files::create_folder(&folder(client))?;
        Ok(files::write(&self.path(client), &serde_json::to_vec(self)?)?)
    }

    /// When its command is to run next.
    fn due(&self) -> Option<Time> {
        let (_, every) = self.renewal.as_ref()?;
        Some(self.failure.as_ref().map_or(self.time + every, |(time, _)| time + CHECK.min(*every)))
    }

    /// Runs its command and seals the value, unless the secret has been set or removed meanwhile.
    async fn renew(mut self, client: &Client) -> Result<()> {
        let Some((command, _)) = &self.renewal else { return Ok(()) };
        let printed = run(command, Stdio::null()).await;
        let client = &Client::connect(client.config()).await?;
        let is_same =
            |(note, _): &(Self, Secret)| note.binding == self.binding && note.time == self.time;
        let Some((_, secret)) = Self::all(client).into_iter().find(is_same) else { return Ok(()) };
        let seal = async {
            let value = SecretValue::new(printed?.to_string())?;
            secret::renew(client, &secret, &value).await?;
            anyhow::Ok(chatgpt::expiry(value.expose()))
        };
        match seal.await {
            Ok(expires) => self = Self { time: client.now(), expires, failure: None, ..self },
            Err(why) => self.failure = Some((client.now(), format!("{why:#}"))),
        }
        self.save(client)?;
        secret::deliver(client).await;
        Ok(())
    }

    fn lapse(&self, now: Time) -> Option<Lapse> {
        let time = self.expires.or(self.renewal.as_ref().map(|(_, every)| self.time + every))?;
        let when = output::timestamp(time).strftime("%F %R UTC");
        let verb = if time <= now { "lapsed" } else { "lapses" };
        let (text, needs_attention) = match (&self.renewal, &self.failure) {
            (_, Some((_, why))) => (format!("{verb} {when}; {why}"), true),
            (Some(_), _) if time <= now => {
                (format!("{verb} {when}; the next session renews it"), false)
            }
            (Some(_), _) => (format!("{verb} {when}, and is renewed while in use"), false),
            (None, _) => (format!("{verb} {when}"), time < now + WARNING),
        };
        Some(Lapse { time, text, needs_attention })
    }
}

/// Each secret of which this device knows that it lapses.
pub(crate) fn lapses(client: &Client) -> Vec<(Secret, Lapse)> {
    let notes = Note::all(client).into_iter();
    let mut all = Vec::from_iter(
        notes.filter_map(|(note, secret)| Some((secret, note.lapse(client.now())?))),
    );
    if let Some((secret, time)) = chatgpt::lapse(client) {
        let when = output::timestamp(time).strftime("%F %R UTC");
        let text = format!("lapses {when}, unless `umbra codex` renews it");
        all.retain(|(other, _)| other.record != secret.record);
        all.push((secret, Lapse { time, text, needs_attention: false }));
    }
    all
}

/// Renews what is due, and returns when the next is. A failure is noted for `doctor`.
async fn renew_due(client: &Client) -> Result<Option<Time>> {
    let _lock = tokio::task::block_in_place(|| files::lock(&folder(client).join(".renewing")))?;
    for (note, _) in Note::all(client) {
        if note.due().is_some_and(|due| due <= client.now()) {
            note.renew(client).await?;
        }
    }
    Ok(Note::all(client).iter().filter_map(|(note, _)| note.due()).min())
}

/// For a connection to a sandbox: renews what is due now, and has that go on while the result is held.
pub(crate) async fn keep_fresh(client: &Client) -> Result<Option<File>> {
    if !Note::all(client).iter().any(|(note, _)| note.renewal.is_some()) {
        return Ok(None);
    }
    let connections = files::open(&folder(client).join(".connections"))?;
    tokio::task::block_in_place(|| connections.lock_shared())?;
    renew_due(client).await?;
    start_in_background(client);
    Ok(Some(connections))
}

fn start_in_background(client: &Client) {
    if files::open(&folder(client).join(".process")).is_ok_and(|lock| lock.try_lock().is_ok()) {
        background::spawn(client, &["secret", "renew"]);
    }
}

/// The background process. It ends once no sandbox is in use.
pub(super) async fn run_in_background(context: &Context, client: &Client) -> Result<()> {
    background::leave_terminal();
    let folder = folder(client);
    let process = files::open(&folder.join(".process"))?;
    if process.try_lock().is_err() {
        return Ok(());
    }
    loop {
        let client = &context.open().await?;
        let connections = files::open(&folder.join(".connections"))?;
        if connections.try_lock().is_ok() && !has_sessions(client).await? {
            // The next connection must find this lock free.
            drop(process);
            return Ok(());
        }
        drop(connections);
        let Some(due) = renew_due(client).await? else { return Ok(()) };
        // A timer stands still while a laptop sleeps, so it is kept short.
        tokio::time::sleep(Duration::from_millis(due.saturating_sub(client.now()).min(CHECK)))
            .await;
    }
}

/// A task is a session too. A sandbox that cannot be asked, as while the laptop is offline, may have one.
async fn has_sessions(client: &Client) -> Result<bool> {
    for cvm in client.own_cvms()? {
        if sandbox::try_running_sessions(client, &cvm).await.is_none_or(|it| !it.is_empty()) {
            return Ok(true);
        }
    }
    Ok(false)
}
