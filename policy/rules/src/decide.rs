//! Deciding whether a policy allows one request.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use crate::assertion::Fields;
use crate::message::{self, Direction, Message, MessageVerdict};
use crate::path::Reading;
use crate::policy::{Allow, Sourced};
use crate::{
    Content, HostPattern, Id, Injection, Name, Policy, PrivateHost, ProviderLimits, Reason,
    Refusal, Restrictions, Rule, RuleRef, Target, conflict, is_public,
};

impl Policy {
    /// Checks a request's destination. [`Candidates::permit`] then checks its body.
    pub fn decide<'a>(&'a self, target: &'a Target) -> Result<Candidates<'a>, Refusal> {
        self.check_readings(target)?;
        self.check_blocks(target)?;
        let guards = || self.guards_of(target).map(|guard| &guard.value);
        let reads_body = |rule: &Rule| !rule.body_assertions.is_empty();
        let guarded = guards().next().is_some();
        let body_guarded = guards().any(reads_body);
        let allows: Vec<&Arc<Allow>> = self
            .allows_for(target)
            .filter(|allow| !guarded || allow.versions.iter().any(Rule::has_assertions))
            .filter(|allow| !body_guarded || allow.versions.iter().any(reads_body))
            .collect();
        if allows.is_empty() {
            return Err(Refusal::new(Reason::DestinationNotAllowed, self.why_no_allow(guarded)));
        }
        let restrictions = self.restrictions.matching(target, self.member.as_ref());
        restrictions.check_target(target)?;
        let provider = self.provider_limits(target)?;
        Ok(Candidates { policy: self, target, allows, provider, restrictions })
    }

    /// Permits the gateway's own request for a token, to the endpoint that is sealed with `secret`. That
    /// needs no allow, which would open the endpoint to the sandbox too. Blocks and private hosts apply.
    pub fn permit_token_request(
        &self,
        target: &Target,
        secret: RuleRef,
    ) -> Result<Permit, Refusal> {
        self.check_blocks(target)?;
        let rule = Rule::for_host(HostPattern::Exact(target.endpoint.host.clone()));
        Ok(Permit {
            target: target.clone(),
            allows: vec![Arc::new(Allow { rule: secret, versions: [rule].into() })],
            attributes: Vec::new(),
            injections: Vec::new(),
            private_host: self.private_host_for(target)?,
            provider: None,
            restrictions: Restrictions::default(),
            drops_credentials: false,
            is_token_request: true,
        })
    }

    fn check_blocks(&self, target: &Target) -> Result<(), Refusal> {
        let block =
            self.blocks.candidates(target).find(|it| it.value.matches(target, Reading::Any));
        let Some(block) = block else { return Ok(()) };
        let rule = RuleRef::new(&block.profile, &block.value.id);
        let detail = format!("rule {rule} blocks it");
        Err(Refusal::by(rule, Reason::BlockedDestination, detail))
    }

    /// Refuses an odd path if the decision would depend on how the server reads it. Restrictions and
    /// `model_api` need no such check, because they apply to a request if they match any reading.
    fn check_readings(&self, target: &Target) -> Result<(), Refusal> {
        let Some((_, path)) = target.request.as_ref().filter(|(_, path)| path.is_odd()) else {
            return Ok(());
        };
        let is_split = |rule: &Rule| {
            rule.matches(target, Reading::Any) && !rule.matches(target, Reading::Literal)
        };
        let mut blocks = self.blocks.candidates(target);
        if blocks.any(|block| block.value.matches(target, Reading::Literal)) {
            return Ok(());
        }
        let blocks = self.blocks.candidates(target).chain(self.guards.candidates(target));
        let blocks = blocks.filter(|it| is_split(&it.value));
        let blocks = blocks.map(|it| RuleRef::new(&it.profile, &it.value.id));
        let is_allowed = self.allows_for(target).next().is_some();
        let allows = self.allows.candidates(target);
        let allows = allows.filter(|it| !is_allowed && it.versions.iter().any(is_split));
        let injections = self.injections.candidates(target);
        let injections = injections.filter(|it| is_allowed && is_split(&it.value.requests));
        let injections = injections.map(|it| RuleRef::new(&it.profile, &it.value.id));
        match blocks.chain(allows.map(|it| it.rule.clone())).chain(injections).next() {
            Some(rule) => {
                let refusal = path.ambiguous(format_args!("rule {rule}"));
                Err(Refusal { rule: Some(rule), ..refusal })
            }
            None => Ok(()),
        }
    }

