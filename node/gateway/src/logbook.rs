//! One request's entries in the traffic log: its decision before it is forwarded, and its outcome.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use http::{Request, StatusCode};
use parking_lot::Mutex;
use umbra_ledger::CvmId;
use umbra_ledger::audit::{Decision, Entry, Outcome};
use umbra_rules::{
    Endpoint, Id, MAX_ATTRIBUTE_CHARS, Name, Permit, Refusal, RuleRef, Scheme, Target,
};
use umbra_store::AuditLog;

use crate::Gateway;
use crate::failure::Failure;
use crate::grant::{Grant, Watch};
use crate::inject::Credentials;

pub(crate) const MAX_LOGGED_PATH: usize = 2048;
const HIDDEN: &str = "[hidden]";

/// What a gateway has logged since it started.
#[derive(Debug, Default)]
pub struct Counts {
    /// Requests and tunnels that were allowed.
    pub allowed: AtomicU64,
    /// Those that were refused.
    pub blocked: AtomicU64,
    /// Bytes of bodies that have gone to origins.
    pub bytes_out: AtomicU64,
    /// Bytes of bodies that have gone to sandboxes.
    pub bytes_in: AtomicU64,
}

/// What a request was, as far as it is safe to log and to repeat.
pub(crate) struct Subject {
    pub(crate) cvm: String,
    /// An attached profile, in which a rule could be put.
    pub(crate) profile: Option<Name>,
    pub(crate) method: String,
    pub(crate) scheme: Scheme,
    pub(crate) host: String,
    pub(crate) port: u16,
    path: String,
}

impl Subject {
    pub(crate) fn of(grant: &Grant, decision: &Decision) -> Self {
        let Decision { method, scheme, host, port, path, .. } = decision.clone();
        Self {
            cvm: grant.name.to_string(),
            profile: first_profile(grant),
            method,
            scheme,
            host,
            port,
            path,
        }
    }
}

/// Those that `connect` makes are each for one service, and for every member who uses it.
fn first_profile(grant: &Grant) -> Option<Name> {
    let is_general = |name: &&Name| {
        **name != Name::of_allowances() && !["claude", "codex", "github"].contains(&name.as_str())
    };
    grant.policy.profiles().iter().find(is_general).cloned()
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { method, scheme, host, port, path, .. } = self;
        match scheme.default_port() == Some(*port) {
            true => write!(f, "{method} {scheme}://{host}{path}"),
            false => write!(f, "{method} {scheme}://{host}:{port}{path}"),
        }
    }
}

pub(crate) struct Logbook {
    log: Arc<AuditLog>,
    counts: Arc<Counts>,
    cvm: CvmId,
    subject: Subject,
    grant: Option<Arc<Grant>>,
    rule: Option<RuleRef>,
    attributes: Vec<(Id, String)>,
    /// Set once the decision to allow has been written.
    exchange: Option<Arc<Exchange>>,
}

impl Logbook {
    pub(crate) fn for_tunnel(gateway: &Gateway, cvm: CvmId, endpoint: &Endpoint) -> Self {
        Self::new(gateway, cvm, Some(endpoint), "CONNECT", "")
    }

    pub(crate) fn for_request<B>(
        gateway: &Gateway,
        cvm: CvmId,
        endpoint: Option<&Endpoint>,
        request: &Request<B>,
    ) -> Self {
        Self::new(gateway, cvm, endpoint, request.method().as_str(), request.uri().path())
    }

    pub(crate) fn new(
        gateway: &Gateway,
        cvm: CvmId,
        endpoint: Option<&Endpoint>,
        method: &str,
        path: &str,
    ) -> Self {
        let subject = Subject {
            cvm: cvm.short(),
            profile: None,
            method: method.to_owned(),
            scheme: endpoint.map_or(Scheme::Http, |endpoint| endpoint.scheme),
            host: endpoint.map_or_else(String::new, |endpoint| endpoint.host.to_string()),
            port: endpoint.map_or(80, |endpoint| endpoint.port),
            path: path.to_owned(),
        };
        let log = gateway.log.clone();
        let counts = gateway.counts.clone();
        let (grant, rule, attributes, exchange) = Default::default();
        Self { log, counts, cvm, subject, grant, rule, attributes, exchange }
    }

    pub(crate) fn subject(&self) -> &Subject {
        &self.subject
    }

    pub(crate) fn judged_by(&mut self, grant: &Arc<Grant>) {
        (self.subject.cvm, self.subject.profile) = (grant.name.to_string(), first_profile(grant));
        self.grant = Some(grant.clone());
    }

    pub(crate) fn aimed_at(&mut self, Target { endpoint, request }: &Target) {
        (self.subject.host, self.subject.port) = (endpoint.host.to_string(), endpoint.port);
        if let Some((method, _)) = request {
            self.subject.method = method.to_string();
        }
    }

    pub(crate) fn permitted_by(&mut self, permit: &Permit) {
        (self.rule, self.attributes) = (Some(permit.rule().clone()), permit.attributes().to_vec());
    }

    /// Notes which headers and parameters have lost the sandbox's own credentials.
    pub(crate) fn dropped(&mut self, names: &BTreeSet<String>) {
        if let (false, Ok(attribute)) = (names.is_empty(), "dropped_credentials".parse()) {
            let names = Vec::from_iter(names.iter().map(String::as_str)).join(",");
            self.attributes.push((attribute, names.chars().take(MAX_ATTRIBUTE_CHARS).collect()));
        }
    }

