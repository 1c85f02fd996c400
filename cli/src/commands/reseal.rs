//! Which gateways hold a secret, and carrying secrets over to those with a new image.

use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};
use umbra_ledger::act::{Accept, CvmRole};
use umbra_ledger::{Cvm, CvmId, Secret, Team};
use umbra_rules::{Id, Name};

use crate::change::{Change, State};
use crate::context::{PROMPTLY, Session};
use crate::input;
use crate::output::{self, list};

const POLL: Duration = Duration::from_millis(50);

/// The gateways, by how they stand with one secret.
#[derive(Default)]
pub(super) struct Holding<'a> {
    holders: Vec<&'a Cvm>,
    /// Those that a holder will pass it on to.
    accepted: Vec<&'a Cvm>,
    unaccepted: Vec<&'a Cvm>,
}

impl<'a> Holding<'a> {
    pub(super) fn of(team: &'a Team, secret: &Secret) -> Self {
        let mut holding = Self::default();
        for gateway in team.gateways().filter(|gateway| gateway.node().is_some()) {
            match (secret.is_held_by(gateway), team.may_hold(gateway, secret)) {
                (true, _) => holding.holders.push(gateway),
                (false, true) => holding.accepted.push(gateway),
                (false, false) => holding.unaccepted.push(gateway),
            }
        }
        holding
    }

    pub(super) fn lacking(&self) -> BTreeSet<&'a Name> {
        self.accepted.iter().chain(&self.unaccepted).map(|gateway| &gateway.name).collect()
    }

    pub(super) fn is_coming_to(&self, gateway: &CvmId) -> bool {
        self.holders.iter().any(|it| it.should_run())
            && self.accepted.iter().any(|it| it.id == *gateway)
    }

    fn awaits_consent(&self) -> bool {
        !self.holders.is_empty() && !self.unaccepted.is_empty()
    }

    /// What is to be done, unless every gateway holds it.
    pub(super) fn advice(&self) -> Option<String> {
        let lacking = list(self.lacking());
        match self.holders.first() {
            None if lacking.is_empty() => Some("no gateway holds it; set it again".into()),
            None => Some(format!("set it again for {lacking}")),
            Some(_) if self.awaits_consent() => {
                Some(format!("`umbra secret reseal` carries it over to {lacking}"))
            }
            Some(holder) => (!lacking.is_empty())
                .then(|| format!("{} is yet to pass it on to {lacking}", holder.name)),
        }
    }
}

/// The secrets that would be lost with `gateway`.
pub(super) fn held_only_by<'a>(team: &'a Team, gateway: &Cvm) -> Vec<&'a Id> {
    let is_lost = |secret: &&Secret| {
        Holding::of(team, secret).holders.iter().map(|it| it.id).eq([gateway.id])
    };
    team.secrets.iter().filter(is_lost).map(|secret| &secret.binding.name).collect()
}

pub(super) async fn run(mut session: Session<'_>) -> Result<()> {
    let change = session.reseal().await?;
    let team = session.team();
    let images: BTreeSet<&Name> = team.gateways().map(|gateway| &gateway.image).collect();
    session.report(
        change,
        format_args!("accept the gateways' images ({}) for your secrets", list(images)),
    )
}

impl Session<'_> {
    /// What this member must do about those of their secrets that a gateway lacks.
    pub(super) fn secret_warnings(&self) -> Vec<String> {
        let team = self.team();
        let warning = |secret: &Secret| {
            Some(format!(
                "a gateway lacks the secret {}: {}",
                secret.binding.name,
                Holding::of(&team, secret).advice()?
            ))
        };
        self.own_secrets(&team).filter_map(warning).collect()
    }

    /// After a CVM of this role has got a new image. Only a person can consent, so `--yes` does not.
    pub(super) async fn offer_reseal(&mut self, role: CvmRole) -> Result<()> {
        let team = self.team();
        let waiting =
            self.own_secrets(&team).filter(|secret| Holding::of(&team, secret).awaits_consent());
        let waiting = list(waiting.map(|secret| &secret.binding.name));
        let question = format!("carry your secrets ({waiting}) over to the new image");
        if role == CvmRole::Dev {
            Ok(())
        } else if !waiting.is_empty()
            && std::io::stdin().is_terminal()
            && !self.context.yes
            && input::confirm(false, &question).is_ok()
        {
            self.reseal().await.map(drop)
        } else {
            self.secret_warnings().into_iter().for_each(output::warn);
            Ok(())
        }
    }

    fn own_secrets<'a>(&self, team: &'a Team) -> impl Iterator<Item = &'a Secret> + use<'a> {
        let me = self.device.member().ok().map(|me| me.id);
        team.secrets.iter().filter(move |secret| Some(secret.setter) == me)
    }

    /// Accepts the gateways' images, and gives the holders a moment to pass the secrets on.
    async fn reseal(&mut self) -> Result<Change> {
        let record = self.sign(|team| {
            let unaccepted = |gateway: &&Cvm| {
                self.own_secrets(team).any(|secret| !team.may_hold(gateway, secret))
            };
            let images: BTreeSet<_> = team
                .gateways()
                .filter(unaccepted)
                .filter_map(|it| team.fingerprint(&it.image))
                .collect();
            Ok((!images.is_empty()).then(|| Accept { images }.into()))
        })?;
        let (change, started) = (self.send(record).await?, Instant::now());
        let is_coming = |team: &Team| {
            self.own_secrets(team).any(|secret| {
                team.gateways().any(|it| Holding::of(team, secret).is_coming_to(&it.id))
            })
        };
        while let Some(link) = self.link.as_ref().filter(|_| {
            change.state == State::Applied
                && is_coming(&self.team())
                && started.elapsed() < PROMPTLY
        }) {
            sleep(POLL).await;
            self.device.sync(link).await?;
        }
        if self.context.wait && change.state == State::Applied {
            // The new seals have to be enforced too.
            self.spread(record).await?;
        }
        self.secret_warnings().into_iter().for_each(output::warn);
        Ok(change)
    }
}
