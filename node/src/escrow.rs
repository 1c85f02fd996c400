//! Key escrow. A gateway keeps encrypted copies of its secrets on disk, to get them back after a
//! reboot. Only the devices of a secret's setter can release the key to a copy.

use std::collections::{BTreeSet, HashMap};
use std::fs::DirEntry;
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use tokio::task::block_in_place;
use umbra_ledger::act::Reseal;
use umbra_ledger::{Cvm, Escrow, EscrowKey, Hash, OpeningKey, PublicKey, Secret, Team, cbor};
use umbra_mesh::{Admitted, MeshError, Responder};
use umbra_store::{AtPath, StoreError, files};

use crate::Node;
use crate::reseal::{MAX_SEALS, seal};

const CLOCK_SKEW: Duration = Duration::from_secs(3600);

const MAGIC: &[u8] = b"umbra-escrow-1\n";

/// The folder with a file for each secret, named after the record that set it.
pub(crate) struct Escrows<'a> {
    node: &'a Node,
    key: &'a OpeningKey,
    folder: PathBuf,
}

impl<'a> Escrows<'a> {
    pub(crate) fn of(node: &'a Node, key: &'a OpeningKey) -> Self {
        Self { node, key, folder: node.folder.path().join("escrow") }
    }

    /// Keeps a file for each secret that the gateway holds. Runs for as long as the node does.
    pub(crate) async fn keep_current(&self) {
        let mut watch = self.node.replica.watch();
        let mut written = HashMap::new();
        loop {
            let team = watch.borrow_and_update().clone();
            if let Some(team) = team
                && let Err(error) = block_in_place(|| self.update(&team, &mut written))
            {
                tracing::error!("cannot write the secrets to escrow: {error}");
            }
            let _ = watch.changed().await;
        }
    }

    /// `written` maps each secret to the devices that could release the file that this boot last
    /// wrote.
    fn update(
        &self,
        team: &Team,
        written: &mut HashMap<Hash, BTreeSet<PublicKey>>,
    ) -> Result<(), StoreError> {
        let Some(own) = team.cvms.get(&self.node.cvm).and_then(|it| it.node()) else {
            return Ok(());
        };
        for secret in &team.secrets {
            let holders = team.escrow_holders(secret);
            if written.get(&secret.record) != Some(&holders)
                && let Ok(value) = self.key.open(&team.id, secret)
            {
                let path = self.path(secret);
                let escrow = Escrow::new(team, own, secret, &value).at(&path)?;
                files::create_folder(&self.folder)?;
                files::write(&path, &[MAGIC, &cbor::encode(&escrow)].concat())?;
                written.insert(secret.record, holders);
            }
        }
        // A replica that is being refilled may lack secrets that are still valid. So delete a file
        // only if its record has been replaced or removed, or was written well before a checkpoint
        // that has dropped it.
        let checkpoint = UNIX_EPOCH + Duration::from_millis(team.checkpoints.time.unwrap_or(0));
        let is_old = |entry: &DirEntry| {
            entry
                .metadata()
                .and_then(|it| it.modified())
                .is_ok_and(|it| it + CLOCK_SKEW < checkpoint)
        };
        let current = BTreeSet::from_iter(team.secrets.iter().map(|it| it.record));
        for entry in self.folder.read_dir().into_iter().flatten().flatten() {
            let record = entry.file_name().to_str().and_then(|name| name.parse::<Hash>().ok());
            if let Some(record) = record.filter(|it| !current.contains(it))
                && (self.node.replica.ledger()?.get(&record).is_some() || is_old(&entry))
            {
                files::remove(&entry.path())?;
                written.remove(&record);
            }
        }
        Ok(())
    }

    /// Sends `device` its escrow keys for the secrets that this boot lacks, and restores the
    /// secrets whose keys it releases.
    pub(crate) async fn restore(
        &self,
        device: &Admitted,
        mut responder: Responder<Vec<EscrowKey>, Vec<EscrowKey>>,
    ) -> Result<(), MeshError> {
        let Some(team) = self.node.replica.team() else { return Ok(()) };
        let Some(own) = team.cvms.get(&self.node.cvm) else { return Ok(()) };
        let lost = block_in_place(|| self.lost(&team, own, device.key()));
        let keys =
            Vec::from_iter(lost.iter().filter_map(|(_, it)| it.key_for(device.key()).cloned()));
        responder.send(Ok(keys)).await?;

        let released = responder.receive().await?;
        let seals = Vec::from_iter(lost.iter().filter_map(|(secret, escrow)| {
            let key = released.iter().find(|it| it.secret == secret.record)?;
            seal(&team, own, secret, &escrow.open(&team, secret, key, self.key)?)
        }));
        for seals in seals.chunks(MAX_SEALS) {
            self.node.sign("restore secrets from escrow", Reseal { seals: seals.to_vec() }.into());
        }
        responder.acknowledge(Ok(())).await
    }

    /// The secrets that this boot lacks, and that `device` could release.
    fn lost<'t>(&self, team: &'t Team, own: &Cvm, device: &PublicKey) -> Vec<(&'t Secret, Escrow)> {
        let is_lost =
            |it: &&Secret| !it.is_held_by(own) && team.escrow_holders(it).contains(device);
        team.secrets.iter().filter(is_lost).filter_map(|it| Some((it, self.read(it)?))).collect()
    }

    fn read(&self, secret: &Secret) -> Option<Escrow> {
        cbor::decode(files::read(&self.path(secret)).ok()??.strip_prefix(MAGIC)?).ok()
    }

    fn path(&self, secret: &Secret) -> PathBuf {
        self.folder.join(secret.record.to_string())
    }
}
