//! libp2p's TLS, in which each side proves an Ed25519 key, with nothing kept of a session.

use std::io;
use std::sync::Arc;

use libp2p::identity::Keypair;
use libp2p::tls;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, CommonState, NoKeyLog, ServerConfig};
use umbra_ledger::{PublicKey, SigningKey};

pub(crate) fn keypair(key: &SigningKey) -> Keypair {
    Keypair::ed25519_from_bytes(*key.seed()).expect("any 32 bytes are a seed")
}

pub(crate) fn client(key: &SigningKey) -> io::Result<Arc<ClientConfig>> {
    let mut config = tls::make_client_config(&keypair(key), None).map_err(io::Error::other)?;
    // libp2p would write session keys to whatever file SSLKEYLOGFILE names.
    (config.key_log, config.resumption) =
        (Arc::new(NoKeyLog), rustls::client::Resumption::disabled());
    Ok(Arc::new(config))
}

pub(crate) fn server(key: &SigningKey) -> io::Result<Arc<ServerConfig>> {
    let mut config = tls::make_server_config(&keypair(key)).map_err(io::Error::other)?;
    (config.key_log, config.send_tls13_tickets) = (Arc::new(NoKeyLog), 0);
    Ok(Arc::new(config))
}

/// libp2p's TLS sends no name, and rustls sends none for an address.
pub(crate) fn nameless() -> ServerName<'static> {
    std::net::Ipv4Addr::UNSPECIFIED.into()
}

/// The key that the other side has proved.
pub(crate) fn peer(connection: &CommonState) -> Option<PublicKey> {
    crate::key_of(
        &tls::certificate::parse(connection.peer_certificates()?.first()?).ok()?.peer_id(),
    )
}