    fn guards_of(&self, target: &Target) -> impl Iterator<Item = &Sourced<Rule>> {
        self.guards.candidates(target).filter(|guard| guard.value.matches(target, Reading::Any))
    }

    fn allows_for(&self, target: &Target) -> impl Iterator<Item = &Arc<Allow>> {
        self.allows
            .candidates(target)
            .filter(|allow| allow.versions.iter().all(|it| it.matches(target, Reading::Literal)))
    }

    /// Any matching rule with `model_api` turns the provider check on. Only an effective allow can
    /// grant `provider_access`, and only if all of its concurrent versions grant it.
    fn provider_limits(&self, target: &Target) -> Result<Option<ProviderLimits>, Refusal> {
        let candidates = self.model_rules.candidates(target);
        let mut rules = candidates.filter(|from| from.value.matches(target, Reading::Any));
        let Some(first) = rules.next() else { return Ok(None) };
        let Some(api) = first.value.model_api else { return Ok(None) };
        let rule = RuleRef::new(&first.profile, &first.value.id);
        if rules.any(|other| other.value.model_api != Some(api)) {
            let detail = format!("rule {rule} and another give it different values of model_api");
            return Err(Refusal::by(rule, Reason::BodyAssertionFailed, detail));
        }
        let access = self.allows_for(target).flat_map(|allow| {
            let listed = allow.versions[0].provider_access.iter().copied();
            listed.filter(|kind| allow.versions.iter().all(|it| it.provider_access.contains(kind)))
        });
        Ok(Some(ProviderLimits { rule, api, access: access.collect() }))
    }

    fn drops_credentials(&self, target: &Target) -> bool {
        let passes = |allow: &Arc<Allow>| allow.versions.iter().all(|it| it.pass_credentials);
        target.request.is_some()
            && self.injections_at(&target.endpoint.host).next().is_some()
            && !self.allows_for(target).any(passes)
    }

    /// A profile whose rule with assertions covers `target`, so that no rule without them can allow it.
    pub fn guarding_profile(&self, target: &Target) -> Option<&Name> {
        self.guards_of(target).next().map(|guard| &guard.profile)
    }

    fn why_no_allow(&self, guarded: bool) -> String {
        let names = self.profiles.iter().map(Name::as_str).collect::<Vec<_>>().join(", ");
        if names.is_empty() {
            "no profile is attached to this sandbox, and no profile means closed".into()
        } else if guarded {
            "a rule with assertions covers it, and only such a rule can allow it".into()
        } else if self.boundary.is_some() {
            format!(
                "no rule within the egress boundary of the attached profiles ({names}) allows it"
            )
        } else {
            format!("no rule of the attached profiles ({names}) allows it")
        }
    }

    fn injections_for(&self, target: &Target) -> Result<Vec<(Name, Injection)>, Refusal> {
        let all = self.injections.candidates(target);
        let all =
            Vec::from_iter(all.filter(|it| it.value.requests.matches(target, Reading::Literal)));
        let yields = |wide: &Injection| all.iter().any(|it| conflict::yields(wide, &it.value));
        let mut chosen = Vec::new();
        let mut by_header = BTreeMap::new();
        for &from in all.iter().filter(|from| !yields(&from.value)) {
            // Comparing each injection with the first for its header is enough to find a conflict.
            let first = *by_header.entry(&from.value.header).or_insert_with(|| {
                chosen.push((from.profile.clone(), from.value.clone()));
                from
            });
            if from.contested || conflict::disagree(first, from) {
                let rule = RuleRef::new(&first.profile, &first.value.id);
                let detail = format!(
                    "injection {rule} and another give its {} header different values",
                    first.value.header
                );
                return Err(Refusal::by(rule, Reason::InjectionConflict, detail));
            }
        }
        Ok(chosen)
    }

