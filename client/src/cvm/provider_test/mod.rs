//! Testing a provider from end to end, in a team that is founded for the test and deleted after it.

mod injection;
mod team;

use std::collections::BTreeMap;
use std::sync::Arc;

use umbra_attest::Rejection;
use umbra_ledger::act::{Attestation, CvmRole, SetPccs, SetTcbPolicy, Size, TrustImage};
use umbra_ledger::{Measurements, Platform, Team};
use umbra_mesh::{MeshError, Refusal};

use self::injection::Injection;
use self::team::TestTeam;
pub use self::team::{leftovers, remove_leftovers};
use super::{Location, Spec, machines};
use crate::sandbox::Sandbox;
use crate::{Client, Config, Error, Result, cvm, node};

/// The test's CVMs in the order in which they start. Each is named after its role.
pub const ROLES: [CvmRole; 2] = [CvmRole::Gateway, CvmRole::Dev];

/// What to test.
#[derive(Debug, Clone)]
pub struct Plan {
    /// The provider.
    pub location: Location,
    /// The kind of quotes that its machines must show.
    pub attestation: Attestation,
    /// The image. The test accepts whichever platform its machines first boot on.
    pub image: TrustImage,
    /// A team whose TCB policy and PCCS the test takes over.
    pub model: Option<Arc<Team>>,
    /// The size of each CVM.
    pub size: Size,
}

/// One step of a test. Each needs those before it to have passed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// Founds the team, and checks that the provider answers and can boot the image.
    Prepare,
    /// Launches a CVM.
    Launch(CvmRole),
    /// Verifies a new quote from each CVM.
    Attest,
    /// Has the gateway inject a made-up secret into a request from the sandbox.
    Inject,
    /// Stops both CVMs.
    Stop,
    /// Starts and unlocks both, and checks that they have kept a file and the secret.
    Start,
}

impl Step {
    /// Every step, in order.
    pub const ALL: [Self; 7] = [
        Self::Prepare,
        Self::Launch(CvmRole::Gateway),
        Self::Launch(CvmRole::Dev),
        Self::Attest,
        Self::Inject,
        Self::Stop,
        Self::Start,
    ];

    /// The step's name in a report.
    pub fn name(self) -> &'static str {
        match self {
            Self::Prepare => "prepare",
            Self::Launch(CvmRole::Gateway) => "gateway",
            Self::Launch(CvmRole::Dev) => "sandbox",
            Self::Attest => "attest",
            Self::Inject => "inject",
            Self::Stop => "stop",
            Self::Start => "start",
        }
    }
}

/// A test that is under way. However it ends, call [`ProviderTest::delete`].
pub struct ProviderTest {
    plan: Plan,
    team: TestTeam,
    /// The configuration of the user's own home.
    user: Config,
    injection: Injection,
}

impl ProviderTest {
    /// Begins a test, and deletes what an earlier one has left at the same provider.
    pub async fn new(config: &Config, plan: Plan) -> Result<Self> {
        let injection = Injection::new(&plan.location).await?;
        let team = TestTeam::lock(config, &plan.location)?;
        team.delete(config).await?;
        Ok(Self { plan, team, user: config.clone(), injection })
    }

    /// Runs a step, and returns what it has shown. The future may be dropped at any point.
    pub async fn run(&self, step: Step) -> Result<String> {
        let connect = || Client::connect(&self.team.config);
        let outcome = match step {
            Step::Prepare => self.prepare().await,
            Step::Launch(role) => self.launch(&connect().await?, role).await,
            Step::Attest => attest(&connect().await?).await,
            Step::Inject => {
                let client =
                    &Client::connect(&Config { wait: true, ..self.team.config.clone() }).await?;
                self.injection.set_up(client).await?;
                self.injection.check(client).await
            }
            Step::Stop => stop(&connect().await?).await,
            Step::Start => self.start(&connect().await?).await,
        };
        outcome.map_err(cause)
    }

    /// The end of the log or the console of each machine that is on this one, by the machine's name.
    pub fn logs(&self) -> BTreeMap<String, String> {
        let homes = self.team.config.home.local_cvms();
        let logs = homes.iter().filter_map(|home| {
            Some((home.file_name()?.to_str()?.to_owned(), umbra_fleet::last_output(home)?))
        });
        logs.collect()
    }

    /// Deletes everything that the test has made, and returns the number of machines.
    pub async fn delete(self) -> Result<usize> {
        self.team.delete(&self.user).await
    }

