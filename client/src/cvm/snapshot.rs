//! Snapshots of a sandbox's files, and new CVMs that start from one.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use umbra_ledger::Cvm;
pub use umbra_mesh::wire::{Snapshot, SnapshotAction as Action};
use umbra_rules::{Invalid, Name};

use super::{Launched, Spec, discard, launch, while_running};
use crate::{Client, Error, Result};

/// Where a new sandbox's files come from. It is written `CVM`, or `CVM:SNAPSHOT`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    /// The name of a dev CVM.
    pub cvm: String,
    /// One of its snapshots. Without one, its files are taken as they are now.
    pub snapshot: Option<Name>,
}

impl FromStr for Source {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Ok(match text.split_once(':') {
            Some((cvm, snapshot)) => Self { cvm: cvm.into(), snapshot: Some(snapshot.parse()?) },
            None => Self { cvm: text.into(), snapshot: None },
        })
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.cvm)?;
        self.snapshot.iter().try_for_each(|snapshot| write!(f, ":{snapshot}"))
    }
}

/// The member's own dev CVM called `name`.
pub fn own_cvm(client: &Client, name: &str) -> Result<Cvm> {
    let cvm = client.dev_cvm(Some(name))?;
    if cvm.owner == client.member()?.id {
        Ok(cvm)
    } else {
        Err(Error::NotOwner(client.cvm_name(&cvm)))
    }
}

/// Acts on the snapshots of `cvm`, and returns them afterwards, oldest first.
pub async fn apply(client: &Client, cvm: &Cvm, action: Action) -> Result<Vec<Snapshot>> {
    client.require_online("working with snapshots")?;
    while_running(client, cvm, async { Ok(client.dial(cvm).await?.snapshots(action).await?) }).await
}

/// Checks that the snapshot of `source` exists.
pub async fn check(client: &Client, source: &Source) -> Result<()> {
    let cvm = own_cvm(client, &source.cvm)?;
    let Some(name) = &source.snapshot else { return Ok(()) };
    let names =
        Vec::from_iter(apply(client, &cvm, Action::List).await?.into_iter().map(|it| it.name));
    names
        .contains(name)
        .then_some(())
        .ok_or_else(|| Error::not_found("snapshot", name.as_str(), names))
}

/// Launches a dev CVM with the files of `source`. If they cannot be copied, the CVM is deleted again.
pub async fn launch_from(client: &Client, spec: Spec, source: &Source) -> Result<Launched> {
    client.require_online("launching from a snapshot")?;
    let from = own_cvm(client, &source.cvm)?;
    let name = spec.name.clone();
    while_running(client, &from, async {
        let launched = launch(client, spec).await?;
        let cvm = client.cvm(name.as_str())?;
        let copy = async {
            let (from, to) = tokio::try_join!(client.dial(&from), client.dial(&cvm))?;
            from.copy_snapshot(source.snapshot.clone(), &to).await
        };
        match copy.await {
            Ok(()) => Ok(launched),
            Err(error) => discard(client, &cvm).await.and(Err(error.into())),
        }
    })
    .await
}
