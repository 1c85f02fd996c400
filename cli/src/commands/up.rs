//! `up`: a whole team on this machine.

use anyhow::Result;
use serde_json::json;
use umbra_device::DeviceError;
use umbra_ledger::Cvm;
use umbra_ledger::act::{Attestation, CvmRole, Power, SetPower};
use umbra_rules::Name;
use umbra_store::files;

use super::launch::{Plan, Where};
use super::{join, status};
use crate::context::{Context, Session};
use crate::input::fixed_name;
use crate::output::{self, list};

/// In a team's folder, the mark that `up` founded it.
const FOUNDED_BY_UP: &str = "founded-by-up";

/// Start a gateway and a sandbox on this machine, in a new emulated team if there is none
///
/// It is safe to repeat. In a team that `up` did not found, it only starts your stopped CVMs.
#[derive(Debug, clap::Args)]
pub(crate) struct Up {
    /// Your name in a new team
    #[arg(long, value_name = "ME")]
    name: Option<Name>,
}

impl Up {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let (session, running) =
            bring_up(context, self.name, &[CvmRole::Gateway, CvmRole::Dev]).await?;
        let team = session.team();
        session.secret_warnings().into_iter().for_each(output::warn);
        let mut value = status::value(&session);
        value["running"] = json!(running);
        let cvms = if running.is_empty() {
            "no CVM of yours is on this machine".into()
        } else {
            list(&running)
        };
        let mut text = format!(
            "Team {} is up: {cvms}.\nAttestation is {}",
            team.name,
            status::attestation(&team)
        );
        if is_embedded(&session) {
            text +=
                "\nEnter the sandbox with `umbra ssh`. It reaches only what its profiles allow.";
        }
        context.result(value, text);
        Ok(())
    }
}

/// Founds a team if there is none, and starts its CVMs of these roles. Gives those that run here.
pub(super) async fn bring_up<'a>(
    context: &'a Context,
    name: Option<Name>,
    roles: &[CvmRole],
) -> Result<(Session<'a>, Vec<Name>)> {
    let is_new = |found: &Result<_>| matches!(found, Err(error) if matches!(error.downcast_ref(), Some(DeviceError::NoTeam)));
    if is_new(&context.device().await) {
        super::image::prepare_sandbox(context, &Default::default())?;
    }
    let _alone = context.home.lock()?;
    let device = match context.device().await {
        found if is_new(&found) => {
            let device = join::found(context, fixed_name("local"), name, Attestation::Emulated)?;
            files::write(&device.folder().join(FOUNDED_BY_UP), b"")?;
            device
        }
        found => found?,
    };
    let mut session = Session { context, device, link: None };
    session.reconnect().await;
    let embedded = is_embedded(&session);
    let mut running = Vec::new();
    session.clear_away_runs().await?;
    context.transfers().prune()?;
    for role in roles.iter().copied() {
        let team = session.team();
        let me = session.device.member()?;
        let of_role = || {
            team.live_cvms()
                .filter(|cvm| cvm.role == role && (cvm.owner == me.id || role == CvmRole::Gateway))
        };
        let name = fixed_name(if role == CvmRole::Dev { "dev" } else { "gateway" });
        // A roll gives a gateway's successor its name and a suffix.
        let is_default =
            |cvm: &Cvm| embedded && cvm.name.as_str().split("--").next() == Some(name.as_str());
        if embedded && !of_role().any(is_default) {
            session.launch(Plan::new(name.clone(), role), Where::Local).await?;
            running.push(name.clone());
        }
        for cvm in of_role().filter(|cvm| cvm.owner == me.id && cvm.retained.is_none()) {
            if cvm.power == Power::Stopped && (is_default(cvm) || !embedded) {
                session.check_startable(cvm)?;
                let record = session
                    .sign(|_| Ok(Some(SetPower { cvm: cvm.id, power: Power::Running }.into())))?;
                session.send(record).await?;
            }
            if session.start(&cvm.id).await? {
                running.push(cvm.name.clone());
            }
        }
    }
    Ok((session, running))
}

fn is_embedded(session: &Session<'_>) -> bool {
    session.device.folder().join(FOUNDED_BY_UP).exists()
}
