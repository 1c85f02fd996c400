//! Deciding whether a request may be forwarded: steps 2 to 4 of `docs/specs/gateway.md`.
//!
//! HTTP requests, tunnels and dry runs all go through [`Evaluator::evaluate`], so `umbra profile
//! check` and the gateway can differ only in what their [`Resolver`]s know.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use http::request::Parts;
use http::{Request, header};
use tracing::debug;
use umbra_rules::{Endpoint, Host, Permit, Policy, Scanner, Target};

use crate::credentials::filter::CredentialFilter;
use crate::failure::Failure;
use crate::inject::{SecretOwner, SelectedSecret};
use crate::inspect;
use crate::resources::Resources;
use crate::upload::Upload;

/// A request from a sandbox, with its target in canonical form.
pub(crate) struct SandboxRequest {
    pub(crate) target: Target,
    pub(crate) head: Parts,
    pub(crate) upload: Upload,
}

impl SandboxRequest {
    /// A TCP tunnel is evaluated as a request that has no headers and no body.
    pub(crate) fn tunnel(endpoint: Endpoint) -> Self {
        let (head, ()) = Request::new(()).into_parts();
        Self { target: Target { endpoint, request: None }, head, upload: Upload::default() }
    }
}

/// The last step of an evaluation, for which a gateway needs its key and the network.
pub(crate) trait Resolver {
    type Output;

    /// Called once the rules allow the request, which a later step may still refuse.
    fn on_permit(&mut self, _: &Permit) {}

    /// Decrypts `secrets`, and resolves and checks the host's addresses, as far as it is able to.
    async fn resolve(
        &mut self,
        permit: &Permit,
        secrets: &[SelectedSecret<'_>],
    ) -> Result<Self::Output, Failure>;
}

/// A request that has passed every check that can be made before its body streams.
pub(crate) struct Allowed<T> {
    pub(crate) permit: Permit,
    /// Has the `log` patterns that matched the request's head.
    pub(crate) scanner: Scanner,
    /// The headers and parameters from which the sandbox's own credentials were dropped.
    pub(crate) dropped: BTreeSet<String>,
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
        let SandboxRequest { target, head, upload } = request;
        let host = &target.endpoint.host;

        // 2. Block, then allow.
        let candidates = self.policy.decide(target)?;
        debug!("a rule allows the destination");

        // 3. Scan.
        let mut scanner = self.policy.scanner(host);
        inspect::head(&mut scanner, target, head)?;
        if head.headers.contains_key(header::EXPECT) && !candidates.want_body() {
            // Reading the body makes hyper send `100 Continue`, so do the other checks first.
            self.resolve(&candidates.permit(None)?, head, resolver).await?;
        }
        upload.begin_scan(self.resources, head, &scanner, &candidates).await?;
        let permit = candidates.permit(upload.content(head))?;
        debug!(rule = %permit.rule(), "scanned and permitted");
        resolver.on_permit(&permit);

        // 4. Resolve and check.
        let resolved = self.resolve(&permit, head, resolver).await?;
        let dropped = permit.drops_credentials().then(|| self.filter(host).drop_foreign(head));
        Ok(Allowed { permit, scanner, dropped: dropped.unwrap_or_default(), resolved })
    }

    async fn resolve<R: Resolver>(
        &self,
        permit: &Permit,
        head: &Parts,
        resolver: &mut R,
    ) -> Result<R::Output, Failure> {
        let Target { endpoint, request } = permit.target();
        let filter = self.filter(&endpoint.host);
        let secrets = match self.owner.filter(|_| request.is_some()) {
            Some(owner) => owner.select(permit, |_, it| filter.should_inject(it, &head.headers))?,
            None => Vec::new(),
        };
        if let Some(address) = address_without_dns(&endpoint.host) {
            permit.check_address(address)?;
        }
        let resolved = resolver.resolve(permit, &secrets).await?;
        debug!(secrets = secrets.len(), "resolved");
        Ok(resolved)
    }

    fn filter<'a>(&'a self, host: &'a Host) -> CredentialFilter<'a> {
        CredentialFilter { policy: self.policy, allowlist: &self.resources.allowlist, host }
    }
}

/// The address of an IP literal, or of `localhost` and its subdomains, which are always loopback
/// (RFC 6761).
fn address_without_dns(host: &Host) -> Option<IpAddr> {
    let is_localhost = host.name().is_some_and(|it| it.rsplit('.').next() == Some("localhost"));
    if is_localhost { Some(Ipv4Addr::LOCALHOST.into()) } else { host.ip() }
}
