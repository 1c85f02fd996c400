//! Sealing secrets to gateways, and unlocking them for a gateway that has rebooted.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::timeout;
use umbra_ledger::act::{Binding, CvmRole, SetSecret};
use umbra_ledger::{Cvm, CvmId, Enrolled, EscrowKey, MemberId, Place, Secret, Team};
use umbra_mesh::hosts::is_in_its_place;
use umbra_mesh::{Credential, Link, MeshError};
use umbra_rules::SecretValue;

use crate::{Device, DeviceError};

/// How long a sync spends on a gateway that has lost secrets.
const RESTORING: Duration = Duration::from_secs(5);

impl Device {
    /// Seals `value` to each gateway in an accepted place, after checking that its key was made in a
    /// trusted image.
    pub async fn seal(
        &self,
        binding: Binding,
        value: &SecretValue,
    ) -> Result<SetSecret, DeviceError> {
        let team = self.team();
        let setter = self.member()?.id;
        let mut seals = Vec::new();
        let mut images = BTreeSet::new();
        let mut doubt = None;
        for (gateway, node) in team.gateways().filter_map(|it| Some((it, it.node()?))) {
            let is_accepted = self.accepts_place(&team, gateway)
                && (own_secrets(&team, setter).any(|it| it.has_been_at(gateway))
                    || is_in_its_place(&team, gateway, &self.key, &self.replica).await);
            if !is_accepted {
                doubt.get_or_insert(DeviceError::NoAcceptedPlace);
            } else if let Err(why) = self.attest_enrolment(&team, gateway, node) {
                doubt = Some(why);
            } else {
                seals.push(node.seal(&team.id, &setter, &binding, value)?);
                images.extend(team.accepted_with(gateway));
            }
        }
        if seals.is_empty() {
            Err(doubt.unwrap_or(DeviceError::NoGateway))
        } else {
            Ok(SetSecret { binding, seals, images })
        }
    }

    /// Whether this member's new secrets may go where `gateway` runs: on a host, where they have started
    /// it, or in a place that they have accepted by name.
    pub fn accepts_place(&self, team: &Team, gateway: &Cvm) -> bool {
        let Some(me) = team.member_with(&self.key.public()).map(|it| it.id) else { return false };
        let is_accepted = |it: &Cvm| match team.place_of(it) {
            None | Some(Place::Host(_)) => true,
            Some(place) => {
                it.owner == me
                    || team.accepted.get(&me).is_some_and(|all| all.contains(&place.fingerprint()))
            }
        };
        // A team that has never had a host has always used the machines of whoever set it up.
        let is_needed = || {
            own_secrets(team, me).any(|secret| secret.has_been_at(gateway))
                || !team.gateways().any(|it| it.node().is_some() && is_accepted(it))
        };
        is_accepted(gateway)
            || (team.hosts.is_empty()
                && is_needed()
                && self.first_launcher(team) == Some(gateway.owner))
    }

    /// Who launched the first gateway, in this replica's order of arrival, which nobody can backdate.
    fn first_launcher(&self, team: &Team) -> Option<MemberId> {
        let ledger = self.replica.ledger().ok()?;
        let mut cvms =
            ledger.records().filter_map(|record| team.cvms.get(&CvmId::of(record.hash())));
        cvms.find(|cvm| cvm.role == CvmRole::Gateway).map(|gateway| gateway.owner)
    }

    fn attest_enrolment(
        &self,
        team: &Team,
        gateway: &Cvm,
        node: &Enrolled,
    ) -> Result<(), DeviceError> {
        let collateral = self.replica.collateral().get();
        let judged = self.replica.judge().attest_enrolment(
            team,
            &collateral,
            gateway,
            node,
            umbra_store::now(),
        );
        judged.map(drop).map_err(|why| DeviceError::Unattested(gateway.name.clone(), why))
    }

    /// Gives each running gateway the member's secrets that it has lost. `link` is to any node. A
    /// failure is left to the next sync, and `status` tells of it meanwhile.
    pub(crate) async fn restore_secrets(&self, link: &Link) {
        let Some(team) = self.replica.team() else { return };
        let Some(me) = team.member_with(&self.key.public()).map(|it| it.id) else { return };
        let has_lost_one =
            |it: &&Cvm| own_secrets(&team, me).any(|secret| is_restorable(&team, secret, it));
        let restore = async |gateway: &Cvm| {
            let link = match link.leads_to(gateway) {
                true => link.clone(),
                false => self.reach(gateway, link).await?,
            };
            self.release_escrow(&team, gateway, &link).await.ok()
        };
        let gateways = team.gateways().filter(|it| it.should_run()).filter(has_lost_one);
        join_all(Vec::from_iter(gateways.map(|it| timeout(RESTORING, restore(it))))).await;
    }

    async fn reach(&self, gateway: &Cvm, relay: &Link) -> Option<Link> {
        let link = match self.dial(Credential::Device, self.addresses(gateway), RESTORING / 3).await
        {
            Ok((link, _)) => link,
            Err(_) => self.client().connect_through(relay, &gateway.node()?.key).await.ok()?,
        };
        link.leads_to(gateway).then_some(link)
    }

    async fn release_escrow(
        &self,
        team: &Team,
        gateway: &Cvm,
        link: &Link,
    ) -> Result<(), MeshError> {
        let node = gateway.node().filter(|it| self.attest_enrolment(team, gateway, it).is_ok());
        let Some(sealing) = node.and_then(|it| it.sealing) else { return Ok(()) };
        let is_accepted = |key: &EscrowKey| {
            team.secrets
                .iter()
                .any(|it| it.record == key.secret && is_restorable(team, it, gateway))
        };
        link.release_escrow(|key| is_accepted(key).then(|| key.release(&self.key, &sealing))?)
            .await?;
        link.sync(&self.replica).await.map(drop)
    }
}

fn own_secrets(team: &Team, member: MemberId) -> impl Iterator<Item = &Secret> {
    team.secrets.iter().filter(move |secret| secret.setter == member)
}

fn is_restorable(team: &Team, secret: &Secret, gateway: &Cvm) -> bool {
    secret.has_been_at(gateway) && !secret.is_held_by(gateway) && team.may_hold(gateway, secret)
}
