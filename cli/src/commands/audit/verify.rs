//! `audit verify`: checking the nodes' copies of the chains, or an export.

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use serde_json::json;
use umbra_ledger::act::Role;
use umbra_ledger::audit::{Break, Chain, Entry, Event, Heading, Segment, Verifier};
use umbra_ledger::{Domain, Ledger, Team, cbor};
use umbra_mesh::MeshError;

use super::lines::{Ending, Format, Line, Proof, Tally};
use crate::context::Session;
use crate::logs::Source;
use crate::output::{self, counted, list};
use crate::summary;

/// How many faults an error names.
const SHOWN: usize = 20;
/// The most that is held of an export at a time: one line, or the lines of one segment.
const MAX_HELD: usize = 32 << 20;

impl Session<'_> {
    /// Every node that holds chains which this member may read.
    pub(super) async fn replicas(&self) -> Result<Vec<Source>> {
        let me = self.device.member()?;
        let sources =
            self.sources(|cvm| cvm.owner == me.id || me.role != Some(Role::Developer)).await;
        self.need_one(&sources).map(|()| sources)
    }
}

/// What has come of checking every copy.
pub(super) struct Comparison {
    /// For each chain, the number of entries in its longest sound copy.
    longest: HashMap<Chain, u64>,
    restored: BTreeSet<String>,
    damaged: BTreeSet<String>,
    pub(super) faults: Faults,
}

