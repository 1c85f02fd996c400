//! `umbra.internal`, where a sandbox asks why it was blocked and files requests with its owner.
//!
//! A request is only an entry of the sandbox's traffic log. Nothing here can change policy.

use std::collections::HashSet;
use std::time::Duration;

use http::request::Parts;
use http::{Method, Response, StatusCode};
use tokio::time::{sleep, timeout};
use umbra_ledger::Time;
use umbra_ledger::audit::{Decision, Traffic};
use umbra_rules::{Id, Reason, Refusal, Target};
use umbra_store::{LogFilter, LogItem, Query};

use crate::failure::{Failure, advice, text_response};
use crate::grant::Grant;
use crate::logbook::{Logbook, MAX_LOGGED_PATH, Subject};
use crate::upload::Upload;
use crate::{Body, Gateway};

/// The host that a gateway answers for itself, and never forwards to.
pub const INTERNAL_HOST: &str = "umbra.internal";
const MAX_REASON: usize = 500;
const MAX_FORM: usize = 16 << 10;
const PATIENCE: Duration = Duration::from_secs(30);
/// The least time between two of a sandbox's looks into the log.
const PACE: Duration = Duration::from_millis(100);
const LATELY: Time = 3_600_000;
const BLOCKS_READ: usize = 500;
const BLOCKS_SHOWN: usize = 10;

/// What a sandbox has asked its owner for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AccessRequest {
    /// The request that it wants to make.
    pub target: Target,
    /// Why, in its own words.
    pub reason: String,
}

impl AccessRequest {
    /// The one that an entry of the traffic log holds, if any.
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

impl Gateway {
    pub(crate) async fn attend(
        &self,
        grant: &Grant,
        (head, upload): (&Parts, &mut Upload),
        logbook: &mut Logbook,
    ) -> Result<Response<Body>, Failure> {
        match (&head.method, head.uri.path()) {
            (&Method::GET, "/why") => {
                logbook.answered(Vec::new())?;
                Ok(self.why(grant).await.map_or_else(
                    |failure| failure.response(logbook.subject()),
                    |text| text_response(StatusCode::OK, text),
                ))
            }
            (&Method::POST, "/request") => {
                let plea = read_plea(upload).await?;
                self.grants.spend(grant.cvm, MAX_LOGGED_PATH + MAX_REASON, &self.log).await;
                let text = answer(grant, &plea)?;
                logbook.answered(plea.attributes())?;
                Ok(text_response(StatusCode::OK, text))
            }
            _ => Err(Failure::client("there is only GET /why and POST /request")),
        }
    }

    async fn why(&self, grant: &Grant) -> Result<String, Failure> {
        let wanted =
            LogFilter::Traffic { cvms: Some([grant.cvm].into()), host: None, blocked: true };
        let since = umbra_store::now().saturating_sub(LATELY);
        let log = self.log.clone();
        let query = Query { wanted, since, limit: BLOCKS_READ, ended: true, after: None };
        let turn = grant.share.asking.clone().lock_owned().await;
        sleep(PACE).await;
        // The turn goes with the work, which a sandbox that hangs up does not stop.
        let look = tokio::task::spawn_blocking(move || (log.query(&query), drop(turn)).0);
        let Ok(Ok(page)) = look.await else {
            return Err(Failure::unavailable("the gateway cannot read its traffic log"));
        };
        let mut seen = HashSet::new();
        let newest = page.rows.iter().rev().filter_map(|row| match &row.what {
            LogItem::Request(traffic) => Some((Subject::of(grant, &traffic.decision), traffic)),
            LogItem::Event(_) => None,
        });
        let distinct = newest.filter(|(subject, _)| seen.insert(subject.to_string()));
        let texts = distinct.filter_map(|(subject, traffic)| explain(grant, &subject, traffic));
        Ok(match Vec::from_iter(texts.take(BLOCKS_SHOWN)).join("\n") {
            text if text.is_empty() => "Umbra has blocked nothing in the last hour.\n".into(),
            text => format!("What Umbra has blocked lately, newest first:\n\n{text}"),
        })
    }
}

/// The log keeps only the reason and the rule, so the words come from deciding again.
fn explain(grant: &Grant, subject: &Subject, traffic: &Traffic) -> Option<String> {
    let (reason, rule) = traffic.blocked()?;
    let target = traffic.decision.target();
    let by_destination =
        matches!(reason, Reason::DestinationNotAllowed | Reason::BlockedDestination);
    let refusal = match target.as_ref().filter(|_| by_destination).map(|it| grant.policy.decide(it))
    {
        Some(Ok(_)) => return Some(format!("{subject}\nIt is allowed now. Try again.\n")),
        Some(Err(refusal)) => refusal,
        None => {
            let detail = rule.map_or("it was refused".into(), |it| format!("{it} refused it"));
            Refusal { reason, rule: rule.cloned(), detail }
        }
    };
    Some(format!("{subject}\n{}: {refusal}.\n{}\n", refusal.reason, advice(&refusal, subject)))
}

async fn read_plea(upload: &mut Upload) -> Result<AccessRequest, Failure> {
    let form = timeout(PATIENCE, upload.keep(MAX_FORM)).await.ok().flatten();
    let form = form.ok_or_else(|| Failure::client("its form is over 16 KiB, or did not arrive"))?;
    let field = |name| form_urlencoded::parse(&form).find(|(key, _)| key == name).map(|it| it.1);
    let [url, reason] = ["url", "reason"].map(|name| field(name).unwrap_or_default());
    AccessRequest::new(&field("method").unwrap_or("GET".into()), &url, &reason)
        .map_err(|why| Failure::client(why.0))
}

fn answer(
    grant: &Grant,
    AccessRequest { target, reason }: &AccessRequest,
) -> Result<String, Failure> {
    if grant.policy.is_sensitive(&format!("{target}\n{reason}")) {
        return Err(Failure::client("it holds what looks like a secret; leave that out"));
    }
    match grant.policy.decide(target) {
        Ok(_) => Err(Failure::client(format!(
            "a rule allows {target} already; if it is refused, `umbra why` says for what else"
        ))),
        Err(_) => Ok(format!(
            "Filed: {target}\n{} sees it, outside the sandbox, with `umbra request list`. Only people \
             can allow it, so tell your user, and go on with other work meanwhile.\n",
            grant.team.name_of(&grant.owner)
        )),
    }
}
