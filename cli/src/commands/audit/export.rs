//! `audit export`: the ledger and the chains as one file, which can be verified by itself.

use std::collections::BTreeMap;
use std::io::{BufWriter, StdoutLock, Write};

use anyhow::{Context as _, Result, bail};
use umbra_ledger::audit::{Chain, Segment};
use umbra_ledger::cbor;

use super::lines::{Ending, Format, Line, Proof, Tally};
use super::verify::compare;
use crate::context::Session;
use crate::summary;

/// Write out every record, event and request, with their signatures
///
/// A developer gets the records, and the requests of their own CVMs.
/// `umbra audit verify FILE` checks the file later, with no node.
#[derive(Debug, clap::Args)]
pub(crate) struct Export {
    /// The kind of file
    #[arg(long, default_value = "ndjson", ignore_case = true)]
    format: Format,
    /// Leave out the sandboxes' requests
    #[arg(long)]
    no_traffic: bool,
}

impl Export {
    pub(super) async fn run(self, session: &Session<'_>) -> Result<()> {
        let format = self.format;
        let sources = session.replicas().await?;
        let faults = compare(session, &sources).await?.faults;
        let mut longest: BTreeMap<Chain, (u64, usize)> = BTreeMap::new();
        for (index, link) in
            sources.iter().enumerate().filter_map(|(index, it)| Some((index, it.link.as_ref()?)))
        {
            let chains = link
                .chains()
                .await?
                .into_iter()
                .filter(|(chain, _)| !self.no_traffic || chain.subject.is_none());
            chains.for_each(|(chain, length)| {
                longest
                    .entry(chain)
                    .and_modify(|best| *best = (length, index).max(*best))
                    .or_insert((length, index));
            });
            session.device.sync(link).await?;
        }

        let team = session.team();
        let mut file = File::new(format);
        let records: Vec<Line> = {
            let ledger = session.device.replica().ledger()?;
            let line = |it: &std::sync::Arc<_>| {
                Line::new(
                    format,
                    summary::event(&ledger, &team, it),
                    String::new(),
                    &Proof::Record(it.hash()),
                )
            };
            ledger.records().map(line).collect()
        };
        records.iter().try_for_each(|line| file.write(line))?;
        for (index, source) in sources.iter().enumerate() {
            let Some(link) = &source.link else { continue };
            let wanted: Vec<_> = longest
                .iter()
                .filter(|(_, best)| best.1 == index)
                .map(|(chain, _)| (*chain, 0))
                .collect();
            let mut write = |segment: &Segment| {
                let opening = (segment.chain, segment.heading);
                let entries = match segment.entries() {
                    Err(_) if faults.0.is_empty() => {
                        bail!("the log has entries of a newer umbra; upgrade this one")
                    }
                    entries => entries.unwrap_or_default(),
                };
                let entries =
                    entries.iter().map(Some).chain(segment.entries.is_none().then_some(None));
                (segment.heading.at.next..).zip(entries).try_for_each(|(number, entry)| {
                    file.write(&Line::of_entry(format, &team, &opening, number, entry))
                })
            };
            link.segments(&wanted, |page| page.iter().try_for_each(&mut write)).await?;
        }

        let unreachable =
            sources.iter().filter(|it| it.link.is_none()).map(|it| it.name.clone()).collect();
        let ending = Ending {
            team: team.id,
            device: session.device.public_key(),
            time: umbra_store::now(),
            lines: file.tally.hash(),
            unreachable,
            faults: faults.0.clone(),
        };
        let signature = session.device.sign_export(&cbor::encode(&ending));
        file.write(&Line::of_ending(format, &team, ending, signature))?;
        file.finish()?;
        faults.into_result()
    }
}

struct File {
    out: Writer,
    tally: Tally,
}

enum Writer {
    Csv(Box<csv::Writer<StdoutLock<'static>>>),
    Ndjson(BufWriter<StdoutLock<'static>>),
}

impl File {
    fn new(format: Format) -> Self {
        let stdout = std::io::stdout().lock();
        let out = match format {
            Format::Csv => Writer::Csv(Box::new(csv::Writer::from_writer(stdout))),
            Format::Ndjson => Writer::Ndjson(BufWriter::new(stdout)),
        };
        Self { out, tally: Tally::default() }
    }

    fn write(&mut self, line: &Line) -> Result<()> {
        self.tally.add(line);
        let written: Result<()> = match &mut self.out {
            Writer::Csv(out) => out.serialize(line).map_err(Into::into),
            Writer::Ndjson(out) => {
                writeln!(out, "{}", serde_json::to_string(line)?).map_err(Into::into)
            }
        };
        written.context("cannot write the export")
    }

    fn finish(self) -> Result<()> {
        let flushed = match self.out {
            Writer::Csv(mut out) => out.flush(),
            Writer::Ndjson(mut out) => out.flush(),
        };
        flushed.context("cannot write the export")
    }
}
