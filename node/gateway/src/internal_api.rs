//! The internal API at `umbra.internal`, where a sandbox asks why it was blocked and files access
//! requests with its owner.
//!
//! This API cannot change policy or answer a held request.

use std::collections::HashSet;
use std::time::Duration;

use http::{Method, Response, StatusCode};
use tokio::time::{sleep, timeout};
use umbra_ledger::Time;
use umbra_ledger::audit::Traffic;
use umbra_rules::{Reason, Refusal, Target};
use umbra_store::{LogFilter, LogItem, Query};

use crate::access_request::{AccessRequest, INTERNAL_HOST, MAX_REASON};
use crate::advice::advice;
use crate::body::Body;
use crate::budget::MAX_LOGGED_PATH;
use crate::context::{ContextCache, CvmContext};
use crate::explain::{self, request_line, text_response};
use crate::failure::Failure;
use crate::inbox::{Inbox, State};
use crate::request::SandboxRequest;
use crate::traffic_log::RequestLog;
use crate::upload::Upload;

const MAX_FORM: usize = 16 << 10;
const FORM_TIMEOUT: Duration = Duration::from_secs(30);
/// The minimum time between two queries of the traffic log for one sandbox.
const QUERY_INTERVAL: Duration = Duration::from_millis(100);
/// How far back `GET /why` looks, in milliseconds.
const WHY_PERIOD: Time = 3_600_000;
/// How long `POST /wait` waits. The sandbox's script then asks again, perhaps of another gateway.
const WAIT_TIMEOUT: Duration = Duration::from_secs(30);
const BLOCKS_READ: usize = 500;
const BLOCKS_SHOWN: usize = 10;

pub(crate) fn handles(target: &Target) -> bool {
    target.request.is_some() && target.endpoint.host.name() == Some(INTERNAL_HOST)
}

/// The internal API, as one CVM sees it.
pub(crate) struct InternalApi<'a> {
    pub(crate) contexts: &'a ContextCache,
    pub(crate) context: &'a CvmContext,
    pub(crate) inbox: &'a Inbox,
}

