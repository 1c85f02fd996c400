//! Finding the one repository that a search for issues or pull requests is confined to.
//!
//! `gh pr list --label bug` searches for `label:bug repo:acme/shop`. But GitHub joins several `repo:`
//! qualifiers with "or", and has operators and quotes that could switch one off.

const ADVICE: &str = "a search must have one repo:OWNER/REPO outside quotes and brackets, and no \
    org: or user:; put the words \"or\" and \"not\" in quotes or brackets";

pub(super) fn repository(query: &str) -> Result<&str, &'static str> {
    let lower_case = query.to_lowercase();
    let has_one_scope = lower_case.matches("repo:").count() == 1
        && !["org:", "user:", "owner:"].iter().any(|scope| lower_case.contains(scope));
    let has_odd_character = query.contains(|c: char| c == '\\' || (c.is_whitespace() && c != ' '));
    if !has_one_scope || has_odd_character {
        return Err(ADVICE);
    }
    let parts = Vec::from_iter(query.split('"'));
    let mut depth = 0_usize;
    let mut found = None;
    // Every second part is inside quotes.
    for (index, unquoted) in parts.iter().enumerate().step_by(2) {
        // A quote in the middle of a word may or may not be one to GitHub.
        let is_first = index == 0;
        let is_last = index + 1 == parts.len();
        let follows_quote =
            is_first || unquoted.starts_with([' ', ')', ',']) || (is_last && unquoted.is_empty());
        let precedes_quote = is_last
            || unquoted.ends_with([' ', '(', ':', ','])
            || (is_first && unquoted.is_empty());
        if !follows_quote || !precedes_quote || parts.len() % 2 == 0 {
            return Err(ADVICE);
        }
        for word in unquoted.split(' ') {
            found = found.or(word.strip_prefix("repo:").filter(|_| depth == 0));
            for piece in word.split_inclusive(['(', ')']) {
                // Inside brackets, an operator cannot reach the `repo:` outside them.
                let text = piece.trim_end_matches(['(', ')']).to_lowercase();
                depth = match piece.chars().next_back() {
                    _ if depth == 0 && ["or", "not"].contains(&text.as_str()) => {
                        return Err(ADVICE);
                    }
                    Some('(') => depth + 1,
                    Some(')') => depth.checked_sub(1).ok_or(ADVICE)?,
                    _ => depth,
                };
            }
        }
    }
    found.filter(|_| depth == 0).ok_or(ADVICE)
}
