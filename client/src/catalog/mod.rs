//! The agents and services that Umbra knows. Each is one file: built in from `catalog/`, or the user's own
//! in the folder of that name in their home. `docs/specs/agents.md` has the format.
//!
//! A checkout is never searched. A file says where a key goes, and an agent can write to a checkout.

mod agent;
mod service;

use std::collections::BTreeSet;
use std::fs;
use std::io::Read;
use std::path::PathBuf;

pub use agent::Agent;
pub(crate) use agent::SettingsFolder;
use include_dir::{Dir, include_dir};
use serde::Deserialize;
use serde_json::{Map, Value};
pub use service::{Credential, Renewal, Service};
use umbra_rules::{Name, decode_text};

use crate::{Config, Error, Result};

static BUILT_IN: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/catalog");
const MAX_FILE: u64 = 64 << 10;

/// One file of the catalog. It describes an agent, a service, or an agent with a service of its own.
#[derive(Debug, Clone)]
pub struct Entry {
    /// The file's name, without `.toml`.
    pub name: Name,
    /// What it is, in a few words.
    pub description: String,
    /// How the agent is installed and started.
    pub agent: Option<Agent>,
    /// What the service's credential is, and where it goes.
    pub service: Option<Service>,
    /// The file, if it is the user's own.
    pub path: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    description: String,
    agent: Option<Agent>,
    service: Option<Service>,
    #[serde(default)]
    profile: Map<String, Value>,
}

fn own_folder(config: &Config) -> PathBuf {
    config.home.path().join("catalog")
}

/// The name of every entry.
pub fn names(config: &Config) -> BTreeSet<Name> {
    let own = fs::read_dir(own_folder(config)).into_iter().flatten().flatten().map(|it| it.path());
    let paths = BUILT_IN.files().map(|file| file.path().to_owned()).chain(own);
    paths
        .filter_map(|path| path.file_name()?.to_str()?.strip_suffix(".toml")?.parse().ok())
        .collect()
}

impl Entry {
    /// The entry called `name`, if there is one. The user's own file takes the place of a built-in one.
    pub fn load(config: &Config, name: &Name) -> Result<Option<Self>> {
        let path = own_folder(config).join(format!("{name}.toml"));
        if !path.exists() {
            return Ok(Self::built_in(name.as_str()));
        }
        let read = || {
            let mut bytes = Vec::new();
            let file = fs::File::open(&path).map_err(|why| why.to_string())?;
            file.take(MAX_FILE + 1).read_to_end(&mut bytes).map_err(|why| why.to_string())?;
            if bytes.len() as u64 > MAX_FILE {
                return Err("it is larger than 64 KiB".into());
            }
            Self::parse(name, &decode_text(&bytes).map_err(|why| why.to_string())?)
        };
        match read() {
            Ok(entry) => Ok(Some(Self { path: Some(path), ..entry })),
            Err(cause) => Err(Error::Defaults { path, cause }),
        }
    }

    /// The built-in entry called `name`.
    pub fn built_in(name: &str) -> Option<Self> {
        let text = BUILT_IN.get_file(format!("{name}.toml"))?.contents_utf8()?;
        Some(Self::parse(&name.parse().ok()?, text).expect("a test reads every built-in file"))
    }

    fn parse(name: &Name, text: &str) -> Result<Self, String> {
        let File { description, mut agent, mut service, profile } =
            toml::from_str(text).map_err(|why| {
                let before =
                    text.get(..why.span().map_or(0, |span| span.start)).unwrap_or_default();
                format!("line {}: {}", before.matches('\n').count() + 1, why.message())
            })?;
        if let Some(service) = &mut service {
            service.complete(name, profile)?;
        } else if agent.is_none() || !profile.is_empty() {
            return Err("it needs a table [service], or only a table [agent]".into());
        }
        if let Some(agent) = &mut agent {
            agent.complete(name, service.as_ref())?;
        }
        Ok(Self { name: name.clone(), description, agent, service, path: None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_file_gives_a_profile_and_names_providers_that_its_agent_can_use() {
        for file in BUILT_IN.files() {
            let name = file.path().file_stem().unwrap().to_str().unwrap();
            let Entry { agent, service, .. } = Entry::built_in(name).unwrap();
            if let Some(service) = service {
                let unset = service.parameters.iter().filter(|(_, default)| *default == "");
                let given = unset.map(|(name, _)| (name.clone(), "example.test".into())).collect();
                assert!(!service.with(&given).unwrap().rules().unwrap().items.is_empty(), "{name}");
            }
            for (agent, provider) in
                agent.iter().flat_map(|it| it.providers.iter().map(move |name| (it, name)))
            {
                let service = Entry::built_in(provider.as_str()).unwrap().service.unwrap();
                assert!(
                    service.credentials.iter().any(|it| agent.can_use(it.environment.keys())),
                    "{name}"
                );
            }
        }
    }

    #[test]
    fn a_file_that_is_incomplete_or_has_an_unknown_field_is_refused_by_its_cause() {
        let error = |text: &str| Entry::parse(&"a".parse().unwrap(), text).unwrap_err();
        assert!(error("description = 'a'").contains("needs a table"));
        assert!(error("[agent]\nstart = 'a'\nstrat = 1").contains("line 3"));
        assert!(error("[service]\n[profile]").contains("no injection"));
        assert!(
            error("[agent]\nstart = 'a'\n[[agent.settings]]\nfolder = '../a'")
                .contains("inside the home")
        );
    }
}
