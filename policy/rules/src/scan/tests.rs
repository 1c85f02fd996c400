use data_encoding::{BASE64, BASE64_MIME, BASE64URL_NOPAD, HEXLOWER, HEXUPPER};
use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};

use super::*;

fn scanner(builtin: bool, patterns: &[&str]) -> Scanner {
    let name = "work".parse().unwrap();
    let patterns: Vec<Pattern> = patterns
        .iter()
        .map(|json| serde_json::from_str::<Pattern>(json).unwrap())
        .map(|pattern| pattern.checked(&mut MemoryBudget::default()).unwrap())
        .collect();
    let compiled = Patterns::compile(builtin, patterns.iter().map(|p| (&name, p)).collect());
    Scanner::new(Arc::new(compiled), "api.example.test".parse().ok())
}

/// How many bytes were let through before the stream was refused, or `None` if it was not.
fn sent_before_refusal(scanner: &Scanner, text: &[u8], chunk_size: usize) -> Option<usize> {
    let mut stream = scanner.stream();
    let mut sent = 0;
    let mut seen = 0;
    for chunk in text.chunks(chunk_size) {
        seen += chunk.len();
        match stream.push(chunk) {
            Ok(Progress::Clean) => sent = seen,
            Ok(Progress::Undecided) => {}
            Err(_) => return Some(sent),
        }
    }
    stream.finish().err().map(|_| sent)
}

/// One fake key of each format, built at run time so that secret scanners do not flag this file.
fn keys() -> Vec<String> {
    let filler = |length| "Zq7Xw3Lk9Vb2".chars().cycle().take(length).collect::<String>();
    vec![
        format!("AKIA{}", filler(16).to_uppercase()),
        format!("ghp_{}", filler(36)),
        format!("github_pat_{}_{}", filler(22), filler(59)),
        format!("sk-ant-api03-{}", filler(40)),
        format!("sk-proj-{}", filler(40)),
        format!("xoxb-{}-{}", "1234567890", filler(20)),
        format!("sk_live_{}", filler(24)),
        format!("AIzaSy{}", filler(33)),
        format!("-----BEGIN OPENSSH {} KEY-----\n{}", "PRIVATE", filler(40)),
    ]
}

fn encodings(key: &str) -> Vec<String> {
    let percent = |text: &str| text.bytes().map(|b| format!("%{b:02X}")).collect::<String>();
    let json = |text: &str| text.bytes().map(|b| format!("\\u{b:04x}")).collect::<String>();
    vec![
        key.to_owned(),
        percent(key),
        form_urlencoded::byte_serialize(key.as_bytes()).collect(),
        json(key),
        percent(&percent(key)),
        json(key).replace('\\', "\\\\"),
        BASE64.encode(key.as_bytes()),
        BASE64URL_NOPAD.encode(format!("u:{key}").as_bytes()),
        BASE64_MIME.encode(format!("{:50} {key}", "").as_bytes()).trim_end().to_owned(),
        percent(&BASE64.encode(key.as_bytes())),
        BASE64.encode(BASE64.encode(key.as_bytes()).as_bytes()),
        HEXLOWER.encode(key.as_bytes()),
        HEXUPPER.encode(key.as_bytes()),
    ]
}

#[test]
fn no_complete_key_is_let_through_in_any_encoding_wherever_the_stream_is_cut() {
    let scanner = scanner(true, &[]);
    for encoded in keys().iter().flat_map(|key| encodings(key)) {
        for tail in ["", "&and=more"] {
            let text = format!("path/x{encoded}{tail}");
            for chunk_size in [1, 7, 64, 4096] {
                let sent = sent_before_refusal(&scanner, text.as_bytes(), chunk_size);
                let whole = "path/x".len() + encoded.trim_end_matches('=').len();
                assert!(sent.is_some_and(|sent| sent < whole), "{text} by {chunk_size}: {sent:?}");
            }
        }
    }
}

#[test]
fn a_key_is_found_far_into_a_stream_and_the_same_stream_without_it_passes() {
    let scanner = scanner(true, &[]);
    let prose = "fn main() { println!(\"100% fine\\n\"); }\n".repeat(2000);
    let text = format!("{prose}{} {prose}", keys()[0]);
    for chunk_size in [1000, OVERLAP, prose.len() + 10] {
        assert!(sent_before_refusal(&scanner, text.as_bytes(), chunk_size).is_some());
        assert_eq!(sent_before_refusal(&scanner, prose.as_bytes(), chunk_size), None);
    }
}