    /// Writes the decision to allow. Only with the result can anything be forwarded.
    pub(crate) fn allow(
        &mut self,
        noted: &[RuleRef],
        watch: Watch,
    ) -> Result<Arc<Exchange>, Failure> {
        let of = self.decide(None, watch.credentials.names.clone())?;
        self.note_use(&watch.credentials);
        let outcome = Mutex::new(Outcome { of, noted: noted.to_vec(), ..Outcome::default() });
        let exchange = Exchange {
            log: self.log.clone(),
            counts: self.counts.clone(),
            cvm: self.cvm,
            watch,
            outcome,
            failure: Mutex::default(),
        };
        Ok(self.exchange.insert(Arc::new(exchange)).clone())
    }

    /// Each request's decision names its secrets. An event says so too, and that goes to every node.
    fn note_use(&self, credentials: &Credentials) {
        let Some(grant) = &self.grant else { return };
        for secret in &credentials.names {
            self.log.record_throttled(grant.event(
                "secret.use",
                secret.to_string(),
                format!("in {}", grant.name),
            ));
        }
    }

    /// Logs a request that the gateway has answered itself.
    pub(crate) fn answered(&mut self, attributes: Vec<(Id, String)>) -> Result<(), Failure> {
        self.attributes = attributes;
        self.end(StatusCode::OK)
    }

    fn end(&mut self, status: StatusCode) -> Result<(), Failure> {
        let of = self.decide(None, Vec::new())?;
        let status = Some(status.as_u16());
        finish(&self.log, self.cvm, Outcome { of, status, ..Outcome::default() });
        Ok(())
    }

    /// Logs a failure, and gives the one that the sandbox should hear of.
    pub(crate) fn fail(&mut self, failure: Failure) -> Failure {
        if let Some(exchange) = &self.exchange {
            let failure = exchange.fail(failure);
            exchange.update(|outcome| outcome.status = Some(failure.status().as_u16()));
            return failure;
        }
        let logged = match &failure {
            Failure::Refused(refusal) => self.decide(Some(refusal), Vec::new()).map(drop),
            Failure::Broken { status, .. } => self.end(*status),
        };
        logged.err().unwrap_or(failure)
    }

    fn decide(&mut self, refusal: Option<&Refusal>, secrets: Vec<Id>) -> Result<u64, Failure> {
        self.conceal();
        if refusal.is_some() { &self.counts.blocked } else { &self.counts.allowed }
            .fetch_add(1, Relaxed);
        let Subject { method, scheme, host, port, path, .. } = &self.subject;
        let decision = Decision {
            time: umbra_store::now(),
            method: method.clone(),
            scheme: *scheme,
            host: host.clone(),
            port: *port,
            path: path.clone(),
            rule: refusal.map_or(&self.rule, |refusal| &refusal.rule).clone(),
            refused: refusal.map(|refusal| refusal.reason),
            secrets,
            attributes: std::mem::take(&mut self.attributes),
        };
        self.log.append(self.cvm, Entry::Decision(Box::new(decision))).map_err(|error| {
            Failure::unavailable(format!(
                "the gateway cannot write its traffic log ({error}), so it forwards nothing"
            ))
        })
    }

    /// Hides each part that matches a secret pattern. A request may be refused before it is
    /// scanned, and a pattern may only log, so this cannot rely on the scan.
    fn conceal(&mut self) {
        let no_profiles;
        let policy = match &self.grant {
            Some(grant) => &grant.policy,
            None => {
                no_profiles = umbra_rules::Policy::compose(&[]);
                &no_profiles
            }
        };
        let Subject { method, host, path, .. } = &mut self.subject;
        if policy.is_sensitive(path) {
            *path = format!("/{HIDDEN}");
        }
        for text in [&mut *method, host]
            .into_iter()
            .chain(self.attributes.iter_mut().map(|(_, value)| value))
        {
            if policy.is_sensitive(text) {
                *text = HIDDEN.to_owned();
            }
        }
        method.truncate(method.floor_char_boundary(32));
        path.truncate(path.floor_char_boundary(MAX_LOGGED_PATH));
    }
}

/// An allowed request in flight. Its outcome is written when the last part of it is dropped.
pub(crate) struct Exchange {
    log: Arc<AuditLog>,
    counts: Arc<Counts>,
    cvm: CvmId,
    pub(crate) watch: Watch,
    outcome: Mutex<Outcome>,
    failure: Mutex<Option<Failure>>,
}

impl Exchange {
    pub(crate) fn update(&self, change: impl FnOnce(&mut Outcome)) {
        change(&mut self.outcome.lock());
    }

    pub(crate) fn note(&self, patterns: &[RuleRef]) {
        for pattern in patterns {
            self.update(|outcome| {
                if !outcome.noted.contains(pattern) {
                    outcome.noted.push(pattern.clone());
                }
            });
        }
    }

    /// Records a failure, and gives the first that there was: later ones only follow from it.
    pub(crate) fn fail(&self, failure: Failure) -> Failure {
        let first = self.failure.lock().get_or_insert(failure).clone();
        if let Failure::Refused(refusal) = &first {
            self.update(|outcome| outcome.cut = Some((refusal.reason, refusal.rule.clone())));
        }
        first
    }

    /// Does `work`, unless policy narrows first.
    pub(crate) async fn unless_cut<T>(
        &self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let outcome = tokio::select! {
            biased;
            refusal = self.watch.withdrawn() => Err(refusal.into()),
            outcome = work => outcome,
        };
        outcome.map_err(|failure| self.fail(failure))
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let outcome = std::mem::take(self.outcome.get_mut());
        self.counts.bytes_out.fetch_add(outcome.bytes_out, Relaxed);
        self.counts.bytes_in.fetch_add(outcome.bytes_in, Relaxed);
        finish(&self.log, self.cvm, outcome);
    }
}

fn finish(log: &AuditLog, cvm: CvmId, outcome: Outcome) {
    if let Err(error) = log.append(cvm, Entry::Outcome(outcome)) {
        tracing::error!("cannot log how a request ended: {error}");
    }
}
