//! Sealing secrets to gateways, and releasing their escrow keys to a gateway that has rebooted.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::timeout;
use umbra_ledger::act::{Binding, SetSecret};
use umbra_ledger::{Cvm, EnrolledNode, EscrowKey, MemberId, Place, Secret, Team};
use umbra_mesh::hosts::is_confirmed_by_host;
use umbra_mesh::{Credential, Link, MeshError};
use umbra_rules::SecretValue;

use super::Device;
use crate::secret::own_secrets;
use crate::{Error, Result};

/// How long a sync spends on a gateway that has lost secrets.
const RESTORE_TIMEOUT: Duration = Duration::from_secs(5);

impl Device {
    /// Seals `value` to each gateway that runs in a place which the member accepts, after checking by
    /// the gateway's quote that its sealing key was made in a trusted image.
    pub(crate) async fn seal(&self, binding: Binding, value: &SecretValue) -> Result<SetSecret> {
        let team = self.team();
        let setter = self.member()?.id;
        let mut seals = Vec::new();
        let mut images = BTreeSet::new();
        let mut failure = None;
        for (gateway, node) in team.gateways().filter_map(|it| Some((it, it.node()?))) {
            let is_accepted = self.accepts_place(&team, gateway)
                && (own_secrets(&team, setter).any(|it| it.was_sealed_to(gateway))
                    || is_confirmed_by_host(&team, gateway, &self.key, &self.replica).await);
            if !is_accepted {
                failure.get_or_insert(Error::NoAcceptedPlace);
            } else if let Err(why) = self.attest_enrolment(&team, gateway, node) {
                failure = Some(why);
            } else {
                seals.push(node.seal(&team.id, &setter, &binding, value)?);
                images.extend(team.accepted_with(gateway));
            }
        }
        if seals.is_empty() {
            Err(failure.unwrap_or(Error::NoGateway))
        } else {
            Ok(SetSecret { binding, seals, images })
        }
    }

    /// Whether this member's new secrets may go to where `gateway` runs. That holds on a host, for a
    /// gateway that the member has started, and in a place that they have explicitly accepted.
    pub(crate) fn accepts_place(&self, team: &Team, gateway: &Cvm) -> bool {
        let Some(me) = team.member_with(&self.key.public()).map(|it| it.id) else { return false };
        let is_accepted = |it: &Cvm| match team.place_of(it) {
            None | Some(Place::Host(_)) => true,
            Some(place) => {
                it.owner == me
                    || team.accepted.get(&me).is_some_and(|all| all.contains(&place.fingerprint()))
            }
        };
        // In a team without hosts, the machines of whoever launched its first gateway are accepted too,
        // but only if the member's secrets are there already, or there is no other gateway to use.
        let is_needed = || {
            own_secrets(team, me).any(|secret| secret.was_sealed_to(gateway))
                || !team.gateways().any(|it| it.node().is_some() && is_accepted(it))
        };
        is_accepted(gateway)
            || (team.hosts.is_empty()
                && is_needed()
                && self.first_launcher(team) == Some(gateway.owner))
    }

    /// Who launched the first gateway.
    fn first_launcher(&self, team: &Team) -> Option<MemberId> {
        Some(team.cvms.get(&self.replica.ledger().ok()?.first_gateway()?)?.owner)
    }

    fn attest_enrolment(&self, team: &Team, gateway: &Cvm, node: &EnrolledNode) -> Result<()> {
        let collateral = self.replica.collateral().get();
        let verified = self.replica.verifier().attest_enrolment(
            team,
            &collateral,
            gateway,
            node,
            self.replica.now(),
        );
        verified.map(drop).map_err(|why| Error::Unattested(gateway.name.clone(), why))
    }

    /// Gives each running gateway the member's secrets that it has lost. `link` leads to any node.
    /// After a failure the next sync tries again, and meanwhile `umbra status` warns of the secret.
    pub(crate) async fn restore_secrets(&self, link: &Link) {
        let Some(team) = self.replica.team() else { return };
        let Some(me) = team.member_with(&self.key.public()).map(|it| it.id) else { return };
        let has_lost_one =
            |it: &&Cvm| own_secrets(&team, me).any(|secret| is_restorable(&team, secret, it));
        let restore = async |gateway: &Cvm| {
            let link = match link.leads_to(gateway) {
                true => link.clone(),
                false => self.dial_without_sync(gateway, link).await?,
            };
            self.release_escrow(&team, gateway, &link).await.ok()
        };
        let gateways = team.gateways().filter(|it| it.should_run()).filter(has_lost_one);
        join_all(Vec::from_iter(gateways.map(|it| timeout(RESTORE_TIMEOUT, restore(it))))).await;
    }

    async fn dial_without_sync(&self, gateway: &Cvm, relay: &Link) -> Option<Link> {
        let link =
            match self.dial(Credential::Device, self.addresses(gateway), RESTORE_TIMEOUT / 3).await
            {
                Ok((link, _)) => link,
                Err(_) => self.dialer().connect_through(relay, &gateway.node()?.key).await.ok()?,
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

fn is_restorable(team: &Team, secret: &Secret, gateway: &Cvm) -> bool {
    secret.was_sealed_to(gateway) && !secret.is_held_by(gateway) && team.may_hold(gateway, secret)
}
