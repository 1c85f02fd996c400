//! Patterns for the names of branches and tools, in which `*` stands for any text.

use std::collections::BTreeSet;
use std::str::FromStr;

use serde_with::{DeserializeFromStr, SerializeDisplay};

use crate::protocol::git::{RefUpdate, is_ref_name};
use crate::{Invalid, Name, text_type};

const MEMBER: &str = "{member}";
const MAX_LENGTH: usize = 256;

/// An entry of `push_branches`, such as `umbra/{member}/*`. A `*` also matches slashes.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, SerializeDisplay, DeserializeFromStr)]
pub struct BranchPattern(String);
text_type!(BranchPattern);

impl BranchPattern {
    /// The pattern with `{member}` filled in. With no member, as in a check of a file, it is `*`.
    pub fn for_member(&self, member: Option<&Name>) -> String {
        self.0.replace(MEMBER, member.map_or("*", Name::as_str))
    }

    /// Whether `branch`, which is written without `refs/heads/`, matches.
    pub fn matches(&self, branch: &str, member: Option<&Name>) -> bool {
        matches(&self.for_member(member), branch)
    }
}

impl FromStr for BranchPattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let pattern = text.trim();
        let pattern = pattern.strip_prefix("refs/heads/").unwrap_or(pattern);
        let example = pattern.replace(MEMBER, "a").replace('*', "a");
        let problem = if pattern.len() > MAX_LENGTH {
            "it is longer than 256 bytes"
        } else if example.contains(['{', '}']) {
            "only {member} can be filled in"
        } else if pattern.starts_with("refs/") {
            "only branches can be allowed, so leave out refs/"
        } else if !is_ref_name(&example) {
            "no branch can have such a name. Only * is a wildcard"
        } else {
            return Ok(Self(pattern.into()));
        };
        Err(Invalid(format!("{text:?} is not a pattern for branches: {problem}")))
    }
}

/// Checks that a push only creates or moves branches that match. The error is a clause.
pub(crate) fn check_push(
    patterns: &BTreeSet<BranchPattern>,
    member: Option<&Name>,
    updates: &[RefUpdate],
) -> Result<(), String> {
    let patterns = Vec::from_iter(patterns.iter().map(|pattern| pattern.for_member(member)));
    for update in updates {
        let problem = match update.name.strip_prefix("refs/heads/") {
            _ if update.is_deletion() => "it deletes a ref",
            None => "it changes a ref that is not a branch",
            Some(branch) if patterns.iter().any(|pattern| matches(pattern, branch)) => continue,
            Some(_) => "it changes another branch",
        };
        return Err(format!(
            "{problem}, and this sandbox may only push to {}",
            patterns.join(", ")
        ));
    }
    Ok(())
}

/// An entry of `mcp_tools`, such as `search_*`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, SerializeDisplay, DeserializeFromStr)]
pub(crate) struct ToolPattern(String);
text_type!(ToolPattern);

impl ToolPattern {
    pub(crate) fn matches(&self, tool: &str) -> bool {
        matches(&self.0, tool)
    }
}

impl FromStr for ToolPattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let pattern = text.trim();
        let fits = (1..=MAX_LENGTH).contains(&pattern.len())
            && !pattern.contains(|c: char| c.is_control() || ",?[".contains(c));
        let advice = "give one name of up to 256 bytes, in which only * is a wildcard";
        let invalid = || Invalid(format!("{text:?} is not a pattern for tools: {advice}"));
        fits.then(|| Self(pattern.into())).ok_or_else(invalid)
    }
}

fn matches(pattern: &str, text: &str) -> bool {
    let Some((prefix, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, suffix) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = text.strip_prefix(prefix).and_then(|text| text.strip_suffix(suffix));
    let find_in_order =
        |text| middle.split('*').try_fold(text, |rest: &str, part| Some(rest.split_once(part)?.1));
    between.and_then(find_in_order).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_matches_any_text_and_a_member_only_their_own_name() {
        let bob = "bob".parse().ok();
        for (pattern, matching, other) in [
            ("umbra/{member}/*", "umbra/bob/fix/typo", "umbra/bobby/fix"),
            (" refs/heads/dev ", "dev", "dev/1"),
            ("a*a", "aa", "a"),
            ("*-x-*-y", "1-x-2-y", "1-y-2-x"),
        ] {
            let pattern: BranchPattern = pattern.parse().unwrap();
            assert!(pattern.matches(matching, bob.as_ref()), "{pattern}");
            assert!(!pattern.matches(other, bob.as_ref()), "{pattern}");
        }
        for pattern in ["", "a/", "a b", "fix-?", "{user}/*", "refs/tags/*", &"a".repeat(257)] {
            assert!(pattern.parse::<BranchPattern>().is_err(), "{pattern}");
        }
    }
}
