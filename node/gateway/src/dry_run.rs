//! Evaluating a request as a gateway would, with no network. This is `umbra profile check`.

use std::collections::BTreeSet;

use bytes::Bytes;
use http::{HeaderMap, Request};
use http_body_util::{Either, Full};
use umbra_rules::{Actions, GithubScope, Id, Lookup, Permit, Policy, Reason, Refusal, Target};

use crate::evaluate::{Allowed, Evaluator, Resolver};
use crate::failure::Failure;
use crate::inject::{SecretOwner, SelectedSecret};
use crate::request::SandboxRequest;
use crate::resources::Resources;
use crate::review::Hold;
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
    /// Its refs, tools and mutations.
    pub actions: Actions,
    /// Why the gateway would hold it for the sandbox's owner, if it would.
    pub hold: Option<Hold>,
    /// Whether the gateway would first ask GitHub about the ids in it.
    pub needs_lookup: bool,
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
    let mut offline = Offline::default();
    let Allowed { permit, dropped, hold, resolved, .. } =
        evaluator.evaluate(&mut request, &mut offline).await.map_err(into_refusal)?;
    request.upload.scan_to_end(resources).await.map_err(into_refusal)?;
    let secrets = owner.map(|_| resolved);
    let Offline { needs_lookup } = offline;
    Ok(DryRun { permit, secrets, dropped, actions: request.actions, hold, needs_lookup })
}

/// Only names the secrets. It assumes that the owner would approve, that DNS would return a public
/// address, and that GitHub would vouch for every id.
#[derive(Default)]
struct Offline {
    needs_lookup: bool,
}

impl Resolver for Offline {
    type Output = Vec<Id>;

    async fn hold(&mut self, _: &Hold, _: String, _: &Actions) -> Result<(), Failure> {
        Ok(())
    }

    async fn confirm(&mut self, _: &GithubScope, _: &Lookup) -> Result<(), Failure> {
        self.needs_lookup = true;
        Ok(())
    }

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
        Failure::PushProbe => Refusal::new(Reason::NotApproved, failure.to_string()),
    }
}
