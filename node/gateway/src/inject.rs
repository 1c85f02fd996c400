//! Opening secrets, and putting them into the requests that they were set for.

use http::header::{HeaderMap, HeaderName, HeaderValue};
use umbra_ledger::{MemberId, OpeningKey, Secret, Team};
use umbra_rules::{
    Certificates, HostPattern, Id, Injection, Name, Permit, Reason, Refusal, RuleRef, SecretSource,
};

use crate::grant::Grant;
use crate::origin::Trust;

/// The headers that one request is given. Most requests are given none.
#[derive(Default)]
pub(crate) struct Credentials {
    headers: Vec<(HeaderName, HeaderValue)>,
    /// The injections that call for them.
    pub(crate) injections: Vec<(Name, Id)>,
    pub(crate) names: Vec<Id>,
    /// All the hosts that the secrets were set for.
    pub(crate) hosts: Vec<HostPattern>,
    /// For each secret, the CA that its setter pinned.
    pins: Vec<Option<Certificates>>,
}

/// An injection that a request gets, and the sealed secret for it.
pub(crate) struct Found<'a> {
    profile: &'a Name,
    injection: &'a Injection,
    pub(crate) secret: &'a Secret,
}

impl Found<'_> {
    pub(crate) fn id(&self) -> (Name, Id) {
        (self.profile.clone(), self.injection.id.clone())
    }
}

impl Credentials {
    /// The secrets for those of the permit's injections that `applies` chooses. What a profile asks
    /// for is never enough: the secret's setter must have named this host, path and header.
    pub(crate) fn find<'a>(
        team: &'a Team,
        owner: &MemberId,
        permit: &'a Permit,
        applies: impl Fn(&Name, &Injection) -> bool,
    ) -> Result<Vec<Found<'a>>, Refusal> {
        let target = permit.target();
        let mut found = Vec::new();
        for (profile, injection) in permit.injections() {
            if !applies(profile, injection) {
                continue;
            }
            let refuse = |why| Err(unfulfilled(team, owner, permit, profile, injection, why));
            let Some(secret) = team.secret(&injection.value_from, profile, owner) else {
                return refuse("is not set");
            };
            let binding = &secret.binding;
            if !binding.hosts.iter().any(|named| named.matches(&target.endpoint.host)) {
                return refuse("was not set for this host");
            }
            // Elsewhere on the host, a request goes as anybody's would.
            if !binding.covers_path(target) {
                continue;
            }
            if binding.headers.contains(&injection.header) {
                found.push(Found { profile, injection, secret });
            } else if !injection.optional {
                return refuse("was not set for that header");
            }
        }
        Ok(found)
    }

    pub(crate) fn open(
        key: &OpeningKey,
        grant: &Grant,
        permit: &Permit,
        found: &[Found<'_>],
    ) -> Result<Self, Refusal> {
        let mut credentials = Self::default();
        for found @ Found { profile, injection, secret } in found {
            let refuse = |why: &dyn std::error::Error| {
                let why = format!("cannot be used: {why}");
                unfulfilled(&grant.team, &grant.owner, permit, profile, injection, &why)
            };
            let value = key.open(&grant.team.id, secret).map_err(|why| refuse(&why))?;
            let name =
                HeaderName::try_from(injection.header.as_str()).map_err(|why| refuse(&why))?;
            let filled = HeaderValue::from_bytes(injection.fill(&value).trim().as_bytes());
            let mut filled = filled.map_err(|why| refuse(&why))?;
            filled.set_sensitive(true);
            credentials.headers.push((name, filled));
            credentials.injections.push(found.id());
            credentials.names.push(secret.binding.name.clone());
            credentials.hosts.extend(secret.binding.hosts.iter().cloned());
            credentials.pins.push(secret.binding.ca.clone());
        }
        Ok(credentials)
    }

    /// Who must vouch for the origin. A profile's CA does not count where a secret is at stake,
    /// or an admin could have it sent to a server of their own.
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

fn unfulfilled(
    team: &Team,
    owner: &MemberId,
    permit: &Permit,
    profile: &Name,
    injection: &Injection,
    why: &str,
) -> Refusal {
    let Injection { value_from, header, id, .. } = injection;
    let (setter, name, sharing) = match value_from {
        SecretSource::UserSecret(name) => (team.name_of(owner), name, String::new()),
        SecretSource::ProfileSecret(name) => {
            ("An admin".to_owned(), name, format!(" --profile {profile}"))
        }
    };
    let rule = RuleRef::new(profile, id);
    let host = &permit.target().endpoint.host;
    let detail = format!(
        "injection {rule} fills its {header} header from {value_from}, which {why}. {setter} must run \
         `umbra secret set {name} --host {host} --header {header}{sharing}`"
    );
    Refusal::by(rule, Reason::InjectionUnfulfilled, detail)
}
