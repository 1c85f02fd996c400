//! Which gateways hold a secret, and carrying secrets over to those with a new image.

use std::collections::{BTreeMap, BTreeSet};
use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};
use umbra_ledger::act::{Accept, CvmRole};
use umbra_ledger::{Cvm, CvmId, Hash, Measurements, Secret, Team};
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
            Some(_) if self.awaits_consent() => Some(format!(
                "`umbra secret reseal` carries it over to {}",
                list(self.unaccepted.iter().map(|it| format!("{} (image {})", it.name, it.image)))
            )),
            Some(holder) => (!lacking.is_empty())
                .then(|| format!("{} is yet to pass it on to {lacking}", holder.name)),
        }
    }
}

/// Whether the key for secrets of `gateway` is in its memory alone.
pub(super) fn forgets(team: &Team, gateway: &Cvm) -> bool {
    matches!(team.trusted(&gateway.image), Some(Measurements::Registers(_)))
}

/// The secrets that would be lost with `gateway`.
pub(super) fn held_only_by<'a>(team: &'a Team, gateway: &Cvm) -> Vec<&'a Id> {
    let is_lost = |secret: &&Secret| {
        let holders = Holding::of(team, secret).holders;
        holders
            .iter()
            .filter(|it| it.should_run() || !forgets(team, it))
            .map(|it| it.id)
            .eq([gateway.id])
    };
    team.secrets.iter().filter(is_lost).map(|secret| &secret.binding.name).collect()
}

pub(super) async fn run(mut session: Session<'_>, only: &[Name]) -> Result<()> {
    let offer = session.offer(|gateway| only.is_empty() || only.contains(&gateway.image));
    if !offer.images.is_empty() && std::io::stdin().is_terminal() {
        input::confirm(session.context.yes, &offer.words)?;
    }
    let change = session.reseal(offer.images).await?;
    session.report(change, offer.words)
}

/// Images that a member has yet to accept. Exactly those that the words name are signed for.
struct Offer {
    images: BTreeSet<Hash>,
    words: String,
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

    /// After the CVM called `name` has got a new image. Only a person can consent, so `--yes` does not.
    pub(super) async fn offer_reseal(&mut self, role: CvmRole, name: &Name) -> Result<()> {
        let (offer, can_ask) = (
            self.offer(|gateway| gateway.name == *name),
            std::io::stdin().is_terminal() && !self.context.yes,
        );
        match role {
            CvmRole::Gateway
                if can_ask
                    && !offer.images.is_empty()
                    && input::confirm(false, &offer.words).is_ok() =>
            {
                drop(self.reseal(offer.images).await?)
            }
            CvmRole::Gateway => self.secret_warnings().into_iter().for_each(output::warn),
            CvmRole::Dev => {}
        }
        Ok(())
    }

    /// Consents to `image` for the member's secrets. The caller has asked.
    pub(super) async fn accept(&mut self, image: &Name) -> Result<()> {
        let images = self.offer(|gateway| gateway.image == *image).images;
        self.reseal(images).await.map(drop)
    }

    /// A gateway that has not enrolled is left out: nobody has been warned of it.
    fn offer(&self, is_wanted: impl Fn(&Cvm) -> bool) -> Offer {
        let (team, mut secrets, mut gateways) = (self.team(), BTreeSet::new(), BTreeMap::new());
        for secret in self.own_secrets(&team) {
            let holding = Holding::of(&team, secret);
            for gateway in
                holding.unaccepted.iter().filter(|it| holding.awaits_consent() && is_wanted(it))
            {
                secrets.insert(&secret.binding.name);
                gateways.insert(&gateway.name, &gateway.image);
            }
        }
        let named =
            list(gateways.iter().map(|(name, image)| format!("the image {image} of {name}")));
        let words = if gateways.is_empty() {
            "carry your secrets over to the gateways".into()
        } else {
            format!("carry your secrets ({}) over to {named}", list(secrets))
        };
        Offer {
            images: gateways.values().filter_map(|image| team.fingerprint(image)).collect(),
            words,
        }
    }

    fn own_secrets<'a>(&self, team: &'a Team) -> impl Iterator<Item = &'a Secret> + use<'a> {
        let me = self.device.member().ok().map(|me| me.id);
        team.secrets.iter().filter(move |secret| Some(secret.setter) == me)
    }

    /// Accepts `images`, and gives the holders a moment to pass the secrets on.
    async fn reseal(&mut self, images: BTreeSet<Hash>) -> Result<Change> {
        let record = self.sign(|_| Ok((!images.is_empty()).then(|| Accept { images }.into())))?;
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
