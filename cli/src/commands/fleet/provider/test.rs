//! `provider test`: finding out whether a provider works, and writing a report of it.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, anyhow, bail};
use serde_json::{Value, json};
use umbra_client::cvm::provider_test::{Plan, ProviderTest, ROLES, Step};
use umbra_client::cvm::{self, Location};
use umbra_fleet::{QemuSettings, Resources, Settings};
use umbra_ledger::act::{Attestation, Size, TrustImage};

use crate::commands::fleet::image;
use crate::commands::fleet::launch::{SizeArgs, provider};
use crate::context::Context;
use crate::{advice, exit, input, output, terminal};

/// How long a request that was interrupted gets to arrive at the provider, before its effect is deleted.
const SETTLE: Duration = Duration::from_secs(3);

/// Launch, attest, stop, start and delete a gateway and a sandbox at a provider, in a team of their own
#[derive(Debug, clap::Args)]
pub(crate) struct Test {
    /// The provider
    #[arg(ignore_case = true, value_parser = provider(|it| *it != Location::Manual))]
    name: Location,
    /// A built image's id, or a measurements file [default: your team's image, or else one that is built now]
    #[arg(long, value_name = "ID|FILE")]
    image: Option<String>,
    /// tdx or emulated [default: tdx, except for local, and for qemu on a machine without TDX]
    #[arg(long, value_name = "KIND")]
    attestation: Option<Attestation>,
    /// Write the report here [default: umbra-NAME-test.json]
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    #[command(flatten)]
    size: SizeArgs,
}

impl Test {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let location = &self.name;
        let name = location.provider_name();
        if context.config.offline {
            return Err(exit::with(exit::USAGE, "a test contacts its nodes; leave out --offline"));
        }
        location.check_settings(&context.config.providers()?)?;
        let path = self.report.clone().unwrap_or_else(|| format!("umbra-{name}-test.json").into());
        let plan = self.plan(context).await?;
        announce_cost(context, &plan)?;
        let interruption = terminal::until_signal()?;
        let test = ProviderTest::new(&context.config, plan.clone()).await?;
        // Find out now, and not after half an hour, that the report cannot be written.
        let file = File::create(&path)
            .with_context(|| format!("cannot write {}; give --report", path.display()))?;
        let mut report = Report::new(context, &plan)?;
        report.run_steps(&test, interruption).await;
        if report.failure.is_some() {
            report.value["logs"] = json!(test.logs());
        }
        output::note(
            "Deleting what the test has made. That cannot be interrupted, and may take minutes.",
        );
        let deletion = async {
            let deleted = test.delete().await?;
            Ok(format!("{} deleted, and nothing is left", output::counted(deleted, "machine")))
        };
        report.record("delete", deletion).await;
        report.finish(file, &path)
    }

    async fn plan(&self, context: &Context) -> Result<Plan> {
        let location = self.name.clone();
        let has_tdx = location.is_cloud()
            || (location == Location::Qemu && QemuSettings::check(Attestation::Tdx).is_ok());
        let attestation = self.attestation.unwrap_or(if has_tdx {
            Attestation::Tdx
        } else {
            Attestation::Emulated
        });
        if location == Location::Qemu {
            QemuSettings::check(attestation)?;
        }
        let team = match context.open().await {
            Err(error) if context.config.team.is_some() => return Err(error),
            client => client.ok().map(|client| client.team()),
        };
        let model = team.filter(|team| team.attestation == attestation);
        let trusted = model.clone().and_then(|team| {
            let image =
                cvm::default_image(&team, &location).ok().filter(|id| location.suits(&team, id))?;
            Some(TrustImage { measurements: team.trusted(&image)?.clone(), image })
        });
        let image = match (&self.image, trusted) {
            (Some(typed), _) => image::on_no_platform(context, typed, attestation)?,
            (None, Some(trusted)) => trusted,
            (None, None) if location == Location::Local => {
                image::on_no_platform(context, "umbra", attestation)?
            }
            (None, None) if location.runs_dstack() => {
                bail!(
                    "give --image a measurements file for dstack; docs/specs/clouds.md says how to make one"
                )
            }
            (None, None) => image::on_no_platform(
                context,
                image::build_default(context)?.as_str(),
                attestation,
            )?,
        };
        Ok(Plan { location, attestation, image, model, size: self.size.over(Size::default()) })
    }
}

