//! Opening secrets, and putting them into the requests that they were set for.

use std::sync::Arc;

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use umbra_ledger::{MemberId, OpeningKey, Secret, Team};
use umbra_rules::{
    Certificates, Id, Injection, Mask, Name, Permit, Reason, Refusal, RuleRef, SecretSource,
};

use crate::grant::Grant;
use crate::origin::Trust;

/// The headers that one request is given. Most requests are given none.
pub(crate) struct Credentials {
    headers: Vec<(HeaderName, HeaderValue)>,
    pub(crate) names: Vec<Id>,
    /// For each secret, the CA that its setter pinned.
    pins: Vec<Option<Certificates>>,
    mask: Option<Arc<Mask>>,
}

impl Credentials {
    /// The sealed secret for each injection, or `None` where it is skipped. What a profile asks for
    /// is never enough: the secret's setter must have named this host and this header.
    pub(crate) fn find<'a>(
        team: &'a Team,
        owner: &MemberId,
        permit: &Permit,
    ) -> Result<Vec<Option<&'a Secret>>, Refusal> {
        let host = &permit.target().endpoint.host;
        let find = |wanted @ (profile, injection): &(Name, Injection)| {
            let refuse = |why: &str| Err(unfulfilled((team, owner), permit, wanted, why));
            match team.secret(&injection.value_from, profile, owner) {
                None => refuse("is not set"),
                Some(it) if !it.binding.hosts.iter().any(|named| named.matches(host)) => {
                    refuse("was not set for this host")
                }
                Some(it) if !it.binding.headers.contains(&injection.header) => {
                    if injection.optional {
                        Ok(None)
                    } else {
                        refuse("was not set for that header")
                    }
                }
                secret => Ok(secret),
            }
        };
        permit.injections().iter().map(find).collect()
    }

    pub(crate) fn open(
        key: &OpeningKey,
        grant: &Grant,
        permit: &Permit,
        secrets: &[Option<&Secret>],
    ) -> Result<Self, Refusal> {
        let (mut headers, mut values) = (Vec::new(), Vec::new());
        for (wanted @ (_, injection), secret) in permit.injections().iter().zip(secrets) {
            let Some(secret) = secret else { continue };
            let refuse = |why: String| {
                unfulfilled(
                    (&grant.team, &grant.owner),
                    permit,
                    wanted,
                    &format!("cannot be used: {why}"),
                )
            };
            let value =
                key.open(&grant.team.id, secret).map_err(|error| refuse(error.to_string()))?;
            let name = HeaderName::try_from(injection.header.as_str())
                .map_err(|error| refuse(error.to_string()))?;
            let filled = HeaderValue::from_bytes(injection.fill(&value).trim().as_bytes());
            let mut filled = filled.map_err(|error| refuse(error.to_string()))?;
            filled.set_sensitive(true);
            headers.push((name, filled));
            values.push((injection, value));
        }
        let mask = (!values.is_empty())
            .then(|| Mask::new(values.iter().map(|(injection, value)| (*injection, value))));
        Ok(Self {
            mask: mask.map(Arc::new),
            names: secrets.iter().flatten().map(|secret| secret.binding.name.clone()).collect(),
            pins: secrets.iter().flatten().map(|secret| secret.binding.ca.clone()).collect(),
            headers,
        })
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
        if self.mask.is_some() {
            // The response has to be read to be masked.
            headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            headers.remove("grpc-accept-encoding");
        }
    }

    pub(crate) fn mask(&self) -> Option<Arc<Mask>> {
        self.mask.clone()
    }
}

fn unfulfilled(
    (team, owner): (&Team, &MemberId),
    permit: &Permit,
    (profile, injection): &(Name, Injection),
    why: &str,
) -> Refusal {
    let Injection { value_from, header, id, .. } = injection;
    let (setter, name, sharing) = match value_from {
        SecretSource::UserSecret(name) => (team.name_of(owner), name, String::new()),
        SecretSource::ProfileSecret(name) => {
            ("An admin".to_owned(), name, format!(" --profile {profile}"))
        }
    };
    let (rule, host) = (RuleRef::new(profile, id), &permit.target().endpoint.host);
    let detail = format!(
        "injection {rule} fills its {header} header from {value_from}, which {why}. {setter} must run \
         `umbra secret set {name} --host {host} --header {header}{sharing}`"
    );
    Refusal::by(rule, Reason::InjectionUnfulfilled, detail)
}
