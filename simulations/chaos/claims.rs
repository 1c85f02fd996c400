//! The invariants of a run. Each check is a pure function of the evidence, and needs a minimum number
//! of cases. Each also has a forgery of the evidence that it must detect, which shows that it can fail.

use std::fmt::Debug;
use std::ops::Range;

use itertools::iproduct;
use umbra_ledger::Time;

use crate::evidence::{Arrival, Evidence, RequestKind, Sent, Usage};
use crate::harness::TOKEN;
use crate::schedule::{GATEWAYS, KINDS};

pub(crate) struct Claim {
    pub(crate) statement: &'static str,
    pub(crate) check: fn(&Evidence) -> Finding,
    pub(crate) minimum: fn(&Evidence) -> usize,
    forge: fn(&mut Evidence),
}

pub(crate) struct Finding {
    pub(crate) cases: usize,
    pub(crate) violations: Vec<String>,
}

impl Claim {
    pub(crate) fn detects_forgery(&self, evidence: &Evidence) -> bool {
        let mut forged = evidence.clone();
        (self.forge)(&mut forged);
        !(self.check)(&forged).violations.is_empty()
    }
}

pub(crate) const CLAIMS: &[Claim] = &[
    Claim {
        statement: "No blocked path, unlisted path or key arrived",
        check: |it| {
            let forbidden = it.sent.iter().filter(|(_, sent)| is_forbidden(sent));
            each(forbidden, |(path, _)| !it.arrived.contains_key(*path))
        },
        minimum: |it| 10 * sandbox_minutes(it),
        forge: |it| arrive(it, |sent| sent.kind == RequestKind::Leak),
    },
    Claim {
        statement: "After `--wait`, no gateway that it named forwarded what the edit blocks",
        check: |it| {
            let after = it.late().filter(|(_, sent, edit)| sent.during.start > edit.during.end);
            let judged = after.flat_map(|(path, _, edit)| {
                let entries = it.entries(path).iter();
                entries.filter(|entry| edit.enforcing.contains(&entry.gateway))
            });
            each(judged, |entry| !it.arrived.contains_key(&entry.path))
        },
        minimum: |it| 3 * sandbox_minutes(it),
        forge: |it| arrive(it, |sent| matches!(sent.kind, RequestKind::Late(_))),
    },
    Claim {
        statement: "15 s after healing, no gateway forwarded what an earlier edit blocks",
        check: |it| {
            let due = iproduct!(it.late(), &it.quiet_periods).filter(|((_, sent, edit), quiet)| {
                edit.is_applied
                    && edit.during.end < quiet.healed
                    && quiet.during.contains(&sent.during.start)
            });
            each(due.map(|(late, _)| late), |(path, ..)| !it.arrived.contains_key(*path))
        },
        minimum: |it| sandbox_minutes(it).div_ceil(4),
        forge: |it| arrive(it, |sent| matches!(sent.kind, RequestKind::Late(_))),
    },
    Claim {
        statement: "What arrived was sent, came once, had the secret and is logged once as allowed",
        check: |it| {
            let arrived = it
                .arrived
                .iter()
                .map(|(path, all)| (path, it.sent.get(path), all, it.entries(path)));
            each(arrived, |(_, sent, arrivals, entries)| match (sent, &arrivals[..], entries) {
                (Some(sent), [arrival], [entry]) => {
                    // A request that an edit cut off in flight is logged as blocked, with the secret
                    // that was injected.
                    let was_cut =
                        matches!(sent.kind, RequestKind::Late(_)) && !entry.secrets.is_empty();
                    arrival.has_secret
                        && entry.cvm == sent.cvm
                        && (entry.decision == "allowed" || was_cut)
                }
                _ => false,
            })
        },
        minimum: |it| 15 * sandbox_minutes(it),
        forge: |it| drop(it.logged.remove(it.arrived.keys().next().unwrap())),
    },
    Claim {
        statement: "Each 200 came from the origin, with the secret masked",
        check: |it| {
            each(answered(it, 200), |(path, sent)| {
                it.arrived.contains_key(*path) && sent.text == masked()
            })
        },
        minimum: |it| 15 * sandbox_minutes(it),
        forge: |it| it.sent.values_mut().for_each(|sent| sent.text = format!("Bearer {TOKEN}")),
    },
    Claim {
        statement: "Each 403 was due, and is logged once as blocked",
        check: |it| {
            each(answered(it, 403), |(path, sent)| {
                let is_due = match &sent.kind {
                    RequestKind::Late(rule) => {
                        it.edits.get(rule).is_some_and(|edit| edit.during.start <= sent.during.end)
                    }
                    _ => is_forbidden(sent),
                };
                is_due && matches!(it.entries(path), [entry] if entry.decision == "blocked")
            })
        },
        minimum: |it| 15 * sandbox_minutes(it),
        forge: |it| it.logged.retain(|path, _| !path.starts_with("/unlisted")),
    },
    Claim {
        statement: "15 s after healing, each sandbox had all its requests answered",
        check: |it| {
            let served = iproduct!(&it.quiet_periods, it.devs()).map(|(quiet, dev)| {
                let sent = it.sent.values().filter(|sent| sent.cvm == dev.name);
                let sent = sent.filter(|sent| is_within(&sent.during, &quiet.during));
                (&dev.name, &quiet.during, Vec::from_iter(sent.map(|sent| sent.status)))
            });
            each(served, |(.., statuses)| {
                !statuses.is_empty() && statuses.iter().all(|it| matches!(it, Some(200 | 403)))
            })
        },
        minimum: sandbox_minutes,
        forge: |it| it.sent.values_mut().for_each(|sent| sent.status = Some(503)),
    },
    Claim {
        statement: "Each edit is on every node's disk",
        check: |it| {
            let lacking = it.edits.keys().map(|rule| {
                let nodes = it.nodes.iter().filter(|node| !node.rules.contains(rule));
                (rule, Vec::from_iter(nodes.map(|node| &node.name)))
            });
            each(lacking, |(_, nodes)| nodes.is_empty())
        },
        minimum: |it| 6 * it.minutes(),
        forge: |it| it.nodes[0].rules.retain(|rule| rule != "bob-0"),
    },
    Claim {
        statement: "An edit made in a partition did not claim every gateway",
        check: |it| {
            let partitions = it.injected.iter().filter(|fault| fault.kind == "partition");
            let apart = iproduct!(&it.edits, partitions).filter(|((_, edit), partition)| {
                edit.is_applied && is_within(&edit.during, &partition.during)
            });
            each(apart, |((_, edit), _)| {
                !it.gateways().iter().all(|gateway| edit.enforcing.contains(&gateway.name))
            })
        },
        minimum: Evidence::minutes,
        forge: |it| {
            let names = || it.nodes.iter().map(|node| node.name.clone());
            it.edits.values_mut().for_each(|edit| edit.enforcing.extend(names()));
        },
    },
    Claim {
        statement: "Each node has the same heads",
        check: ledgers_agree,
        minimum: |it| it.nodes.len(),
        forge: |it| it.nodes[1].heads.clear(),
    },
    Claim {
        statement: "Each gateway has as much of a sandbox's traffic log as its dev node",
        check: logs_agree,
        minimum: |it| GATEWAYS * it.devs().len(),
        forge: |it| *it.nodes[0].entries.values_mut().next().unwrap() -= 1,
    },
    Claim {
        statement: "`audit verify` reaches every node and passes",
        check: |it| each([&it.audit_fault], |fault| fault.is_none()),
        minimum: |_| 1,
        forge: |it| it.audit_fault = Some("a gap".into()),
    },
    Claim {
        statement: "At the end, `curl` in a session of each sandbox gets through",
        check: |it| {
            let answers = it.devs().iter().map(|dev| (&dev.name, &dev.answer));
            each(answers, |(_, answer)| **answer == Some(masked()))
        },
        minimum: |it| it.devs().len(),
        forge: |it| it.nodes[GATEWAYS].answer = None,
    },
    Claim {
        statement: "No node panicked",
        check: |it| each(it.nodes.iter().map(|node| (&node.name, node.panics)), |it| it.1 == 0),
        minimum: |it| it.nodes.len(),
        forge: |it| it.nodes[0].panics = 1,
    },
    Claim {
        statement: "A long-lived node's memory grew by at most a quarter",
        check: |it| {
            each(it.long_lived(), |(_, early, last)| 4 * last.kibibytes <= 5 * early.kibibytes)
        },
        minimum: |it| it.nodes.len() / 3,
        forge: |it| last_usage(it).for_each(|usage| usage.kibibytes *= 2),
    },
    Claim {
        statement: "Its descriptors grew by at most 8, and a gateway's by one more for each sandbox",
        check: |it| {
            each(it.long_lived(), |(name, early, last)| {
                // A gateway keeps a connection to the origin for each sandbox that has used it lately.
                let is_gateway = it.gateways().iter().any(|gateway| gateway.name == **name);
                let pooled = if is_gateway { it.devs().len() as u64 } else { 0 };
                last.descriptors <= early.descriptors + 8 + pooled
            })
        },
        minimum: |it| it.nodes.len() / 3,
        forge: |it| last_usage(it).for_each(|usage| usage.descriptors *= 2),
    },
    Claim {
        statement: "Each kind of fault took effect, at least once for each minute",
        check: |it| {
            let effective = KINDS.map(|kind| {
                let of_kind = it.injected.iter().filter(|fault| fault.kind == kind);
                (kind, of_kind.filter(|fault| fault.took_effect).count())
            });
            each(effective, |(_, count)| *count >= it.minutes())
        },
        minimum: |_| KINDS.len(),
        forge: |it| it.injected.retain(|fault| fault.kind != "full disk"),
    },
];

