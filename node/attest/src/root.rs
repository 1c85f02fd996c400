//! The root of trust for quotes and collateral: Intel's, or a team's emulator's.

use data_encoding::HEXLOWER;
use sha2::{Digest, Sha256};
use umbra_ledger::TeamId;
use x509_parser::pem::Pem;

use crate::Collateral;

/// SHA-256 of the certificate of the Intel SGX Root CA.
const INTEL: &str = "44a0196b2b99f889b8e149e95b807a350e7424964399e885a7cbb8ccfab674d3";
/// Intel's chains have two or three certificates.
const MAX_CHAIN: usize = 3;

/// A root of trust.
#[derive(Debug)]
pub struct Root(Option<Emulated>);

#[derive(Debug)]
struct Emulated {
    certificate: Vec<u8>,
    collateral: Collateral,
}

impl Root {
    /// Intel's root, for hardware.
    pub const INTEL: Self = Self(None);

    /// The root of a team's emulated machines, with collateral that does not expire.
    pub fn emulated(team: &TeamId) -> Self {
        let (certificate, documents) = crate::emulator::root_and_collateral(team);
        let collateral = Collateral::unverified(documents);
        Self(Some(Emulated { certificate, collateral }))
    }

    /// The root's name, for messages.
    pub(crate) fn name(&self) -> &'static str {
        if self.0.is_some() { "this team's emulator" } else { "Intel's hardware" }
    }

    /// Whether `chain` ends in this root's certificate.
    pub(crate) fn anchors(&self, chain: &[Vec<u8>]) -> bool {
        chain.last().is_some_and(|last| match &self.0 {
            Some(emulated) => emulated.certificate == *last,
            None => HEXLOWER.encode(&Sha256::digest(last)) == INTEL,
        })
    }

    pub(crate) fn verifier(&self) -> dcap_qvl::verify::QuoteVerifier {
        match &self.0 {
            Some(emulated) => dcap_qvl::verify::QuoteVerifier::new(emulated.certificate.clone()),
            None => dcap_qvl::verify::QuoteVerifier::new_prod(),
        }
    }

    /// The collateral that applies until newer arrives. Only the emulator has any.
    pub(crate) fn builtin_collateral(&self) -> Option<&Collateral> {
        self.0.as_ref().map(|emulated| &emulated.collateral)
    }
}

/// Parses a PEM chain into DER certificates, the leaf first.
pub(crate) fn certificates(chain: &[u8]) -> Option<Vec<Vec<u8>>> {
    let blocks = Pem::iter_from_buffer(chain).take(MAX_CHAIN + 1);
    let chain: Vec<_> = blocks.map(|pem| Some(pem.ok()?.contents)).collect::<Option<_>>()?;
    (2..=MAX_CHAIN).contains(&chain.len()).then_some(chain)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_chain_has_up_to_three_certificates() {
        let block = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
        let read = |count| super::certificates(block.repeat(count).as_bytes()).map(|it| it.len());
        assert_eq!([3, 4, 100_000].map(read), [Some(3), None, None]);
    }
}
