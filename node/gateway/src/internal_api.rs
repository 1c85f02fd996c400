//! The internal API at `umbra.internal`, where a sandbox asks why it was blocked and files access
//! requests with its owner.
//!
//! An access request is only an entry in the sandbox's traffic log. This API cannot change policy.

use std::collections::HashSet;
use std::time::Duration;

use http::{Method, Response, StatusCode};
use tokio::time::{sleep, timeout};
use umbra_ledger::Time;
use umbra_ledger::audit::{Decision, Traffic};
use umbra_rules::{Id, Reason, Refusal, Target};
use umbra_store::{LogFilter, LogItem, Query};

use crate::body::Body;
use crate::budget::MAX_LOGGED_PATH;
use crate::context::{ContextCache, CvmContext};
use crate::evaluate::SandboxRequest;
use crate::explain::{self, advice, request_line, text_response};
use crate::failure::Failure;
use crate::traffic_log::RequestLog;
use crate::upload::Upload;

/// The host of the internal API. A gateway answers requests for it, and never forwards them.
pub const INTERNAL_HOST: &str = "umbra.internal";
const MAX_REASON: usize = 500;
const MAX_FORM: usize = 16 << 10;
const FORM_TIMEOUT: Duration = Duration::from_secs(30);
/// The minimum time between two queries of the traffic log for one sandbox.
const QUERY_INTERVAL: Duration = Duration::from_millis(100);
/// How far back `GET /why` looks, in milliseconds.
const WHY_PERIOD: Time = 3_600_000;
const BLOCKS_READ: usize = 500;
const BLOCKS_SHOWN: usize = 10;

/// A sandbox's request to its owner for access to a destination.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AccessRequest {
    /// The request that the sandbox wants to make.
    pub target: Target,
    /// The sandbox's explanation, which is untrusted text.
    pub reason: String,
}

impl AccessRequest {
    /// Parses the access request in an entry of the traffic log, if the entry has one.
    pub fn of(decision: &Decision) -> Option<Self> {
        let [(_, request), (_, reason)] = &decision.attributes[..] else { return None };
        let (method, url) = request.split_once(' ').filter(|_| decision.host == INTERNAL_HOST)?;
        Self::new(method, url, reason).ok()
    }

    fn new(method: &str, url: &str, reason: &str) -> Result<Self, umbra_rules::Invalid> {
        let target = Target::from_url(method.parse()?, url)?.0?;
        let fault = match reason.trim().chars().count() {
            0 => "it has no reason",
            length if length > MAX_REASON => "its reason is longer than 500 characters",
            _ if target.to_string().len() > MAX_LOGGED_PATH => "its URL is longer than 2 KiB",
            _ => return Ok(Self { target, reason: reason.trim().into() }),
        };
        Err(umbra_rules::Invalid(fault.into()))
    }

    fn attributes(&self) -> Vec<(Id, String)> {
        let fields = [("request", self.target.to_string()), ("reason", self.reason.clone())];
        fields.into_iter().filter_map(|(name, text)| Some((name.parse().ok()?, text))).collect()
    }
}

pub(crate) fn handles(target: &Target) -> bool {
    target.request.is_some() && target.endpoint.host.name() == Some(INTERNAL_HOST)
}

/// The internal API, as one CVM sees it.
pub(crate) struct InternalApi<'a> {
    pub(crate) contexts: &'a ContextCache,
    pub(crate) context: &'a CvmContext,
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
                    Err(failure) => explain::response(&failure, log.decision(), log.context()),
                })
            }
            (&Method::POST, "/request") => {
                let request = read_form(upload).await?;
                let cvm = self.context.cvm;
                self.contexts.spend_log_budget(cvm, MAX_LOGGED_PATH + MAX_REASON).await;
                let receipt = self.accept(&request)?;
                log.answered(request.attributes())?;
                Ok(text_response(StatusCode::OK, receipt))
            }
            _ => Err(Failure::client("there is only GET /why and POST /request")),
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
             can allow it, so tell your user, and go on with other work meanwhile.\n",
            team.name_of(owner)
        ))
    }
}

async fn read_form(upload: &mut Upload) -> Result<AccessRequest, Failure> {
    let form = timeout(FORM_TIMEOUT, upload.read_unscanned(MAX_FORM)).await.ok().flatten();
    let form = form.ok_or_else(|| Failure::client("its form is over 16 KiB, or did not arrive"))?;
    let field = |name| form_urlencoded::parse(&form).find(|(key, _)| key == name).map(|it| it.1);
    let [url, reason] = ["url", "reason"].map(|name| field(name).unwrap_or_default());
    AccessRequest::new(&field("method").unwrap_or("GET".into()), &url, &reason)
        .map_err(|why| Failure::client(why.0))
}
