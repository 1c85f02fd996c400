//! The masker, with any secret, over any stream, cut anywhere.

use std::sync::Arc;

use serde_json::json;
use umbra_rules::{Injection, Mask, Masker, SecretValue};

use crate::input::{cut, fields, join};

/// Stands for the secret in a response, since a fuzzer seldom writes the same text twice.
const ECHO: u8 = b'$';

/// The input is the chunk boundaries, the pauses, a secret and a response. Masking in chunks must equal
/// masking the whole response, change bytes only to stars, and leave no copy of the secret.
pub fn check(input: &[u8]) -> bool {
    let [cuts, pauses, secret, response] = fields(input);
    let Ok(secret) = SecretValue::new(String::from_utf8_lossy(secret).into()) else { return false };
    let injection = json!({
        "match": {"host": "a.test"}, "header": "authorization", "value_from": {"user_secret": "s"},
        "value_template": "user:${secret}", "encoding": "basic",
    });
    let injection: Injection = serde_json::from_value(injection).unwrap();
    let mask = Arc::new(Mask::new([(&secret, vec![&injection])]));
    let echo = secret.expose().trim().as_bytes();
    let between: Vec<&[u8]> = response.splitn(8, |byte| *byte == ECHO).collect();
    let response = between.join(echo);

    let whole = mask.apply(&response).unwrap_or_else(|| response.clone());
    assert_eq!(whole.len(), response.len());
    assert!(whole.iter().zip(&response).all(|(out, came)| out == came || *out == b'*'));
    for (came, out) in response.windows(echo.len()).zip(whole.windows(echo.len())) {
        assert!(came != echo || out.iter().all(|byte| *byte == b'*'), "an echo is left");
    }

    let mut masker = Masker::new(mask);
    let mut streamed = Vec::new();
    for (number, chunk) in cut(cuts, &response).into_iter().enumerate() {
        streamed.extend(masker.push(chunk).unwrap_or_else(|| chunk.to_vec()));
        if pauses.get(number).is_some_and(|pause| pause % 2 == 1) {
            streamed.extend(masker.flush_on_pause());
        }
    }
    streamed.extend(masker.finish());
    assert_eq!(streamed, whole);
    true
}

/// Secrets that overlap themselves, and their echoes in each spelling.
pub fn seeds() -> Vec<Vec<u8>> {
    let seeds = [
        ["\x01\x02\x03\x04", "0101", "abab", "a$ab $$\naba"],
        ["\x05\x09\x09", "110", "pa/s\"s", r#"$ pa\/s\"s pa%2Fs%22s cGEvcyJz dXNlcjpwYS9zInM="#],
    ];
    seeds.iter().map(|seed| join(&seed.map(str::as_bytes))).collect()
}
