//! The steps of an evaluation that a dry run cannot take: asking a person, decrypting secrets,
//! querying DNS, obtaining tokens, and asking GitHub.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use tokio::time::timeout;
use umbra_ledger::{Hash, HeldRequest, Time, TokenRequest, TokenSource};
use umbra_rules::{
    Actions, GithubScope, Lookup, Permit, Reason, Refusal, Scheme, SecretValue, Target,
};

use crate::canonical::{self, Protocol};
use crate::context::{ContextCache, CvmContext};
use crate::evaluate::Resolver;
use crate::failure::Failure;
use crate::inbox::HOLD_TIMEOUT;
use crate::inject::{InjectedSecrets, SelectedSecret};
use crate::origin::Route;
use crate::own_request::OwnRequest;
use crate::review::Hold;
use crate::services::Services;
use crate::traffic_log::RequestLog;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);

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
        let secrets = match secrets.iter().any(|it| it.secret.binding.tokens.is_some()) {
            // Few requests need this, and the box keeps the future of the others small.
            true => Arc::new(Box::pin(self.open_with_tokens(permit, secrets)).await?),
            false => self.context.open_secrets(&contexts.key, permit, secrets)?,
        };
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
    /// Sends the gateway's own query. Like any request of the sandbox, policy must allow it.
    async fn ask_github(
        &mut self,
        scope: &GithubScope,
        lookup: &Lookup,
    ) -> Result<Vec<u8>, Failure> {
        let url = format!("https://{}{}", scope.api().0, scope.graphql_path());
        let target = post_to(&url)?;
        let context = self.context;
        let permit = context.policy.decide(&target)?.permit(None)?;
        let selected = context.secret_owner().select(&permit, |_, _| true)?;
        let (secrets, _) = self.resolve(&permit, &selected).await?;
        let own = OwnRequest {
            url: &url,
            permit,
            secrets,
            content_type: "application/json",
            body: lookup.query(),
        };
        match own.send(self.services, context).await? {
            (StatusCode::OK, body) => Ok(body.into()),
            (status, _) => Err(Failure::origin(format!(
                "GitHub answered {status} when the gateway asked which repository its ids belong to"
            ))),
        }
    }

    /// Decrypts the secrets, and puts a token in the place of each one that is for tokens.
    async fn open_with_tokens(
        &self,
        permit: &Permit,
        secrets: &[SelectedSecret<'_>],
    ) -> Result<InjectedSecrets, Failure> {
        let ContextCache { key, tokens, clock, .. } = &*self.services.contexts;
        let owner = self.context.secret_owner();
        let mut values = Vec::new();
        for selected in secrets {
            let decrypt = || owner.decrypt(key, permit, selected);
            values.push(match &selected.secret.binding.tokens {
                Some(source) => {
                    let obtain = async { self.obtain_token(selected, source, &decrypt()?).await };
                    tokens.get(selected.secret.record, clock, obtain).await?
                }
                None => decrypt()?,
            });
        }
        Ok(owner.fill(permit, secrets, &values)?)
    }

    async fn obtain_token(
        &self,
        selected: &SelectedSecret<'_>,
        source: &TokenSource,
        secret: &SecretValue,
    ) -> Result<(SecretValue, Time), Failure> {
        let name = &selected.secret.binding.name;
        let failed = |why: &dyn Display| {
            Failure::origin(format!("the gateway got no token for the secret {name}: {why}"))
        };
        let request = source.request(secret, self.services.contexts.clock.now());
        let TokenRequest { authorization, content_type, body } =
            request.map_err(|why| failed(&why))?;
        let authorization = authorization.parse().map_err(|why| failed(&why))?;
        let own = OwnRequest {
            url: &source.url,
            permit: self
                .context
                .policy
                .permit_token_request(&post_to(&source.url)?, selected.rule())?,
            secrets: Arc::new(InjectedSecrets::for_token_request(selected.secret, authorization)),
            content_type,
            body: body.into(),
        };
        let answer = timeout(LOOKUP_TIMEOUT, own.send(self.services, self.context)).await;
        match answer.map_err(|_| failed(&"its token endpoint did not answer within 30 s"))?? {
            (status, body) if status.is_success() => source.read(&body).map_err(|why| failed(&why)),
            (status, _) => Err(failed(&format_args!("its token endpoint answered {status}"))),
        }
    }
}

fn post_to(url: &str) -> Result<Target, Refusal> {
    let target = "POST".parse().and_then(|post| Target::from_url(post, url)?.0);
    target
        .ok()
        .filter(|it| it.endpoint.scheme == Scheme::Https)
        .ok_or_else(canonical::malformed_url)
}
