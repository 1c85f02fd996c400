//! Reading what a request would do from its body: git's pushes, MCP's tool calls and GraphQL.
//!
//! Each parser refuses input that a server could read differently.

pub(crate) mod git;
pub(crate) mod graphql;
pub(crate) mod mcp;
pub(crate) mod strict_json;

use std::fmt;

use serde::{Deserialize, Serialize};

use self::git::RefUpdate;

/// What a request would do, beyond its method and URL.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Actions {
    /// The refs of a git push.
    pub refs: Vec<RefUpdate>,
    /// The MCP tools that it calls.
    pub tools: Vec<String>,
    /// The GraphQL mutations that it runs.
    pub mutations: Vec<String>,
}

impl Actions {
    /// Whether nothing is known beyond the method and URL.
    pub fn is_empty(&self) -> bool {
        self.refs.is_empty() && self.tools.is_empty() && self.mutations.is_empty()
    }

    /// One phrase for each action. The names in them come from the sandbox.
    pub fn phrases(&self) -> impl Iterator<Item = String> {
        (self.refs.iter().map(RefUpdate::to_string))
            .chain(self.tools.iter().map(|tool| format!("tool {tool}")))
            .chain(self.mutations.iter().map(|mutation| format!("mutation {mutation}")))
    }

    /// Every name in the actions.
    pub fn names_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let refs = self.refs.iter_mut().map(|update| &mut update.name);
        refs.chain(&mut self.tools).chain(&mut self.mutations)
    }

    /// The approximate size in the traffic log, in bytes.
    pub fn size(&self) -> usize {
        let refs = self.refs.iter().map(|it| it.name.len() + it.old.len() + it.new.len());
        refs.chain(self.tools.iter().chain(&self.mutations).map(String::len)).sum()
    }
}

impl fmt::Display for Actions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.phrases()).join(", "))
    }
}
