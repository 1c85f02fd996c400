//! The path of a request through the gateway. The steps are numbered as in `docs/specs/gateway.md`.

use std::sync::Arc;

use http::{Request, Response, StatusCode};
use http_body_util::Either;
use hyper::body::Incoming;
use hyper::rt::Executor;
use hyper::upgrade::OnUpgrade;
use tracing::{Instrument, Span, debug};
use umbra_ledger::CvmId;
use umbra_rules::{Endpoint, Permit, Reason, Refusal};

use crate::body::Body;
use crate::canonical::{self, Protocol};
use crate::context::{ContextCache, CvmContext};
use crate::download::ResponsePlan;
use crate::evaluate::{Allowed, Evaluator, Resolver, SandboxRequest};
use crate::failure::Failure;
use crate::inject::{InjectedSecrets, SelectedSecret};
use crate::internal_api::{self, InternalApi};
use crate::origin::{Origins, Route};
use crate::traffic_log::{Exchange, RequestLog, TrafficLog, request_span};
use crate::upload::Upload;
use crate::watch::PolicyWatch;
use crate::{explain, load, websocket};

/// The state that all requests and tunnels share.
pub(crate) struct Pipeline {
    pub(crate) contexts: Arc<ContextCache>,
    pub(crate) origins: Origins,
    pub(crate) log: Arc<TrafficLog>,
}

impl Pipeline {
    /// Responds to one HTTP request. A failure is logged, and explained in the response.
    pub(crate) async fn handle(
        &self,
        cvm: CvmId,
        endpoint: Option<&Endpoint>,
        request: Request<Incoming>,
        span: &Span,
    ) -> Response<Body> {
        debug!(version = ?request.version(), "received");
        let _guard = self.contexts.load(cvm).add(load::REQUEST);
        let path = request.uri().path();
        self.contexts.spend_log_budget(cvm, path.len()).await;
        let mut log = self.log.begin(span, cvm, endpoint, request.method().as_str(), path);
        self.process(cvm, endpoint, request, &mut log).await.unwrap_or_else(|failure| {
            let failure = log.fail(failure);
            explain::response(&failure, log.decision(), log.context())
        })
    }

    async fn process(
        &self,
        cvm: CvmId,
        endpoint: Option<&Endpoint>,
        request: Request<Incoming>,
        log: &mut RequestLog<'_>,
    ) -> Result<Response<Body>, Failure> {
        let (head, body) = request.into_parts();
        let upload = Upload::new(Either::Left(body));
        let context = self.contexts.current(cvm)?;
        log.set_context(&context);

        // 1. Canonicalise.
        let target = canonical::target(endpoint, &head)?;
        log.set_target(&target);
        let mut request = SandboxRequest { target, head, upload };
        if internal_api::handles(&request.target) {
            let api = InternalApi { contexts: &self.contexts, context: &context };
            return api.respond(&mut request, log).await;
        }

        // 2 to 5. Decide, scan, resolve and log.
        let (exchange, route) = self.authorize(&context, &mut request, log).await?;

        // 6. Inject and forward.
        let SandboxRequest { mut head, upload, .. } = request;
        let upgrade = head.extensions.remove::<OnUpgrade>();
        let body = upload.into_body(&exchange);
        let mut request = canonical::outbound(head, &exchange.watch.permit, route.protocol, body)?;
        let plan = ResponsePlan::new(&exchange.watch, &mut request);
        exchange.watch.secrets.inject(request.headers_mut());
        let mut response = route.send(&exchange, request).await?;

        // 7. Mask the response, or each message of a WebSocket.
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let Some(sandbox) = upgrade.filter(|_| route.protocol == Protocol::WebSocket) else {
                return Err(Failure::origin("the origin switched protocols without being asked"));
            };
            let origin = hyper::upgrade::on(&mut response);
            let relay = websocket::relay(exchange.clone(), sandbox, origin);
            context.resources.load.execute(Box::pin(relay.instrument(exchange.span.clone())));
        }
        plan.forward(response, exchange).await
    }

    /// Evaluates a request or a tunnel, and logs it if it is allowed. Returns the proof that it is
    /// in the log, and the route to its origin, which has not been contacted yet.
    pub(crate) async fn authorize(
        &self,
        context: &Arc<CvmContext>,
        request: &mut SandboxRequest,
        log: &mut RequestLog<'_>,
    ) -> Result<(Arc<Exchange>, Arc<Route>), Failure> {
        let CvmContext { policy, resources, .. } = &**context;
        let evaluator = Evaluator { policy, owner: Some(context.secret_owner()), resources };
        let protocol = canonical::protocol(&request.target, &request.head);
        let mut resolver = LiveResolver { pipeline: self, context, protocol, log };
        let Allowed { permit, scanner, dropped, resolved: (secrets, route) } =
            evaluator.evaluate(request, &mut resolver).await?;
        log.set_dropped_credentials(&dropped);
        let watch = PolicyWatch::new(&self.contexts, context, permit, secrets);
        Ok((log.allow(scanner.log_matches(), watch)?, route))
    }

    /// Logs a request that hyper has refused because it is not valid HTTP.
    pub(crate) async fn log_malformed(&self, cvm: CvmId, endpoint: Option<&Endpoint>) {
        self.contexts.spend_log_budget(cvm, 0).await;
        let span = request_span();
        let mut log = self.log.begin(&span, cvm, endpoint, "", "");
        if let Ok(context) = self.contexts.current(cvm) {
            log.set_context(&context);
        }
        log.fail(Refusal::new(Reason::AmbiguousRequest, "it is not valid HTTP").into());
    }
}

/// The part of an evaluation that a dry run cannot do: it decrypts secrets and queries DNS.
struct LiveResolver<'a, 'log> {
    pipeline: &'a Pipeline,
    context: &'a CvmContext,
    protocol: Protocol,
    log: &'a mut RequestLog<'log>,
}

impl Resolver for LiveResolver<'_, '_> {
    type Output = (Arc<InjectedSecrets>, Arc<Route>);

    fn on_permit(&mut self, permit: &Permit) {
        self.log.set_permit(permit);
    }

    async fn resolve(
        &mut self,
        permit: &Permit,
        secrets: &[SelectedSecret<'_>],
    ) -> Result<Self::Output, Failure> {
        let Pipeline { contexts, origins, .. } = self.pipeline;
        let secrets = self.context.open_secrets(&contexts.key, permit, secrets)?;
        let route = origins.route(self.context, permit, self.protocol, secrets.trust(permit));
        Ok((secrets, route.await?))
    }
}
