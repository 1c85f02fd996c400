//! Entries filed by host pattern, so that a decision costs the same with few rules or many.

use std::collections::HashMap;

use crate::{Host, HostPattern};

#[derive(Debug)]
pub(crate) struct HostIndex<T> {
    exact: HashMap<Host, Vec<T>>,
    below: HashMap<String, Vec<T>>,
    any: Vec<T>,
}

impl<T> Default for HostIndex<T> {
    fn default() -> Self {
        Self { exact: HashMap::new(), below: HashMap::new(), any: Vec::new() }
    }
}

impl<T> HostIndex<T> {
    pub(crate) fn insert(&mut self, pattern: &HostPattern, entry: T) {
        match pattern {
            HostPattern::Exact(host) => self.exact.entry(host.clone()).or_default().push(entry),
            HostPattern::Below(host) => self.below.entry(host.to_string()).or_default().push(entry),
            HostPattern::Any => self.any.push(entry),
        }
    }

    /// The entries whose pattern matches `host`, the most specific first.
    pub(crate) fn get(&self, host: &Host) -> impl Iterator<Item = &T> {
        let below = host.parents().filter_map(|parent| self.below.get(parent));
        self.exact.get(host).into_iter().chain(below).flatten().chain(&self.any)
    }

    /// Every group of entries that share a pattern.
    pub(crate) fn groups(&self) -> impl Iterator<Item = &Vec<T>> {
        self.exact.values().chain(self.below.values()).chain([&self.any])
    }
}
