//! Validated names and ids.

use std::str::FromStr;

use serde_with::{DeserializeFromStr, SerializeDisplay};
use sha2::{Digest, Sha256};

use crate::{Invalid, text_type};

/// The name of a team, member, device, profile, CVM or image. Letter case does not matter.
#[derive(
    Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr,
)]
pub struct Name(String);
text_type!(Name);

impl Name {
    /// The profile name that is reported for a rule from `cvm allow`.
    pub fn of_allowances() -> Self {
        Self("cvm-allow".into())
    }
}

impl FromStr for Name {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let name = text.trim().to_ascii_lowercase();
        let fits = name.len() <= 63
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        if !fits {
            return Err(Invalid(format!(
                "{text:?} is not a name: use up to 63 letters, digits, '.', '_' and '-', \
                 starting with a letter or digit"
            )));
        }
        Ok(Self(name))
    }
}

/// The id of a rule, pattern or injection, or the name of a secret.
#[derive(
    Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr,
)]
pub struct Id(String);
text_type!(Id);

impl Id {
    /// A readable id that depends only on `content`, for an entry that was given none.
    pub(crate) fn derive(stem: &str, content: &impl serde::Serialize) -> Self {
        let digest = Sha256::digest(serde_json::to_vec(content).unwrap_or_default());
        let stem = stem.replace('*', "any");
        let stem: String = stem.chars().filter(|c| is_id_char(*c)).take(60).collect();
        Self(format!("{stem}-{}", data_encoding::HEXLOWER.encode(&digest[..4])))
    }

    /// A placeholder until [`Id::derive`] is applied. No text parses to it.
    pub(crate) fn unset() -> Self {
        Self(String::new())
    }

    pub(crate) fn is_unset(&self) -> bool {
        self.0.is_empty()
    }
}

impl FromStr for Id {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let id = text.trim();
        if !(1..=100).contains(&id.len()) || !id.chars().all(is_id_char) {
            return Err(Invalid(format!(
                "{text:?} is not an id: use 1 to 100 letters, digits, '.', '_', ':' and '-'"
            )));
        }
        Ok(Self(id.to_owned()))
    }
}

fn is_id_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._:-".contains(c)
}

/// The candidate that `typed` most resembles.
pub fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let likeness = |candidate: &str| strsim::jaro_winkler(typed, candidate);
    candidates.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}