    fn private_host_for(&self, target: &Target) -> Result<Option<PrivateHost>, Refusal> {
        let mut entries = self.private_hosts.get(&target.endpoint.host).peekable();
        let Some(closest) = entries.peek().map(|from| &from.value) else { return Ok(None) };
        let mut same_host = entries.filter(|from| from.value.host == closest.host);
        if same_host.any(|from| from.contested || from.value != *closest) {
            let detail = "private_hosts has conflicting entries for this host";
            return Err(Refusal::new(Reason::PrivateAddress, detail));
        }
        Ok(Some(closest.clone()))
    }
}

/// The allow rules that match a request's destination.
#[derive(Debug)]
pub struct Candidates<'a> {
    policy: &'a Policy,
    target: &'a Target,
    allows: Vec<&'a Arc<Allow>>,
    provider: Option<ProviderLimits>,
    restrictions: Restrictions,
}

impl Candidates<'_> {
    /// The limits to check the body against as it streams, if the request is for a model.
    pub fn provider_limits(&self) -> Option<&ProviderLimits> {
        self.provider.as_ref()
    }

    /// Whether [`Candidates::permit`] will read the body, if it is given one.
    pub fn want_body(&self) -> bool {
        let mut rules = self.allows.iter().flat_map(|allow| &allow.versions);
        rules.any(|r| !r.body_assertions.is_empty() || !r.traffic_log_attributes.is_empty())
    }

    /// Whether the request can only be allowed once its body is known.
    pub fn need_body(&self) -> bool {
        self.allows.iter().all(|allow| allow.versions.iter().any(|r| !r.body_assertions.is_empty()))
    }

    /// The matching rules whose verdict depends on the body, on WebSocket messages or on a person.
    pub fn conditional(&self) -> Vec<Rule> {
        let rules = self.allows.iter().flat_map(|allow| &allow.versions);
        let rules = rules.filter(|rule| rule.has_assertions() || rule.model_api.is_some());
        rules.chain(self.restrictions.rules()).cloned().collect()
    }

    /// Completes the decision. `content` is `None` if the body is too large to buffer.
    pub fn permit(&self, content: Option<Content<'_>>) -> Result<Permit, Refusal> {
        let mut allows: Vec<&Arc<Allow>> = Vec::new();
        let mut body = Fields::of(content);
        let mut failure = None;
        for allow in &self.allows {
            let mut assertions = allow.versions.iter().flat_map(|rule| &rule.body_assertions);
            match assertions.find(|assertion| !assertion.holds(&mut body)) {
                None => allows.push(allow),
                Some(assertion) => failure = failure.or(Some((&allow.rule, assertion))),
            }
        }
        if let (true, Some((rule, assertion))) = (allows.is_empty(), failure) {
            let detail = format!("rule {rule} allows it only if its {assertion}, in at most 1 MiB");
            return Err(Refusal::by(rule.clone(), Reason::BodyAssertionFailed, detail));
        }
        let fields = allows.iter().flat_map(|allow| &allow.versions[0].traffic_log_attributes);
        Ok(Permit {
            attributes: fields.filter_map(|field| field.read(&mut body)).take(4).collect(),
            injections: self.policy.injections_for(self.target)?,
            private_host: self.policy.private_host_for(self.target)?,
            provider: self.provider.clone(),
            restrictions: self.restrictions.clone(),
            drops_credentials: self.policy.drops_credentials(self.target),
            is_token_request: false,
            target: self.target.clone(),
            allows: allows.into_iter().cloned().collect(),
        })
    }
}

/// Proof that the policy allows a request. Every later step of the gateway requires one.
#[derive(Debug)]
pub struct Permit {
    target: Target,
    /// Never empty.
    allows: Vec<Arc<Allow>>,
    attributes: Vec<(Id, String)>,
    injections: Vec<(Name, Injection)>,
    private_host: Option<PrivateHost>,
    provider: Option<ProviderLimits>,
    restrictions: Restrictions,
    drops_credentials: bool,
    is_token_request: bool,
}

impl Permit {
    /// The request that was allowed.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// Whether it comes from [`Policy::permit_token_request`].
    pub fn is_token_request(&self) -> bool {
        self.is_token_request
    }

