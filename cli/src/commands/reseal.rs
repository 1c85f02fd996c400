//! Which gateways hold a secret, and carrying secrets over to those with a new image or place.

use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};
use umbra_images::CvmImage;
use umbra_ledger::act::{Accept, CvmRole};
use umbra_ledger::{Cvm, CvmId, Hash, Secret, Team};
use umbra_rules::{Id, Name};

use crate::change::{Change, State};
use crate::context::{PROMPTLY, Session};
use crate::output::{self, list};
use crate::{input, summary};

const POLL: Duration = Duration::from_millis(50);

/// The gateways, by how they stand with one secret.
pub(super) struct Holding<'a> {
    team: &'a Team,
    secret: &'a Secret,
    holders: Vec<&'a Cvm>,
    /// Those that will get it, from a holder or from their own disks.
    accepted: Vec<&'a Cvm>,
    unaccepted: Vec<&'a Cvm>,
}

impl<'a> Holding<'a> {
    pub(super) fn of(team: &'a Team, secret: &'a Secret) -> Self {
        let enrolled = team.gateways().filter(|gateway| gateway.node().is_some());
        let (holders, others): (Vec<_>, Vec<_>) = enrolled.partition(|it| secret.is_held_by(it));
        let (accepted, unaccepted) = others.into_iter().partition(|it| team.may_hold(it, secret));
        Self { team, secret, holders, accepted, unaccepted }
    }

    pub(super) fn lacking(&self) -> BTreeSet<&'a Name> {
        self.accepted.iter().chain(&self.unaccepted).map(|gateway| &gateway.name).collect()
    }

    pub(super) fn is_coming_to(&self, gateway: &CvmId) -> bool {
        self.holders.iter().any(|it| it.should_run())
            && self.accepted.iter().any(|it| it.id == *gateway)
    }

    /// The gateways that would get it if its setter agreed.
    fn awaiting_consent(&self) -> Vec<&'a Cvm> {
        let has_source = |it: &&Cvm| !self.holders.is_empty() || self.secret.has_been_at(it);
        self.unaccepted.iter().copied().filter(has_source).collect()
    }

    /// The place of `gateway` in words, if the setter has yet to accept it.
    fn new_place(&self, gateway: &Cvm) -> String {
        let place = summary::place(self.team, gateway);
        let place = place.filter(|_| !self.team.accepts_place(gateway, self.secret));
        place.map(|place| format!(" {place}")).unwrap_or_default()
    }

    /// What is to be done, unless every gateway holds it.
    pub(super) fn advice(&self) -> Option<String> {
        let lacking = list(self.lacking());
        let awaiting = self.awaiting_consent();
        let describe =
            |it: &&Cvm| format!("{} (image {}){}", it.name, it.image, self.new_place(it));
        match self.holders.first() {
            _ if !awaiting.is_empty() => Some(format!(
                "`umbra secret reseal` carries it over to {}",
                list(awaiting.iter().map(describe))
            )),
            None if lacking.is_empty() => Some("no gateway holds it; set it again".into()),
            None if self.accepted.iter().any(|it| self.secret.has_been_at(it)) => Some(format!(
                "it comes back when a device of {}'s reaches {lacking}; if it does not, set it again",
                self.team.name_of(&self.secret.setter)
            )),
            None => Some(format!("set it again for {lacking}")),
            Some(holder) => (!lacking.is_empty())
                .then(|| format!("{} is yet to pass it on to {lacking}", holder.name)),
        }
    }
}

/// The secrets that no other gateway than this one holds, or has on its disk.
pub(super) fn held_only_by<'a>(team: &'a Team, gateway: &Cvm) -> Vec<&'a Id> {
    let is_lost = |secret: &&Secret| {
        team.gateways().filter(|it| secret.has_been_at(it)).map(|it| it.id).eq([gateway.id])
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

/// Images and places that a member has yet to accept. Exactly those that the words name are signed for.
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
        let offer = self.offer(|gateway| gateway.name == *name);
        let can_ask = std::io::stdin().is_terminal() && !self.context.yes;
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

    /// Consents to the member's own gateways with `image`, for their secrets. The caller has asked.
    pub(super) async fn accept(&mut self, image: &Name) -> Result<()> {
        let me = self.device.member()?.id;
        let images = self.offer(|gateway| gateway.image == *image && gateway.owner == me).images;
        self.reseal(images).await.map(drop)
    }

    /// A gateway that has not enrolled is left out: nobody has been warned of it.
    fn offer(&self, is_wanted: impl Fn(&Cvm) -> bool) -> Offer {
        let team = self.team();
        let mut secrets = BTreeSet::new();
        let mut gateways = BTreeSet::new();
        let mut images = BTreeSet::new();
        for secret in self.own_secrets(&team) {
            let holding = Holding::of(&team, secret);
            for gateway in holding.awaiting_consent().into_iter().filter(|it| is_wanted(it)) {
                secrets.insert(&secret.binding.name);
                let place = holding.new_place(gateway);
                gateways.insert(format!("the image {} of {}{place}", gateway.image, gateway.name));
                images.extend(team.accepted_with(gateway));
                // A guest of version 1 cannot be upgraded in place, and knows only an image's plain fingerprint.
                let is_in_guest = holding.holders.iter().any(|it| CvmImage::is_id(&it.image));
                let plain = team.fingerprint(&gateway.image);
                images.extend(plain.filter(|_| is_in_guest && team.recovery.has_legacy_key()));
            }
        }
        let enrolled = || team.gateways().filter(|it| it.node().is_some());
        if gateways.is_empty() && !enrolled().any(|it| self.device.accepts_place(&team, it)) {
            for gateway in enrolled().filter(|it| is_wanted(it)) {
                gateways.extend(
                    summary::place(&team, gateway).map(|it| format!("{} {it}", gateway.name)),
                );
                images.extend(team.accepted_with(gateway));
            }
        }
        let words = if gateways.is_empty() {
            "carry your secrets over to the gateways".into()
        } else if secrets.is_empty() {
            format!("let the secrets that you set go to {}", list(gateways))
        } else {
            format!("carry your secrets ({}) over to {}", list(secrets), list(gateways))
        };
        Offer { images, words }
    }

    fn own_secrets<'a>(&self, team: &'a Team) -> impl Iterator<Item = &'a Secret> + use<'a> {
        let me = self.device.member().ok().map(|me| me.id);
        team.secrets.iter().filter(move |secret| Some(secret.setter) == me)
    }

    /// Accepts `images`, and gives the holders a moment to pass the secrets on.
    async fn reseal(&mut self, images: BTreeSet<Hash>) -> Result<Change> {
        let record = self.sign(|_| Ok((!images.is_empty()).then(|| Accept { images }.into())))?;
        let change = self.send(record).await?;
        let started = Instant::now();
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
