//! Selecting the secrets for a request, decrypting them, and injecting them into its headers.

use std::fmt::Display;

use http::header::{HeaderMap, HeaderName, HeaderValue};
use umbra_ledger::{MemberId, OpeningKey, Secret, Team};
use umbra_rules::{
    Certificates, GithubScope, HostPattern, Id, Injection, Name, Permit, Reason, Refusal, RuleRef,
    SecretSource, SecretValue,
};

use crate::trust::Trust;

/// The owner of the CVM that makes a request. Injections use this member's personal secrets.
#[derive(Clone, Copy)]
pub struct SecretOwner<'a> {
    /// The team, which holds the sealed secrets.
    pub team: &'a Team,
    /// The CVM's owner.
    pub member: &'a MemberId,
}

/// An injection that applies to a request, with its secret, which is still sealed.
pub(crate) struct SelectedSecret<'a> {
    profile: &'a Name,
    injection: &'a Injection,
    pub(crate) secret: &'a Secret,
}

impl SelectedSecret<'_> {
    pub(crate) fn id(&self) -> InjectionId {
        InjectionId { profile: self.profile.clone(), id: self.injection.id.clone() }
    }

    pub(crate) fn rule(&self) -> RuleRef {
        RuleRef::new(self.profile, &self.injection.id)
    }
}

#[derive(PartialEq, Eq, Hash)]
pub(crate) struct InjectionId {
    profile: Name,
    id: Id,
}

impl<'a> SecretOwner<'a> {
    pub(crate) fn name(self) -> Result<&'a Name, Refusal> {
        let unknown =
            || Refusal::new(Reason::PolicyStale, "the ledger does not list the sandbox's owner");
        self.team.members.get(self.member).map(|member| &member.name).ok_or_else(unknown)
    }

    /// Finds the secret for each of the permit's injections that `applies` accepts. A profile alone
    /// cannot send a secret anywhere: its setter must also have named the host, path and header.
    pub(crate) fn select(
        self,
        permit: &'a Permit,
        applies: impl Fn(&Name, &Injection) -> bool,
    ) -> Result<Vec<SelectedSecret<'a>>, Refusal> {
        let target = permit.target();
        let mut selected = Vec::new();
        for (profile, injection) in permit.injections() {
            if !applies(profile, injection) {
                continue;
            }
            let refuse = |why| Err(self.unfulfilled(permit, profile, injection, why));
            let Some(secret) = self.team.secret(&injection.value_from, profile, self.member) else {
                return refuse("is not set");
            };
            let binding = &secret.binding;
            if !binding.hosts.iter().any(|named| named.matches(&target.endpoint.host)) {
                if injection.optional {
                    continue;
                }
                return refuse("was not set for this host");
            }
            // A request for another path of the host is forwarded without the secret.
            if !binding.covers_path(target)? {
                continue;
            }
            if binding.headers.contains(&injection.header) {
                selected.push(SelectedSecret { profile, injection, secret });
            } else if !injection.optional {
                return refuse("was not set for that header");
            }
        }
        Ok(selected)
    }

    pub(crate) fn decrypt(
        self,
        key: &OpeningKey,
        permit: &Permit,
        selected: &SelectedSecret<'_>,
    ) -> Result<SecretValue, Refusal> {
        key.open(&self.team.id, selected.secret)
            .map_err(|why| self.unusable(permit, selected, &why))
    }

    /// Builds the header of each selected secret from its value, which is the secret or a token for it.
    pub(crate) fn fill(
        self,
        permit: &Permit,
        selected: &[SelectedSecret<'_>],
        values: &[SecretValue],
    ) -> Result<InjectedSecrets, Refusal> {
        let mut secrets = InjectedSecrets::default();
        for (selected @ SelectedSecret { injection, secret, .. }, value) in
            selected.iter().zip(values)
        {
            let refuse = |why: &dyn Display| self.unusable(permit, selected, why);
            let name =
                HeaderName::try_from(injection.header.as_str()).map_err(|why| refuse(&why))?;
            let filled = HeaderValue::from_bytes(injection.fill(value).trim().as_bytes());
            let mut filled = filled.map_err(|why| refuse(&why))?;
            filled.set_sensitive(true);
            secrets.headers.push((name, filled));
            secrets.injections.push(selected.id());
            secrets.names.push(secret.binding.name.clone());
            secrets.hosts.extend(secret.binding.hosts.iter().cloned());
            secrets.scopes.extend(secret.binding.github.clone());
            secrets.pins.push(secret.binding.ca.clone());
        }
        Ok(secrets)
    }

    fn unusable(
        self,
        permit: &Permit,
        selected: &SelectedSecret<'_>,
        why: &dyn Display,
    ) -> Refusal {
        let why = format!("cannot be used: {why}");
        self.unfulfilled(permit, selected.profile, selected.injection, &why)
    }

    fn unfulfilled(
        self,
        permit: &Permit,
        profile: &Name,
        injection: &Injection,
        why: &str,
    ) -> Refusal {
        let Injection { value_from, header, id, .. } = injection;
        let (setter, option) = match value_from {
            SecretSource::UserSecret(_) => (self.team.name_of(self.member), String::new()),
            SecretSource::ProfileSecret(_) => ("An admin".into(), format!(" --profile {profile}")),
        };
        let name = value_from.name();
        let rule = RuleRef::new(profile, id);
        let host = &permit.target().endpoint.host;
        let detail = format!(
            "injection {rule} fills its {header} header from {value_from}, which {why}. {setter} must run \
             `umbra secret set {name} --host {host} --header {header}{option}`"
        );
        Refusal::by(rule, Reason::InjectionUnfulfilled, detail)
    }
}

/// The decrypted secrets of one request. Most requests have none.
#[derive(Default)]
pub(crate) struct InjectedSecrets {
    headers: Vec<(HeaderName, HeaderValue)>,
    injections: Vec<InjectionId>,
    pub(crate) names: Vec<Id>,
    /// All the hosts that the secrets were set for.
    pub(crate) hosts: Vec<HostPattern>,
    /// The scopes of the GitHub tokens among them, which the request has been checked against.
    pub(crate) scopes: Vec<GithubScope>,
    /// For each secret, the CA that its setter pinned.
    pins: Vec<Option<Certificates>>,
}

impl InjectedSecrets {
    /// The credentials of the gateway's own request for a token, which come from `secret`.
    pub(crate) fn for_token_request(secret: &Secret, mut authorization: HeaderValue) -> Self {
        authorization.set_sensitive(true);
        Self {
            headers: vec![(http::header::AUTHORIZATION, authorization)],
            names: vec![secret.binding.name.clone()],
            pins: vec![secret.binding.ca.clone()],
            ..Self::default()
        }
    }

    /// Whether one of the secrets is injected by `injection` of `profile`.
    pub(crate) fn uses(&self, profile: &Name, injection: &Injection) -> bool {
        self.injections.iter().any(|it| it.profile == *profile && it.id == injection.id)
    }

    /// The CAs that may identify the origin. A request with a secret ignores a profile's CA, which
    /// would let an admin redirect the secret to a server of their own.
    pub(crate) fn trust(&self, permit: &Permit) -> Trust {
        match self.pins.is_empty() {
            true => Trust::PublicOr(permit.private_host().and_then(|private| private.ca.clone())),
            false => Trust::AllOf(self.pins.clone()),
        }
    }

    pub(crate) fn inject(&self, headers: &mut HeaderMap) {
        for (name, value) in &self.headers {
            headers.insert(name, value.clone());
        }
    }
}
