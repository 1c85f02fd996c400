//! The cryptography of a node's TLS connections. This crate does no I/O, and
//! decides nothing about whom to trust.

use rustls::crypto::{CryptoProvider, aws_lc_rs, ring};

/// AWS-LC, which has post-quantum key exchange, with ring's AES-GCM for TLS 1.3. Only ring uses the
/// vector AES instructions on processors that lack AVX-512, and there it is twice as fast.
pub fn provider() -> CryptoProvider {
    let faster = [
        ring::cipher_suite::TLS13_AES_128_GCM_SHA256,
        ring::cipher_suite::TLS13_AES_256_GCM_SHA384,
    ];
    let mut provider = aws_lc_rs::default_provider();
    for suite in &mut provider.cipher_suites {
        *suite = faster.into_iter().find(|it| it.suite() == suite.suite()).unwrap_or(*suite);
    }
    provider
}
