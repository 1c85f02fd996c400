//! A Byzantine node: it passes attestation, and then withholds, forges, equivocates and floods.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt};
use umbra_ledger::audit::{Chain, Entry, Outcome, Segment};
use umbra_ledger::{Hash, RawRecord, Record, SigningKey, Summary, Team, cbor};
use umbra_mesh::MeshError;
use umbra_mesh::network::{Accept, Io};
use umbra_mesh::wire::{self, Request};

use crate::actor::{self, Actor, Behaviour};
use crate::acts::{self, ALICE, PRIVATE, Value, named};
use crate::computer::START;
use crate::{promises, rng, scenario, trace};

const FLOOD: usize = 30;

/// A sync's messages, encoded independently of the shipped code and without the optional fields.
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum SyncMessage {
    Records(Vec<RawRecord>),
    End { heads: Vec<Hash> },
    Stored,
}

type Stream = Compat<Box<dyn Io>>;

/// Passes half of the streams to the shipped code, and serves the rest dishonestly.
pub(crate) fn intercept(honest: Accept, actor: Arc<Actor>) -> Accept {
    Arc::new(move |peer, stream| match rng::one_in(2) {
        true => honest(peer, stream),
        false => drop(tokio::spawn(serve_dishonestly(actor.clone(), stream.compat()))),
    })
}

async fn serve_dishonestly(actor: Arc<Actor>, mut stream: Stream) -> Result<(), MeshError> {
    let mut frame = vec![0; stream.read_u32().await? as usize];
    stream.read_exact(&mut frame).await?;
    let Some((running, team)) = actor.running().zip(actor.team()) else { return Ok(()) };
    trace::count("dishonest responses");
    match cbor::decode(&frame).unwrap() {
        Request::Sync(_) if rng::one_in(8) => {}
        Request::Sync(_) if rng::one_in(8) => {
            stream.write_all(&umbra_ledger::random::<64>()).await?
        }
        Request::Sync(_) => {
            let forged = rng::one_in(2).then(|| forge(&team)).flatten();
            let end = [SyncMessage::End { heads: team.heads.clone() }, SyncMessage::Stored];
            for message in forged.map(|it| SyncMessage::Records(vec![it])).into_iter().chain(end) {
                wire::respond(&mut stream, Ok(message)).await?;
            }
        }
        Request::Segments(mut wanted) => {
            let segments = running.log.as_ref().unwrap().segments(&mut wanted)?;
            let tampered = segments.into_iter().filter_map(|it| tamper(&actor, it));
            for page in [tampered.collect(), Vec::new()] {
                wire::respond(&mut stream, Ok(page)).await?;
            }
        }
        _ => return Ok(()),
    }
    sleep(Duration::from_secs(40)).await;
    Ok(())
}

/// Forges an allow rule with an unknown key, and half of the time names Alice as its author.
fn forge(team: &Team) -> Option<RawRecord> {
    let key = SigningKey::generate();
    let alice = actor::at(ALICE)?.key.public();
    let act = acts::edit(team.profile(&named(PRIVATE))?.id, 1, Value::Allow);
    let record = Record::sign(&key, Some(team.id), team.heads.clone(), START, &act).unwrap();
    let mut bytes = cbor::encode(record.raw());
    let author = memchr::memmem::find(&bytes, &key.public().0).unwrap();
    if rng::one_in(2) {
        bytes[author..][..alice.0.len()].copy_from_slice(&alice.0);
    }
    cbor::decode(&bytes).ok().inspect(|it: &RawRecord| promises::forged(it.hash()))
}

/// Alters a segment, signs it again, strips its entries, falsifies its age or omits it. A segment
/// of the node's own chain that is signed again is a fork.
fn tamper(node: &Actor, segment: Segment) -> Option<Segment> {
    let Segment { chain, heading, .. } = segment;
    let other = Entry::Outcome(Outcome { of: rng::within(0..1 << 40), ..Outcome::default() });
    let others = vec![other; heading.count as usize];
    let signed =
        |chain| Segment::sign(&node.key, &node.team, chain, heading.at, heading.time, &others);
    let lies_about_time = !scenario::options().has_wrong_clocks;
    match rng::below(6) {
        0 => Some(Segment { entries: signed(chain).entries, ..segment }),
        1 => Some(signed(chain)),
        // With a short period, stripping entries would look legitimate, given the allowance for
        // clock skew.
        2 if lies_about_time && !scenario::options().changes_retention => {
            Some(Segment { entries: None, ..segment })
        }
        4 if lies_about_time => Some(Segment { age: Some(u64::MAX), ..segment }),
        3 => Some(signed(Chain {
            node: node.key.public(),
            subject: Some(umbra_ledger::CvmId(node.team.0)),
            ..chain
        })),
        _ => None,
    }
}

/// Announces heads that do not exist, and opens syncs that it never finishes.
pub(crate) fn flood() {
    let node = actor::nodes().find(|it| it.behaviour == Behaviour::Byzantine);
    let Some(running) = node.and_then(|it| it.running()) else { return };
    trace::count("floods of announcements and requests");
    for _ in 0..FLOOD {
        running.endpoint.gossip.publish(running.endpoint.key, umbra_ledger::random::<32>().into());
        for link in running.links.borrow().clone() {
            tokio::spawn(async move {
                let _unfinished = link.open(&Request::Sync(Summary::default())).await;
                sleep(Duration::from_secs(40)).await;
            });
        }
    }
}
