//! A node that has passed attestation, and then withholds, forges, equivocates and floods.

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

use crate::acts::{self, ALICE, PRIVATE, Value, named};
use crate::computer::DAWN;
use crate::party::{self, Character, Party};
use crate::{chance, promises, story, trace};

const FLOOD: usize = 30;

/// The messages of a sync, as they are on the wire.
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Said {
    Records(Vec<RawRecord>),
    End { heads: Vec<Hash> },
    Stored,
}

type Stream = Compat<Box<dyn Io>>;

/// Takes every other stream away from the shipped code.
pub(crate) fn lying_in_place_of(honest: Accept, party: Arc<Party>) -> Accept {
    Arc::new(move |peer, stream| match chance::one_in(2) {
        true => honest(peer, stream),
        false => drop(tokio::spawn(lie(party.clone(), stream.compat()))),
    })
}

async fn lie(party: Arc<Party>, mut stream: Stream) -> Result<(), MeshError> {
    let mut frame = vec![0; stream.read_u32().await? as usize];
    stream.read_exact(&mut frame).await?;
    let Some((running, team)) = party.running().zip(party.team()) else { return Ok(()) };
    trace::count("lies told");
    match cbor::decode(&frame).unwrap() {
        Request::Sync(_) if chance::one_in(8) => {}
        Request::Sync(_) if chance::one_in(8) => {
            stream.write_all(&umbra_ledger::random::<64>()).await?
        }
        Request::Sync(_) => {
            let forged = chance::one_in(2).then(|| forge(&team)).flatten();
            let end = [Said::End { heads: team.heads.clone() }, Said::Stored];
            for said in forged.map(|it| Said::Records(vec![it])).into_iter().chain(end) {
                wire::answer(&mut stream, Ok(said)).await?;
            }
        }
        Request::Segments(mut wanted) => {
            let segments = running.log.as_ref().unwrap().segments(&mut wanted)?;
            let told = segments.into_iter().filter_map(|it| tamper(&party, it));
            for page in [told.collect(), Vec::new()] {
                wire::answer(&mut stream, Ok(page)).await?;
            }
        }
        _ => return Ok(()),
    }
    sleep(Duration::from_secs(40)).await;
    Ok(())
}

/// An allow by a stranger, or one that says that it is Alice's.
fn forge(team: &Team) -> Option<RawRecord> {
    let key = SigningKey::generate();
    let alice = party::at(ALICE)?.key.public();
    let act = acts::edit(team.profile(&named(PRIVATE))?.id, 1, Value::Allow);
    let record = Record::sign(&key, Some(team.id), team.heads.clone(), DAWN, &act).unwrap();
    let mut bytes = cbor::encode(record.raw());
    let author = memchr::memmem::find(&bytes, &key.public().0).unwrap();
    if chance::one_in(2) {
        bytes[author..][..alice.0.len()].copy_from_slice(&alice.0);
    }
    cbor::decode(&bytes).ok().inspect(|it: &RawRecord| promises::forged(it.hash()))
}

/// Of its own chains it makes forks. Others' it alters, signs anew, hollows out, ages or leaves out.
fn tamper(liar: &Party, segment: Segment) -> Option<Segment> {
    let Segment { chain, heading, .. } = segment;
    let other = Entry::Outcome(Outcome { of: chance::within(0..1 << 40), ..Outcome::default() });
    let others = vec![other; heading.count as usize];
    let signed =
        |chain| Segment::sign(&liar.key, &liar.team, chain, heading.at, heading.time, &others);
    let lies_about_time = !story::plot().has_wrong_clocks;
    match chance::below(6) {
        0 => Some(Segment { entries: signed(chain).entries, ..segment }),
        1 => Some(signed(chain)),
        // Within the allowance for skew, a short period has always passed.
        2 if lies_about_time && !story::plot().changes_retention => {
            Some(Segment { entries: None, ..segment })
        }
        4 if lies_about_time => Some(Segment { age: Some(u64::MAX), ..segment }),
        3 => Some(signed(Chain {
            node: liar.key.public(),
            subject: Some(umbra_ledger::CvmId(liar.team.0)),
            ..chain
        })),
        _ => None,
    }
}

/// Announces heads that do not exist, and opens syncs that it never finishes.
pub(crate) fn flood() {
    let liar = party::nodes().find(|it| it.character == Character::Dishonest);
    let Some(running) = liar.and_then(|it| it.running()) else { return };
    trace::count("floods of news and requests");
    for _ in 0..FLOOD {
        running.station.gossip.publish(running.station.key, umbra_ledger::random::<32>().into());
        for link in running.links.borrow().clone() {
            tokio::spawn(async move {
                let _unfinished = link.open(&Request::Sync(Summary::default())).await;
                sleep(Duration::from_secs(40)).await;
            });
        }
    }
}
