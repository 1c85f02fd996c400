//! A node's keys and enrolment, and the task that keeps its addresses in the ledger up to date.

use std::sync::Arc;

use tokio::task::block_in_place;
use umbra_attest::{Model, QuoteQueue, enrolment_report_data};
use umbra_ledger::act::{Announce, Attestation, CvmRole, Enrol, consent};
use umbra_ledger::{
    Act, Cvm, CvmId, EnrolledNode, OpeningKey, Pccs, RawRecord, Record, SigningKey, Team, Ticket,
};
use umbra_mesh::{Credential, Multiaddr};
use umbra_store::{AtPath, Clock, NodeFolder, NodeLock, StoreError, files};

use crate::boot::{Boot, Slowed};
use crate::{Node, NodeError, Options};

const PORT_FILE: &str = "port";

pub(crate) struct Identity {
    pub(crate) cvm: CvmId,
    pub(crate) role: CvmRole,
    pub(crate) attestation: Attestation,
    /// The ticket's source of collateral.
    pub(crate) pccs: Option<Pccs>,
    /// The platform model of this machine.
    pub(crate) model: Option<Model>,
    pub(crate) key: SigningKey,
    /// The key with which a gateway opens sealed secrets.
    pub(crate) opening: Option<OpeningKey>,
    /// This boot's keys and quote.
    enrol: Enrol,
    /// The enrolment that the node shows to its peers.
    pub(crate) enrolment: RawRecord,
    pub(crate) quotes: Arc<QuoteQueue>,
}

impl Identity {
    /// Reads the node's keys, or creates them at the first boot.
    pub(crate) async fn load(
        folder: &NodeFolder,
        options: &Options,
        clock: &Clock,
    ) -> Result<Self, NodeError> {
        let Ticket { team, key: ticket, .. } = &options.ticket;
        let emulated = options.emulate_image.as_ref();
        let composed = options.composed.as_deref();
        let Boot { cvm, role, image, attestation, pccs, hardware, quoter } =
            Boot::bind(&options.ticket, emulated, composed).await?;
        let owner = [team.0, cvm.0].concat();
        if *files::read_or_create(&folder.identity(), || Ok(owner.clone()))? != owner {
            return Err(NodeError::OtherCvm);
        }
        let derive_key = async |purpose: String| match &hardware {
            Some(hardware) => hardware.key(&format!("umbra/1/{purpose}/{team}/{cvm}")).await,
            None => Ok(None),
        };
        let seed = derive_key("node".into())
            .await?
            .map_or_else(|| files::seed(&folder.path().join("node.key")), Ok)?;
        let key = SigningKey::from_seed(&seed);
        let opening = match (role, &hardware) {
            (CvmRole::Dev, _) => None,
            // Whoever controls an emulated gateway's machine can read this file. As on hardware, a
            // new image does not get the old one's key.
            (_, None) => Some(files::seed(&folder.path().join(format!("opening-{image}.key")))?),
            (_, Some(_)) => {
                let derive_key = derive_key(format!("opening/{image}")).await?;
                Some(derive_key.unwrap_or_else(|| umbra_ledger::random().into()))
            }
        };
        let opening = opening.map(|seed| OpeningKey::from_seed(&seed));
        let sealing = opening.as_ref().map(OpeningKey::public);
        let evidence =
            quoter.quote(enrolment_report_data(team, &key.public(), sealing.as_ref())).await?;
        let model = Model::of_quote(&evidence.quote).ok();
        let proof = consent(ticket, team, &key.public());
        let enrol = Enrol { cvm, sealing, evidence: evidence.into(), proof };
        // The enrolment's only parent is the launch, whose hash is the CVM's id. So a node can sign
        // it before it has a ledger.
        let act = enrol.clone().into();
        let record = Record::sign(&key, Some(*team), vec![cvm.record()], clock.now(), &act);
        let enrolment = record.at(folder.path())?.raw().clone();
        let quoter = match hardware {
            Some(_) => quoter,
            None => Arc::new(Slowed(quoter, options.emulate_quote_time)),
        };
        let quotes = Arc::new(QuoteQueue::new(quoter));
        Ok(Self { cvm, role, attestation, pccs, model, key, opening, enrol, enrolment, quotes })
    }

