//! Scanning outbound data for secrets.

mod builtin;
mod encodings;
mod pattern;
mod signed;

use std::ops::ControlFlow;
use std::sync::Arc;

use encodings::View;
pub(crate) use pattern::MemoryBudget;
pub use pattern::Pattern;
use pattern::{Match, Matcher};
pub use signed::Signed;

use crate::{Host, Invalid, Name, Reason, Refusal, RuleRef};

/// How much of a stream is rescanned with each chunk. A match of up to this encoded length is
/// always found, wherever the chunks are split.
const OVERLAP: usize = 8 << 10;

/// A policy's patterns, compiled.
#[derive(Debug, Default)]
pub(crate) struct Patterns {
    matchers: Vec<Arc<Matcher>>,
    /// A pattern that this version cannot compile. While there is one, every scan refuses.
    broken: Option<(RuleRef, Invalid)>,
}

impl Patterns {
    pub(crate) fn compile(builtin: bool, patterns: Vec<(&Name, &Pattern)>) -> Self {
        let mut compiled = Self::default();
        let mut budget = MemoryBudget::default();
        compiled.matchers.extend(builtin.then(builtin::matcher));
        for (profile, pattern) in patterns {
            match pattern.compile(Some(profile), &mut budget) {
                Ok(matcher) => compiled.matchers.push(Arc::new(matcher)),
                Err(why) => {
                    compiled.broken = Some((RuleRef::new(profile, &pattern.id), why));
                    break;
                }
            }
        }
        compiled
    }

    /// The patterns that compiled, plus the built-in ones.
    pub(crate) fn with_builtin(&self) -> Self {
        let mut all = self.without_builtin();
        all.matchers.push(builtin::matcher());
        all
    }

    /// The profiles' own patterns that compiled.
    fn without_builtin(&self) -> Self {
        let builtin = builtin::matcher();
        let own = self.matchers.iter().filter(|matcher| !Arc::ptr_eq(matcher, &builtin));
        Self { matchers: own.cloned().collect(), broken: None }
    }
}

/// Whether `text` holds a key of a well-known format.
pub(crate) fn looks_like_a_key(text: &str) -> bool {
    Scanner::new(Arc::new(Patterns::compile(true, Vec::new())), None)
        .matches_anything(text.as_bytes())
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Part {
    Head,
    Body,
    Anywhere,
}

/// Scans the parts of one request, and remembers the `log` patterns that matched.
#[derive(Debug, Clone)]
pub struct Scanner {
    patterns: Arc<Patterns>,
    host: Option<Host>,
    log_matches: Vec<RuleRef>,
}

/// The verdict on the bytes of a stream so far.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[must_use]
pub enum Progress {
    /// All the bytes may be sent.
    Clean,
    /// The bytes end in a possible match. Send nothing more until later bytes decide it.
    Undecided,
}

/// The strictest action among the patterns whose match depends on the next byte.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Pending {
    None,
    Log,
    Block,
}

impl Scanner {
    pub(crate) fn new(patterns: Arc<Patterns>, host: Option<Host>) -> Self {
        Self { patterns, host, log_matches: Vec::new() }
    }

    /// Scans a URL, a header or a trailer. `place` names it in the refusal.
    pub fn scan_head(&mut self, place: &str, text: &[u8]) -> Result<(), Refusal> {
        self.scan(View::whole(text), Part::Head, place).map(drop)
    }

    /// Like [`Self::scan_head`], for the part of a request that may carry a signature for AWS. `scan` is
    /// given the text to scan. The built-in patterns do not see the id in its credential field.
    pub fn scan_signed(
        &mut self,
        place: Signed,
        text: &[u8],
        mut scan: impl FnMut(&mut Self, &[u8]) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let Err(refusal) = scan(self, text) else { return Ok(()) };
        let Some(rest) = signed::without_key_id(place, text) else { return Err(refusal) };
        let mut own = Self::new(Arc::new(self.patterns.without_builtin()), self.host.clone());
        scan(&mut own, text)?;
        own.log_matches.retain(|rule| !self.log_matches.contains(rule));
        self.log_matches.append(&mut own.log_matches);
        scan(self, &rest)
    }

    /// Whether any pattern applies to bodies. If none does, a body need not be decoded.
    pub fn reads_bodies(&self) -> bool {
        self.patterns.broken.is_some() || self.matchers(Part::Body).next().is_some()
    }

