//! The lines of an export. Each has readable text and a proof, from which that text can be derived again.

use anyhow::{Context as _, Result};
use data_encoding::BASE64URL_NOPAD;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use umbra_ledger::audit::{Chain, EndedCvm, Entry, Event, Heading};
use umbra_ledger::{Hash, PublicKey, RawRecord, Signature, Team, TeamId, Time, cbor};

use crate::output::{self, list, sanitize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Format {
    /// For spreadsheets: no cell can be taken for a formula
    Csv,
    /// One JSON object a line
    Ndjson,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Line {
    pub(super) time: String,
    pub(super) actor: String,
    pub(super) action: String,
    pub(super) target: String,
    pub(super) detail: String,
    /// An entry's chain and number.
    pub(super) place: String,
    pub(super) proof: String,
}

/// Each tag carries a version. Within one version, the text that is derived for a line never changes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Proof {
    #[serde(rename = "record/1")]
    RecordInLedger(Hash),
    /// A record's signed header, which can be checked after the ledger has dropped the record.
    #[serde(rename = "record/2")]
    Record(RawRecord),
    /// A CVM that later lines name. The ledger may drop it too.
    #[serde(rename = "cvm/1")]
    Cvm(Box<EndedCvm>),
    /// The first entry of a segment comes with that segment's heading.
    #[serde(rename = "entry/1")]
    Entry(Option<Box<(Chain, Heading)>>, Entry),
    #[serde(rename = "checkpoint/1")]
    Checkpoint(Box<(Chain, Heading)>),
    #[serde(rename = "end/1")]
    End(Trailer, Signature),
}

/// What the exporting device signs, so that no line can be added, changed or left out later.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Trailer {
    pub(super) team: TeamId,
    pub(super) device: PublicKey,
    pub(super) time: Time,
    pub(super) lines: Hash,
    /// The nodes that did not answer.
    pub(super) unreachable: Vec<String>,
    /// What was wrong with the copies of those that did.
    pub(super) faults: Vec<String>,
}

impl Line {
    pub(super) fn new(format: Format, event: Event, place: String, proof: &Proof) -> Self {
        let cell = |text: String| if format == Format::Csv { escape_formulas(&text) } else { text };
        Self {
            time: output::timestamp(event.time).to_string(),
            actor: cell(itertools::join(event.actor.split('/').map(without_suffix), "/")),
            action: cell(event.action),
            target: cell(event.target),
            detail: cell(event.detail),
            place,
            proof: BASE64URL_NOPAD.encode(&cbor::encode(proof)),
        }
    }

    /// The line for entry `number` of a segment, or for a checkpoint.
    pub(super) fn of_entry(
        format: Format,
        team: &Team,
        chain: &Chain,
        heading: &Heading,
        number: u64,
        entry: Option<&Entry>,
    ) -> Self {
        let opening = || Box::new((*chain, *heading));
        let proof = match entry {
            Some(entry) => Proof::Entry((number == heading.at.next).then(opening), entry.clone()),
            None => Proof::Checkpoint(opening()),
        };
        let (origin, number) = chain.origin(number);
        Self::new(format, describe(team, chain, heading, entry), position(origin, number), &proof)
    }

    pub(super) fn of_cvm(format: Format, team: &Team, cvm: EndedCvm) -> Self {
        let event = Event {
            time: cvm.launched,
            actor: team.name_of(&cvm.owner),
            action: "audit.cvm".into(),
            target: cvm.name.to_string(),
            detail: list(
                [cvm.id.short()]
                    .into_iter()
                    .chain(cvm.node.map(|it| format!("node {}", it.short()))),
            ),
            concerns: Vec::new(),
        };
        Self::new(format, event, String::new(), &Proof::Cvm(cvm.into()))
    }

    pub(super) fn of_trailer(
        format: Format,
        team: &Team,
        trailer: Trailer,
        signature: Signature,
    ) -> Self {
        let detail = if trailer.unreachable.is_empty() {
            String::new()
        } else {
            format!("unreachable: {}", list(&trailer.unreachable))
        };
        let event = Event::by(team, &trailer.device, "audit.export", team.name.to_string(), detail);
        Self::new(
            format,
            Event { time: trailer.time, ..event },
            String::new(),
            &Proof::End(trailer, signature),
        )
    }

    pub(super) fn proof(&self) -> Result<Proof> {
        let bytes = BASE64URL_NOPAD.decode(self.proof.as_bytes()).ok();
        bytes
            .and_then(|bytes| cbor::decode(&bytes).ok())
            .context("its proof is altered, or is of a newer umbra")
    }
}