    /// The most specific rule that allows the request.
    pub fn rule(&self) -> &RuleRef {
        &self.allows[0].rule
    }

    /// The body fields that go into the traffic log.
    pub fn attributes(&self) -> &[(Id, String)] {
        &self.attributes
    }

    /// The headers to set, each with the profile that asks for it.
    pub fn injections(&self) -> &[(Name, Injection)] {
        &self.injections
    }

    /// Whether to remove the sandbox's own credentials, except those that the origin issued.
    pub fn drops_credentials(&self) -> bool {
        self.drops_credentials
    }

    /// The limits to check each outbound WebSocket message against, if the request is for a model.
    pub fn provider_limits(&self) -> Option<&ProviderLimits> {
        self.provider.as_ref()
    }

    /// The restrictions that the request must still pass.
    pub fn restrictions(&self) -> &Restrictions {
        &self.restrictions
    }

    /// The host's entry in `private_hosts`.
    pub fn private_host(&self) -> Option<&PrivateHost> {
        self.private_host.as_ref()
    }

    /// Checks an address to which the host resolved.
    pub fn check_address(&self, ip: IpAddr) -> Result<(), Refusal> {
        if is_public(ip) || self.private_host.is_some() {
            return Ok(());
        }
        // The message omits the address, which would let a sandbox map the gateway's network.
        let detail = "the host's address is not public, and no private_hosts entry lists the host";
        Err(Refusal::new(Reason::PrivateAddress, detail))
    }

    /// Whether a request in flight may continue under a new `policy`. Its body is gone, so a rule
    /// with assertions counts only if the rules that allowed the request are unchanged.
    pub fn survives(&self, policy: &Policy) -> bool {
        let Ok(now) = policy.decide(&self.target) else { return false };
        let unconditional = |allow: &Allow| !allow.versions.iter().any(Rule::has_assertions);
        let unchanged =
            |old: &Arc<Allow>| now.allows.iter().any(|new| new.versions == old.versions);
        let injections = policy.injections_for(&self.target);
        let private_host = policy.private_host_for(&self.target);
        let was_checked = |now: &ProviderLimits| {
            self.provider.as_ref().is_some_and(|then| now.allows_all_of(then))
        };
        (now.allows.iter().any(|allow| unconditional(allow)) || self.allows.iter().all(unchanged))
            && now.restrictions.are_among(&self.restrictions)
            && now.provider.as_ref().is_none_or(was_checked)
            && (self.drops_credentials || !policy.drops_credentials(&self.target))
            && injections.is_ok_and(|now| self.injections.iter().all(|old| now.contains(old)))
            && private_host.is_ok_and(|now| self.private_host.is_none() || now == self.private_host)
    }

    /// Whether WebSocket messages in `direction` need to be checked.
    pub fn checks_messages(&self, direction: Direction) -> bool {
        let mut rules = self.message_rules().peekable();
        rules.peek().is_some()
            && rules.all(|allow| {
                let mut assertions = allow.versions.iter().flat_map(|r| &r.websocket_assertions);
                assertions.any(|assertion| assertion.direction == direction)
            })
    }

    /// Checks a WebSocket message. It passes if any one rule with message assertions passes it.
    pub fn check_message(&self, direction: Direction, message: &[u8]) -> MessageVerdict {
        let mut message = Message::new(message);
        let mut verdict = MessageVerdict::Pass;
        for allow in self.message_rules() {
            let check =
                |rule: &Rule| message::check(&rule.websocket_assertions, direction, &mut message);
            match allow.versions.iter().map(check).find(|v| *v != MessageVerdict::Pass) {
                None => return MessageVerdict::Pass,
                Some(dropped) if !matches!(verdict, MessageVerdict::Drop { reply: Some(_) }) => {
                    verdict = dropped;
                }
                Some(_) => {}
            }
        }
        verdict
    }

    fn message_rules(&self) -> impl Iterator<Item = &Arc<Allow>> {
        self.allows.iter().filter(|a| a.versions.iter().any(|r| !r.websocket_assertions.is_empty()))
    }
}
