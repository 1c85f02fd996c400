//! A service: its kinds of credential, and the profile that injects one.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU16;

use serde::Deserialize;
use serde_json::{Map, Value};
use umbra_rules::{HeaderName, Host, Name, PLACEHOLDER, ProfileFile, Variable};

use crate::{Error, Result};

/// The table `[service]`, with the table `[profile]`.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Service {
    /// The name of its profile and of its secret. The default is the file's name.
    name: Option<Name>,
    /// What to ask the user for.
    pub prompt: Option<String>,
    /// Each value that `{NAME}` stands for, with its default. An empty one must be given.
    pub parameters: BTreeMap<String, Value>,
    /// Never empty.
    pub credentials: Vec<Credential>,
    /// How a device gets the credential by itself.
    pub renewal: Option<Renewal>,
    #[serde(skip)]
    profile: Value,
}

/// One kind of credential.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Credential {
    /// How a credential of this kind begins.
    pub prefix: String,
    /// The variable in which clients look for it. A sandbox has a placeholder there.
    pub variable: Option<Variable>,
    /// The only headers that may carry it. The default is those of the profile's injections.
    pub headers: BTreeSet<HeaderName>,
    /// The variables that a sandbox gets with it.
    pub environment: BTreeMap<Variable, String>,
}

/// A command that prints a credential, and how often to run it.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Renewal {
    /// For the device's shell.
    pub command: String,
    /// A duration, such as `45m`.
    pub every: String,
}

impl Service {
    pub(super) fn complete(
        &mut self,
        name: &Name,
        profile: Map<String, Value>,
    ) -> Result<(), String> {
        self.name.get_or_insert_with(|| name.clone());
        self.profile = profile.into();
        if self.credentials.is_empty() {
            self.credentials.push(Credential::default());
        }
        for Credential { variable, environment, .. } in &mut self.credentials {
            if let Some(variable) = variable.clone() {
                environment.entry(variable).or_insert_with(|| PLACEHOLDER.into());
            }
        }
        let has_injection = self.injections().next().is_some();
        has_injection.then_some(()).ok_or_else(|| "its [profile] has no injection".into())
    }

    /// The name of its profile and of its secret.
    pub fn name(&self) -> &Name {
        self.name.as_ref().expect("`complete` has set it")
    }

    fn injections(&self) -> impl Iterator<Item = &Value> {
        self.profile["secret_injections"].as_array().into_iter().flatten()
    }

    /// The hosts at which it has models, as far as no parameter chooses them.
    pub fn model_hosts(&self) -> impl Iterator<Item = Host> {
        let matches = self.injections().map(|it| &it["match"]);
        matches
            .filter(|it| !it["model_api"].is_null())
            .filter_map(|it| it["host"].as_str()?.parse().ok())
    }

    /// The kind of credential with the longest prefix that `value` has.
    pub fn credential_for(&self, value: &str) -> Option<&Credential> {
        let matching = self.credentials.iter().filter(|it| value.starts_with(&it.prefix));
        matching.max_by_key(|it| it.prefix.len())
    }

    /// The service with each parameter replaced by its `given` value, or by its default.
    pub fn with(&self, given: &BTreeMap<String, String>) -> Result<Self> {
        let invalid = |cause| Error::Service { name: self.name().clone(), cause };
        let mut values = self.parameters.clone();
        for (name, text) in given {
            let known = || Vec::from_iter(self.parameters.keys().map(String::as_str)).join(", ");
            let value = match values.get(name) {
                Some(Value::Bool(_)) => Value::Bool(
                    text.parse().map_err(|_| invalid(format!("{name} is true or false")))?,
                ),
                Some(_) => text.as_str().into(),
                None if values.is_empty() => return Err(invalid(format!("it takes no {name}"))),
                None => return Err(invalid(format!("it takes no {name}, only {}", known()))),
            };
            values.insert(name.clone(), value);
        }
        if let Some((name, _)) = values.iter().find(|(_, value)| *value == "") {
            let has_flag = ["host", "repo"].contains(&name.as_str());
            let flag = if has_flag { format!("--{name} ") } else { format!("--set {name}=") };
            return Err(invalid(format!("it needs its {name}; give {flag}VALUE")));
        }
        let mut service = self.clone();
        fill(&mut service.profile, &values);
        for text in service.credentials.iter_mut().flat_map(|it| it.environment.values_mut()) {
            *text = filled(text, &values);
        }
        Ok(service)
    }

    /// Makes its rules apply to `port`, in the place of 443.
    pub fn move_to(&mut self, port: NonZeroU16) {
        for (list, rule) in [("allowed_destinations", ""), ("secret_injections", "/match")] {
            let items =
                self.profile.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten();
            for rule in items.filter_map(|item| item.pointer_mut(rule)?.as_object_mut()) {
                rule.insert("ports".into(), vec![port.get()].into());
            }
        }
    }

    /// Its profile. The service must have no parameters, or be from [`Self::with`].
    pub fn rules(&self) -> Result<ProfileFile> {
        let file = ProfileFile::parse(format!("{:#}", self.profile).as_bytes());
        // The line would be one of this JSON, which the user has never seen.
        file.map_err(|why| Error::Service { name: self.name().clone(), cause: why.message })
    }
}

fn fill(value: &mut Value, parameters: &BTreeMap<String, Value>) {
    match value {
        Value::String(text) => {
            let whole = text.strip_prefix('{').and_then(|it| parameters.get(it.strip_suffix('}')?));
            *value = whole.cloned().unwrap_or_else(|| filled(text, parameters).into());
        }
        Value::Array(items) => items.iter_mut().for_each(|item| fill(item, parameters)),
        Value::Object(fields) => fields.values_mut().for_each(|field| fill(field, parameters)),
        _ => {}
    }
}

/// `{NAME}` stands for a value. In `{NAME:escaped}` its slashes are escaped as in a URL, and in `{NAME:word}`, colons.
fn filled(text: &str, parameters: &BTreeMap<String, Value>) -> String {
    parameters.iter().fold(text.to_owned(), |text, (name, value)| {
        let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let text = text.replace(&format!("{{{name}:escaped}}"), &value.replace('/', "%2F"));
        let text = text.replace(&format!("{{{name}:word}}"), &value.replace('/', ":"));
        text.replace(&format!("{{{name}}}"), &value)
    })
}
