//! `attest`: verifying a quote from a file, or this machine's own, against Intel's root.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use data_encoding::HEXLOWER;
use serde_json::{Value, json};
use umbra_attest::{
    Claims, Collateral, CollateralError, EventLog, Hardware, Model, Quoter, Rejection, Replayed,
    ReportData, Root, Tcb,
};
use umbra_client::Client;
use umbra_ledger::{Evidence, Pccs, TcbPolicy, Time};
use umbra_store::Clock;

use crate::commands::monitor::status;
use crate::context::Context;
use crate::output::{Sheet, counted, list};
use crate::{exit, input};

const MAX_FILE: usize = 1 << 20;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Verify a raw quote against Intel's root, by the default TCB policy. Needs no team
    Verify {
        /// The file with the quote
        quote: PathBuf,
        /// Intel's collateral for its platform, in dcap-qvl's JSON format
        #[arg(long, value_name = "FILE")]
        collateral: PathBuf,
        /// Verify it as of this time [default: now]
        #[arg(long, value_name = "TIME", value_parser = input::time)]
        at: Option<Time>,
        /// A CCEL, or dstack's event log, that must replay to the quote
        #[arg(long, value_name = "FILE")]
        event_log: Option<PathBuf>,
    },
    /// In a TDX guest: get a quote as a node would, and verify it as a peer would. Changes nothing
    Check {
        /// Fetch collateral from this PCCS
        #[arg(long, value_name = "URL", default_value = umbra_attest::INTEL_PCS, value_parser = input::url)]
        pccs: String,
        /// The PCCS's CA, or its self-signed certificate, in PEM
        #[arg(long, value_name = "FILE", conflicts_with = "collateral")]
        ca: Option<PathBuf>,
        /// Use this collateral, and fetch none
        #[arg(long, value_name = "FILE", conflicts_with = "pccs")]
        collateral: Option<PathBuf>,
    },
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::Verify { quote, collateral, at, event_log } => {
                let quote = input::file(&quote, MAX_FILE)?.to_vec();
                let log = event_log.map(|path| input::file(&path, MAX_FILE)).transpose()?;
                let collateral = authenticate(&collateral)?;
                let now = at.unwrap_or(Clock::system().now());
                let verdict =
                    Verdict::on(&quote, log.as_deref().map(Vec::as_slice), collateral, now);
                verdict.report(context, Sheet::default())
            }
            Self::Check { pccs, ca, collateral } => {
                let pccs = Pccs { url: pccs, ca: ca.as_deref().map(input::ca).transpose()? };
                check(context, &pccs, collateral.as_deref()).await
            }
        }
    }
}

/// The outer error is a file that is not collateral at all. The inner one is forged collateral, which
/// is a reason to reject the quote.
fn authenticate(path: &Path) -> Result<Result<Collateral, CollateralError>> {
    Ok(Collateral::authenticate(&Root::INTEL, super::collateral::read(path)?))
}

async fn check(context: &Context, pccs: &Pccs, collateral: Option<&Path>) -> Result<()> {
    let hardware = Hardware::find()?;
    let started = std::time::Instant::now();
    let Evidence { quote, event_log, .. } =
        hardware.quote(ReportData(umbra_ledger::random())).await?;
    let mut sheet = Sheet::default();
    sheet.line(
        "Interface",
        format_args!("{}, a quote in {:.1?}", hardware.name(), started.elapsed()),
    );
    sheet.line(
        "Key service",
        match hardware.key("umbra/1/check").await? {
            Some(_) => "it answers",
            None => "none; a gateway keeps its opening key in memory",
        },
    );
    if !hardware.can_bind() {
        crate::output::warn(
            "RTMR3 is in use, or this kernel cannot extend it (Linux 6.16 can). A new node can run here only if the host sets MRCONFIGID",
        );
    }
    let collateral = match (collateral, Model::of_quote(&quote)) {
        (Some(path), _) => authenticate(path)?,
        (None, Ok(model)) => Ok(umbra_attest::fetch(&Root::INTEL, pccs, model, 0).await?),
        // The verdict says what is wrong with the quote.
        (None, Err(_)) => Ok(Collateral::default()),
    };
    // What a node has measured into RTMR3 is not in the firmware's log.
    let is_fresh = Claims::read(&quote).is_ok_and(|claims| claims.rtmr3.0 == [0; 48]);
    let log = Some(event_log).filter(|log| !log.is_empty());
    let log = log.or_else(|| hardware.firmware_log().filter(|_| is_fresh));
    Verdict::on(&quote, log.as_deref(), collateral, Clock::system().now()).report(context, sheet)
}

/// All that could be learnt of a quote, up to the first reason to refuse it.
#[derive(Default)]
struct Verdict {
    claims: Option<Claims>,
    /// Set only if the signatures are valid.
    tcb: Option<Tcb>,
    log: Option<Replayed>,
    reason: Option<String>,
}

impl Verdict {
    fn on(
        quote: &[u8],
        log: Option<&[u8]>,
        collateral: Result<Collateral, CollateralError>,
        now: Time,
    ) -> Self {
        let mut this = Self { claims: Claims::read(quote).ok(), ..Self::default() };
        this.reason = match collateral {
            Ok(collateral) => {
                this.verify(quote, log, &collateral, now).err().map(|it| it.to_string())
            }
            Err(why) => Some(why.to_string()),
        };
        this
    }

