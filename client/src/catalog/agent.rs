//! How an agent is installed and started, and which credentials and settings it takes.

use std::ffi::OsString;
use std::path::{Component, Path};

use serde::Deserialize;
use umbra_rules::{Name, Variable};

use super::{Entry, Service, names};
use crate::{Config, Error, Result};

/// The script in a sandbox that starts an agent, whose name is its first argument.
const SCRIPT: &str = "/run/umbra/agent.sh";

/// The table `[agent]`.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Agent {
    #[serde(skip)]
    name: String,
    /// The shell command that installs it at its first start in a sandbox. The image has the others.
    pub install: Option<String>,
    /// The profile template that allows that download, such as `npm`.
    pub registry: Option<Name>,
    /// The services whose models it can use. One in the same file comes first.
    #[serde(default)]
    pub providers: Vec<Name>,
    /// The variables from which it takes a credential, besides those of a service in the same file.
    #[serde(default)]
    pub variables: Vec<Variable>,
    /// Bash that starts it with its approvals off. `inside/agent.sh` runs this.
    start: String,
    #[serde(default)]
    pub(crate) settings: Vec<SettingsFolder>,
}

/// One folder of an agent's settings in a user's home.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct SettingsFolder {
    pub(crate) folder: String,
    /// The variable that moves it.
    pub(crate) variable: Option<String>,
    /// The files and folders to send as they are, besides the Markdown files and status lines at its top.
    pub(crate) contents: Vec<String>,
    /// The file of settings, if it has one.
    pub(crate) file: Option<String>,
    /// Settings that fetch a credential, choose where requests go, or describe the user's own machine.
    pub(crate) local: Vec<String>,
}

impl Agent {
    /// The agent called `name`.
    pub fn find(config: &Config, name: &Name) -> Result<Self> {
        let known = || Self::all(config).into_iter().map(|agent| agent.name);
        let agent = Entry::load(config, name)?.and_then(|entry| entry.agent);
        agent.ok_or_else(|| Error::not_found("agent", name.as_str(), known()))
    }

    /// Every agent whose file can be read.
    pub fn all(config: &Config) -> Vec<Self> {
        names(config).iter().filter_map(|name| Entry::load(config, name).ok()??.agent).collect()
    }

    pub(super) fn complete(
        &mut self,
        name: &Name,
        service: Option<&Service>,
    ) -> Result<(), String> {
        self.name = name.to_string();
        // A file that was saved on Windows has carriage returns, which a shell takes for text.
        self.start = self.start.replace("\r\n", "\n");
        self.install = self.install.take().map(|it| it.replace("\r\n", "\n"));
        if let Some(service) = service {
            self.providers.insert(0, name.clone());
            self.variables.extend(service.credentials.iter().filter_map(|it| it.variable.clone()));
        }
        let is_inside = |path: &str| {
            let mut parts = Path::new(path).components();
            !path.is_empty() && parts.all(|part| matches!(part, Component::Normal(_)))
        };
        let mut paths = self.settings.iter().flat_map(|it| it.file.iter().chain([&it.folder]));
        match paths.find(|path| !is_inside(path)) {
            Some(path) => Err(format!("the settings at {path:?} are not inside the home")),
            None => Ok(()),
        }
    }

    /// Its name, which is also its program's.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it takes a credential from one of `variables`.
    pub fn can_use<'a>(&self, mut variables: impl Iterator<Item = &'a Variable>) -> bool {
        variables.any(|variable| self.variables.contains(variable))
    }

    /// The start of the command line that runs it in a sandbox that has its [`Self::environment`].
    pub fn command(&self) -> Vec<OsString> {
        vec![SCRIPT.into(), self.name.as_str().into()]
    }

    /// The name of the agent that `command` starts, if it is from [`Self::command`].
    pub fn in_command(command: &[OsString]) -> Option<&str> {
        let [script, agent, ..] = command else { return None };
        agent.to_str().filter(|_| script == SCRIPT)
    }

    /// The variables, each as `NAME=VALUE`, that describe it to the sandbox's script.
    pub fn environment(&self) -> Vec<OsString> {
        let registry = self.registry.as_ref().map_or("", Name::as_str);
        vec![
            format!("UMBRA_AGENT_INSTALL={}", self.install.as_deref().unwrap_or_default()).into(),
            format!("UMBRA_AGENT_REGISTRY={registry}").into(),
            format!("UMBRA_AGENT_START={}", self.start).into(),
        ]
    }
}
