//! Byte strings of a fixed length: raw in CBOR, and hex for people and JSON.

use sha2::{Digest, Sha256};

use crate::Domain;

macro_rules! fixed_bytes {
    ($(#[$doc:meta])* $name:ident, $length:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub [u8; $length]);

        impl $name {
            /// The first 12 hex digits, for display.
            pub fn short(&self) -> String {
                data_encoding::HEXLOWER.encode(&self.0[..6])
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(&data_encoding::HEXLOWER.encode(&self.0))
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(&self.short())
            }
        }

        impl std::str::FromStr for $name {
            type Err = umbra_rules::Invalid;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let bytes = data_encoding::HEXLOWER_PERMISSIVE.decode(text.trim().as_bytes()).ok();
                bytes.and_then(|bytes| bytes.try_into().ok()).map(Self).ok_or_else(|| {
                    umbra_rules::Invalid(format!("expected {} hex digits", 2 * $length))
                })
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                if to.is_human_readable() { to.collect_str(self) } else { to.serialize_bytes(&self.0) }
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                match from.is_human_readable() {
                    true => String::deserialize(from)?.parse().map_err(serde::de::Error::custom),
                    false => serde_bytes::deserialize(from).map(Self),
                }
            }
        }
    };
}
pub(crate) use fixed_bytes;

fixed_bytes!(
    /// A SHA-256 digest.
    Hash,
    32
);

impl Hash {
    /// The digest of `bytes`, prefixed with the tag of `domain`.
    pub fn of(domain: Domain, bytes: &[u8]) -> Self {
        Self(Sha256::new().chain_update(domain.tag()).chain_update(bytes).finalize().into())
    }
}
