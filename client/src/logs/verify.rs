//! Verifying every node's copy of the log's hash chains, and fetching the chains for an export.

use std::collections::{BTreeMap, HashMap};

use umbra_ledger::act::Role;
use umbra_ledger::audit::{BootTracker, Chain, ChainError, Entry, Event, Segment, Verifier};
use umbra_ledger::{Cvm, Domain, Signature, Time};
use umbra_mesh::MeshError;

use super::Reader;
use crate::{Client, Error, Result};

/// What verifying and comparing the copies has found.
#[derive(Default)]
pub struct Findings {
    /// For each chain, the number of entries in its longest valid copy.
    pub lengths: HashMap<Chain, u64>,
    /// The places at which a copy is altered, reordered, forked or truncated.
    pub faults: Vec<Fault>,
    /// The events in which a node reports that it got lost entries back from a peer.
    pub restorations: Vec<Event>,
    /// The events in which a node reports damage to its own log, each with its chain. No comparison can
    /// find the loss of entries that had only one copy, so these reports are the only evidence.
    pub damage: Vec<(Chain, Event)>,
    /// The CVMs that have ended, and none of whose events are in any copy.
    pub silent: Vec<Cvm>,
    /// The chains whose node ended without handing over its last events, each with its last time.
    pub cut_off: Vec<(Chain, Time)>,
}

/// A break in one copy of a chain.
pub struct Fault {
    /// The name of the node that holds the copy.
    pub replica: String,
    /// The chain.
    pub chain: Chain,
    /// What is wrong, and where.
    pub cause: ChainError,
}

/// Connects to every node that holds chains which this member may read.
pub async fn connect(client: &Client) -> Result<Reader> {
    let me = client.member()?;
    let reader = Reader::connect(client, |cvm| me.may_watch(cvm)).await;
    reader.require_a_source().map(|()| reader)
}

/// Verifies each copy of each chain, and compares the copies with one another.
pub async fn compare(reader: &Reader) -> Result<Findings> {
    let client = &reader.client;
    let mut listings = Vec::new();
    for (_, link) in reader.links() {
        listings.push(link.chains().await?);
        client.device.sync(link).await?;
    }
    client.recall_all_cvms().await;
    let team = client.team();
    let mut verifier = Verifier::new(&team, client.now());
    let mut endings = BootTracker::default();
    let mut findings = Findings::default();
    for (copy, ((name, link), listing)) in reader.links().zip(&listings).enumerate() {
        let verify = |page: Vec<Segment>| {
            for segment in &page {
                match verifier.check(copy, segment) {
                    Err(cause) => findings.add_fault(name, segment.chain, cause),
                    Ok(()) if segment.chain.subject.is_none() => {
                        let entries = segment.entries().unwrap_or_default();
                        endings.note(segment, &entries);
                        findings.add_reports(segment.chain, entries);
                    }
                    Ok(()) => {}
                }
            }
            Ok::<_, MeshError>(())
        };
        let wanted = Vec::from_iter(listing.iter().map(|(chain, _)| (*chain, 0)));
        link.segments(&wanted, verify).await.map_err(|error| Error::ReadLog(name.into(), error))?;
        for (chain, listed) in listing {
            if let Some(found) = verifier.length(copy, chain).filter(|found| found < listed) {
                findings.add_fault(name, *chain, ChainError::Truncated(found, listed - 1));
            }
        }
    }

    // A copy may lag, but the writer's own must be the longest. Chains grow, so it is listed again.
    let lengths = verifier.longest();
    for (name, link) in reader.links() {
        let own: HashMap<Chain, u64> = link.chains().await?.into_iter().collect();
        for (chain, longest) in lengths.iter().filter(|(chain, _)| chain.node == *link.peer().key())
        {
            let held = own.get(chain).copied().unwrap_or(0);
            if held < *longest {
                findings.add_fault(name, *chain, ChainError::Truncated(held, longest - 1));
            }
        }
    }
    findings.lengths = lengths;
    // A developer cannot read the nodes' events, so every node would look unfinished.
    if client.member()?.role != Some(Role::Developer) {
        findings.add_unfinished(reader, &endings);
    }
    Ok(findings)
}

impl Findings {
    fn add_fault(&mut self, replica: &str, chain: Chain, cause: ChainError) {
        self.faults.push(Fault { replica: replica.into(), chain, cause });
    }

    fn add_reports(&mut self, chain: Chain, entries: Vec<Entry>) {
        for entry in entries {
            match entry {
                Entry::Event(event) if event.action == Event::RESTORED => {
                    self.restorations.push(*event)
                }
                Entry::Event(event) if event.action == Event::DAMAGED => {
                    self.damage.push((chain, *event))
                }
                _ => {}
            }
        }
    }

    fn add_unfinished(&mut self, reader: &Reader, endings: &BootTracker) {
        let client = &reader.client;
        let team = client.team();
        let now = client.now();
        let is_running = |cvm: &Cvm| {
            cvm.should_be_reachable(now)
                && !reader.sources.iter().any(|it| it.cvm.id == cvm.id && it.link.is_none())
        };
        let oldest_retained = now.saturating_sub(team.retention.longest().as_millis() as u64);
        let is_silent = |cvm: &&Cvm| {
            !is_running(cvm)
                && cvm.node().is_some_and(|node| !endings.knows(&node.key))
                && cvm.launched > oldest_retained
        };
        self.silent = team.cvms.values().filter(is_silent).cloned().collect();
        let cut_off = endings.unfinished(|node| team.cvm_with(node).is_some_and(is_running));
        self.cut_off = cut_off.into_iter().map(|it| (it.chain, it.time)).collect();
    }
}

/// For each of a reader's nodes, the chains of which it has the longest copy.
pub struct LongestCopies<'a> {
    reader: &'a Reader,
    holders: BTreeMap<Chain, usize>,
}

impl<'a> LongestCopies<'a> {
    /// Lists the chains on every node, and syncs so that the ledger knows all their writers.
    pub async fn find(reader: &'a Reader, with_traffic: bool) -> Result<Self> {
        let mut best = BTreeMap::new();
        for (copy, (_, link)) in reader.links().enumerate() {
            for (chain, length) in link.chains().await? {
                if with_traffic || chain.subject.is_none() {
                    let best = best.entry(chain).or_default();
                    *best = (length, copy).max(*best);
                }
            }
            reader.client.device.sync(link).await?;
        }
        reader.client.recall_all_cvms().await;
        Ok(Self {
            reader,
            holders: best.into_iter().map(|(chain, (_, copy))| (chain, copy)).collect(),
        })
    }

    /// Passes every segment of those copies to `on_segment`.
    pub async fn fetch<E: From<MeshError>>(
        &self,
        mut on_segment: impl FnMut(&Segment) -> Result<(), E>,
    ) -> Result<(), E> {
        for (copy, (_, link)) in self.reader.links().enumerate() {
            let chains = self.holders.iter().filter(|(_, holder)| **holder == copy);
            let wanted = Vec::from_iter(chains.map(|(chain, _)| (*chain, 0)));
            link.segments(&wanted, |page| page.iter().try_for_each(&mut on_segment)).await?;
        }
        Ok(())
    }
}

/// Signs the trailer of an export with this device's key.
pub fn sign_export(client: &Client, trailer: &[u8]) -> Signature {
    client.device.key.sign(Domain::Export, trailer)
}
