//! An index by host and path, so that the cost of a decision does not grow with the rule count.
//!
//! A large policy does not fit in the CPU's cache, and following a pointer then costs more than a
//! comparison. So short lists and names are stored inline, here and in the types that a decision
//! reads.

use std::collections::{BTreeSet, HashMap};

use smallvec::SmallVec;

use crate::{Host, HostPattern, Rule, Target};

/// A map from host patterns to entries, looked up by host.
#[derive(Debug)]
pub struct HostIndex<T> {
    exact: HashMap<Host, Group<T>>,
    below: HashMap<String, Group<T>>,
    any: Group<T>,
}

/// The entries that share a host pattern.
#[derive(Debug)]
struct Group<T> {
    entries: SmallVec<[T; 1]>,
    /// Indexes into `entries`, by the prefix that a decoded path needs for them to match.
    by_prefix: HashMap<SmallVec<[u8; 24]>, SmallVec<[usize; 2]>>,
    prefix_lengths: BTreeSet<usize>,
}

impl<T> Default for HostIndex<T> {
    fn default() -> Self {
        Self { exact: HashMap::new(), below: HashMap::new(), any: Group::default() }
    }
}

impl<T> Default for Group<T> {
    fn default() -> Self {
        Self {
            entries: SmallVec::new(),
            by_prefix: HashMap::new(),
            prefix_lengths: BTreeSet::new(),
        }
    }
}

impl<T> HostIndex<T> {
    /// Adds an entry that applies to every path.
    pub fn insert(&mut self, pattern: &HostPattern, entry: T) {
        self.group(pattern).push(Vec::new(), entry);
    }

    /// Adds an entry that applies only where `rule` matches.
    pub(crate) fn insert_for(&mut self, rule: &Rule, entry: T) {
        let prefixes = rule.path_patterns().map(|pattern| pattern.required_prefix());
        self.group(&rule.host).push(prefixes.collect(), entry);
    }

    fn group(&mut self, pattern: &HostPattern) -> &mut Group<T> {
        match pattern {
            HostPattern::Exact(host) => self.exact.entry(host.clone()).or_default(),
            HostPattern::Below(host) => self.below.entry(host.to_string()).or_default(),
            HostPattern::Any => &mut self.any,
        }
    }

    /// The entries whose pattern matches `host`, the most specific first.
    pub fn get(&self, host: &Host) -> impl Iterator<Item = &T> {
        self.matching(host).flat_map(|group| &group.entries)
    }

    /// Like [`Self::get`], but may skip entries that cannot match any reading of the path.
    pub(crate) fn candidates(&self, target: &Target) -> impl Iterator<Item = &T> {
        self.matching(&target.endpoint.host).flat_map(move |group| {
            let indexes = group.indexes(target);
            let all = indexes.is_none().then_some(&group.entries).into_iter().flatten();
            all.chain(indexes.into_iter().flatten().map(|index| &group.entries[index]))
        })
    }

    /// The entries whose pattern matches every host that `pattern` does.
    pub(crate) fn covering(&self, pattern: &HostPattern) -> impl Iterator<Item = &T> {
        let (own, host) = match pattern {
            HostPattern::Exact(host) => (self.exact.get(host), Some(host)),
            HostPattern::Below(host) => (self.below.get(&host.to_string()), Some(host)),
            HostPattern::Any => (None, None),
        };
        let below = host.into_iter().flat_map(Host::parents).filter_map(|it| self.below.get(it));
        own.into_iter().chain(below).chain([&self.any]).flat_map(|group| &group.entries)
    }

    fn matching(&self, host: &Host) -> impl Iterator<Item = &Group<T>> {
        let below = host.parents().filter_map(|parent| self.below.get(parent));
        self.exact.get(host).into_iter().chain(below).chain([&self.any])
    }

    /// Every group of entries that share a pattern.
    pub(crate) fn groups(&self) -> impl Iterator<Item = &[T]> {
        let groups = self.exact.values().chain(self.below.values()).chain([&self.any]);
        groups.map(|group| group.entries.as_slice())
    }
}

impl<T> Group<T> {
    /// Up to this many entries are faster to try one by one than to look up.
    const LINEAR_SEARCH_LIMIT: usize = 8;

    fn push(&mut self, prefixes: Vec<Vec<u8>>, entry: T) {
        for prefix in if prefixes.is_empty() { vec![Vec::new()] } else { prefixes } {
            self.prefix_lengths.insert(prefix.len());
            self.by_prefix.entry(prefix.into()).or_default().push(self.entries.len());
        }
        self.entries.push(entry);
    }

    /// The indexes of the entries that might match, or `None` to try them all.
    fn indexes(&self, target: &Target) -> Option<BTreeSet<usize>> {
        let (_, path) =
            target.request.as_ref().filter(|_| self.entries.len() > Self::LINEAR_SEARCH_LIMIT)?;
        let prefixes = path
            .readings()?
            .flat_map(|path| self.prefix_lengths.iter().map_while(|length| path.get(..*length)));
        Some(prefixes.filter_map(|prefix| self.by_prefix.get(prefix)).flatten().copied().collect())
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::path::Reading;

    #[test]
    fn the_index_finds_the_same_rules_as_a_linear_search() {
        let mut rng = StdRng::seed_from_u64(1);
        let mut path = || {
            let parts = ["/a", "/b", "a", "%61", ";x", "%2F", "%3B", "/"];
            (0..rng.random_range(0..4))
                .map(|_| parts[rng.random_range(0..parts.len())])
                .collect::<String>()
        };
        let mut index = HostIndex::default();
        let mut skipped = 0;
        for n in 0..300 {
            let mut rule = Rule::for_host("a.test".parse().unwrap());
            if n % 2 == 0 { &mut rule.paths } else { &mut rule.path_prefixes }
                .extend([path().parse(), path().parse()].into_iter().flatten());
            index.insert_for(&rule, (n, rule.clone()));
        }
        for _ in 0..1000 {
            let url = format!("https://a.test/{}", path().trim_start_matches('/'));
            let Ok(target) = Target::from_url("GET".parse().unwrap(), &url).unwrap().0 else {
                continue;
            };
            for reading in [Reading::Literal, Reading::Any] {
                let matching =
                    |(n, rule): &(usize, Rule)| rule.matches(&target, reading).then_some(*n);
                let found: Vec<usize> = index.candidates(&target).filter_map(matching).collect();
                let expected = index.get(&target.endpoint.host).filter_map(matching);
                assert_eq!(found, Vec::from_iter(expected), "{url}");
                skipped += 300 - index.candidates(&target).count();
            }
        }
        assert!(skipped > 0);
    }
}
