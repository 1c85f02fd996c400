//! `request watch`: printing requests as they come, and notifying the desktop.

use std::collections::{BTreeSet, HashSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::watch;
use umbra_client::Client;
use umbra_client::policy::inbox::{self, Waiting};
use umbra_client::policy::{AccessRequests, Policies};
use umbra_ledger::{CvmId, Time};

use super::entries::{self, Entry};
use crate::context::Context;
use crate::{notify, output};

/// The least time between two notifications, so that a sandbox cannot flood the desktop.
const NOTIFICATION_PAUSE: Duration = Duration::from_secs(1);

pub(super) async fn run(
    context: &Context,
    client: &Client,
    cvms: Option<BTreeSet<CvmId>>,
    since: Time,
) -> Result<()> {
    let (latest, mut waiting) = watch::channel(Waiting::default());
    let print = async {
        let mut shown = HashSet::new();
        let mut last_filed = None;
        let mut filed = Vec::new();
        let mut notified: Option<Instant> = None;
        loop {
            let mut now = waiting.borrow_and_update().clone();
            now.held.retain(|it| cvms.as_ref().is_none_or(|cvms| cvms.contains(&it.request.cvm)));
            if last_filed.as_ref() != Some(&now.last_filed) {
                match AccessRequests::filed(client, cvms.clone(), since).await {
                    Ok(open) => filed = open,
                    Err(error) if last_filed.is_none() => return Err(error.into()),
                    Err(error) => output::warn(error),
                }
                last_filed = Some(now.last_filed);
            }
            let mut policies = Policies::current(client);
            // A request that is filed again keeps its id, so its time tells it apart.
            let new_filed = filed.iter().rev().filter(|it| !shown.contains(&(it.id, it.time)));
            let new_held = now.held.iter().filter(|it| !shown.contains(&(it.id, it.request.time)));
            let new = new_filed.filter_map(|it| entries::filed(client, &mut policies, it));
            let new =
                Vec::from_iter(new.chain(new_held.filter_map(|it| entries::held(client, it))));
            shown = filed.iter().map(|it| (it.id, it.time)).collect();
            shown.extend(now.held.iter().map(|it| (it.id, it.request.time)));
            if let Some(newest) = new.last() {
                tokio::time::sleep(
                    notified.map_or(Duration::ZERO, |at| {
                        NOTIFICATION_PAUSE.saturating_sub(at.elapsed())
                    }),
                )
                .await;
                announce(newest, new.len());
                notified = Some(Instant::now());
            }
            context.stream(new);
            waiting.changed().await?;
        }
    };
    output::note("Watching for requests. Ctrl-C stops.");
    tokio::select! {
        ended = print => ended,
        never = inbox::watch(client, |now| drop(latest.send_replace(now.clone()))) => match never {},
    }
}

fn announce((_, [id, _, cvm, state, request, _]): &Entry, count: usize) {
    let verb = if state == "held" { "waits for your approval" } else { "asks for access" };
    let more = if count > 1 { format!(", and {} more", count - 1) } else { String::new() };
    notify::desktop(&format!("Sandbox {cvm} {verb} ({id}{more})"), request);
}