    /// Starts scanning a body or a message.
    pub fn stream(&self) -> StreamScan {
        let scanner = Self::new(self.patterns.clone(), self.host.clone());
        StreamScan {
            scanner,
            window: Vec::new(),
            cut_start: false,
            pending: Pending::None,
            overdue: false,
            buffering: false,
        }
    }

    /// The `log` patterns that have matched.
    pub fn log_matches(&self) -> &[RuleRef] {
        &self.log_matches
    }

    pub(crate) fn matches_anything(mut self, text: &[u8]) -> bool {
        self.scan(View::whole(text), Part::Anywhere, "").is_err() || !self.log_matches.is_empty()
    }

    fn matchers(&self, part: Part) -> impl Iterator<Item = &Matcher> {
        let all = self.patterns.matchers.iter().map(Arc::as_ref);
        all.filter(move |matcher| matcher.applies(part, self.host.as_ref()))
    }

    fn scan(&mut self, view: View<'_>, part: Part, place: &str) -> Result<Pending, Refusal> {
        if let Some((rule, why)) = &self.patterns.broken {
            let detail = format!("the gateway cannot compile pattern {rule}: {why}");
            return Err(Refusal::by(rule.clone(), Reason::PolicyStale, detail));
        }
        let mut log_matches = std::mem::take(&mut self.log_matches);
        let matchers: Vec<&Matcher> = self.matchers(part).collect();
        let shortest = matchers.iter().map(|matcher| matcher.shortest).min();
        let mut pending = Pending::None;
        let found = shortest.map(|shortest| {
            encodings::visit(view, shortest, &mut |view| {
                for matcher in &matchers {
                    match matcher.find(view) {
                        Some(Match::Certain(rule)) if matcher.blocks => {
                            return ControlFlow::Break(rule.clone());
                        }
                        Some(Match::Certain(rule)) if !log_matches.contains(rule) => {
                            log_matches.push(rule.clone());
                        }
                        Some(Match::Possible) if matcher.blocks => pending = Pending::Block,
                        Some(Match::Possible) => pending = pending.max(Pending::Log),
                        _ => {}
                    }
                }
                ControlFlow::Continue(())
            })
        });
        self.log_matches = log_matches;
        match found {
            Some(ControlFlow::Break(rule)) => {
                let detail = format!("its {place} holds what looks like a secret (pattern {rule})");
                Err(Refusal::by(rule, Reason::SecretDetected, detail))
            }
            _ => Ok(pending),
        }
    }
}

/// Scans a stream in constant memory.
#[derive(Debug)]
pub struct StreamScan {
    scanner: Scanner,
    window: Vec<u8>,
    cut_start: bool,
    pending: Pending,
    /// Whether a match has been pending for so long that the next scan treats it as complete.
    overdue: bool,
    buffering: bool,
}

impl StreamScan {
    /// Defers scanning until the end, or until 1 MiB has arrived. In a body that is buffered
    /// anyway, this finds a match of any length.
    pub fn gather(&mut self) {
        self.buffering = true;
    }

    /// Scans the next bytes. They may be sent only after a call returns [`Progress::Clean`].
    pub fn push(&mut self, chunk: &[u8]) -> Result<Progress, Refusal> {
        self.window.extend_from_slice(chunk);
        self.buffering &= self.window.len() <= crate::MAX_BUFFERED_BODY;
        if !self.buffering && !chunk.is_empty() {
            self.scan(!self.overdue)?;
        }
        let waits = self.buffering || self.pending == Pending::Block;
        Ok(if waits { Progress::Undecided } else { Progress::Clean })
    }

    /// Ends the stream, which decides any pending match.
    pub fn finish(&mut self) -> Result<(), Refusal> {
        self.scan(false)
    }

    /// The `log` patterns that have matched.
    pub fn log_matches(&self) -> &[RuleRef] {
        self.scanner.log_matches()
    }

    fn scan(&mut self, cut_end: bool) -> Result<(), Refusal> {
        let view = View { bytes: &self.window, cut_start: self.cut_start, cut_end };
        self.pending = self.scanner.scan(view, Part::Body, "body")?;
        // A pending match must stay in the window, because any number of base64 line breaks can
        // follow without deciding it. `overdue` then limits how much is held back.
        if self.pending == Pending::None && self.window.len() > OVERLAP {
            self.window.drain(..self.window.len() - OVERLAP);
            self.cut_start = true;
        }
        self.overdue = self.window.len() > 2 * OVERLAP;
        Ok(())
    }
}

#[cfg(test)]
mod tests;
