//! Writing the traffic log. A request has a decision entry, which is written before the request is
//! forwarded. An allowed request also has an outcome entry, which is written when it ends.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use http::StatusCode;
use parking_lot::Mutex;
use tracing::field::Empty;
use tracing::{Span, debug, debug_span};
use umbra_ledger::audit::{Decision, Entry, Outcome};
use umbra_ledger::{CvmId, Verdict};
use umbra_rules::{
    Actions, Endpoint, Id, MAX_ATTRIBUTE_CHARS, Permit, Policy, Reason, RuleRef, Scheme, Target,
};
use umbra_store::{AuditLog, Clock};

use crate::budget::MAX_LOGGED_PATH;
use crate::context::CvmContext;
use crate::failure::Failure;
use crate::watch::PolicyWatch;

const MAX_LOGGED_METHOD: usize = 32;
const REDACTED: &str = "[hidden]";

/// Totals of what a gateway has logged since it started.
#[derive(Debug, Default)]
pub struct Counts {
    /// Requests and tunnels that were allowed.
    pub allowed: AtomicU64,
    /// Requests and tunnels that were refused.
    pub blocked: AtomicU64,
    /// Body bytes sent to origins.
    pub bytes_out: AtomicU64,
    /// Body bytes sent to sandboxes.
    pub bytes_in: AtomicU64,
}

/// The span of one request or tunnel. `number` is that of its decision in the traffic log. `method`
/// and `host` could hold a secret, so they too are recorded only with the decision, once redacted.
pub(crate) fn request_span() -> Span {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    let next_id = || NEXT_ID.fetch_add(1, Relaxed);
    debug_span!("request", id = next_id(), number = Empty, method = Empty, host = Empty)
}

pub(crate) struct TrafficLog {
    pub(crate) audit: Arc<AuditLog>,
    pub(crate) clock: Clock,
    pub(crate) counts: Counts,
}

impl TrafficLog {
    /// Starts the log entry of a request. Nothing is written yet.
    pub(crate) fn begin<'a>(
        self: &'a Arc<Self>,
        span: &'a Span,
        cvm: CvmId,
        endpoint: Option<&Endpoint>,
        method: &str,
        path: &str,
    ) -> RequestLog<'a> {
        let decision = Decision {
            time: 0,
            method: method.to_owned(),
            scheme: endpoint.map_or(Scheme::Http, |endpoint| endpoint.scheme),
            host: endpoint.map_or_else(String::new, |endpoint| endpoint.host.to_string()),
            port: endpoint.map_or(80, |endpoint| endpoint.port),
            path: path.to_owned(),
            rule: None,
            refused: None,
            secrets: Vec::new(),
            attributes: Vec::new(),
            actions: Actions::default(),
            heads: Vec::new(),
            verdict: None,
        };
        RequestLog { log: self, span, cvm, decision, context: None, exchange: None, is_held: false }
    }

    fn write_outcome(&self, span: &Span, cvm: CvmId, outcome: Outcome) {
        let Outcome { status, bytes_out, bytes_in, .. } = outcome;
        debug!(parent: span, status, bytes_out, bytes_in, "ended");
        self.counts.bytes_out.fetch_add(bytes_out, Relaxed);
        self.counts.bytes_in.fetch_add(bytes_in, Relaxed);
        if let Err(error) = self.audit.append(cvm, Entry::Outcome(outcome)) {
            tracing::error!("cannot log how a request ended: {error}");
        }
    }
}

/// The decision entry of one request, which is filled in as the request is evaluated.
pub(crate) struct RequestLog<'a> {
    log: &'a Arc<TrafficLog>,
    span: &'a Span,
    cvm: CvmId,
    decision: Decision,
    context: Option<Arc<CvmContext>>,
    /// Set once a decision to allow has been written.
    exchange: Option<Arc<Exchange>>,
    /// Set from the start of a hold until the decision is written.
    is_held: bool,
}

