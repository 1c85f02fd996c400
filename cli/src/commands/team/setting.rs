//! `team set`: the charter's settings, one key at a time.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::str::FromStr;

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use umbra_client::Client;
use umbra_ledger::act::{
    SandboxRecipe, SetDefaultHost, SetIdleStop, SetLogBudget, SetPccs, SetSandbox, SetSignOn,
    SetStalenessLimit, SetTcbPolicy,
};
use umbra_ledger::{Accounts, Fmspc, SignOn, SignOnSetting, TcbPolicy, TcbStatus, Team};
use umbra_rules::Name;

use crate::context::Context;
use crate::{change, input, lookup, output, summary};

/// An `Option` that clap takes as one value that must be given.
type OrNone<T> = std::option::Option<T>;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Setting {
    /// Have gateways forward only while they have heard from an admin's device within this time
    StalenessLimit {
        /// A duration such as 24h, or none
        #[arg(value_name = "VALUE", value_parser = or_none(seconds))]
        limit: OrNone<u64>,
    },
    /// Launch CVMs on this host, unless told otherwise [initially: none, which is this machine]
    DefaultHost {
        /// A host's name, or none
        #[arg(value_name = "VALUE")]
        host: Name,
    },
    /// Stop a dev CVM that has had no session and sent no byte for this long [initially: none]
    IdleStop {
        /// A duration such as 2h, or none
        #[arg(value_name = "VALUE", value_parser = or_none(seconds))]
        after: OrNone<u64>,
    },
    /// Have nodes keep audit entries for this long. A shorter time applies only to later entries [initially: 90d]
    Retention {
        /// A duration such as 400d
        #[arg(value_name = "VALUE", value_parser = seconds)]
        seconds: u64,
    },
    /// Slow a CVM that makes more requests than this in an hour at one gateway [initially: 5000000]
    LogBudget {
        /// A number of requests
        #[arg(value_name = "VALUE", value_parser = clap::value_parser!(u32).range(1..))]
        hourly: u32,
    },
    /// Let people join through this OpenID provider, with the keys that it has now [initially: none]
    OidcIssuer {
        /// Its URL, exactly as its tokens have it, or none
        #[arg(value_name = "VALUE")]
        url: String,
    },
    /// Take only tokens for this client: a public one, which redirects to http://127.0.0.1/callback
    OidcClientId {
        /// The client's id
        #[arg(value_name = "VALUE", value_parser = NonEmptyStringValueParser::new())]
        id: String,
    },
    /// Let these accounts of the provider's join as developers [initially: none]
    OidcAllow {
        /// A list such as @example.com,eve@partner.example,group:contractors, or *, or none
        #[arg(value_name = "VALUE", value_parser = or_none(several::<Accounts>))]
        accounts: OrNone<BTreeSet<Accounts>>,
    },
    /// Have people log in again after this long [initially: 30d]
    OidcLifetime {
        /// A duration such as 7d
        #[arg(value_name = "VALUE", value_parser = seconds)]
        seconds: u64,
    },
    /// Accept platforms with these TCB statuses [initially: UpToDate]
    TcbStatuses {
        /// A list such as UpToDate,SWHardeningNeeded
        #[arg(value_name = "VALUE", value_parser = several::<TcbStatus>)]
        statuses: BTreeSet<TcbStatus>,
    },
    /// Accept an out-of-date platform for this long after the date of its TCB level [initially: none]
    TcbGrace {
        /// A duration such as 400d, or none
        #[arg(value_name = "VALUE", value_parser = or_none(seconds))]
        grace: OrNone<u64>,
    },
    /// Refuse collateral from before this evaluation of Intel's [initially: 0]
    TcbEvaluation {
        /// A TCB evaluation data number
        #[arg(value_name = "VALUE")]
        least: u32,
    },
    /// Accept only these models of platform [initially: none, which accepts all]
    TcbPlatforms {
        /// A list of FMSPCs such as 00806f050000,b0c06f000000, or none
        #[arg(value_name = "VALUE", value_parser = or_none(several::<Fmspc>))]
        platforms: OrNone<BTreeSet<Fmspc>>,
    },
    /// Have each connection re-attest this often [initially: 1h]
    AttestInterval {
        /// A duration
        #[arg(value_name = "VALUE", value_parser = seconds)]
        interval: u64,
    },
    /// Add these packages to the image of new and updated sandboxes [initially: none]
    SandboxPackages {
        /// A list such as postgresql-client,golang-go, or none
        #[arg(value_name = "VALUE", value_parser = or_none(packages))]
        packages: OrNone<BTreeSet<String>>,
    },
    /// Make new and updated sandboxes of this OCI image, in place of the default and its packages
    SandboxImage {
        /// Such as registry.example.com/team/dev@sha256:..., or oci-archive:/srv/dev.tar, or none
        #[arg(value_name = "VALUE", value_parser = or_none(oci_image))]
        image: OrNone<String>,
    },
    /// Fetch collateral from this caching service [initially: none, which is Intel's own]
    Pccs {
        /// A URL, or none
        #[arg(value_name = "VALUE", value_parser = or_none(input::url))]
        url: OrNone<String>,
        /// Its CA, or its self-signed certificate, in PEM
        #[arg(long, value_name = "FILE")]
        ca: Option<std::path::PathBuf>,
    },
}