    async fn prepare(&self) -> Result<String> {
        let Plan { location, attestation, image, .. } = &self.plan;
        self.team.copy_settings(&self.user)?;
        let client = self.team.found(*attestation)?;
        client.sign(image.clone())?;
        if let Some(model) = &self.plan.model {
            client.sign(SetTcbPolicy { policy: model.tcb.clone() })?;
            if let Some(pccs) = model.pccs.clone() {
                client.sign(SetPccs { url: Some(pccs.url), ca: pccs.ca })?;
            }
        }
        location.check_can_boot(client.config(), &client.team(), &image.image).await?;
        self.team.note_shared_resources(&image.image).await?;
        Ok(format!("a new team, with {attestation} attestation and the image {}", image.image))
    }

    async fn launch(&self, client: &Client, role: CvmRole) -> Result<String> {
        let Plan { location, image, size, .. } = &self.plan;
        let name = role.to_string();
        let spec = Spec::new(name.parse()?, role, location.clone());
        let spec = Spec { image: Some(image.image.clone()), size: *size, ..spec };
        let Err(error) = cvm::launch(client, spec).await.map_err(cause) else {
            return Ok("it is up".into());
        };
        let team = client.team();
        let trusted = team.trusted(&image.image);
        let Some((platform, roles)) =
            unknown_platform(&error).zip(trusted.and_then(Measurements::roles))
        else {
            return Err(error);
        };
        let mut platforms = trusted.map(Measurements::platforms).unwrap_or_default();
        platforms.insert(platform);
        let measurements = Measurements::of(roles, platforms);
        client.submit(TrustImage { image: image.image.clone(), measurements }).await?;
        cvm::start(client, &client.cvm(&name)?, &[]).await?;
        Ok(format!("it is up, on a platform that a team must accept with --platform {platform}"))
    }

    async fn start(&self, client: &Client) -> Result<String> {
        for role in ROLES {
            cvm::start(client, &client.cvm(&role.to_string())?, &[]).await?;
        }
        let is_kept = "test -e kept || { echo the sandbox has lost its files >&2; exit 1; }";
        sandbox(client)?.run(&["sh", "-c", is_kept]).await?;
        self.injection.check(client).await?;
        let unlocked = match &self.plan.location {
            Location::Local => "",
            location if location.runs_dstack() => ", unlocked by the key service",
            _ => ", unlocked by this device",
        };
        Ok(format!(
            "both are up{unlocked}; the sandbox has kept its files, and the gateway the secret"
        ))
    }
}

fn sandbox(client: &Client) -> Result<Sandbox> {
    Ok(Sandbox::new(client, client.cvm("dev")?))
}

async fn attest(client: &Client) -> Result<String> {
    let mut statuses = Vec::new();
    for role in ROLES {
        let link = node::verify(client, &client.cvm(&role.to_string())?).await?;
        let tcb = link.peer().attested().ok_or(Error::WrongNode)?.report().tcb.clone();
        statuses.push(format!("{role} is {} on platform {}", tcb.status, tcb.platform));
    }
    Ok(format!("both {} quotes verify: {}", client.team().attestation, statuses.join(", and ")))
}

async fn stop(client: &Client) -> Result<String> {
    sandbox(client)?.run(&["sh", "-c", "touch kept && sync kept ."]).await?;
    for role in ROLES.into_iter().rev() {
        cvm::stop(client, &client.cvm(&role.to_string())?).await?;
    }
    let is_local_on = client.team().live_cvms().any(|it| cvm::local_pid(client, it).is_some());
    match is_local_on || machines::list(client).await?.iter().any(|it| it.listed.is_running) {
        true => Err(Error::TestFailed("a machine is still on".into())),
        false => Ok("both are off".into()),
    }
}

/// Unwraps an error whose advice names a CVM, which the user would take for one of their own team's.
fn cause(error: Error) -> Error {
    match error {
        Error::StartMachine { source, .. }
        | Error::StartLocal { source, .. }
        | Error::MachineLeft { source, .. } => *source,
        other => other,
    }
}

fn unknown_platform(error: &Error) -> Option<Platform> {
    let Error::Mesh(MeshError::NotAdmitted(Refusal::Attestation(rejection))) = error else {
        return None;
    };
    if let Rejection::UnknownPlatform(_, platform) = rejection { Some(**platform) } else { None }
}