impl RequestLog<'_> {
    /// The entry so far. After [`Self::fail`] it is redacted, and safe to show to the sandbox.
    pub(crate) fn decision(&self) -> &Decision {
        &self.decision
    }

    pub(crate) fn context(&self) -> Option<&CvmContext> {
        self.context.as_deref()
    }

    pub(crate) fn set_context(&mut self, context: &Arc<CvmContext>) {
        self.context = Some(context.clone());
    }

    pub(crate) fn set_target(&mut self, Target { endpoint, request }: &Target) {
        self.decision.host = endpoint.host.to_string();
        self.decision.port = endpoint.port;
        if let Some((method, _)) = request {
            self.decision.method = method.to_string();
        }
    }

    pub(crate) fn set_permit(&mut self, permit: &Permit) {
        self.decision.rule = Some(permit.rule().clone());
        self.decision.attributes = permit.attributes().to_vec();
    }

    pub(crate) fn set_actions(&mut self, actions: &Actions) {
        self.decision.actions.clone_from(actions);
    }

    pub(crate) fn set_held(&mut self) {
        self.is_held = true;
    }

    pub(crate) fn set_verdict(&mut self, verdict: Verdict) {
        self.decision.verdict = Some(verdict);
    }

    pub(crate) fn set_dropped_credentials(&mut self, names: &BTreeSet<String>) {
        if !names.is_empty() {
            let names = Vec::from_iter(names.iter().map(String::as_str)).join(",");
            self.add_attribute("dropped_credentials", &names);
        }
    }

    pub(crate) fn add_attribute(&mut self, name: &str, value: &str) {
        let value = value.chars().take(MAX_ATTRIBUTE_CHARS).collect();
        self.decision.attributes.extend(name.parse().ok().map(|name| (name, value)));
    }

    /// Writes the decision to allow. This is the only way to get an [`Exchange`].
    pub(crate) fn allow(
        &mut self,
        noted: &[RuleRef],
        watch: PolicyWatch,
    ) -> Result<Arc<Exchange>, Failure> {
        if !self.decision.actions.refs.is_empty() {
            self.decision.heads.clone_from(&watch.context.team.heads);
        }
        let of = self.write_decision(None, watch.secrets.names.clone())?;
        // The decision names the secrets too, but only events are copied to every node.
        for secret in &watch.secrets.names {
            let detail = format!("in {}", watch.context.name);
            self.log.audit.record_throttled(watch.context.event(
                "secret.use",
                secret.to_string(),
                detail,
            ));
        }
        let exchange = Exchange {
            log: self.log.clone(),
            span: self.span.clone(),
            watch,
            outcome: Mutex::new(Outcome { of, noted: noted.to_vec(), ..Outcome::default() }),
            failure: Mutex::default(),
        };
        Ok(self.exchange.insert(Arc::new(exchange)).clone())
    }

    /// Logs a request that the internal API has answered.
    pub(crate) fn answered(&mut self, attributes: Vec<(Id, String)>) -> Result<(), Failure> {
        self.decision.attributes = attributes;
        self.write_not_forwarded(StatusCode::OK)
    }

    /// Logs a failure. Returns the failure to report to the sandbox, which is a different one if
    /// the exchange had already failed or the log cannot be written.
    pub(crate) fn fail(&mut self, failure: Failure) -> Failure {
        if let Some(exchange) = &self.exchange {
            let failure = exchange.fail(failure);
            exchange.update(|outcome| outcome.status = Some(failure.status().as_u16()));
            return failure;
        }
        debug!(parent: self.span, cause = failure.code(), "not forwarded");
        let logged = match &failure {
            Failure::Refused(refusal) => {
                self.decision.rule.clone_from(&refusal.rule);
                self.write_decision(Some(refusal.reason), Vec::new()).map(drop)
            }
            failure => self.write_not_forwarded(failure.status()),
        };
        logged.err().unwrap_or(failure)
    }

    /// Writes both entries of a request that was neither refused nor forwarded.
    fn write_not_forwarded(&mut self, status: StatusCode) -> Result<(), Failure> {
        let of = self.write_decision(None, Vec::new())?;
        let outcome = Outcome { of, status: Some(status.as_u16()), ..Outcome::default() };
        self.log.write_outcome(self.span, self.cvm, outcome);
        Ok(())
    }

    /// Returns the number of the entry in the log.
    fn write_decision(
        &mut self,
        refused: Option<Reason>,
        secrets: Vec<Id>,
    ) -> Result<u64, Failure> {
        self.is_held = false;
        self.redact();
        let TrafficLog { audit, clock, counts } = &**self.log;
        let counter = if refused.is_some() { &counts.blocked } else { &counts.allowed };
        counter.fetch_add(1, Relaxed);
        let attributes = std::mem::take(&mut self.decision.attributes);
        let entry =
            Decision { time: clock.now(), refused, secrets, attributes, ..self.decision.clone() };
        let number = audit.append(self.cvm, Entry::Decision(Box::new(entry))).map_err(|error| {
            Failure::unavailable(format!(
                "the gateway cannot write its traffic log ({error}), so it forwards nothing"
            ))
        })?;
        let Decision { method, host, .. } = &self.decision;
        self.span.record("number", number).record("method", method).record("host", host);
        debug!(parent: self.span, "logged");
        Ok(number)
    }

    /// Redacts each field that matches a secret pattern. The scan does not make this unnecessary: a
    /// request may be refused before it is scanned, and a pattern's action may be only `log`.
    fn redact(&mut self) {
        let policy = match &self.context {
            Some(context) => &context.policy,
            None => &Policy::compose(&[]),
        };
        let Decision { method, host, path, attributes, actions, .. } = &mut self.decision;
        if policy.is_sensitive(path) {
            *path = format!("/{REDACTED}");
        }
        let values = attributes.iter_mut().map(|(_, value)| value);
        for text in [&mut *method, host].into_iter().chain(values).chain(actions.names_mut()) {
            if policy.is_sensitive(text) {
                *text = REDACTED.to_owned();
            }
        }
        method.truncate(method.floor_char_boundary(MAX_LOGGED_METHOD));
        path.truncate(path.floor_char_boundary(MAX_LOGGED_PATH));
    }
}