fn announce_cost(context: &Context, Plan { location, size, .. }: &Plan) -> Result<()> {
    let name = location.provider_name();
    if !location.is_cloud() {
        output::note("Nothing will bill: both CVMs run on this machine.");
        return Ok(());
    }
    let [gateway, dev] = ROLES.map(|role| Resources::of(role, *size));
    let extras = match location {
        Location::Gcp => {
            "\n  a 10 GiB boot disk and an external address for each\n  two images and their uploads, unless the project has them"
        }
        _ => "",
    };
    output::note(format_args!(
        "At {name}, these bill until the test deletes them:\n  a gateway's machine, with at least {gateway}\n  a sandbox's machine, with at least {dev}{extras}"
    ));
    input::confirm(context.yes, &format!("create two machines at {name}"))
}

struct Report {
    is_json: bool,
    value: Value,
    steps: Vec<Value>,
    /// The values of the settings that may hold a credential.
    credentials: Vec<String>,
    /// The exit code of the first step that failed.
    failure: Option<u8>,
}

impl Report {
    fn new(context: &Context, plan: &Plan) -> Result<Self> {
        let name = plan.location.provider_name();
        let mut settings = context.config.providers()?.providers.remove(name).unwrap_or_default();
        let value = json!({
            "umbra": env!("CARGO_PKG_VERSION"),
            "system": format!("{} {}", std::env::consts::OS, std::env::consts::ARCH),
            "time": output::timestamp(umbra_store::Clock::system().now()),
            "provider": name,
            "settings": Vec::from_iter(settings.keys()),
            "attestation": plan.attestation,
            "image": plan.image.image,
        });
        settings.retain(|key, _| Settings::is_credential(key));
        let credentials = settings.into_values().collect();
        Ok(Self { is_json: context.json, value, steps: Vec::new(), credentials, failure: None })
    }

    async fn run_steps(
        &mut self,
        test: &ProviderTest,
        interruption: impl Future<Output = anyhow::Error>,
    ) {
        let mut interruption = std::pin::pin!(interruption);
        for step in Step::ALL {
            if self.failure.is_some() {
                self.add(step.name(), "skipped", "", Duration::ZERO);
                continue;
            }
            let work = async {
                let interrupted = tokio::select! {
                    biased;
                    _ = &mut interruption => anyhow!("interrupted"),
                    shown = Box::pin(test.run(step)) => return Ok(shown?),
                };
                output::note("Interrupted.");
                tokio::time::sleep(SETTLE).await;
                Err(interrupted)
            };
            self.record(step.name(), work).await;
        }
    }

    async fn record(&mut self, step: &str, work: impl Future<Output = Result<String>>) {
        let started = Instant::now();
        match work.await {
            Ok(shown) => self.add(step, "ok", &shown, started.elapsed()),
            Err(error) => {
                self.add(step, "failed", &advice::explain(&*error), started.elapsed());
                self.failure.get_or_insert(exit::code(error));
            }
        }
    }

    fn add(&mut self, step: &str, result: &str, detail: &str, time: Duration) {
        // A provider's error may quote the request that it refuses.
        let detail = self
            .credentials
            .iter()
            .fold(detail.to_owned(), |text, it| text.replace(it, "(hidden)"));
        let seconds = time.as_secs();
        let line =
            output::sanitize(format!("{step:<8} {result:<7} {seconds:>4} s  {detail}").trim_end());
        if self.is_json {
            output::note(line)
        } else {
            output::try_say(line)
        }
        self.steps
            .push(json!({"step": step, "result": result, "seconds": seconds, "detail": detail}));
    }

    fn finish(mut self, mut file: File, path: &Path) -> Result<()> {
        self.value["passed"] = self.failure.is_none().into();
        self.value["steps"] = self.steps.into();
        writeln!(file, "{:#}", self.value)
            .with_context(|| format!("cannot write {}", path.display()))?;
        let verdict = if self.failure.is_none() { "passed" } else { "failed" };
        let text = format!(
            "The test has {verdict}. Its report, which holds no secret, is in {}.",
            path.display()
        );
        output::try_say(if self.is_json { self.value.to_string() } else { text });
        exit::like_code(self.failure.unwrap_or(0))
    }
}