    pub(crate) fn credential(&self) -> Credential {
        Credential::Node { enrolment: self.enrolment.clone(), quotes: self.quotes.clone() }
    }

    /// Adds the enrolment to the ledger once the node has a ledger, and then each change of
    /// address.
    pub(crate) async fn keep_registered(
        &self,
        node: &Node,
        lock: &NodeLock,
        announce: &[Multiaddr],
    ) -> Result<(), NodeError> {
        let mut team = node.replica.watch();
        let mut listening = node.mesh.addresses();
        let mut announced = Vec::new();
        let public = Vec::from_iter(announce.iter().map(Multiaddr::to_string));
        loop {
            let addresses = reachable(&listening.borrow_and_update());
            if addresses != announced {
                let port =
                    addresses.first().and_then(|it| it.rsplit('/').next()).unwrap_or_default();
                files::write(&node.folder.path().join(PORT_FILE), port.as_bytes())?;
                lock.announce(addresses.clone())?;
                tracing::info!("listening on {}", addresses.join(" "));
                announced = addresses;
            }
            team.mark_unchanged();
            let addresses = if public.is_empty() { &announced } else { &public };
            if let Err(error) = block_in_place(|| self.list(node, addresses)) {
                tracing::error!("cannot record this node's addresses in the ledger: {error}");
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
            None => node.replica.ingest(vec![self.enrolment.clone()]).map(drop),
            Some(listed) if self.supersedes(node, &team, cvm, listed) => {
                node.replica.sign(&self.key, |_| Ok(self.enrol.clone().into())).map(drop)
            }
            Some(listed) if listed.addresses != addresses => {
                let announce = Act::from(Announce { cvm: self.cvm, addresses: addresses.to_vec() });
                node.replica.sign(&self.key, |_| Ok(announce)).map(drop)
            }
            Some(_) => Ok(()),
        }
    }

    /// Whether this boot's enrolment must replace the `listed` one so that secrets can be sealed to
    /// the gateway. That is so if the old sealing key existed only in memory, or if the old quote
    /// no longer verifies and this boot's does, as after a platform update.
    fn supersedes(&self, node: &Node, team: &Team, cvm: &Cvm, listed: &EnrolledNode) -> bool {
        let judge = node.replica.verifier();
        let collateral = node.replica.collateral().get();
        let is_valid =
            |it| judge.attest_enrolment(team, &collateral, cvm, it, node.replica.now()).is_ok();
        let own = EnrolledNode { evidence: self.enrol.evidence.clone(), ..listed.clone() };
        listed.sealing != self.enrol.sealing
            || (listed.sealing.is_some()
                && listed.evidence != own.evidence
                && !is_valid(listed)
                && is_valid(&own))
    }
}

/// Drops loopback and link-local addresses, unless there are no others.
fn reachable(listening: &[Multiaddr]) -> Vec<String> {
    let is_local = |address: &String| {
        ["/ip4/127.", "/ip6/::1/", "/ip6/fe80:"].iter().any(|start| address.starts_with(start))
    };
    let all: std::collections::BTreeSet<String> =
        listening.iter().map(Multiaddr::to_string).collect();
    let has_other = !all.iter().all(is_local);
    all.into_iter().filter(|address| !has_other || !is_local(address)).collect()
}

/// Whether a node has run in this folder before, far enough to listen.
pub(crate) fn has_listened(folder: &NodeFolder) -> bool {
    folder.path().join(PORT_FILE).exists()
}

/// Loopback, at the port that the node had last time if that is still free.
pub(crate) fn loopback(folder: &NodeFolder) -> Multiaddr {
    let last = std::fs::read_to_string(folder.path().join(PORT_FILE))
        .ok()
        .and_then(|port| port.parse::<u16>().ok());
    // libp2p sets SO_REUSEPORT and would share the port with another node, so test it with a plain
    // socket.
    let port =
        last.filter(|port| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap_or(0);
    format!("/ip4/127.0.0.1/tcp/{port}").parse().expect("any port makes a valid address")
}
