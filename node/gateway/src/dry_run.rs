//! Evaluating a request as a gateway would, with no network. This is `umbra profile check`.

use std::collections::BTreeSet;

use bytes::Bytes;
use http::{HeaderMap, Request};
use http_body_util::{Either, Full};
use umbra_rules::{Id, Permit, Policy, Reason, Refusal, Target};

use crate::evaluate::{Allowed, Evaluator, Resolver, SandboxRequest};
use crate::failure::Failure;
use crate::inject::{SecretOwner, SelectedSecret};
use crate::resources::Resources;
use crate::upload::Upload;
use crate::{canonical, internal_api};

/// What a gateway would do with a request that it allows.
#[derive(Debug)]
pub struct DryRun {
    /// The decision.
    pub permit: Permit,
    /// The secrets that the gateway would inject, or `None` if no owner was given.
    pub secrets: Option<Vec<Id>>,
    /// The headers and parameters that would lose a credential, unless the origin had issued it.
    pub dropped: BTreeSet<String>,
}

/// Runs the gateway's own evaluation of a request, except for DNS and the decryption of secrets.
/// `resource` is the path and query. With an `owner`, that member's secrets are checked too.
pub async fn dry_run(
    policy: &Policy,
    owner: Option<SecretOwner<'_>>,
    target: &Target,
    resource: &str,
    headers: HeaderMap,
    body: Bytes,
) -> Result<DryRun, Refusal> {
    let mut request = SandboxRequest::tunnel(target.endpoint.clone());
    if let Some((method, _)) = &target.request {
        let built = Request::builder().method(method.as_str()).uri(resource).body(());
        (request.head, ()) = built.map_err(|_| canonical::malformed_url())?.into_parts();
        request.head.headers = headers;
        request.target = canonical::target(Some(&target.endpoint), &request.head)?;
        request.upload = Upload::new(Either::Right(Full::new(body)));
    }
    if internal_api::handles(&request.target) {
        let detail = "the gateway answers for this host itself, and forwards nothing to it";
        return Err(Refusal::new(Reason::DestinationNotAllowed, detail));
    }
    let resources = &Resources::default();
    let evaluator = Evaluator { policy, owner, resources };
    let Allowed { permit, dropped, resolved, .. } =
        evaluator.evaluate(&mut request, &mut Offline).await.map_err(into_refusal)?;
    request.upload.scan_to_end(resources).await.map_err(into_refusal)?;
    Ok(DryRun { permit, secrets: owner.map(|_| resolved), dropped })
}

/// Only names the secrets, and assumes that DNS would return a public address.
struct Offline;

impl Resolver for Offline {
    type Output = Vec<Id>;

    async fn resolve(
        &mut self,
        _: &Permit,
        secrets: &[SelectedSecret<'_>],
    ) -> Result<Vec<Id>, Failure> {
        Ok(secrets.iter().map(|it| it.secret.binding.name.clone()).collect())
    }
}

fn into_refusal(failure: Failure) -> Refusal {
    match failure {
        Failure::Refused(refusal) => refusal,
        // With no network, only reading the body can fail.
        Failure::Error { cause, .. } => Refusal::new(Reason::BodyUnscannable, cause),
    }
}