impl InternalApi<'_> {
    pub(crate) async fn respond(
        &self,
        SandboxRequest { head, upload, .. }: &mut SandboxRequest,
        log: &mut RequestLog<'_>,
    ) -> Result<Response<Body>, Failure> {
        match (&head.method, head.uri.path()) {
            (&Method::GET, "/why") => {
                log.answered(Vec::new())?;
                // The request is in the log already, so a failure must not be logged again.
                Ok(match self.recent_blocks().await {
                    Ok(text) => text_response(StatusCode::OK, text),
                    Err(failure) => {
                        explain::response(&failure, log.decision(), log.context(), None)
                    }
                })
            }
            (&Method::POST, "/request") => {
                let request = parse_form(&read_form(upload).await?)?;
                let cvm = self.context.cvm;
                self.contexts.spend_log_budget(cvm, MAX_LOGGED_PATH + MAX_REASON).await;
                let receipt = self.accept(&request)?;
                log.answered(request.attributes())?;
                let CvmContext { team, cvm, .. } = self.context;
                self.inbox.file(team, *cvm, request.target, self.contexts.clock.now());
                Ok(text_response(StatusCode::OK, receipt))
            }
            (&Method::POST, "/wait") => {
                let form = read_form(upload).await?;
                let request = (!form.is_empty()).then(|| parse_form(&form)).transpose()?;
                log.answered(Vec::new())?;
                let answer = timeout(WAIT_TIMEOUT, self.wait(request.map(|it| it.target))).await;
                Ok(answer.unwrap_or_else(|_| text_response(StatusCode::NO_CONTENT, String::new())))
            }
            _ => Err(Failure::client("there is only GET /why, POST /request and POST /wait")),
        }
    }

    /// Waits until a person has answered the access request for `target`. Without a target, it waits
    /// for the sandbox's held requests, and reports on its newest request of either kind.
    async fn wait(&self, target: Option<Target>) -> Response<Body> {
        let mut team = self.contexts.team.clone();
        let mut inbox = self.inbox.subscribe();
        loop {
            team.mark_unchanged();
            let context = match self.contexts.current(self.context.cvm) {
                Ok(context) => context,
                Err(why) => {
                    return text_response(
                        StatusCode::FORBIDDEN,
                        format!("Umbra cannot wait: {why}.\n"),
                    );
                }
            };
            if let Some((status, text)) =
                answer(&context, &inbox.borrow_and_update(), target.as_ref())
            {
                return text_response(status, text);
            }
            tokio::select! {
                _ = team.changed() => {}
                _ = inbox.changed() => {}
            }
        }
    }

    async fn recent_blocks(&self) -> Result<String, Failure> {
        let cvms = Some([self.context.cvm].into());
        let wanted = LogFilter::Traffic { cvms, host: None, blocked: true };
        let since = self.contexts.clock.now().saturating_sub(WHY_PERIOD);
        let query = Query { wanted, since, limit: BLOCKS_READ, ended: true, after: None };
        let audit = self.contexts.audit.clone();
        let guard = self.context.resources.query_lock.clone().lock_owned().await;
        sleep(QUERY_INTERVAL).await;
        // The query holds the lock itself, because it keeps running if the sandbox disconnects.
        let page = tokio::task::spawn_blocking(move || {
            let _guard = guard;
            audit.query(&query)
        });
        let Ok(Ok(page)) = page.await else {
            return Err(Failure::unavailable("the gateway cannot read its traffic log"));
        };
        let newest = page.rows.iter().rev().filter_map(|row| match &row.what {
            LogItem::Request(traffic) => Some(traffic),
            LogItem::Event(_) => None,
        });
        let mut seen = HashSet::new();
        let distinct = newest.filter(|traffic| seen.insert(request_line(&traffic.decision)));
        let texts = distinct.filter_map(|traffic| self.explain_block(traffic));
        Ok(match Vec::from_iter(texts.take(BLOCKS_SHOWN)).join("\n") {
            text if text.is_empty() => "Umbra has blocked nothing in the last hour.\n".into(),
            text => format!("What Umbra has blocked recently, newest first:\n\n{text}"),
        })
    }

    /// The log has only the reason and the rule, so this decides again to get the full message.
    fn explain_block(&self, traffic: &Traffic) -> Option<String> {
        let (reason, rule) = traffic.blocked()?;
        let line = request_line(&traffic.decision);
        let by_destination =
            matches!(reason, Reason::DestinationNotAllowed | Reason::BlockedDestination);
        let target = traffic.decision.target().filter(|_| by_destination);
        let refusal = match target.as_ref().map(|target| self.context.policy.decide(target)) {
            Some(Ok(_)) => return Some(format!("{line}\nIt is allowed now. Try again.\n")),
            Some(Err(refusal)) => refusal,
            None => {
                let detail = rule.map_or("it was refused".into(), |it| format!("{it} refused it"));
                let actions = &traffic.decision.actions;
                let detail =
                    if actions.is_empty() { detail } else { format!("{detail} ({actions})") };
                Refusal { reason, rule: rule.cloned(), detail }
            }
        };
        let advice = advice(&refusal, &traffic.decision, Some(self.context));
        Some(format!("{line}\n{}: {refusal}.\n{advice}\n", refusal.reason))
    }

    /// Checks that an access request may be filed, and returns the text for the sandbox.
    fn accept(&self, AccessRequest { target, reason }: &AccessRequest) -> Result<String, Failure> {
        let CvmContext { policy, team, owner, .. } = self.context;
        if policy.is_sensitive(&format!("{target}\n{reason}")) {
            return Err(Failure::client("it holds what looks like a secret; leave that out"));
        }
        if policy.decide(target).is_ok() {
            return Err(Failure::client(format!(
                "a rule allows {target} already; if it is still refused, `umbra why` gives the reason"
            )));
        }
        Ok(format!(
            "Filed: {target}\n{} sees it, outside the sandbox, with `umbra request list`. Only people \
             can allow it, so tell your user, and go on with other work meanwhile. `umbra request --wait` \
             returns when they have answered.\n",
            team.name_of(owner)
        ))
    }
}

/// What `POST /wait` answers, or `None` while there is no answer yet.
fn answer(
    context: &CvmContext,
    inbox: &State,
    target: Option<&Target>,
) -> Option<(StatusCode, String)> {
    if target.is_none() && inbox.held().any(|held| held.cvm == context.cvm) {
        return None;
    }
    if let Some((held, is_approved)) = inbox.last_held(context.cvm).filter(|_| target.is_none()) {
        return Some(match is_approved {
            true => (StatusCode::OK, format!("Allowed: {}\n", held.request)),
            false => (StatusCode::FORBIDDEN, format!("Denied: {}\n", held.request)),
        });
    }
    let Some(target) = target.or(inbox.newest_filed(context.cvm)) else {
        return Some((StatusCode::OK, "No request is waiting for an answer.\n".into()));
    };
    if context.policy.decide(target).is_ok() {
        return Some((StatusCode::OK, format!("Allowed: {target}\n")));
    }
    inbox
        .is_denied(context.cvm, target)
        .then(|| (StatusCode::FORBIDDEN, format!("Denied: {target}\n")))
}

async fn read_form(upload: &mut Upload) -> Result<Vec<u8>, Failure> {
    let form = timeout(FORM_TIMEOUT, upload.read_unscanned(MAX_FORM)).await.ok().flatten();
    form.ok_or_else(|| Failure::client("its form is over 16 KiB, or did not arrive"))
}

fn parse_form(form: &[u8]) -> Result<AccessRequest, Failure> {
    let field = |name| form_urlencoded::parse(form).find(|(key, _)| key == name).map(|it| it.1);
    let [url, reason] = ["url", "reason"].map(|name| field(name).unwrap_or_default());
    AccessRequest::new(&field("method").unwrap_or("GET".into()), &url, &reason)
        .map_err(|why| Failure::client(why.0))
}
