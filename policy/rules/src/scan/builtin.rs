//! The well-known key formats.
//!
//! No pattern requires a word boundary on its left, because decoding a run of base64 can put noise
//! there. Each has a prefix and a length that random text is very unlikely to match.

use std::sync::{Arc, LazyLock};

use super::pattern::Matcher;
use crate::RuleRef;

const FORMATS: [(&str, &str); 8] = [
    ("aws-access-key", r"A[KS]IA[A-Z0-9]{16}\b"),
    ("github-token", r"gh[pousr]_[A-Za-z0-9]{36}|github_pat_[A-Za-z0-9]{22}_[A-Za-z0-9]{59}"),
    ("anthropic-key", r"sk-ant-[a-z]{2,8}[0-9]{2}-[A-Za-z0-9_-]{40}"),
    (
        "openai-key",
        r"sk-(?:proj|svcacct|admin)-[A-Za-z0-9_-]{40}|sk-[A-Za-z0-9]{20}T3BlbkFJ[A-Za-z0-9]{20}",
    ),
    (
        "slack-token",
        r"xox[abeprs]-[0-9]{8,14}-[A-Za-z0-9-]{20}|xapp-[0-9]-[A-Z0-9]{8,14}-[0-9]{8,14}-[a-z0-9]{20}",
    ),
    ("stripe-key", r"[rs]k_live_[A-Za-z0-9]{24}"),
    ("google-api-key", r"AIzaSy[A-Za-z0-9_-]{33}|GOCSPX-[A-Za-z0-9_-]{28}"),
    (
        "private-key",
        r"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----\s{0,80}(?:[A-Za-z-]{1,20}: [^\n]{1,80}\s{1,80}){0,3}[A-Za-z0-9+/]{40}",
    ),
];

pub(super) fn matcher() -> Arc<Matcher> {
    static MATCHER: LazyLock<Arc<Matcher>> = LazyLock::new(|| {
        let named = FORMATS.map(|(id, source)| {
            let id = format!("builtin:{id}").parse().expect("built-in ids are valid");
            (RuleRef { profile: None, id }, source)
        });
        let mut matcher = Matcher::new(named.into()).expect("built-in patterns compile");
        matcher.example_suffix = Some(b"EXAMPLE");
        Arc::new(matcher)
    });
    MATCHER.clone()
}
