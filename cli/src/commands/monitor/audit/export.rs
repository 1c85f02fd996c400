//! `audit export`: the ledger and the chains as one file, which can be verified by itself.

use std::io::{BufWriter, StdoutLock, Write};

use anyhow::{Context as _, Result, bail};
use umbra_client::Client;
use umbra_client::history::{Selection, Signed};
use umbra_client::logs::verify::{self, LongestCopies};
use umbra_ledger::audit::Segment;
use umbra_ledger::cbor;

use super::lines::{Format, Line, LineHasher, Proof, Trailer};
use super::verify::{compare, fail_on};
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
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        let format = self.format;
        let reader = verify::connect(client).await?;
        let faults = compare(client, &reader).await?.faults;
        let copies = LongestCopies::find(&reader, !self.no_traffic).await?;

        let records = client.records(Selection::default(), |_| true).await?;
        let team = client.team();
        let mut file = File::new(format);
        for cvm in team.cvms.values() {
            file.write(&Line::of_cvm(format, &team, cvm.into()))?;
        }
        for Signed { record, .. } in records {
            let event = summary::event(&*client.ledger()?, &team, &record);
            // A team's first record cannot be read without its body.
            let is_first = record.parents().is_empty();
            let proof =
                Proof::Record(if is_first { record.raw().clone() } else { record.header_only() });
            file.write(&Line::new(format, event, String::new(), &proof))?;
        }
        let mut write = |segment: &Segment| {
            let entries = match segment.entries() {
                Err(_) if faults.is_empty() => {
                    bail!("the log has entries of a newer umbra; upgrade this one")
                }
                entries => entries.unwrap_or_default(),
            };
            let entries = entries.iter().map(Some).chain(segment.entries.is_none().then_some(None));
            (segment.heading.at.next..).zip(entries).try_for_each(|(number, entry)| {
                file.write(&Line::of_entry(
                    format,
                    &team,
                    &segment.chain,
                    &segment.heading,
                    number,
                    entry,
                ))
            })
        };
        copies.fetch(|it| it.clone().unpack(&team.id).iter().try_for_each(&mut write)).await?;

        let trailer = Trailer {
            team: team.id,
            device: client.public_key(),
            time: client.now(),
            lines: file.hasher.hash(),
            unreachable: reader.unreachable(),
            faults: faults.clone(),
        };
        let signature = verify::sign_export(client, &cbor::encode(&trailer));
        file.write(&Line::of_trailer(format, &team, trailer, signature))?;
        file.finish()?;
        fail_on(&faults)
    }
}

struct File {
    out: Writer,
    hasher: LineHasher,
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
        Self { out, hasher: LineHasher::default() }
    }

    fn write(&mut self, line: &Line) -> Result<()> {
        self.hasher.add(line);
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
