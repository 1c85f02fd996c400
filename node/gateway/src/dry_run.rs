//! Judging a request as a gateway would, with no network.

use std::collections::BTreeSet;

use bytes::Bytes;
use http::{HeaderMap, Request, header};
use umbra_ledger::{MemberId, Team};
use umbra_rules::{Content, Id, Permit, Policy, Reason, Refusal, Target};

use crate::canonical;
use crate::inject::Credentials;
use crate::inspect::{self, Inspector};
use crate::issued::Issued;
use crate::presented::Presented;

/// What a gateway would do with a request that it allows.
#[derive(Debug)]
pub struct DryRun {
    /// The decision.
    pub permit: Permit,
    /// The secrets that it would inject, if it is known whose sandbox asks.
    pub secrets: Option<Vec<Id>>,
    /// The headers and parameters that would lose a credential, unless the origin had issued it.
    pub dropped: BTreeSet<String>,
}

/// Takes a request through the gateway's own steps, up to where DNS would be asked. `resource` is
/// its path and query. With `owner`, that member's secrets must be fit for it too.
pub async fn dry_run(
    policy: &Policy,
    owner: Option<(&Team, &MemberId)>,
    (target, resource): (&Target, &str),
    headers: HeaderMap,
    body: Bytes,
) -> Result<DryRun, Refusal> {
    let request = Request::builder().uri(if target.request.is_some() { resource } else { "/" });
    let request = request.body(());
    let request =
        request.map_err(|_| Refusal::new(Reason::AmbiguousRequest, "its URL is malformed"))?;
    let (mut head, ()) = request.into_parts();
    head.headers = headers;
    let mut scanner = policy.scanner(&target.endpoint.host);
    let permit = match &target.request {
        None => policy.decide(target)?.permit(None)?,
        Some((method, _)) => {
            head.method = method.as_str().parse().unwrap_or_default();
            let target = canonical::target(Some(&target.endpoint), &head)?;
            let candidates = policy.decide(&target)?;
            inspect::head(&mut scanner, &target, &head)?;
            let mut inspector = None;
            let provider = candidates.provider_limits();
            let is_read = scanner.reads_bodies() || candidates.want_body() || provider.is_some();
            if !body.is_empty() && is_read {
                let inspector =
                    inspector.insert(Inspector::new(&scanner, &head.headers, true, provider)?);
                inspector.gather();
                let _ = inspector.push(body).await?;
                inspector.finish()?;
            }
            let content_type =
                head.headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
            let bytes = inspector.as_ref().and_then(Inspector::content);
            let query = head.uri.query().unwrap_or_default();
            candidates.permit(bytes.zip(content_type).map(|(bytes, content_type)| Content {
                content_type,
                bytes,
                query,
            }))?
        }
    };
    let host = &target.endpoint.host;
    let presented = Presented { policy, issued: &Issued::default(), host };
    let applies = |_: &_, injection: &_| presented.calls_for(injection, &head.headers);
    let found = owner.map(|(team, owner)| Credentials::find(team, owner, &permit, applies));
    let secrets =
        found.transpose()?.map(|all| all.iter().map(|it| it.secret.binding.name.clone()).collect());
    host.ip().map(|ip| permit.check_address(ip)).transpose()?;
    let dropped = permit.drops_credentials().then(|| presented.drop_foreign(&mut head));
    Ok(DryRun { permit, secrets, dropped: dropped.unwrap_or_default() })
}