    fn verify(
        &mut self,
        quote: &[u8],
        log: Option<&[u8]>,
        collateral: &Collateral,
        now: Time,
    ) -> Result<(), Rejection> {
        let replayed = log.map(|log| EventLog::read(log)?.replay(&Claims::read(quote)?));
        self.log = replayed.clone().and_then(Result::ok);
        let report = Root::INTEL.verify(quote, collateral, now)?;
        let tcb = self.tcb.insert(report.tcb);
        replayed.transpose()?;
        tcb.meets(&TcbPolicy::default(), now)
    }

    fn report(&self, context: &Context, mut sheet: Sheet) -> Result<()> {
        let verdict = if self.reason.is_none() { "accepted" } else { "rejected" };
        let mut value = json!({"verdict": verdict, "reason": self.reason});
        sheet.line("Verdict", verdict);
        if self.tcb.is_none() && self.claims.is_some() {
            sheet.line("", "What follows is only what the quote claims.");
        }
        describe(
            self.claims.as_ref(),
            self.tcb.as_ref(),
            self.log.as_ref(),
            &mut value,
            &mut sheet,
        );
        context.result(value, sheet);
        self.reason.as_ref().map_or(Ok(()), |why| Err(exit::with(exit::REFUSED, why)))
    }
}

/// Adds what a quote and its log say to a result. A field that is not known is null.
fn describe(
    claims: Option<&Claims>,
    tcb: Option<&Tcb>,
    log: Option<&Replayed>,
    value: &mut Value,
    sheet: &mut Sheet,
) {
    let logged = |event| log?.at_boot(event);
    value["advisories"] = json!(tcb.map(|tcb| &tcb.advisories));
    value["tcb_evaluation"] = json!(tcb.map(|tcb| tcb.evaluation));
    value["quote_version"] = json!(claims.map(|claims| claims.version));
    value["events"] = json!(log.map(Replayed::events));
    value["second_check"] = umbra_attest::SECOND_CHECK.into();
    let mut show = |label: &str, field: &str, text: Option<String>| {
        text.iter().for_each(|text| sheet.line(label, text));
        value[field] = text.into();
    };
    show("Platform", "platform", tcb.map(|tcb| tcb.platform.to_string()));
    show("TCB status", "tcb_status", tcb.map(|tcb| tcb.status.to_string()));
    show("MRTD", "mrtd", claims.map(|claims| claims.boot.mrtd.to_string()));
    for at in 0..4 {
        let register = claims.map(|claims| claims.rtmrs()[at].to_string());
        show(&format!("RTMR{at}"), &format!("rtmr{at}"), register);
    }
    show("MRCONFIGID", "mrconfigid", claims.map(|claims| claims.config_id.to_string()));
    show("Report data", "report_data", claims.map(|claims| HEXLOWER.encode(&claims.report_data.0)));
    show("Compose hash", "compose_hash", logged("compose-hash").map(|it| HEXLOWER.encode(it)));
    show(
        "Key provider",
        "key_provider",
        logged("key-provider").map(|it| String::from_utf8_lossy(it).into()),
    );
    if let Some(tcb) = tcb.filter(|tcb| !tcb.advisories.is_empty()) {
        sheet.line("Advisories", list(&tcb.advisories));
    }
    if let Some(log) = log {
        sheet.line(
            "Event log",
            format_args!("{}, which replay to the RTMRs", counted(log.events(), "event")),
        );
    }
}

/// `cvm verify`: makes a connection to a node, and shows what its handshake proved.
pub(crate) async fn verify_cvm(context: &Context, client: &Client, name: &str) -> Result<()> {
    let cvm = client.cvm(name)?;
    let link = umbra_client::node::verify(client, &cvm)
        .await
        .with_context(|| format!("cannot verify {name}"))?;
    let team = client.team();
    let peer = link.peer();
    let attested = peer.attested().context("it is not a node")?;
    let image = team.images.get(&cvm.image).context("its image is not known")?;
    let signers: Vec<String> = image.signers.iter().map(|it| team.name_of(it)).collect();
    let peer_id = umbra_mesh::peer_id(peer.key());
    let exporter = HEXLOWER.encode(peer.exporter());
    let mut value = json!({
        "verdict": "accepted",
        "cvm": client.cvm_name(&cvm),
        "id": cvm.id,
        "role": cvm.role,
        "attestation": team.attestation,
        "image": cvm.image,
        "trusted_by": signers,
        "trusted_at": crate::output::timestamp(image.time),
        "trust_record": image.record,
        "peer_id": peer_id.map(|it| it.to_string()),
        "tls_exporter": exporter,
    });
    let mut sheet = Sheet::default();
    sheet.line(
        "Verified",
        format_args!("{}, a {} CVM of team {}", client.cvm_name(&cvm), cvm.role, team.name),
    );
    sheet.line("Attestation", status::attestation(&team));
    let when = crate::output::clock(image.time);
    let record = image.record.short();
    sheet.line(
        "Image",
        format_args!("{}, trusted by {} at {when} in record {record}", cvm.image, list(&signers)),
    );
    sheet.line(
        "Booted as",
        format_args!("CVM {} of team {}, by its measurements", cvm.id.short(), team.id.short()),
    );
    sheet.line("Node", format_args!("{}, the only key enrolled for it", list(peer_id)));
    sheet
        .line("Connection", "The report data hashes both keys, both nonces and this TLS exporter:");
    sheet.line("", exporter);
    let report = attested.report();
    describe(Some(&report.claims), Some(&report.tcb), attested.log(), &mut value, &mut sheet);
    context.result(value, sheet);
    Ok(())
}
