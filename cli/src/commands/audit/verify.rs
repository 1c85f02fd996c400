//! `audit verify`: checking the nodes' copies of the chains.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context as _, Result, ensure};
use serde_json::json;
use umbra_ledger::act::Role;
use umbra_ledger::audit::{Break, Chain, Endings, Entry, Event, Segment, Verifier};
use umbra_ledger::{Cvm, PublicKey, Team};
use umbra_mesh::MeshError;

use crate::context::Session;
use crate::logs::Source;
use crate::output::{self, counted, list};

/// How many faults an error names.
const SHOWN: usize = 20;

impl Session<'_> {
    /// Every node that holds chains which this member may read.
    pub(super) async fn replicas(&self) -> Result<Vec<Source>> {
        let me = self.device.member()?;
        let sources = self.sources(|cvm| me.may_watch(cvm)).await;
        self.need_one(&sources).map(|()| sources)
    }
}

/// What has come of checking every copy.
pub(super) struct Comparison {
    /// For each chain, the number of entries in its longest sound copy.
    longest: HashMap<Chain, u64>,
    restored: BTreeSet<String>,
    damaged: BTreeSet<String>,
    unfinished: Vec<String>,
    pub(super) faults: Faults,
}

pub(super) async fn compare(session: &Session<'_>, sources: &[Source]) -> Result<Comparison> {
    let mut copies = Vec::new();
    let mut faults = Faults::default();
    let mut restored = BTreeSet::new();
    let mut damaged = BTreeSet::new();
    for (source, link) in sources.iter().filter_map(|source| Some((source, source.link.as_ref()?)))
    {
        copies.push((source, link, link.chains().await?));
        session.device.sync(link).await?;
    }
    let team = session.team();
    let mut verifier = Verifier::new(&team, umbra_store::now());
    let mut endings = Endings::default();
    for (index, (source, link, listed)) in copies.iter().enumerate() {
        let check = |page: Vec<Segment>| {
            for segment in &page {
                match verifier.check(index, segment) {
                    Err(fault) => faults.add(&team, &source.name, &segment.chain, fault),
                    Ok(()) if segment.chain.subject.is_none() => {
                        let entries = segment.entries().unwrap_or_default();
                        endings.note(segment, &entries);
                        restored.extend(events(&entries, Event::RESTORED).map(restoration));
                        let found = events(&entries, Event::DAMAGED);
                        damaged.extend(found.map(|it| damage(&team, &segment.chain, it)));
                    }
                    Ok(()) => {}
                }
            }
            Ok::<_, MeshError>(())
        };
        let wanted: Vec<_> = listed.iter().map(|(chain, _)| (*chain, 0)).collect();
        link.segments(&wanted, check)
            .await
            .with_context(|| format!("cannot read the log of {}", source.name))?;
        for (chain, listed) in listed {
            if let Some(found) = verifier.length(index, chain).filter(|found| found < listed) {
                faults.add(&team, &source.name, chain, Break::Truncated(found, listed - 1));
            }
        }
    }
    // Any copy may be behind but the writer's own, which is asked for again since chains grow.
    let longest = verifier.longest();
    for (source, link, _) in &copies {
        let own: HashMap<Chain, u64> = link.chains().await?.into_iter().collect();
        for (chain, longest) in longest.iter().filter(|(chain, _)| chain.node == *link.peer().key())
        {
            if let Some(held) =
                Some(own.get(chain).copied().unwrap_or(0)).filter(|held| held < longest)
            {
                faults.add(&team, &source.name, chain, Break::Truncated(held, longest - 1));
            }
        }
    }

    damaged.iter().chain(&restored).for_each(output::warn);
    let is_developer = session.device.member()?.role == Some(Role::Developer);
    let unfinished =
        if is_developer { Vec::new() } else { unfinished(session, sources, &endings)? };
    let hidden = unfinished.len().saturating_sub(SHOWN);
    unfinished[hidden..].iter().for_each(output::warn);
    if hidden > 0 {
        output::warn(format_args!("so have {hidden} more; `--json` lists them all"));
    }
    if copies.len() == 1 {
        output::warn("with one copy, entries that were cut from a chain's end cannot be found");
    }
    if is_developer {
        output::note("Of the nodes' chains, a developer gets only the traffic of their own CVMs.");
    }
    Ok(Comparison { longest, restored, damaged, unfinished, faults })
}

