//! Who a node is: its keys, its enrolment, and keeping the ledger told where it listens.

use std::sync::Arc;

use tokio::task::block_in_place;
use umbra_attest::{Emulator, Quoter, enrolment_report_data};
use umbra_ledger::act::{Announce, Attestation, CvmRole, Enrol, consent};
use umbra_ledger::{Act, CvmId, OpeningKey, Purpose, RawRecord, Record, SigningKey, Ticket, cbor};
use umbra_mesh::{Credential, Multiaddr};
use umbra_rules::Name;
use umbra_store::{AtPath, NodeFolder, NodeLock, StoreError, files};

use crate::{Node, NodeError};

const PORT_FILE: &str = "port";

pub(crate) struct Identity {
    pub(crate) cvm: CvmId,
    pub(crate) role: CvmRole,
    pub(crate) key: SigningKey,
    enrolment: RawRecord,
    quoter: Arc<dyn Quoter>,
}

impl Identity {
    pub(crate) fn role_of(ticket: &Ticket) -> Result<CvmRole, NodeError> {
        match ticket.purpose {
            Purpose::Boot { attestation: Attestation::Tdx, .. } => Err(NodeError::NoHardware),
            Purpose::Boot { role, .. } => Ok(role),
            _ => Err(NodeError::NotABootTicket),
        }
    }

    /// Reads the node's keys, or makes them on its first boot.
    pub(crate) fn load(
        folder: &NodeFolder,
        ticket: &Ticket,
        emulate: Option<&Name>,
    ) -> Result<Self, NodeError> {
        let Purpose::Boot { cvm, role, ref image, .. } = ticket.purpose else {
            return Err(NodeError::NotABootTicket);
        };
        let owner = [ticket.team.0, cvm.0].concat();
        if *files::read_or_create(&folder.identity(), || Ok(owner.clone()))? != owner {
            return Err(NodeError::OtherCvm);
        }
        let key = SigningKey::from_seed(&*files::seed(&folder.path().join("node.key"))?);
        let quoter =
            Arc::new(Emulator::boot(&ticket.team, &cvm, role, emulate.unwrap_or(image), None));
        let sealing = (role == CvmRole::Gateway)
            .then(|| opening_key(folder))
            .transpose()?
            .map(|key| key.public());
        let report_data = enrolment_report_data(&ticket.team, &key.public(), sealing.as_ref());
        let quote = quoter.quote(&report_data).map_err(NodeError::Quote)?;
        let enrol =
            Enrol { cvm, sealing, quote, proof: consent(&ticket.key, &ticket.team, &key.public()) };
        // Its only parent is the launch, whose hash is the CVM's id, so it needs no ledger.
        let record =
            Record::sign(&key, Some(ticket.team), vec![cvm], umbra_store::now(), &enrol.into());
        let path = folder.path().join("enrolment");
        let enrolment = match files::read(&path)? {
            Some(accepted) => cbor::decode(&accepted).at(&path)?,
            None => record.at(&path)?.raw().clone(),
        };
        Ok(Self { cvm, role, key, enrolment, quoter })
    }

    pub(crate) fn credential(&self) -> Credential {
        Credential::Node { enrolment: self.enrolment.clone(), quoter: self.quoter.clone() }
    }

    /// Puts the enrolment into the ledger once there is one, and then each change of address.
    pub(crate) async fn stay_listed(&self, node: &Node, lock: &NodeLock) -> Result<(), NodeError> {
        let (mut team, mut listening) = (node.replica.watch(), node.mesh.addresses());
        let mut announced = Vec::new();
        loop {
            let mut addresses: Vec<String> =
                listening.borrow_and_update().iter().map(Multiaddr::to_string).collect();
            addresses.sort();
            if addresses != announced {
                let port = addresses
                    .first()
                    .and_then(|address| address.rsplit('/').next())
                    .unwrap_or_default();
                files::write(&node.folder.path().join(PORT_FILE), port.as_bytes())?;
                lock.announce(addresses.clone())?;
                tracing::info!("listening on {}", addresses.join(" "));
                announced = addresses;
            }
            team.mark_unchanged();
            if let Err(error) = block_in_place(|| self.list(node, &announced)) {
                tracing::error!("cannot tell the team where this node is: {error}");
            }
            tokio::select! {
                _ = team.changed() => {}
                _ = listening.changed() => {}
            }
        }
    }

    fn list(&self, node: &Node, addresses: &[String]) -> Result<(), StoreError> {
        let Some(team) = node.replica.team() else { return Ok(()) };
        let Some(cvm) = team.cvms.get(&self.cvm) else { return Ok(()) };
        match cvm.nodes.iter().find(|listed| listed.key == self.key.public()) {
            None => {
                // A peer has admitted this enrolment, so it is the one for all later boots.
                files::write(
                    &node.folder.path().join("enrolment"),
                    &cbor::encode(&self.enrolment),
                )?;
                node.replica.absorb(vec![self.enrolment.clone()]).map(drop)
            }
            Some(listed) if listed.addresses != addresses => {
                let announce = Act::from(Announce { cvm: self.cvm, addresses: addresses.to_vec() });
                node.replica.sign(&self.key, |_| Ok(announce)).map(drop)
            }
            Some(_) => Ok(()),
        }
    }
}

/// An emulated gateway keeps this key in a file, where whoever controls the machine can read it.
pub(crate) fn opening_key(folder: &NodeFolder) -> Result<OpeningKey, StoreError> {
    Ok(OpeningKey::from_seed(&*files::seed(&folder.path().join("opening.key"))?))
}

/// Loopback, at the port that the node had last time if that is still free.
pub(crate) fn loopback(folder: &NodeFolder) -> Multiaddr {
    let last = std::fs::read_to_string(folder.path().join(PORT_FILE))
        .ok()
        .and_then(|port| port.parse::<u16>().ok());
    // libp2p would share a port with another node, so a plain socket asks first.
    let port =
        last.filter(|port| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap_or(0);
    format!("/ip4/127.0.0.1/tcp/{port}").parse().expect("any port makes a valid address")
}