#[test]
fn a_cut_is_not_mistaken_for_the_edge_of_a_word() {
    let scanner = scanner(false, &[r#"{"pattern": "\\bkey-[0-9]{4}\\b"}"#]);
    let padding = " ".repeat(OVERLAP - "key-1234".len());
    for text in ["key-12345", "%6bey-1234%35", &format!("monkey-1234{padding}  ")] {
        assert_eq!(sent_before_refusal(&scanner, text.as_bytes(), 1), None, "{text}");
    }
    assert_eq!(sent_before_refusal(&scanner, b"key-1234", 1), Some(7));
}

#[test]
fn line_breaks_do_not_push_a_pending_match_out_of_the_window() {
    let logging = r#"{"pattern": "note-me\\b", "action": "log"}"#;
    let scanner = scanner(true, &[logging]);
    let padded =
        |text: &str, breaks| BASE64URL_NOPAD.encode(text.as_bytes()) + &"\n".repeat(breaks);
    for (breaks, chunk_size) in [(OVERLAP, 30), (OVERLAP, 2 * OVERLAP), (5 * OVERLAP, 1000)] {
        let sent =
            |text: &str| sent_before_refusal(&scanner, padded(text, breaks).as_bytes(), chunk_size);
        assert_eq!(sent(&keys()[0]), Some(0));
        assert_eq!(sent(&keys()[0].to_lowercase()), None);

        let mut stream = scanner.stream();
        for chunk in padded("note-me", breaks).as_bytes().chunks(chunk_size) {
            assert_eq!(stream.push(chunk), Ok(Progress::Clean));
        }
        stream.finish().unwrap();
        assert_eq!(stream.log_matches().len(), 1);
    }
}

#[test]
fn an_example_that_is_wrapped_around_a_key_does_not_hide_it() {
    let wrapped = |inside: &str| format!("sk-proj-{inside:-<33}EXAMPLE");
    let mut scanner = scanner(true, &[]);
    assert!(scanner.scan_head("URL", wrapped(&keys()[0]).as_bytes()).is_err());
    assert!(scanner.scan_head("URL", wrapped("nothing").as_bytes()).is_ok());
}

#[test]
fn long_random_base64_and_documented_examples_raise_no_alarm() {
    let scanner = scanner(true, &[]);
    let mut rng = StdRng::seed_from_u64(5);
    let mut noise = vec![0; 300_000];
    rng.fill_bytes(&mut noise);
    let example = concat!("AKIA", "IOSFODNN7EXAMPLE -----BEGIN PRIVATE KEY-----\", \"");
    for text in [BASE64.encode(&noise), BASE64URL_NOPAD.encode(&noise), example.to_owned()] {
        let chunk_size = rng.random_range(20_000..70_000);
        assert_eq!(sent_before_refusal(&scanner, text.as_bytes(), chunk_size), None);
    }
}

#[test]
fn a_pattern_obeys_its_action_its_parts_and_its_exceptions() {
    let mut scanner = scanner(
        false,
        &[
            r#"{"id": "noted", "pattern": "note-me", "action": "log"}"#,
            r#"{"pattern": "body-only", "scan_headers": false}"#,
            r#"{"pattern": "excepted", "except_hosts": ["*.example.test"]}"#,
        ],
    );
    assert_eq!(scanner.scan_head("URL", b"note-me body-only excepted"), Ok(()));
    assert_eq!(scanner.log_matches()[0].id.as_str(), "noted");
    let refusal = scanner.stream().push(b"a body-only b").unwrap_err();
    assert_eq!(refusal.reason, Reason::SecretDetected);
    assert!(!refusal.detail.contains("body-only"));
}

#[test]
fn a_key_is_found_up_to_the_limits_on_its_encodings_and_its_length() {
    let scanner = scanner(false, &[r#"{"pattern": "key-[0-9]+-end"}"#]);
    let is_found = |text: String| sent_before_refusal(&scanner, text.as_bytes(), 1000).is_some();
    let escaped = |depth: usize| format!("%{}6bey-1-end", "25".repeat(depth - 1));
    assert_eq!([3, 4, 10_000].map(escaped).map(is_found), [true, false, false]);
    let long = |length: usize| format!("key-{}-end", "1".repeat(length - 8));
    assert_eq!([8 << 10, 80 << 10].map(long).map(is_found), [true, false]);
}