/// The nodes that have ended without handing over their last events, in words.
fn unfinished(session: &Session<'_>, sources: &[Source], endings: &Endings) -> Result<Vec<String>> {
    let team = session.team();
    let now = umbra_store::now();
    let is_running = |cvm: &Cvm| {
        let name = session.cvm_name(cvm);
        cvm.is_due(now) && !sources.iter().any(|it| it.name == name && it.link.is_none())
    };
    let ledger = session.device.replica().ledger()?;
    let oldest = now.saturating_sub(team.retention.longest().as_millis() as u64);
    let has_left_nothing = |cvm: &&Cvm| {
        !is_running(cvm)
            && cvm.node().is_some_and(|node| !endings.knows(&node.key))
            && ledger.get(&cvm.id.record()).is_some_and(|launch| launch.time() > oldest)
    };
    let silent = team.cvms.values().filter(has_left_nothing).map(|cvm| {
        format!("{} did not end in good order: none of its events are here", team.full_name(cvm))
    });
    let cut_off =
        endings.unfinished(|node: &PublicKey| team.cvm_with(node).is_some_and(is_running));
    let cut_off = cut_off.into_iter().map(|it| {
        let chain = describe(&team, &it.chain);
        let time = output::clock(it.time);
        format!("{chain} did not end in good order: events after {time} may be missing")
    });
    Ok(silent.chain(cut_off).collect())
}

pub(super) async fn replicas(session: &Session<'_>) -> Result<()> {
    let sources = session.replicas().await?;
    let Comparison { longest, restored, damaged, unfinished, faults } =
        compare(session, &sources).await?;
    let entries = longest.values().sum::<u64>();
    let nodes = sources.iter().filter(|it| it.link.is_some()).map(|it| &it.name);
    let value = json!({
        "chains": longest.len(),
        "entries": entries,
        "replicas": nodes.clone().collect::<Vec<_>>(),
        "unreachable": sources.iter().filter(|it| it.link.is_none()).map(|it| &it.name).collect::<Vec<_>>(),
        "restored": restored,
        "damaged": damaged,
        "unfinished": unfinished,
        "faults": faults.0,
    });
    if faults.0.is_empty() || session.context.json {
        let chains = counted(longest.len(), "chain");
        session.context.result(
            value,
            format_args!(
                "Every signature and link holds: {entries} entries in {chains}, on {}.",
                list(nodes)
            ),
        );
    }
    faults.into_result()
}

fn events<'a>(entries: &'a [Entry], action: &'a str) -> impl Iterator<Item = &'a Event> {
    entries.iter().filter_map(move |entry| match entry {
        Entry::Event(event) if event.action == action => Some(&**event),
        _ => None,
    })
}

/// What a node has said of getting back entries that it had lost.
fn restoration(Event { time, actor, target, detail, .. }: &Event) -> String {
    format!("at {}, {actor} got chain {target} back from a peer: {detail}", output::clock(*time))
}

/// No comparison can find the loss of what had only one copy, so the node's word is all there is.
fn damage(team: &Team, chain: &Chain, Event { time, detail, .. }: &Event) -> String {
    let time = output::clock(*time);
    let node = team.signer_name(&chain.node);
    format!("at {time}, {node} may have lost what no other node had yet: {detail}")
}

/// The breaks that have been found, in words.
#[derive(Default)]
pub(super) struct Faults(pub(super) Vec<String>);

impl Faults {
    fn add(&mut self, team: &Team, replica: &str, chain: &Chain, fault: Break) {
        self.0.push(format!("on {replica}, {} {fault}", describe(team, chain)));
    }

    pub(super) fn into_result(self) -> Result<()> {
        let more = self.0.len().checked_sub(SHOWN + 1).map(|more| format!("and {} more", more + 1));
        ensure!(
            self.0.is_empty(),
            "the log is broken:\n{}",
            itertools::join(self.0.iter().take(SHOWN).chain(&more), "\n")
        );
        Ok(())
    }
}

pub(super) fn describe(team: &Team, chain: &Chain) -> String {
    let cvm = chain
        .subject
        .map(|id| team.cvms.get(&id).map_or_else(|| id.short(), |cvm| team.full_name(cvm)));
    let subject = cvm.map_or("events".into(), |cvm| format!("traffic of {cvm}"));
    format!("chain {} ({subject} at {})", chain.id().short(), team.signer_name(&chain.node))
}