/// A sandbox that disconnects while its request is held cancels the request's future. That is logged too.
impl Drop for RequestLog<'_> {
    fn drop(&mut self) {
        if self.is_held {
            self.add_attribute("held", "withdrawn by the sandbox");
            let _ = self.write_decision(Some(Reason::NotApproved), Vec::new());
        }
    }
}

/// An allowed request in flight, and the proof that its decision is in the log. Connecting to an
/// origin and sending a request both require one. Dropping it writes the request's outcome.
pub(crate) struct Exchange {
    log: Arc<TrafficLog>,
    pub(crate) span: Span,
    pub(crate) watch: PolicyWatch,
    outcome: Mutex<Outcome>,
    failure: Mutex<Option<Failure>>,
}

impl Exchange {
    pub(crate) fn update(&self, change: impl FnOnce(&mut Outcome)) {
        change(&mut self.outcome.lock());
    }

    /// Records `log` patterns that have matched.
    pub(crate) fn note(&self, patterns: &[RuleRef]) {
        for pattern in patterns {
            let noted = &mut self.outcome.lock().noted;
            if !noted.contains(pattern) {
                noted.push(pattern.clone());
            }
        }
    }

    /// Records a failure. Returns the exchange's first failure, which is the cause of later ones.
    fn fail(&self, failure: Failure) -> Failure {
        let first = self.failure.lock().get_or_insert(failure).clone();
        debug!(parent: &self.span, cause = first.code(), "interrupted");
        if let Failure::Refused(refusal) = &first {
            self.update(|outcome| outcome.cut = Some((refusal.reason, refusal.rule.clone())));
        }
        first
    }

    /// Runs `work`, and cancels it if policy stops allowing the request. Records any failure.
    pub(crate) async fn unless_revoked<T>(
        &self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let outcome = tokio::select! {
            biased;
            refusal = self.watch.revoked() => Err(refusal.into()),
            outcome = work => outcome,
        };
        outcome.map_err(|failure| self.fail(failure))
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let outcome = std::mem::take(self.outcome.get_mut());
        self.log.write_outcome(&self.span, self.watch.context.cvm, outcome);
    }
}
