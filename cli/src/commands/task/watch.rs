//! Notifying the desktop when a task waits or ends. A process in the background does that for as long as
//! any task is working.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};
use umbra_client::task::{State, Task};
use umbra_client::{Client, node};
use umbra_store::files;

use crate::context::Context;
use crate::{background, notify};

const INTERVAL: Duration = Duration::from_millis(500);
/// How long the process stays when no task is working. A task that has just been started takes a moment to
/// be seen.
const LINGER: Duration = Duration::from_secs(10);

/// Starts the process, if this machine has a desktop to notify.
pub(crate) fn in_background(client: &Client) {
    if notify::has_desktop() {
        background::spawn(client, &["task", "watch"]);
    }
}

pub(super) async fn run(context: &Context) -> Result<()> {
    background::leave_terminal();
    let client = &context.open().await?;
    // Another process may be watching, and may be just about to end.
    let lock = files::open(&client.folder().join("tasks/.watch"))?;
    let started = Instant::now();
    while lock.try_lock().is_err() {
        if started.elapsed() > LINGER / 2 {
            return Ok(());
        }
        sleep(INTERVAL).await;
    }
    let own = || {
        let ids = client.own_cvm_ids().unwrap_or_default();
        client.team().live_cvms().filter(|cvm| ids.contains(&cvm.id)).cloned().collect()
    };
    tokio::select! {
        never = node::watch_all(client, own, |_, _| {}) => match never {},
        () = announce(client) => Ok(()),
    }
}

async fn announce(client: &Client) {
    let mut last_active = Instant::now();
    while last_active.elapsed() < LINGER {
        for task in Task::all(client) {
            let status = task.status(client);
            if status.state == State::Working || status.is_attached {
                last_active = Instant::now();
            }
            let what = match task.take_unannounced(client) {
                Some(State::Waiting) => "is waiting for you",
                Some(State::Done) => "is done",
                Some(_) => "has failed",
                None => continue,
            };
            notify::desktop(
                &format!("Task {} {what}", task.name),
                &task.checkout.local().to_string_lossy(),
            );
        }
        sleep(INTERVAL).await;
    }
}
