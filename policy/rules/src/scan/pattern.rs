//! A secret pattern, as it is written and as it is compiled.

use std::fmt;

use regex_automata::Input;
use regex_automata::meta::Regex;
use regex_automata::nfa::thompson::WhichCaptures;
use serde::{Deserialize, Serialize};

use super::Part;
use super::encodings::View;
use crate::keywords::keywords;
use crate::{Host, HostPattern, Id, Invalid, Name, RuleRef};

const MAX_SOURCE: usize = 4096;
const MAX_COMPILED: usize = 4 << 20;
const MAX_COMPILED_TOTAL: usize = 64 << 20;

/// An entry of `secret_patterns`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pattern {
    #[serde(default = "Id::unset", skip_serializing_if = "Id::is_unset")]
    pub(crate) id: Id,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    pattern: String,
    #[serde(default = "yes")]
    scan_headers: bool,
    #[serde(default = "yes")]
    scan_body: bool,
    #[serde(default)]
    action: Action,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    except_hosts: Vec<HostPattern>,
}

fn yes() -> bool {
    true
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Action {
    #[default]
    Block,
    Log,
}
keywords!(Action, "an action", { Block => "block", Log => "log" });

impl Pattern {
    /// Validates the pattern and fills in defaults.
    pub(crate) fn checked(mut self, budget: &mut MemoryBudget) -> Result<Self, Invalid> {
        self.compile(None, budget)?;
        if self.id.is_unset() {
            self.id = Id::derive("pattern", &self);
        }
        Ok(self)
    }

    pub(crate) fn blocks(&self) -> bool {
        self.action == Action::Block
    }

    pub(super) fn compile(
        &self,
        profile: Option<&Name>,
        budget: &mut MemoryBudget,
    ) -> Result<Matcher, Invalid> {
        budget.take(0)?;
        let rule = RuleRef { profile: profile.cloned(), id: self.id.clone() };
        let matcher = Matcher::new(vec![(rule, &self.pattern)])?;
        budget.take(matcher.regex.memory_usage())?;
        Ok(Matcher {
            blocks: self.blocks(),
            head: self.scan_headers,
            body: self.scan_body,
            except_hosts: self.except_hosts.clone(),
            ..matcher
        })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} matches of {:?}", self.action, self.pattern)?;
        for (scanned, part) in [(self.scan_headers, "headers"), (self.scan_body, "bodies")] {
            if !scanned {
                write!(f, " but not in {part}")?;
            }
        }
        self.except_hosts.iter().try_for_each(|host| write!(f, " except to {host}"))
    }
}

/// The memory used so far by the compiled patterns of one file or one policy.
#[derive(Debug, Default)]
pub(crate) struct MemoryBudget(usize);

impl MemoryBudget {
    fn take(&mut self, bytes: usize) -> Result<(), Invalid> {
        self.0 += bytes;
        match self.0 <= MAX_COMPILED_TOTAL {
            true => Ok(()),
            false => Err(Invalid("the patterns compile to more than 64 MiB in all".into())),
        }
    }
}

/// One or more patterns that share their settings, searched for in one pass.
#[derive(Debug)]
pub(super) struct Matcher {
    regex: Regex,
    /// For each pattern, its name and whether it has a look-around assertion such as `\b`.
    rules: Vec<(RuleRef, bool)>,
    pub(super) shortest: usize,
    pub(super) blocks: bool,
    /// A match with this suffix is an example from documentation, not a secret.
    pub(super) example_suffix: Option<&'static [u8]>,
    head: bool,
    body: bool,
    except_hosts: Vec<HostPattern>,
}

pub(super) enum Match<'a> {
    Certain(&'a RuleRef),
    /// The match depends on a byte that has not arrived yet.
    Possible,
}

impl Matcher {
    pub(super) fn new(patterns: Vec<(RuleRef, &str)>) -> Result<Self, Invalid> {
        let mut rules = Vec::new();
        let mut trees = Vec::new();
        let mut shortest = usize::MAX;
        for (rule, source) in patterns {
            let tree = parse(source)?;
            match tree.properties().minimum_len() {
                Some(0) => return Err(Invalid("the pattern matches every request".into())),
                length => shortest = shortest.min(length.unwrap_or(usize::MAX)),
            }
            rules.push((rule, !tree.properties().look_set().is_empty()));
            trees.push(tree);
        }
        let config = Regex::config()
            .nfa_size_limit(Some(MAX_COMPILED))
            .which_captures(WhichCaptures::Implicit)
            .utf8_empty(false);
        let regex = Regex::builder()
            .configure(config)
            .build_many_from_hir(&trees)
            .map_err(|_| Invalid("the pattern compiles to more than 4 MiB".into()))?;
        Ok(Self {
            regex,
            rules,
            shortest,
            blocks: true,
            example_suffix: None,
            head: true,
            body: true,
            except_hosts: Vec::new(),
        })
    }

    pub(super) fn applies(&self, part: Part, host: Option<&Host>) -> bool {
        let excepted = host.is_some_and(|host| self.except_hosts.iter().any(|p| p.matches(host)));
        !excepted
            && match part {
                Part::Head => self.head,
                Part::Body => self.body,
                Part::Anywhere => true,
            }
    }

    pub(super) fn find(&self, view: View<'_>) -> Option<Match<'_>> {
        // If the stream's start was dropped, the first byte is only context for `^` and `\b`.
        let start = usize::from(view.cut_start).min(view.bytes.len());
        let is_example = |text: &[u8]| self.example_suffix.is_some_and(|end| text.ends_with(end));
        let from = |start: usize| self.regex.find(Input::new(view.bytes).range(start..));
        // Keep searching inside an example, or a key could be hidden by wrapping it in one.
        let mut found = from(start)?;
        while is_example(&view.bytes[found.range()]) {
            found = from(found.start() + 1)?;
        }
        let (rule, looks_around) = &self.rules[found.pattern().as_usize()];
        match *looks_around && view.cut_end && found.end() == view.bytes.len() {
            true => Some(Match::Possible),
            false => Some(Match::Certain(rule)),
        }
    }
}

/// Parses with byte classes, so that `\w` and `.` also match in text that is not UTF-8. Falls back
/// to Unicode mode if the pattern needs it.
fn parse(source: &str) -> Result<regex_syntax::hir::Hir, Invalid> {
    if source.len() > MAX_SOURCE {
        return Err(Invalid("the pattern is longer than 4096 bytes".into()));
    }
    let attempt = |unicode| {
        let mut parser = regex_syntax::ParserBuilder::new().utf8(false).unicode(unicode).build();
        parser.parse(source).map_err(|error| match error {
            regex_syntax::Error::Parse(error) => error.kind().to_string(),
            regex_syntax::Error::Translate(error) => error.kind().to_string(),
            other => other.to_string(),
        })
    };
    let parsed = attempt(false).or_else(|_| attempt(true));
    parsed.map_err(|why| Invalid(format!("the pattern is not a linear-time regex: {why}")))
}
