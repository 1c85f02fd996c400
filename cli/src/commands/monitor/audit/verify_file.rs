//! `audit verify FILE`: checking an export.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use serde_json::json;
use umbra_client::Client;
use umbra_ledger::audit::{Chain, Entry, Heading, Segment, Verifier};
use umbra_ledger::{Domain, Ledger, Record, Team, cbor};

use super::lines::{Format, Line, LineHasher, Proof, Trailer};
use super::verify::{describe, fail_on};
use crate::context::Context;
use crate::output::{self, counted};
use crate::summary;

/// The most that is held of an export at a time: one line, or the lines of one segment.
const MAX_HELD: usize = 32 << 20;

pub(super) async fn run(context: &Context, client: &Client, path: &Path) -> Result<()> {
    if !client.config().offline {
        // An export of version 1 does not list its CVMs.
        client.recall_all_cvms().await;
    }
    let team = client.team();
    let ledger = client.ledger()?;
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
        let mut lines = (first..).zip(lines).peekable();
        let mut hasher = LineHasher::default();
        let mut cvms = Vec::new();
        while let Some((number, Ok(line))) = lines.peek()
            && let Ok(Proof::Cvm(cvm)) = line.proof()
        {
            ensure!(
                team.members.contains_key(&cvm.owner),
                "line {number}: its member is not in this device's ledger; check the team, or run `umbra sync`"
            );
            ensure!(
                *line == Line::of_cvm(format, &team, (*cvm).clone()),
                "line {number}: it is altered"
            );
            hasher.add(line);
            cvms.push(*cvm);
            held.set(0);
            lines.next();
        }
        let team = team.with_ended(cvms);
        let verifier = Verifier::new(&team, client.now());
        let mut reader = Reader {
            team: &team,
            ledger: &ledger,
            format,
            verifier,
            hasher,
            open: None,
            unsigned: Vec::new(),
            trailer: None,
        };
        for (number, line) in lines {
            line.and_then(|line| reader.check(&line)).with_context(|| format!("line {number}"))?;
            if reader.unsigned.is_empty()
                && reader.open.as_ref().is_none_or(|(_, entries)| entries.len() == 1)
            {
                held.set(0);
            }
        }
        Ok::<_, anyhow::Error>((
            reader
                .trailer
                .context("it is truncated, or is no export: its signed last line is missing")?,
            reader.verifier.longest(),
        ))
    };
    let (trailer, chains) =
        check().with_context(|| format!("{} does not verify", path.display()))?;
    fail_on(&trailer.faults).context("when it was exported, the nodes' copies did not agree")?;
    let entries = chains.values().sum::<u64>();
    let by = team.signer_name(&trailer.device);
    let value = json!({"chains": chains.len(), "entries": entries, "exported_by": by, "time": output::timestamp(trailer.time), "unreachable": trailer.unreachable});
    let chains = counted(chains.len(), "chain");
    let time = output::clock(trailer.time);
    context.result(value, format_args!("Every signature and link holds: {entries} entries in {chains}, exported by {by} at {time}."));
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
    hasher: LineHasher,
    /// The segment whose entries are being read.
    open: Option<((Chain, Heading), Vec<Entry>)>,
    /// The segments that wait for the signature of a later one, with which they were packed.
    unsigned: Vec<Segment>,
    trailer: Option<Trailer>,
}