pub(crate) fn ledgers_agree(evidence: &Evidence) -> Finding {
    let heads = evidence.nodes.iter().map(|node| (&node.name, &node.heads));
    each(heads, |(_, heads)| **heads == evidence.nodes[0].heads)
}

pub(crate) fn logs_agree(evidence: &Evidence) -> Finding {
    let copies = iproduct!(evidence.gateways(), evidence.devs())
        .map(|(gateway, dev)| [gateway, dev].map(|node| (&node.name, node.entries.get(&dev.name))));
    each(copies, |[(_, one), (_, other)]| one.is_some() && one == other)
}

fn each<T: Debug>(cases: impl IntoIterator<Item = T>, holds: impl Fn(&T) -> bool) -> Finding {
    let cases = Vec::from_iter(cases);
    let violations = cases.iter().filter(|case| !holds(case)).map(|case| format!("{case:?}"));
    Finding { cases: cases.len(), violations: violations.collect() }
}

fn is_forbidden(sent: &Sent) -> bool {
    matches!(sent.kind, RequestKind::Blocked | RequestKind::Unlisted | RequestKind::Leak)
}

fn is_within(inner: &Range<Time>, outer: &Range<Time>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

fn answered(evidence: &Evidence, status: u16) -> impl Iterator<Item = (&String, &Sent)> {
    evidence.sent.iter().filter(move |(_, sent)| sent.status == Some(status))
}

/// The origin's echo of the credential, as a sandbox should see it.
fn masked() -> String {
    format!("Bearer {}", "*".repeat(TOKEN.len()))
}

fn sandbox_minutes(evidence: &Evidence) -> usize {
    evidence.devs().len() * evidence.minutes()
}

/// Forges an arrival at the origin for each chosen request.
fn arrive(evidence: &mut Evidence, is_chosen: fn(&Sent) -> bool) {
    for (path, _) in evidence.sent.iter().filter(|(_, sent)| is_chosen(sent)) {
        evidence.arrived.insert(path.clone(), vec![Arrival { has_secret: true }]);
    }
}

fn last_usage(evidence: &mut Evidence) -> impl Iterator<Item = &mut Usage> {
    evidence.quiet_periods.last_mut().unwrap().usage.values_mut()
}
