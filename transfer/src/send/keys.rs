//! Detecting keys and passwords in files.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::LazyLock;

use regex_automata::meta::Regex;
use regex_automata::util::syntax;
use umbra_rules::{Scanner, decode_text};

use crate::Result;
use crate::error::IoContext;

const BLOCK: u64 = 1 << 20;

/// The files in which tools store passwords. A password has no format that the scanner could recognize.
const CREDENTIAL_FILES: &str = r"(?x) (^|/) (
    \.env (\.[^/]*)? | [^/]*\.env | \.envrc | [._]netrc | \.npmrc | \.yarnrc\.yml | \.pypirc | \.pgpass
    | \.git-credentials | credentials (\.toml|\.json)? | \.docker/config\.json | \.my\.cnf
) $";
const TEMPLATES: &str = r"\.(example|sample|template|dist)(\.env)?$";
/// A password in a URL, a value for a name such as `DB_PASSWORD`, or a line of `.pgpass`.
const PASSWORDS: &str = r#"(?xim)
    ://[^/\s:@]*:[^/\s@$]+@
    | (key|token|secret|password|passwd|pass|auth) ["']? [\ \t]* [=:\ \t] [\ \t]* ["']? [^\s"'$<=][^\s"']{3}
    | ^[^:\n]+:[0-9*]+:[^:\n]+:[^:\n]+:."#;

/// Scans for keys as the sandbox's gateway would, and for passwords if `path` is a credentials file.
pub(super) fn file_has_key(scanner: &Scanner, path: &Path) -> Result<bool> {
    let mut file = File::open(path).reading(path)?;
    let mut block = Vec::new();
    file.by_ref().take(BLOCK).read_to_end(&mut block).reading(path)?;
    // Some editors save as UTF-16. `decode_text` refuses it if it has no byte-order mark, but
    // removing the NUL bytes still turns its ASCII characters, and so any key, into plain text.
    let without_nuls = |_| block.iter().copied().filter(|byte| *byte != 0).collect();
    let text = decode_text(&block).map_or_else(without_nuls, String::into_bytes);
    if has_password(path, &text) || (text != block && is_secret(scanner, &text)) {
        return Ok(true);
    }
    let mut scan = scanner.stream();
    while !block.is_empty() {
        if scan.push(&block).is_err() {
            return Ok(true);
        }
        block.clear();
        file.by_ref().take(BLOCK).read_to_end(&mut block).reading(path)?;
    }
    Ok(scan.finish().is_err())
}

/// Whether a line of text has a key, or looks as if it sets a password.
pub fn may_hold_key(scanner: &Scanner, text: &str) -> bool {
    is_secret(scanner, text.as_bytes()) || has_password(Path::new(".env"), text.as_bytes())
}

/// Whether a file of any kind gives a random-looking value to a name such as `api_key`.
pub fn assigns_key(text: &[u8]) -> bool {
    static ASSIGNMENT: LazyLock<Regex> = LazyLock::new(|| {
        let source =
            r#"(?i-u)(?:key|token|secret|password)["']?[ \t]*[=:][ \t]*["']?[a-z0-9_+/-]{16,}"#;
        Regex::new(source).expect("it is valid")
    });
    // Placeholders and names of variables have few digits.
    let is_random = |found: &[u8]| found.iter().filter(|byte| byte.is_ascii_digit()).count() >= 3;
    ASSIGNMENT.find_iter(text).any(|found| is_random(&text[found.range()]))
}

pub(super) fn is_secret(scanner: &Scanner, text: &[u8]) -> bool {
    let mut scan = scanner.stream();
    scan.gather();
    scan.push(text).is_err() || scan.finish().is_err()
}

fn has_password(path: &Path, text: &[u8]) -> bool {
    static PATTERNS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
        let syntax = syntax::Config::new().unicode(false).utf8(false);
        let compile = |source| Regex::builder().syntax(syntax).build(source).expect("it is valid");
        [CREDENTIAL_FILES, TEMPLATES, PASSWORDS].map(compile)
    });
    let [files, templates, passwords] = &*PATTERNS;
    let name = path.as_os_str().as_encoded_bytes();
    files.is_match(name) && !templates.is_match(name) && passwords.is_match(text)
}