impl Setting {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = &context.connect().await?;
        match self {
            Self::StalenessLimit { limit } => {
                let what = format!("set the staleness limit to {}", summary::seconds(limit));
                change::submit(context, client, SetStalenessLimit { limit }, what).await
            }
            Self::DefaultHost { host: name } => {
                let host = (name.as_str() != "none")
                    .then(|| lookup::host(&client.team(), &name).map(|it| it.id))
                    .transpose()?;
                change::submit(
                    context,
                    client,
                    SetDefaultHost { host },
                    format_args!("set the default host to {name}"),
                )
                .await
            }
            Self::IdleStop { after } => {
                change::submit(context, client, SetIdleStop { after }, summary::idle_stop(after))
                    .await
            }
            Self::Retention { seconds } => {
                let act = |team: &Team| Ok(Some(team.retention.change_to(seconds)));
                change::submit_with(context, client, act, summary::retention(seconds)).await
            }
            Self::LogBudget { hourly } => {
                change::submit(
                    context,
                    client,
                    SetLogBudget { hourly },
                    summary::log_budget(hourly),
                )
                .await
            }
            Self::SandboxPackages { packages } => {
                set_recipe(context, client, SandboxRecipe::Packages(packages.unwrap_or_default()))
                    .await
            }
            Self::SandboxImage { image } => {
                set_recipe(context, client, image.map(SandboxRecipe::Oci).unwrap_or_default()).await
            }
            Self::OidcIssuer { url } => {
                let issuer = match url.trim() {
                    url if url.eq_ignore_ascii_case("none") => None,
                    url => Some(super::auth::issuer::fetch(url).await?),
                };
                set_sign_on(context, client, SignOnSetting::Issuer(issuer)).await
            }
            Self::OidcClientId { id } => {
                set_sign_on(context, client, SignOnSetting::Client(id.trim().into())).await
            }
            Self::OidcAllow { accounts } => {
                set_sign_on(context, client, SignOnSetting::Allowed(accounts.unwrap_or_default()))
                    .await
            }
            Self::OidcLifetime { seconds } => {
                set_sign_on(context, client, SignOnSetting::Lifetime(seconds)).await
            }
            Self::Pccs { url, ca } => {
                let is_secure = url.as_ref().is_some_and(|url| url.starts_with("https:"));
                anyhow::ensure!(is_secure || ca.is_none(), "--ca needs an https URL");
                let ca = ca.as_deref().map(input::ca).transpose()?;
                let act = SetPccs { url, ca };
                let what = summary::pccs(&act);
                change::submit(context, client, act, what).await
            }
            _ => {
                let what = format!(
                    "set the TCB policy to {}",
                    summary::tcb(&self.applied_to(&client.team()))
                );
                self.warn_of_lock_out(client);
                let act = |team: &Team| {
                    let policy = self.applied_to(team);
                    Ok((policy != team.tcb).then(|| SetTcbPolicy { policy }.into()))
                };
                change::submit_with(context, client, act, what).await
            }
        }
    }

    fn warn_of_lock_out(&self, client: &Client) {
        let team = client.team();
        let replica = client.replica();
        let now = client.now();
        let root = replica.verifier().root(team.attestation);
        let collateral = replica.collateral().get();
        for cvm in team.live_cvms() {
            let report = cvm
                .node()
                .and_then(|node| root.verify(&node.evidence.quote, &collateral, now).ok());
            if let Some(Err(why)) =
                report.map(|report| report.tcb.meets(&self.applied_to(&team), now))
            {
                output::warn(format_args!(
                    "under this policy {} is refused: {why}",
                    client.cvm_name(cvm)
                ));
            }
        }
    }

    fn applied_to(&self, team: &Team) -> TcbPolicy {
        let mut policy = team.tcb.clone();
        match self {
            Self::TcbStatuses { statuses } => policy.statuses = statuses.clone(),
            Self::TcbGrace { grace } => policy.grace = grace.unwrap_or(0),
            Self::TcbEvaluation { least } => policy.least_evaluation = *least,
            Self::TcbPlatforms { platforms } => policy.platforms = platforms.clone(),
            Self::AttestInterval { interval } => policy.interval = *interval,
            _ => {}
        }
        policy
    }
}

