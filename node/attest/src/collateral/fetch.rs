//! Fetching collateral from Intel's Provisioning Certification Service, or a cache of it (a PCCS).

use std::time::Duration;

use anyhow::anyhow;
use dcap_qvl::collateral::{CollateralClient, TcbEvaluationDataSet};
use dcap_qvl::configs::DefaultConfig;
use dcap_qvl::http::{HttpClient, HttpResponse};
use umbra_ledger::Pccs;
use umbra_ledger::act::Attestation;

use super::{Collateral, CollateralError, Document, Model, Subject, own_ca};
use crate::Root;

/// The URL of Intel's service.
pub const INTEL_PCS: &str = dcap_qvl::collateral::INTEL_PCS_URL;
const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_RESPONSE: usize = 1 << 20;

/// The service from which a team fetches collateral. Intel's has none for emulated machines.
pub fn source(pccs: Option<&Pccs>, attestation: Attestation) -> Option<Pccs> {
    let intel = || Pccs { url: INTEL_PCS.into(), ca: None };
    pccs.cloned().or((attestation == Attestation::Tdx).then(intel))
}

/// Fetches and verifies the current collateral for `model`.
///
/// Intel publishes each TCB evaluation some months before it becomes the standard one. This early
/// evaluation is requested if the standard one's number is below `least_evaluation`.
pub async fn fetch(
    root: &Root,
    Pccs { url, ca }: &Pccs,
    model: Model,
    least_evaluation: u32,
) -> Result<Collateral, CollateralError> {
    let failed = |error: anyhow::Error| CollateralError::Fetch(url.into(), format!("{error:#}"));
    let mut http = reqwest::Client::builder().no_hickory_dns().timeout(TIMEOUT);
    if let Some(ca) = ca {
        http = http.tls_backend_preconfigured(own_ca::client_config(ca).map_err(failed)?);
    }
    let http = BoundedClient(http.build().map_err(|error| failed(error.into()))?);
    let client = CollateralClient::<DefaultConfig, _>::new(http, url);
    let ca = if model.revocations == Subject::ProcessorCrl { "processor" } else { "platform" };
    let fmspc = model.fmspc.to_string().to_uppercase();
    let get = async |set| {
        let client = client.clone().with_evaluation_data_set(set);
        let bundle = client.fetch_for_fmspc_without_pck_chain(&fmspc, ca, false).await;
        let collateral =
            Collateral::authenticate(root, Document::from_bundle(bundle.map_err(failed)?))?;
        let mismatch = || failed(anyhow!("the response is for another platform than {model}"));
        collateral.expires(model).map(|_| collateral).ok_or_else(mismatch)
    };
    match get(TcbEvaluationDataSet::Standard).await? {
        standard if standard.evaluation(model) >= least_evaluation => Ok(standard),
        // Fall back to the standard evaluation, which at least has fresh revocation lists.
        standard => Ok(get(TcbEvaluationDataSet::Early).await.unwrap_or(standard)),
    }
}

#[derive(Clone)]
struct BoundedClient(reqwest::Client);

impl HttpClient for BoundedClient {
    async fn get(&self, url: &str) -> anyhow::Result<HttpResponse> {
        let (response, body) = crate::http::send_bounded(self.0.get(url), MAX_RESPONSE).await?;
        let headers = response.headers().iter().map(|(name, value)| {
            (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into_owned())
        });
        Ok(HttpResponse { status: response.status().as_u16(), headers: headers.collect(), body })
    }
}