pub(super) async fn compare(session: &Session<'_>, sources: &[Source]) -> Result<Comparison> {
    let (mut copies, mut faults) = (Vec::new(), Faults::default());
    let (mut restored, mut damaged) = (BTreeSet::new(), BTreeSet::new());
    for (source, link) in sources.iter().filter_map(|source| Some((source, source.link.as_ref()?)))
    {
        copies.push((source, link, link.chains().await?));
        session.device.sync(link).await?;
    }
    let team = session.team();
    let mut verifier = Verifier::new(&team, umbra_store::now());
    for (index, (source, link, listed)) in copies.iter().enumerate() {
        let check = |page: Vec<Segment>| {
            for segment in &page {
                match verifier.check(index, segment) {
                    Err(fault) => faults.add(&team, &source.name, &segment.chain, fault),
                    Ok(()) if segment.chain.subject.is_none() => {
                        let entries = segment.entries().unwrap_or_default();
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
    if copies.len() == 1 {
        output::warn("with one copy, entries that were cut from a chain's end cannot be found");
    }
    if session.device.member()?.role == Some(Role::Developer) {
        output::note("Of the nodes' chains, a developer gets only the traffic of their own CVMs.");
    }
    Ok(Comparison { longest, restored, damaged, faults })
}

pub(super) async fn replicas(session: &Session<'_>) -> Result<()> {
    let sources = session.replicas().await?;
    let Comparison { longest, restored, damaged, faults } = compare(session, &sources).await?;
    let (entries, nodes) = (
        longest.values().sum::<u64>(),
        sources.iter().filter(|it| it.link.is_some()).map(|it| &it.name),
    );
    let value = json!({
        "chains": longest.len(),
        "entries": entries,
        "replicas": nodes.clone().collect::<Vec<_>>(),
        "unreachable": sources.iter().filter(|it| it.link.is_none()).map(|it| &it.name).collect::<Vec<_>>(),
        "restored": restored,
        "damaged": damaged,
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
    let (time, node) = (output::clock(*time), team.signer_name(&chain.node));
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

fn describe(team: &Team, chain: &Chain) -> String {
    let cvm = chain
        .subject
        .map(|id| team.cvms.get(&id).map_or_else(|| id.short(), |cvm| team.full_name(cvm)));
    let subject = cvm.map_or("events".into(), |cvm| format!("traffic of {cvm}"));
    format!("chain {} ({subject} at {})", chain.id().short(), team.signer_name(&chain.node))
}

pub(super) fn export(session: &Session<'_>, path: &Path) -> Result<()> {
    let (team, ledger) = (session.team(), session.device.replica().ledger()?);
    let check = || {
        let held = Cell::new(0);
        let mut file = BufReader::new(Metered(File::open(path)?, &held));
        if file.fill_buf()?.starts_with("\u{feff}".as_bytes()) {
            file.consume(3);
        }
        let format = if file.fill_buf()?.trim_ascii_start().starts_with(b"{") {
            Format::Ndjson
        } else {
            Format::Csv
        };
        let (first, lines): (usize, Box<dyn Iterator<Item = Result<Line>>>) = match format {
            Format::Csv => {
                let mut table = csv::Reader::from_reader(file);
                table.headers().context("line 1")?;
                (2, Box::new(table.into_deserialize().map(|line| Ok(line?))))
            }
            Format::Ndjson => (
                1,
                Box::new(
                    serde_json::Deserializer::from_reader(file).into_iter().map(|line| Ok(line?)),
                ),
            ),
        };
        let verifier = Verifier::new(&team, umbra_store::now());
        let mut reader = Reader {
            team: &team,
            ledger: &ledger,
            format,
            verifier,
            tally: Tally::default(),
            open: None,
            ending: None,
        };
        for (number, line) in (first..).zip(lines) {
            line.and_then(|line| reader.check(&line)).with_context(|| format!("line {number}"))?;
            if reader.open.as_ref().is_none_or(|(_, entries)| entries.len() == 1) {
                held.set(0);
            }
        }
        Ok::<_, anyhow::Error>((
            reader
                .ending
                .context("it is truncated, or is no export: its signed last line is missing")?,
            reader.verifier.longest(),
        ))
    };
    let (ending, chains) =
        check().with_context(|| format!("{} does not verify", path.display()))?;
    Faults(ending.faults)
        .into_result()
        .context("when it was exported, the nodes' copies did not agree")?;
    let (entries, by) = (chains.values().sum::<u64>(), team.signer_name(&ending.device));
    let value = json!({"chains": chains.len(), "entries": entries, "exported_by": by, "time": output::timestamp(ending.time), "unreachable": ending.unreachable});
    let (chains, time) = (counted(chains.len(), "chain"), output::clock(ending.time));
    session.context.result(value, format_args!("Every signature and link holds: {entries} entries in {chains}, exported by {by} at {time}."));
    Ok(())
}

/// A file that fails once too much has been read since the count was last reset.
struct Metered<'a>(File, &'a Cell<usize>);

impl Read for Metered<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.get() > MAX_HELD {
            return Err(io::Error::other("a line or a segment is longer than 32 MiB"));
        }
        self.0.read(buffer).inspect(|count| self.1.update(|held| held + count))
    }
}

/// Checks an export line by line.
struct Reader<'a> {
    team: &'a Team,
    ledger: &'a Ledger,
    format: Format,
    verifier: Verifier<'a>,
    tally: Tally,
    /// The segment whose entries are being read.
    open: Option<((Chain, Heading), Vec<Entry>)>,
    ending: Option<Ending>,
}

impl Reader<'_> {
    fn check(&mut self, line: &Line) -> Result<()> {
        ensure!(self.ending.is_none(), "it comes after the signed last line");
        let (proof, team, format) = (line.proof()?, self.team, self.format);
        if !matches!(proof, Proof::Entry(None, _))
            && let Some((opening, entries)) = self.open.take()
        {
            self.close(opening, Some(&entries))?;
        }
        let due = match proof {
            Proof::Record(hash) => {
                let record = self.ledger.get(&hash).context("its record is not in this device's ledger; check the team, or run `umbra sync`")?;
                let due = Line::new(
                    format,
                    summary::event(self.ledger, team, record),
                    String::new(),
                    &proof,
                );
                // How a record is put in words may differ between versions of umbra.
                if (&due.target, &due.detail) != (&line.target, &line.detail) {
                    output::warn(format_args!(
                        "the export words record {} as {:?}, and this ledger as {:?}",
                        hash.short(),
                        line.detail,
                        due.detail
                    ));
                }
                Line { target: line.target.clone(), detail: line.detail.clone(), ..due }
            }
            Proof::Entry(opening, entry) => {
                let open = opening.map(|it| (*it, Vec::new())).or(self.open.take());
                let (opening, entries) =
                    self.open.insert(open.context("the first entry of its segment is missing")?);
                let due = Line::of_entry(
                    format,
                    team,
                    opening,
                    opening.1.at.next.saturating_add(entries.len() as u64),
                    Some(&entry),
                );
                ensure!(
                    due.place == line.place,
                    "{} has an entry missing or moved at {}",
                    describe(team, &opening.0),
                    due.place
                );
                entries.push(entry);
                due
            }
            Proof::Checkpoint(opening) => {
                self.close(*opening, None)?;
                Line::of_entry(format, team, &opening, opening.1.at.next, None)
            }
            Proof::End(ending, signature) => {
                let is_members = ending.team == team.id
                    && team.devices.iter().any(|device| device.key == ending.device);
                ensure!(
                    is_members
                        && ending.device.signed(Domain::Export, &cbor::encode(&ending), &signature),
                    "it is not signed by a device of team {}",
                    team.name
                );
                ensure!(
                    ending.lines == self.tally.hash(),
                    "lines before it have been changed, added, moved or removed"
                );
                Line::of_ending(format, team, self.ending.insert(ending).clone(), signature)
            }
        };
        ensure!(
            *line == due,
            "it is altered: what was signed is {:?}",
            [due.time, due.actor, due.action, due.target, due.detail].join(" ")
        );
        self.tally.add(line);
        Ok(())
    }

    fn close(
        &mut self,
        (chain, heading): (Chain, Heading),
        entries: Option<&[Entry]>,
    ) -> Result<()> {
        match self
            .verifier
            .check(0, &Segment { chain, heading, entries: entries.map(|it| cbor::encode(&it)) })
        {
            Ok(()) => Ok(()),
            Err(fault) => bail!("up to here, {} {fault}", describe(self.team, &chain)),
        }
    }
}