async fn set_sign_on(context: &Context, client: &Client, setting: SignOnSetting) -> Result<()> {
    let what = summary::sign_on(&setting);
    change::submit(context, client, SetSignOn { setting }, what).await?;
    let SignOn { issuer, client, allowed, .. } = &client.team().sign_on;
    let keys = [
        ("oidc-issuer", issuer.is_none()),
        ("oidc-client-id", client.is_none()),
        ("oidc-allow", allowed.is_empty()),
    ];
    output::note(match keys.into_iter().find(|(_, is_unset)| *is_unset) {
        Some((key, _)) => {
            format!("Nobody can log in without `umbra team set {key}`. Logins that exist go on.")
        }
        None => "People join with `umbra auth login` and the link in `umbra team show`.".into(),
    });
    Ok(())
}

async fn set_recipe(context: &Context, client: &Client, recipe: SandboxRecipe) -> Result<()> {
    let what = format!("make sandboxes of {}", summary::recipe(&recipe));
    change::submit(context, client, SetSandbox { recipe }, what).await?;
    output::note("A sandbox that exists moves to it with `umbra cvm update`.");
    Ok(())
}

fn packages(text: &str) -> Result<BTreeSet<String>, String> {
    let names = text.split([',', ' ']).filter(|name| !name.is_empty()).map(str::to_ascii_lowercase);
    names
        .map(|name| {
            if umbra_images::is_package(&name) {
                Ok(name)
            } else {
                Err(format!("{name:?} is not the name of a package"))
            }
        })
        .collect()
}

/// A Docker-style reference gets the `docker://` prefix that skopeo needs.
fn oci_image(text: &str) -> Result<String, String> {
    let text = text.trim();
    let transports = ["docker://", "docker-archive:", "oci:", "oci-archive:"];
    match transports.iter().any(|transport| text.starts_with(transport)) {
        true => Ok(text.to_owned()),
        false if text.starts_with(|c: char| c.is_ascii_alphanumeric()) => {
            Ok(format!("docker://{text}"))
        }
        false => Err("give an image's reference, or oci-archive:FILE".into()),
    }
}

fn or_none<T>(
    parse: fn(&str) -> Result<T, String>,
) -> impl Fn(&str) -> Result<Option<T>, String> + Clone {
    move |text| (!text.trim().eq_ignore_ascii_case("none")).then(|| parse(text)).transpose()
}

fn seconds(text: &str) -> Result<u64, String> {
    Some(input::duration(text)?.as_secs())
        .filter(|it| *it > 0)
        .ok_or("give a second or more".into())
}

fn several<T: FromStr<Err: Display> + Ord>(text: &str) -> Result<BTreeSet<T>, String> {
    text.split(',').map(|item| item.parse().map_err(|why| format!("{item:?}: {why}"))).collect()
}
