//! The steps of an evaluation that a dry run cannot take: asking a person, decrypting secrets,
//! querying DNS, and asking GitHub.

use std::sync::Arc;
use std::time::Duration;

use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, USER_AGENT};
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use tokio::time::timeout;
use umbra_ledger::{Hash, HeldRequest, Time};
use umbra_rules::{Actions, GithubScope, Lookup, Permit, Reason, Refusal, Target};

use crate::body::full;
use crate::canonical::{self, Protocol};
use crate::context::CvmContext;
use crate::evaluate::Resolver;
use crate::failure::Failure;
use crate::inbox::HOLD_TIMEOUT;
use crate::inject::{InjectedSecrets, SelectedSecret};
use crate::origin::Route;
use crate::review::Hold;
use crate::services::Services;
use crate::traffic_log::{RequestLog, request_span};
use crate::watch::PolicyWatch;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_LOOKUP_RESPONSE: usize = 1 << 20;

pub(crate) struct LiveResolver<'a, 'log> {
    pub(crate) services: &'a Services,
    pub(crate) context: &'a Arc<CvmContext>,
    pub(crate) protocol: Protocol,
    pub(crate) log: &'a mut RequestLog<'log>,
}

impl Resolver for LiveResolver<'_, '_> {
    type Output = (Arc<InjectedSecrets>, Arc<Route>);

    fn on_permit(&mut self, permit: &Permit) {
        self.log.set_permit(permit);
    }

    async fn on_review(&mut self, actions: &Actions) {
        self.log.set_actions(actions);
        self.services.contexts.spend_log_budget_on(self.context.cvm, actions).await;
    }

    async fn hold(
        &mut self,
        hold: &Hold,
        request: String,
        actions: &Actions,
    ) -> Result<(), Failure> {
        let time = self.services.contexts.clock.now();
        let held = self.services.inbox.hold(HeldRequest {
            nonce: Hash(umbra_ledger::random()),
            cvm: self.context.cvm,
            time,
            expires: time + HOLD_TIMEOUT.as_millis() as Time,
            request,
            actions: actions.clone(),
        })?;
        self.log.set_held();
        let verdict = held.verdict().await;
        verdict.into_iter().for_each(|verdict| self.log.set_verdict(verdict));
        let owner = self.context.team.name_of(&self.context.owner);
        let detail = match verdict {
            Some(verdict) if verdict.approved => return Ok(()),
            Some(_) => format!("{owner} has denied it"),
            None => format!("it was held for 5 minutes, and {owner} did not answer"),
        };
        let rule = if let Hold::Rule(rule) = hold { Some(rule.clone()) } else { None };
        Err(Refusal { reason: Reason::NotApproved, rule, detail }.into())
    }

    async fn resolve(
        &mut self,
        permit: &Permit,
        secrets: &[SelectedSecret<'_>],
    ) -> Result<Self::Output, Failure> {
        let Services { contexts, origins, .. } = self.services;
        let secrets = self.context.open_secrets(&contexts.key, permit, secrets)?;
        let route = origins.route(self.context, permit, self.protocol, secrets.trust(permit));
        Ok((secrets, route.await?))
    }

    async fn confirm(&mut self, scope: &GithubScope, lookup: &Lookup) -> Result<(), Failure> {
        let late =
            |_| Failure::timeout("connection_read_timeout", "GitHub did not answer within 30 s");
        let response =
            timeout(LOOKUP_TIMEOUT, self.ask_github(scope, lookup)).await.map_err(late)??;
        Ok(lookup.confirm(scope, self.context.secret_owner().name()?, &response)?)
    }
}

impl LiveResolver<'_, '_> {
    /// Sends the gateway's own query. Like any request of the sandbox, policy must allow it, and it is
    /// logged first. The sandbox never sees the response.
    async fn ask_github(
        &mut self,
        scope: &GithubScope,
        lookup: &Lookup,
    ) -> Result<Vec<u8>, Failure> {
        let Self { services, context, .. } = *self;
        let url = format!("https://{}{}", scope.api().0, scope.graphql_path());
        let target = "POST".parse().and_then(|post| Target::from_url(post, &url)?.0);
        let target = target.map_err(|_| canonical::malformed_url())?;
        let permit = context.policy.decide(&target)?.permit(None)?;
        let selected = context.secret_owner().select(&permit, |_, _| true)?;
        let (secrets, route) = self.resolve(&permit, &selected).await?;

        let query = lookup.query();
        let sent = query.len() as u64;
        let head = Request::post(&url)
            .header(CONTENT_TYPE, "application/json")
            .header(CONTENT_LENGTH, sent)
            .header(ACCEPT_ENCODING, "identity")
            .header(USER_AGENT, "umbra-gateway");
        let (head, ()) = head.body(()).map_err(|_| canonical::malformed_url())?.into_parts();
        let mut request = canonical::outbound(head, &permit, route.protocol, full(query))?;
        secrets.inject(request.headers_mut());

        services.contexts.spend_log_budget(context.cvm, 0).await;
        let span = request_span();
        let mut log = services.log.begin(
            &span,
            context.cvm,
            Some(&target.endpoint),
            "POST",
            scope.graphql_path(),
        );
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
        match Limited::new(response.into_body(), MAX_LOOKUP_RESPONSE).collect().await {
            Ok(body) if status == StatusCode::OK => Ok(body.to_bytes().into()),
            _ => Err(Failure::origin(format!(
                "GitHub answered {status} when the gateway asked which repository its ids belong to"
            ))),
        }
    }
}
