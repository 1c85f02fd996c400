//! Fetching collateral from Intel's Provisioning Certification Service, or a cache of it (a PCCS).

use std::time::Duration;

use anyhow::anyhow;
use dcap_qvl::collateral::{CollateralClient, TcbEvaluationDataSet};
use dcap_qvl::configs::DefaultConfig;
use dcap_qvl::http::{HttpClient, HttpResponse};

use super::{Collateral, CollateralError, Document, Model, Subject};
use crate::Root;

/// The URL of Intel's service.
pub const INTEL_PCS: &str = dcap_qvl::collateral::INTEL_PCS_URL;
const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_RESPONSE: usize = 1 << 20;

/// Fetches and verifies the current collateral for `model` from the service at `url`.
///
/// Intel publishes each TCB evaluation some months before it becomes the standard one. This early
/// evaluation is requested if the standard one's number is below `least_evaluation`.
pub async fn fetch(
    root: &Root,
    url: &str,
    model: Model,
    least_evaluation: u32,
) -> Result<Collateral, CollateralError> {
    let failed = |error: anyhow::Error| CollateralError::Fetch(url.into(), format!("{error:#}"));
    let http = reqwest::Client::builder().no_hickory_dns().timeout(TIMEOUT).build();
    let http = BoundedClient(http.map_err(|error| failed(error.into()))?);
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
