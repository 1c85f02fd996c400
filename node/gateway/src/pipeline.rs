//! What is done with every HTTP request, in order.

use std::sync::Arc;

use http::request::Parts;
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::rt::Executor;
use umbra_ledger::CvmId;
use umbra_rules::{Endpoint, Permit};

use crate::failure::Failure;
use crate::grant::Grant;
use crate::inject::Credentials;
use crate::logbook::Logbook;
use crate::origin::Route;
use crate::upload::Upload;
use crate::{Body, Gateway, INTERNAL_HOST, canonical, download, inspect, load, websocket};

impl Gateway {
    pub(crate) async fn handle(
        self: &Arc<Self>,
        cvm: CvmId,
        endpoint: Option<&Endpoint>,
        request: Request<Incoming>,
    ) -> Response<Body> {
        let _request = self.grants.load(cvm).add(load::REQUEST);
        self.grants.spend(cvm, request.uri().path().len(), &self.log).await;
        let mut logbook = Logbook::for_request(self, cvm, endpoint, &request);
        let outcome = self.forward(cvm, endpoint, request, &mut logbook).await;
        outcome.unwrap_or_else(|failure| {
            let failure = logbook.fail(failure);
            failure.response(logbook.subject())
        })
    }

    async fn forward(
        self: &Arc<Self>,
        cvm: CvmId,
        endpoint: Option<&Endpoint>,
        request: Request<Incoming>,
        logbook: &mut Logbook,
    ) -> Result<Response<Body>, Failure> {
        let (mut head, body) = request.into_parts();
        let mut upload = Upload::new(body);
        let grant = self.grants.current(cvm)?;
        logbook.judged_by(&grant);
        let target = canonical::target(endpoint, &head)?;
        logbook.aimed_at(&target);
        if target.endpoint.host.name() == Some(INTERNAL_HOST) {
            return self.attend(&grant, (&head, &mut upload), logbook).await;
        }

        let candidates = grant.policy.decide(&target)?;
        let mut scanner = grant.policy.scanner(&target.endpoint.host);
        inspect::head(&mut scanner, &target, &head)?;
        let protocol = canonical::protocol(&target, &head);
        if canonical::expects_continue(&head) && !candidates.want_body() {
            // Reading the body tells the client to send it, so all other refusals come first.
            let permit = candidates.permit(None)?;
            self.prepare(&grant, &permit, &head, protocol).await?;
        }
        upload.judge(&grant, &head, &scanner, &candidates).await?;
        let permit = Arc::new(candidates.permit(upload.content(&head))?);
        logbook.permitted_by(&permit);
        let (credentials, route) = self.prepare(&grant, &permit, &head, protocol).await?;
        if permit.drops_credentials() {
            logbook.dropped(&grant.presented_to(&target.endpoint.host).drop_foreign(&mut head));
        }

        let exchange =
            logbook.allow(scanner.log_matches(), self.watch(&grant, &permit, &credentials))?;
        let upgrade = head.extensions.remove::<hyper::upgrade::OnUpgrade>();
        let mut request = canonical::outbound(head, &permit, protocol, upload.send(&exchange))?;
        let download = download::Plan::new(&grant, &exchange.watch, &mut request);
        credentials.inject(request.headers_mut());
        let mut response = exchange.unless_cut(route.send(request)).await?;

        let switching = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        match upgrade.filter(|_| protocol == canonical::Protocol::WebSocket) {
            Some(sandbox) if switching => {
                let origin = hyper::upgrade::on(&mut response);
                let relay = websocket::relay(exchange.clone(), sandbox, origin);
                grant.share.load.execute(Box::pin(relay));
            }
            _ if switching => return Err(Failure::origin("the origin switched protocols unasked")),
            _ => {}
        }
        download.pass_on(response, exchange).await
    }

    /// Finds the request's secrets and checks its address. Nothing reaches the origin yet.
    async fn prepare(
        &self,
        grant: &Grant,
        permit: &Permit,
        head: &Parts,
        protocol: canonical::Protocol,
    ) -> Result<(Arc<Credentials>, Arc<Route>), Failure> {
        let presented = grant.presented_to(&permit.target().endpoint.host);
        let applies = |_: &_, injection: &_| presented.calls_for(injection, &head.headers);
        let credentials = self.grants.credentials(grant, permit, applies)?;
        let route = self.origins.route(grant, permit, protocol, credentials.trust(permit)).await?;
        Ok((credentials, route))
    }
}
