//! The scanner, over any text, cut anywhere.

use std::sync::LazyLock;

use data_encoding::{BASE64, HEXLOWER};
use umbra_rules::{Policy, Progress, Refusal, Scanner};

use crate::input::{cut, fields, join};
use crate::samples::{parsed, policy};

/// Short patterns, which a fuzzer can hit, with each kind of edge.
const PATTERNS: &str = r#"secret_patterns = [
    { id = "plain", pattern = 'hunter2!' },
    { id = "word", pattern = '\bkey-[0-9]{4}\b' },
    { id = "start", pattern = '^opening' },
    { id = "end", pattern = 'closing$' },
    { id = "spaced", pattern = 'pass word' },
    { id = "noted", pattern = 'note-me\b', action = "log" },
]"#;
/// Only these tell a `+` from a space, and so a form from other text.
const SPACED: [&str; 2] = ["spaced", "builtin:private-key"];
/// A filler makes a text longer than the scanner's window.
const FILLED: usize = 8 << 10;
/// With this much of the filler beside it, a match is well within the window.
const NEAR: usize = 64;
const MAX_PART: usize = 1 << 10;

/// The input is the chunk boundaries, a filler, and the texts before and after the filler. A stream is
/// refused exactly when its whole text is, and no part of a match is forwarded before the refusal.
pub fn check(input: &[u8]) -> bool {
    let [cuts, filler, before, after] = fields(input);
    if before.len().max(after.len()) > MAX_PART {
        return false;
    }
    let fill = |length: usize| filler.repeat(length.div_ceil(filler.len().max(1)));
    let text = [before, &fill(FILLED), after].concat();
    let near = [[before, &fill(NEAR)].concat(), [&fill(NEAR), after].concat()];
    let is_within_window = filler.is_empty() || near.iter().any(|near| whole(near).is_err());

    let mut stream = scanner().stream();
    let mut seen = 0;
    let mut sent = 0;
    let pushed = cut(cuts, &text).into_iter().try_for_each(|chunk| {
        seen += chunk.len();
        sent = if stream.push(chunk)? == Progress::Clean { seen } else { sent };
        Ok(())
    });
    match (pushed.and_then(|()| stream.finish()), whole(&text)) {
        (Ok(()), Ok(noted)) if filler.is_empty() => assert_eq!(stream.log_matches().len(), noted),
        (Ok(()), Err(refusal)) => assert!(!is_within_window, "{refusal}, but it has passed"),
        // The start of a text is a form until its first space comes.
        (Err(refusal), Ok(_)) => {
            assert!(SPACED.contains(&refusal.rule.as_ref().unwrap().id.as_str()), "{refusal}");
        }
        (Err(_), Err(_)) if filler.is_empty() => assert!(whole(&text[..sent]).is_ok(), "too late"),
        _ => {}
    }
    true
}

fn scanner() -> Scanner {
    static POLICY: LazyLock<Policy> = LazyLock::new(|| policy(PATTERNS));
    POLICY.scanner(&parsed("a.test"))
}

/// How many `log` patterns match a text that is judged whole.
fn whole(text: &[u8]) -> Result<usize, Refusal> {
    let mut scanner = scanner();
    scanner.scan_head("text", text).map(|()| scanner.log_matches().len())
}

/// Each pattern's match in each encoding, in short texts and in long ones.
pub fn seeds() -> Vec<Vec<u8>> {
    // Assembled here, so that no scanner takes this file for a leak.
    let aws = format!("AKIA{}", "Z7".repeat(8));
    let example = format!("sk-proj-{}EXAMPLE", "z".repeat(33));
    let pem = format!("-----BEGIN {} KEY-----\n{}", "PRIVATE", "z".repeat(40));
    let short = ["hunter2!", "key-1234", "opening", "closing", "pass+word", "note-me"];
    let mut seeds = Vec::new();
    for text in short.into_iter().chain([&*aws, &example, &pem]) {
        let percent = |text: &str| text.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let json = text.bytes().map(|byte| format!("\\u{byte:04x}")).collect();
        let base64 = BASE64.encode(text.as_bytes());
        let hex = HEXLOWER.encode(text.as_bytes());
        for encoded in [text.to_owned(), percent(text), json, percent(&base64), base64, hex] {
            seeds.push(join(&[&[3, 1, 4, 1, 5], b"", encoded.as_bytes(), b""]));
        }
        seeds.push(join(&[&[4, 242, 30], b"a, ", text.as_bytes(), text.as_bytes()]));
    }
    seeds
}
