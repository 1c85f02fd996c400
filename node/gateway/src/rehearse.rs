//! Judging a request as a gateway would, with no network.

use bytes::Bytes;
use http::{HeaderMap, Request, header};
use umbra_ledger::{MemberId, Team};
use umbra_rules::{Content, Permit, Policy, Reason, Refusal, Target};

use crate::canonical;
use crate::inject::Credentials;
use crate::inspect::{self, Inspector};

/// Takes a request through the gateway's own steps, up to where DNS would be asked. `resource` is
/// its path and query. With `owner`, that member's secrets must be fit for it too.
pub async fn rehearse(
    policy: &Policy,
    owner: Option<(&Team, &MemberId)>,
    (target, resource): (&Target, &str),
    headers: HeaderMap,
    body: Bytes,
) -> Result<Permit, Refusal> {
    let mut scanner = policy.scanner(&target.endpoint.host);
    let permit = match &target.request {
        None => policy.decide(target)?.permit(None)?,
        Some((method, _)) => {
            let request = Request::builder().method(method.as_str()).uri(resource).body(());
            let request = request
                .map_err(|_| Refusal::new(Reason::AmbiguousRequest, "its URL is malformed"))?;
            let (mut head, ()) = request.into_parts();
            head.headers = headers;
            let target = canonical::target(Some(&target.endpoint), &head)?;
            let candidates = policy.decide(&target)?;
            inspect::head(&mut scanner, &target, &head)?;
            let mut inspector = None;
            if !body.is_empty() && (scanner.reads_bodies() || candidates.want_body()) {
                let inspector = inspector.insert(Inspector::new(&scanner, &head.headers, true)?);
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
    owner.map(|(team, owner)| Credentials::find(team, owner, &permit)).transpose()?;
    target.endpoint.host.ip().map(|ip| permit.check_address(ip)).transpose()?;
    Ok(permit)
}
