//! The settings with which a client is opened.

use std::path::PathBuf;
use std::time::Duration;

use crate::{Home, Result};

/// Where a client keeps its files, which team it works in, and how it uses the network.
#[derive(Clone)]
pub struct Config {
    /// The device's home.
    pub home: Home,
    /// The folder of built images, which several homes may share.
    pub cache: PathBuf,
    /// The `umbra` executable, which runs local nodes and is ssh's proxy command.
    pub program: PathBuf,
    /// The name or id of the team. Without one, the home's current team is used.
    pub team: Option<String>,
    /// A bot's token. With one, the client acts as that bot and not with the home's key.
    pub token: Option<String>,
    /// Whether to work from the device's replica alone, and contact no node.
    pub offline: bool,
    /// Whether submitting a change waits until the nodes enforce it.
    pub wait: bool,
    /// How long that wait may last.
    pub timeout: Duration,
}

impl Config {
    /// The defaults: the home's current team, online, and not waiting.
    pub fn new(home: Home, cache: PathBuf, program: PathBuf) -> Self {
        let timeout = Duration::from_secs(30);
        Self { home, cache, program, team: None, token: None, offline: false, wait: false, timeout }
    }

    /// This device's settings for providers.
    pub fn providers(&self) -> Result<umbra_fleet::Settings> {
        Ok(umbra_fleet::Settings::read(&self.home.providers())?)
    }

    /// What this device keeps of its copies to and from sandboxes, so that they can be undone.
    pub fn transfers(&self) -> umbra_transfer::Store {
        umbra_transfer::Store::at(self.home.transfers(), &[self.home.path(), &self.cache])
    }
}