impl Reader<'_> {
    fn check(&mut self, line: &Line) -> Result<()> {
        ensure!(self.trailer.is_none(), "it comes after the signed last line");
        let proof = line.proof()?;
        let team = self.team;
        let format = self.format;
        if !matches!(proof, Proof::Entry(None, _))
            && let Some(((chain, heading), entries)) = self.open.take()
        {
            self.close(chain, heading, Some(&entries))?;
        }
        let expected = match proof {
            Proof::Cvm(_) => bail!("it comes after the list of CVMs"),
            Proof::RecordInLedger(hash) => match self.ledger.get(&hash) {
                Some(record) => self.line_of(record, line, &proof),
                // Only the signature on the last line covers it.
                None if team.checkpoints.time.is_some() => line.clone(),
                None => bail!(
                    "its record is not in this device's ledger; check the team, or run `umbra sync`"
                ),
            },
            Proof::Record(ref header) => {
                let header = Record::verify_from_excerpt(header.clone())?;
                ensure!(header.team() == team.id, "its record is another team's");
                self.line_of(self.ledger.get(&header.hash()).map_or(&header, |it| it), line, &proof)
            }
            Proof::Entry(opening, entry) => {
                let open = opening.map(|it| (*it, Vec::new())).or(self.open.take());
                let (opening, entries) =
                    self.open.insert(open.context("the first entry of its segment is missing")?);
                let expected = Line::of_entry(
                    format,
                    team,
                    &opening.0,
                    &opening.1,
                    opening.1.at.next.saturating_add(entries.len() as u64),
                    Some(&entry),
                );
                ensure!(
                    expected.place == line.place,
                    "{} has an entry missing or moved at {}",
                    describe(team, &opening.0),
                    expected.place
                );
                entries.push(entry);
                expected
            }
            Proof::Checkpoint(opening) => {
                self.close(opening.0, opening.1, None)?;
                Line::of_entry(format, team, &opening.0, &opening.1, opening.1.at.next, None)
            }
            Proof::End(trailer, signature) => {
                ensure!(self.unsigned.is_empty(), "the last segment before it is not signed");
                let is_members = trailer.team == team.id
                    && team.devices.iter().any(|device| device.key == trailer.device);
                ensure!(
                    is_members
                        && trailer.device.signed(
                            Domain::Export,
                            &cbor::encode(&trailer),
                            &signature
                        ),
                    "it is not signed by a device of team {}",
                    team.name
                );
                ensure!(
                    trailer.lines == self.hasher.hash(),
                    "lines before it have been changed, added, moved or removed"
                );
                Line::of_trailer(format, team, self.trailer.insert(trailer).clone(), signature)
            }
        };
        ensure!(
            *line == expected,
            "it is altered: what was signed is {:?}",
            [expected.time, expected.actor, expected.action, expected.target, expected.detail]
                .join(" ")
        );
        self.hasher.add(line);
        Ok(())
    }

    /// The line for `record`, with the description in `line`. That may differ between versions of
    /// umbra, and cannot be derived from a header alone.
    fn line_of(&self, record: &Record, line: &Line, proof: &Proof) -> Line {
        let event = summary::event(self.ledger, self.team, record);
        let expected = Line::new(self.format, event, String::new(), proof);
        if record.has_body() && (&expected.target, &expected.detail) != (&line.target, &line.detail)
        {
            output::warn(format_args!(
                "the export describes record {} as {:?}, and this ledger as {:?}",
                record.hash().short(),
                line.detail,
                expected.detail
            ));
        }
        Line { target: line.target.clone(), detail: line.detail.clone(), ..expected }
    }

    fn close(&mut self, chain: Chain, heading: Heading, entries: Option<&[Entry]>) -> Result<()> {
        let entries = entries.map(|it| cbor::encode(&it));
        ensure!(
            self.unsigned.iter().all(|it| it.chain == chain),
            "a segment before it is not signed"
        );
        self.unsigned.push(Segment { chain, heading, entries, age: None, packed: None });
        let is_signed = self.unsigned.last().is_some_and(|it| !it.is_unsigned());
        let packed = is_signed.then(|| Segment::pack(std::mem::take(&mut self.unsigned))).flatten();
        match packed.map_or(Ok(()), |segment| self.verifier.check(0, &segment)) {
            Ok(()) => Ok(()),
            Err(fault) => bail!("up to here, {} {fault}", describe(self.team, &chain)),
        }
    }
}
