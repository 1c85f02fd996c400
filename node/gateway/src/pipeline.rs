//! The path of a request through the gateway. The steps are numbered as in `docs/specs/gateway.md`.

use std::sync::Arc;

use http::{Request, Response, StatusCode};
use http_body_util::Either;
use hyper::body::Incoming;
use hyper::rt::Executor;
use hyper::upgrade::OnUpgrade;
use tracing::{Instrument, Span, debug};
use umbra_ledger::CvmId;
use umbra_rules::{Endpoint, Reason, Refusal};

use crate::body::Body;
use crate::canonical::{self, Protocol};
use crate::context::CvmContext;
use crate::download::ResponsePlan;
use crate::evaluate::{Allowed, Evaluator};
use crate::failure::Failure;
use crate::internal_api::{self, InternalApi};
use crate::live::LiveResolver;
use crate::origin::Route;
use crate::request::{Dialect, SandboxRequest};
use crate::services::Services;
use crate::traffic_log::{Exchange, RequestLog, request_span};
use crate::upload::Upload;
use crate::watch::PolicyWatch;
use crate::{explain, load, websocket};

/// Responds to one HTTP request. A failure is logged, and explained in the response.
pub(crate) async fn handle(
    services: &Services,
    cvm: CvmId,
    endpoint: Option<&Endpoint>,
    request: Request<Incoming>,
    span: &Span,
) -> Response<Body> {
    debug!(version = ?request.version(), "received");
    let _guard = services.contexts.load(cvm).add(load::REQUEST);
    let path = request.uri().path();
    services.contexts.spend_log_budget(cvm, path.len()).await;
    let mut log = services.log.begin(span, cvm, endpoint, request.method().as_str(), path);
    let processed = process(services, cvm, endpoint, request, &mut log).await;
    processed.unwrap_or_else(|failure| fail(&mut log, failure, None))
}

async fn process(
    services: &Services,
    cvm: CvmId,
    endpoint: Option<&Endpoint>,
    request: Request<Incoming>,
    log: &mut RequestLog<'_>,
) -> Result<Response<Body>, Failure> {
    let (head, body) = request.into_parts();
    let upload = Upload::new(Either::Left(body));
    let context = services.contexts.current(cvm)?;
    log.set_context(&context);

    // 1. Canonicalise.
    let target = canonical::target(endpoint, &head)?;
    log.set_target(&target);
    let mut request = SandboxRequest::new(target, head, upload);
    if internal_api::handles(&request.target) {
        let api =
            InternalApi { contexts: &services.contexts, context: &context, inbox: &services.inbox };
        return api.respond(&mut request, log).await;
    }

    // 2 to 6. Decide, scan, review, resolve and log.
    let (exchange, route) = match authorize(services, &context, &mut request, log).await {
        Ok(authorized) => authorized,
        Err(failure) => {
            let response = fail(log, failure, Some(&request));
            // git reads the response only after it has sent its whole pack.
            if matches!(request.dialect, Dialect::Git(_)) {
                request.upload.discard().await;
            }
            return Ok(response);
        }
    };

    // 7. Inject and forward.
    let SandboxRequest { mut head, upload, .. } = request;
    let upgrade = head.extensions.remove::<OnUpgrade>();
    let body = upload.into_body(&exchange);
    let mut request = canonical::outbound(head, &exchange.watch.permit, route.protocol, body)?;
    let plan = ResponsePlan::new(&exchange.watch, &mut request);
    exchange.watch.secrets.inject(request.headers_mut());
    let mut response = route.send(&exchange, request).await?;

    // 8. Mask the response, or each message of a WebSocket.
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

/// Evaluates a request or a tunnel, and logs it if it is allowed. Returns the proof that it is in the
/// log, and the route to its origin, to which nothing of it has been sent yet.
pub(crate) async fn authorize(
    services: &Services,
    context: &Arc<CvmContext>,
    request: &mut SandboxRequest,
    log: &mut RequestLog<'_>,
) -> Result<(Arc<Exchange>, Arc<Route>), Failure> {
    let CvmContext { policy, resources, .. } = &**context;
    let evaluator = Evaluator { policy, owner: Some(context.secret_owner()), resources };
    let protocol = canonical::protocol(&request.target, &request.head);
    let mut resolver = LiveResolver { services, context, protocol, log };
    let Allowed { permit, scanner, dropped, hold, resolved: (secrets, route), .. } =
        evaluator.evaluate(request, &mut resolver).await?;
    log.set_dropped_credentials(&dropped);
    let watch = PolicyWatch::new(&services.contexts, context, permit, secrets);
    if hold.is_some() {
        // An approval does not override a policy that has narrowed during the wait.
        watch.recheck()?;
    }
    Ok((log.allow(scanner.log_matches(), watch)?, route))
}

fn fail(
    log: &mut RequestLog<'_>,
    failure: Failure,
    request: Option<&SandboxRequest>,
) -> Response<Body> {
    let failure = log.fail(failure);
    explain::response(&failure, log.decision(), log.context(), request)
}

/// Logs a request that hyper has refused because it is not valid HTTP.
pub(crate) async fn log_malformed(services: &Services, cvm: CvmId, endpoint: Option<&Endpoint>) {
    services.contexts.spend_log_budget(cvm, 0).await;
    let span = request_span();
    let mut log = services.log.begin(&span, cvm, endpoint, "", "");
    if let Ok(context) = services.contexts.current(cvm) {
        log.set_context(&context);
    }
    log.fail(Refusal::new(Reason::AmbiguousRequest, "it is not valid HTTP").into());
}
