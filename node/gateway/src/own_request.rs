//! Requests that the gateway itself sends on a sandbox's behalf. The sandbox never sees the responses.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, USER_AGENT};
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use umbra_rules::Permit;

use crate::body::full;
use crate::canonical;
use crate::context::CvmContext;
use crate::failure::Failure;
use crate::inject::InjectedSecrets;
use crate::services::Services;
use crate::traffic_log::request_span;
use crate::watch::PolicyWatch;

const MAX_RESPONSE: usize = 1 << 20;

/// A `POST` that `permit` allows.
pub(crate) struct OwnRequest<'a> {
    pub(crate) url: &'a str,
    pub(crate) permit: Permit,
    pub(crate) secrets: Arc<InjectedSecrets>,
    pub(crate) content_type: &'static str,
    pub(crate) body: Vec<u8>,
}

impl OwnRequest<'_> {
    /// Logs the request, like any of the sandbox's, and then sends it.
    pub(crate) async fn send(
        self,
        services: &Services,
        context: &Arc<CvmContext>,
    ) -> Result<(StatusCode, Bytes), Failure> {
        let Self { url, permit, secrets, content_type, body } = self;
        let sent = body.len() as u64;
        let head = Request::post(url)
            .header(CONTENT_TYPE, content_type)
            .header(CONTENT_LENGTH, sent)
            .header(ACCEPT, "application/json")
            .header(ACCEPT_ENCODING, "identity")
            .header(USER_AGENT, "umbra-gateway");
        let (head, ()) = head.body(()).map_err(|_| canonical::malformed_url())?.into_parts();
        let protocol = canonical::protocol(permit.target(), &head);
        let route =
            services.origins.route(context, &permit, protocol, secrets.trust(&permit)).await?;
        let mut request = canonical::outbound(head, &permit, protocol, full(body))?;
        secrets.inject(request.headers_mut());

        services.contexts.spend_log_budget(context.cvm, 0).await;
        let span = request_span();
        let endpoint = Some(&permit.target().endpoint);
        let mut log =
            services.log.begin(&span, context.cvm, endpoint, "POST", request.uri().path());
        log.set_context(context);
        log.set_permit(&permit);
        log.add_attribute("sent_by", "gateway");
        let exchange =
            log.allow(&[], PolicyWatch::new(&services.contexts, context, permit, secrets))?;
        let response = route.send(&exchange, request).await?;
        let status = response.status();
        exchange.update(|outcome| {
            outcome.status = Some(status.as_u16());
            outcome.bytes_out = sent;
        });
        let body = Limited::new(response.into_body(), MAX_RESPONSE).collect().await;
        let unread = |_| {
            Failure::origin("the answer to the gateway's own request broke off, or is over 1 MiB")
        };
        Ok((status, body.map_err(unread)?.to_bytes()))
    }
}
