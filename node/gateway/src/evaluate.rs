//! Deciding whether a request may be forwarded: steps 2 to 5 of `docs/specs/gateway.md`.
//!
//! HTTP requests, tunnels and dry runs all go through [`Evaluator::evaluate`], so `umbra profile
//! check` and the gateway can differ only in what their [`Resolver`]s know.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use http::header;
use http::request::Parts;
use tracing::debug;
use umbra_rules::{Actions, GithubScope, Host, Lookup, Permit, Policy, Refusal, Scanner, Target};

use crate::credentials::filter::CredentialFilter;
use crate::failure::Failure;
use crate::inject::{SecretOwner, SelectedSecret};
use crate::inspect;
use crate::request::SandboxRequest;
use crate::resources::Resources;
use crate::review::{Conditions, Hold, Review};

/// The steps of an evaluation for which a gateway needs a person, its key or the network.
pub(crate) trait Resolver {
    type Output;

    /// Called once the rules allow the request, which a later step may still refuse.
    fn on_permit(&mut self, _: &Permit) {}

    /// Called once the request has been reviewed, whether or not it passed.
    async fn on_review(&mut self, _: &Actions) {}

    /// Waits for the sandbox's owner to approve the request.
    async fn hold(
        &mut self,
        hold: &Hold,
        request: String,
        actions: &Actions,
    ) -> Result<(), Failure>;

    /// Decrypts `secrets`, and resolves and checks the host's addresses, as far as it is able to.
    async fn resolve(
        &mut self,
        permit: &Permit,
        secrets: &[SelectedSecret<'_>],
    ) -> Result<Self::Output, Failure>;

    /// Asks GitHub whether the objects that the request names are within `scope`.
    async fn confirm(&mut self, scope: &GithubScope, lookup: &Lookup) -> Result<(), Failure>;
}

/// A request that has passed every check that can be made before its body streams.
pub(crate) struct Allowed<T> {
    pub(crate) permit: Permit,
    /// Has the `log` patterns that matched the request's head.
    pub(crate) scanner: Scanner,
    /// The headers and parameters from which the sandbox's own credentials were dropped.
    pub(crate) dropped: BTreeSet<String>,
    /// Why it was held, if it was.
    pub(crate) hold: Option<Hold>,
    pub(crate) resolved: T,
}

/// Evaluates the requests of one sandbox.
pub(crate) struct Evaluator<'a> {
    pub(crate) policy: &'a Policy,
    /// `None` in a dry run that is not for a particular CVM. Secrets are then not checked.
    pub(crate) owner: Option<SecretOwner<'a>>,
    pub(crate) resources: &'a Resources,
}

impl Evaluator<'_> {
    pub(crate) async fn evaluate<R: Resolver>(
        &self,
        request: &mut SandboxRequest,
        resolver: &mut R,
    ) -> Result<Allowed<R::Output>, Failure> {
        let SandboxRequest { target, head, upload, .. } = request;

        // 2. Block, then allow.
        let candidates = self.policy.decide(target)?;
        debug!("a rule allows the destination");

        // 3. Scan.
        let mut scanner = self.policy.scanner(&target.endpoint.host);
        inspect::head(&mut scanner, target, head)?;
        if head.headers.contains_key(header::EXPECT) && !candidates.want_body() {
            // Reading the body makes hyper send `100 Continue`, so do the other checks first. But not
            // even a DNS query may be sent for a request that has still to be approved.
            let permit = candidates.permit(None)?;
            let secrets = self.select_secrets(&permit, head)?;
            if permit.restrictions().asker(true).is_none() {
                resolver.resolve(&permit, &secrets).await?;
            }
        }
        upload.begin_scan(self.resources, head, &scanner, &candidates).await?;
        let permit = candidates.permit(upload.content(head))?;
        debug!(rule = %permit.rule(), "scanned and permitted");
        resolver.on_permit(&permit);
        let secrets = self.select_secrets(&permit, head)?;

        // 4. Review what it would do, and ask a person.
        let review = self.review(&permit, &secrets)?;
        let mut hold = None;
        if review.is_needed(permit.target()) {
            // Most requests need no review, and the box keeps their future small.
            hold = Box::pin(enforce(review, request, resolver)).await?;
        }

        // 5. Resolve and check.
        let resolved = resolver.resolve(&permit, &secrets).await?;
        debug!(secrets = secrets.len(), "resolved");
        let filter = self.filter(&permit.target().endpoint.host);
        let dropped = permit.drops_credentials().then(|| filter.drop_foreign(&mut request.head));
        Ok(Allowed { permit, scanner, dropped: dropped.unwrap_or_default(), hold, resolved })
    }

    /// Finds the request's secrets, and checks the address of a host that needs no DNS.
    fn select_secrets<'a>(
        &'a self,
        permit: &'a Permit,
        head: &Parts,
    ) -> Result<Vec<SelectedSecret<'a>>, Refusal> {
        let Target { endpoint, request } = permit.target();
        let filter = self.filter(&endpoint.host);
        let secrets = match self.owner.filter(|_| request.is_some()) {
            Some(owner) => owner.select(permit, |_, it| filter.should_inject(it, &head.headers))?,
            None => Vec::new(),
        };
        address_without_dns(&endpoint.host)
            .map_or(Ok(()), |address| permit.check_address(address))?;
        Ok(secrets)
    }

    fn review<'a>(
        &'a self,
        permit: &'a Permit,
        secrets: &[SelectedSecret<'a>],
    ) -> Result<Review<'a>, Refusal> {
        let scopes =
            secrets.iter().filter_map(|it| it.secret.binding.github.as_ref().zip(self.owner));
        let scopes = scopes
            .map(|(scope, owner)| Ok((scope, owner.name()?)))
            .collect::<Result<_, Refusal>>()?;
        Ok(Review { restrictions: permit.restrictions(), scopes, resources: self.resources })
    }

    fn filter<'a>(&'a self, host: &'a Host) -> CredentialFilter<'a> {
        CredentialFilter { policy: self.policy, allowlist: &self.resources.allowlist, host }
    }
}

/// Reviews a request, and meets the conditions on which it passes. Returns why it was held, if it was.
async fn enforce(
    review: Review<'_>,
    request: &mut SandboxRequest,
    resolver: &mut impl Resolver,
) -> Result<Option<Hold>, Failure> {
    let checked = review.check(request).await;
    resolver.on_review(&request.actions).await;
    let Conditions { hold, lookups } = checked?;
    if let Some(hold) = &hold {
        debug!("held");
        resolver.hold(hold, request.line(), &request.actions).await?;
    }
    for (scope, lookup) in &lookups {
        resolver.confirm(scope, lookup).await?;
    }
    Ok(hold)
}

/// The address of an IP literal, or of `localhost` and its subdomains, which are always loopback
/// (RFC 6761).
fn address_without_dns(host: &Host) -> Option<IpAddr> {
    let is_localhost = host.name().is_some_and(|it| it.rsplit('.').next() == Some("localhost"));
    if is_localhost { Some(Ipv4Addr::LOCALHOST.into()) } else { host.ip() }
}