/// The hash of the lines so far.
#[derive(Default)]
pub(super) struct LineHasher(Sha256);

impl LineHasher {
    pub(super) fn add(&mut self, line: &Line) {
        self.0.update(cbor::encode(line));
    }

    pub(super) fn hash(&self) -> Hash {
        Hash(self.0.clone().finalize().into())
    }
}

fn position(chain: Chain, number: u64) -> String {
    format!("{}/{number}", chain.id().short())
}

fn describe(team: &Team, chain: &Chain, heading: &Heading, entry: Option<&Entry>) -> Event {
    let gateway = without_suffix(&team.signer_name(&chain.node)).to_owned();
    let actor = chain.subject.and_then(|cvm| team.cvms.get(&cvm)).map(|cvm| team.full_name(cvm));
    let (action, target, details) = match entry {
        Some(Entry::Event(event)) => return (**event).clone(),
        Some(Entry::Decision(it)) => {
            let details = (it.refused.iter().map(ToString::to_string))
                .chain(it.rule.iter().map(|rule| format!("rule {}", rule.id)))
                .chain(it.secrets.iter().map(|secret| format!("injected {secret}")))
                .chain(it.attributes.iter().map(|(name, value)| format!("{name}={value}")))
                .chain(it.actions.phrases())
                .chain(
                    it.verdict.iter().map(|it| format!("answered by device {}", it.device.short())),
                );
            let target =
                format!("{} {}://{}:{}{}", it.method, it.scheme, it.host, it.port, it.path);
            (
                if it.refused.is_some() { "request.block" } else { "request.allow" },
                target,
                details.collect(),
            )
        }
        Some(Entry::Outcome(it)) => {
            let details = (it.cut.iter().map(|(reason, _)| reason.to_string()))
                .chain(it.status.map(|status| format!("status {status}")))
                .chain([format!("{} bytes out", it.bytes_out), format!("{} bytes in", it.bytes_in)])
                .chain(it.noted.iter().map(|pattern| format!("matched {}", pattern.id)));
            (
                if it.cut.is_some() { "request.cut" } else { "request.end" },
                position(chain.origin(0).0, it.of),
                details.collect(),
            )
        }
        Some(Entry::Record(it)) => ("ledger.drop", it.raw.hash().short(), Vec::new()),
        Some(Entry::Cvm(it)) => ("ledger.drop", it.name.to_string(), vec![it.id.short()]),
        None => (
            "audit.checkpoint",
            chain.id().short(),
            vec!["earlier entries have passed the retention time".to_owned()],
        ),
    };
    Event {
        time: entry.and_then(Entry::time).unwrap_or(heading.time),
        actor: actor.unwrap_or_else(|| gateway.clone()),
        action: action.into(),
        target,
        detail: list(details.into_iter().chain([format!("at {gateway}")])),
        concerns: Vec::new(),
    }
}

/// A name without the suffix that it gets if a concurrent record turns out to have claimed it too.
fn without_suffix(name: &str) -> &str {
    name.rsplit_once('-')
        .filter(|(_, id)| id.len() == 12 && id.bytes().all(|it| it.is_ascii_hexdigit()))
        .map_or(name, |(given, _)| given)
}

/// Escapes text so that no spreadsheet reads it as a formula. Some spreadsheets split lines at
/// semicolons and ignore our quotes, so each part after a semicolon is escaped too.
fn escape_formulas(text: &str) -> String {
    let starts_formula = |part: &str| {
        part.trim_start_matches(|c: char| c.is_whitespace() || c == '"')
            .starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠'])
    };
    let safe = sanitize(text);
    itertools::join(
        safe.split(';')
            .map(|part| if starts_formula(part) { format!("'{part}") } else { part.to_owned() }),
        ";",
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_cell_never_starts_a_formula_and_plain_text_is_kept() {
        for (text, cell) in [
            ("=1+1", "'=1+1"),
            (" @SUM(A1)", "' @SUM(A1)"),
            ("-2", "'-2"),
            ("\t=1\r\n+1", "\\t=1\\r\\n+1"),
            ("GET /a;=cmd|x;\"+1", "GET /a;'=cmd|x;'\"+1"),
            ("GET https://a.example/b=c-d", "GET https://a.example/b=c-d"),
        ] {
            assert_eq!(super::escape_formulas(text), cell);
        }
    }
}
