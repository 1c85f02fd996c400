//! `collateral`: Intel's signed documents about platforms, by which the team verifies quotes.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use serde_json::json;
use umbra_attest::{Collateral, Document, Model, Subject};
use umbra_client::Client;
use umbra_client::node::{self, CollateralUpdate};
use umbra_ledger::Fmspc;
use umbra_ledger::act::Attestation;

use crate::context::Context;
use crate::output::{self, clock, counted, timestamp};
use crate::{exit, input};

const MAX_FILE: usize = 2 << 20;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// List the documents, and when each expires
    List,
    /// Fetch collateral now, from the team's PCCS or else from Intel, and pass it on. Gateways do so daily
    Refresh {
        /// Fetch it for this model too, besides those that the team's nodes run on
        #[arg(long = "platform", value_name = "FMSPC")]
        platforms: Vec<Fmspc>,
    },
    /// Read collateral from a file in dcap-qvl's JSON format, and pass it on
    Import {
        /// The file
        file: PathBuf,
    },
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = &context.connect().await?;
        let team = client.team();
        let replica = client.replica();
        let root = replica.verifier().root(team.attestation);
        let held = replica.collateral().get();
        match self {
            Self::List => {
                let entries = held.stamps().into_iter().map(|stamp| {
                    let (document, platform) = name(stamp.subject);
                    let evaluation = Some(stamp.evaluation).filter(|number| *number > 0);
                    let issued = stamp.issued;
                    let expires = stamp.expires;
                    let value = json!({"document": document, "platform": platform, "evaluation": evaluation, "issued": timestamp(issued), "expires": timestamp(expires)});
                    (value, [document.into(), output::list(platform), output::list(evaluation), clock(issued), clock(expires)])
                });
                let none = match team.attestation {
                    Attestation::Tdx => "There is none yet. It comes with the team's first node.",
                    Attestation::Emulated => {
                        "The team has only the emulator's own, which does not expire."
                    }
                };
                context.list(
                    ["DOCUMENT", "PLATFORM", "EVALUATION", "ISSUED", "EXPIRES"],
                    entries,
                    none,
                );
                Ok(())
            }
            Self::Import { file } => {
                let offered = Collateral::authenticate(root, read(&file)?).map_err(|why| {
                    exit::with(exit::REFUSED, format!("cannot import {}: {why}", file.display()))
                })?;
                let update = node::import_collateral(client, &offered).await?;
                if let Some(lapsed) = offered.stamps().iter().find(|it| it.expires < client.now()) {
                    output::warn(format_args!(
                        "it expired at {}, so it admits no node",
                        clock(lapsed.expires)
                    ));
                }
                report(context, client, update);
                Ok(())
            }
            Self::Refresh { platforms } => {
                report(context, client, node::refresh_collateral(client, &platforms).await?);
                Ok(())
            }
        }
    }
}

fn name(subject: Subject) -> (&'static str, Option<Fmspc>) {
    match subject {
        Subject::RootCrl => ("root-crl", None),
        Subject::PlatformCrl => ("platform-crl", None),
        Subject::ProcessorCrl => ("processor-crl", None),
        Subject::QeIdentity => ("qe-identity", None),
        Subject::TcbInfo(platform) => ("tcb-info", Some(platform)),
    }
}

pub(super) fn read(path: &Path) -> Result<Vec<Document>> {
    Document::from_json(&input::text(path, MAX_FILE)?)
        .with_context(|| format!("cannot read {}", path.display()))
}

fn report(context: &Context, client: &Client, CollateralUpdate { newer, state }: CollateralUpdate) {
    let mut text = match newer {
        0 => "The team's collateral is as new as that already.".to_owned(),
        _ => format!("Took {}.", counted(newer, "newer document")),
    };
    if newer > 0 && state == umbra_client::State::Queued {
        text += " The next node that answers gets it.";
    }
    context.result(json!({"newer": newer, "state": state}), text);
    warnings(client).into_iter().for_each(output::warn);
}

/// One warning for each platform of the team's whose collateral is missing or expires within a week.
pub(crate) fn warnings(client: &Client) -> Vec<String> {
    let team = client.team();
    let held = client.replica().collateral().get();
    let now = client.now();
    let short = Model::in_use(&team).into_iter().filter(|it| held.expires_soon(*it, now));
    let warnings = short.filter_map(|model| {
            let state = match held.expires(model) {
                None if team.attestation == Attestation::Emulated => return None,
                None => "is missing".into(),
                Some(end) if end <= now => format!("expired at {}", clock(end)),
                Some(end) => format!("expires at {}", clock(end)),
            };
            Some(format!(
                "the collateral for platform {model} {state}, and without it no node there is admitted; run `umbra collateral refresh`"
            ))
        });
    warnings.collect()
}
