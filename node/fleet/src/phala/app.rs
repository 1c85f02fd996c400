//! A machine's compose file, and its encrypted environment.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::agreement::{PrivateKey, UnparsedPublicKey, X25519, agree};
use aws_lc_rs::error::Unspecified;
use data_encoding::HEXLOWER_PERMISSIVE as HEX;
use serde_json::{Map, Value, json};
use umbra_ledger::Ticket;
use umbra_mesh::Multiaddr;

use crate::MachineSpec;
use crate::api::{Cause, sanitize};

/// The variables in which a node gets its address and its ticket.
pub(super) const VARIABLES: [&str; 2] = ["UMBRA_ADDRESS", "UMBRA_TICKET"];
const ALLOWED_VARIABLES: &str = "allowed_envs";

pub(super) struct Compose(Map<String, Value>);

impl Compose {
    /// The trusted compose file for `spec`, if it can work at Phala.
    pub(super) fn trusted(spec: &MachineSpec<'_>) -> Result<Self, Cause> {
        let image = spec.image;
        let fields: Map<String, Value> = serde_json::from_str(&spec.compose()?)
            .map_err(|why| format!("the compose file of {image} is not JSON: {why}"))?;
        // Phala's defaults differ from dstack's, so nothing is left to them.
        let required = [
            (ALLOWED_VARIABLES, json!(VARIABLES)),
            ("gateway_enabled", json!(true)),
            ("public_logs", json!(false)),
        ];
        match required.iter().find(|(name, value)| fields.get(*name) != Some(value)) {
            Some((name, value)) => {
                Err(format!("the compose file of {image} must set {name} to {value}"))
            }
            None => Ok(Self(fields)),
        }
    }

    /// A compose file as the API shows it, with a null for each field that the file lacks.
    pub(super) fn shown(mut fields: Map<String, Value>) -> Self {
        fields.retain(|_, value| !value.is_null());
        Self(fields)
    }

    /// Phala lists the variables in the file in the same step in which it stores their values.
    pub(super) fn has_environment(&self) -> bool {
        self.0.get(ALLOWED_VARIABLES).and_then(Value::as_array).is_some_and(|it| !it.is_empty())
    }

    pub(super) fn without_environment(&self) -> Self {
        let mut fields = self.0.clone();
        fields.insert(ALLOWED_VARIABLES.into(), json!([]));
        Self(fields)
    }

    /// Checks `actual` against this file, as every peer will once the machine shows its quote.
    pub(super) fn check(&self, actual: &Self) -> Result<(), Cause> {
        umbra_attest::check_compose(&json!(self.0).to_string(), &json!(actual.0).to_string())
            .map_err(|why| format!("the compose file that Phala has stored {}; read it in Phala's console, and if you trust that field, give it the same value in the image's compose files", sanitize(&why)))
    }

    /// The file to send. Phala adds a script of its own to one that has none.
    pub(super) fn request(&self) -> Value {
        let mut fields = self.0.clone();
        fields.entry("pre_launch_script").or_insert("".into());
        fields.into()
    }
}

/// The environment in dstack's format, in hex: a new X25519 key, a nonce, and AES-GCM under the shared secret.
pub(super) fn encrypted_environment(
    key: &str,
    address: &Multiaddr,
    ticket: &Ticket,
) -> Result<String, Cause> {
    let [address_name, ticket_name] = VARIABLES;
    let variables = json!({"env": [
        {"key": address_name, "value": address.to_string()},
        {"key": ticket_name, "value": ticket.encode().as_str()},
    ]});
    let encrypt = || {
        let key = HEX.decode(key.trim_start_matches("0x").as_bytes()).or(Err(Unspecified))?;
        let own = PrivateKey::generate(&X25519)?;
        let cipher = |shared: &[u8]| UnboundKey::new(&AES_256_GCM, shared).map(LessSafeKey::new);
        let cipher = agree(&own, UnparsedPublicKey::new(&X25519, key), Unspecified, cipher)?;
        let nonce = umbra_ledger::random();
        let mut text = variables.to_string().into_bytes();
        cipher.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::empty(),
            &mut text,
        )?;
        Ok(HEX.encode(&[own.compute_public_key()?.as_ref(), &nonce, &text].concat()))
    };
    encrypt().map_err(|Unspecified| "Phala's key for the environment is not an X25519 key".into())
}
