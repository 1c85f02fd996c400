//! Entries filed by host and path, so that a decision costs the same with few rules or many.
//!
//! Many rules do not fit in the processor's cache, and then each pointer costs more than a
//! comparison. So short lists and names are held inline, here and in what a decision reads.

use std::collections::{BTreeSet, HashMap};

use smallvec::SmallVec;

use crate::{Host, HostPattern, Rule, Target};

/// Entries that are found by the hosts that their patterns match.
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
    /// The places of the entries, by how a decoded path must start for them to match.
    by_start: HashMap<SmallVec<[u8; 24]>, SmallVec<[usize; 2]>>,
    lengths: BTreeSet<usize>,
}

impl<T> Default for HostIndex<T> {
    fn default() -> Self {
        Self { exact: HashMap::new(), below: HashMap::new(), any: Group::default() }
    }
}

impl<T> Default for Group<T> {
    fn default() -> Self {
        Self { entries: SmallVec::new(), by_start: HashMap::new(), lengths: BTreeSet::new() }
    }
}

impl<T> HostIndex<T> {
    /// Files an entry that is about every path.
    pub fn insert(&mut self, pattern: &HostPattern, entry: T) {
        self.group(pattern).push(Vec::new(), entry);
    }

    /// Files an entry that counts only where `rule` matches.
    pub(crate) fn insert_for(&mut self, rule: &Rule, entry: T) {
        let starts = rule.path_patterns().map(|pattern| pattern.least_start());
        self.group(&rule.host).push(starts.collect(), entry);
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

    /// The same in the same order, less some that cannot match the path in any reading.
    pub(crate) fn near(&self, target: &Target) -> impl Iterator<Item = &T> {
        self.matching(&target.endpoint.host).flat_map(move |group| {
            let places = group.places(target);
            let all = places.is_none().then_some(&group.entries).into_iter().flatten();
            all.chain(places.into_iter().flatten().map(|place| &group.entries[place]))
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
        self.exact
            .values()
            .chain(self.below.values())
            .chain([&self.any])
            .map(|group| group.entries.as_slice())
    }
}

impl<T> Group<T> {
    /// So few are quicker to try than to look up.
    const FEW: usize = 8;

    fn push(&mut self, starts: Vec<Vec<u8>>, entry: T) {
        for start in if starts.is_empty() { vec![Vec::new()] } else { starts } {
            self.lengths.insert(start.len());
            self.by_start.entry(start.into()).or_default().push(self.entries.len());
        }
        self.entries.push(entry);
    }

    /// `None` is all of them.
    fn places(&self, target: &Target) -> Option<BTreeSet<usize>> {
        let (_, path) = target.request.as_ref().filter(|_| self.entries.len() > Self::FEW)?;
        let starts = path
            .decodings()
            .flat_map(|path| self.lengths.iter().map_while(|length| path.get(..*length)));
        Some(starts.filter_map(|start| self.by_start.get(start)).flatten().copied().collect())
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::path::Reading;

    #[test]
    fn looking_up_by_path_finds_just_the_rules_that_trying_each_does() {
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
                let found: Vec<usize> = index.near(&target).filter_map(matching).collect();
                assert_eq!(
                    found,
                    index.get(&target.endpoint.host).filter_map(matching).collect::<Vec<_>>(),
                    "{url}"
                );
                skipped += 300 - index.near(&target).count();
            }
        }
        assert!(skipped > 0);
    }
}
