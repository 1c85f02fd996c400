//! Suggests the narrowest readable rules that would allow a set of requests.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU16;

use crate::{Endpoint, HostPattern, Method, PathPattern, Rule, Target};

/// The most paths in one rule. Beyond that, paths are replaced by their parent folders.
const MAX_PATHS: usize = 8;
const MAX_DEPTH: usize = 32;

type Segments<'a> = Vec<&'a str>;

/// Rules for exactly the hosts, ports and methods of `targets`. A target is skipped if no rule can
/// express its path, as with `/x/*`.
pub fn suggest<'a>(targets: impl IntoIterator<Item = &'a Target>) -> Vec<Rule> {
    let mut endpoints =
        BTreeMap::<String, (&Endpoint, BTreeMap<&Method, BTreeSet<Segments>>)>::new();
    for Target { endpoint, request } in targets {
        let request = request.as_ref().map(|(method, path)| (method, path.plain_start(MAX_DEPTH)));
        if request.is_none_or(|(_, path)| path.parse::<PathPattern>().is_ok()) {
            let (_, methods) =
                endpoints.entry(endpoint.to_string()).or_insert((endpoint, [].into()));
            if let Some((method, path)) = request {
                let segments = path.split('/').filter(|it| !it.is_empty());
                methods.entry(method).or_default().insert(segments.collect());
            }
        }
    }
    endpoints.into_values().flat_map(|(endpoint, methods)| rules_for(endpoint, methods)).collect()
}

fn rules_for(endpoint: &Endpoint, requests: BTreeMap<&Method, BTreeSet<Segments>>) -> Vec<Rule> {
    let mut base = Rule::for_host(HostPattern::Exact(endpoint.host.clone()));
    base.scheme = Some(endpoint.scheme);
    let is_default = |port: &NonZeroU16| endpoint.scheme.default_port() == Some(port.get());
    base.ports.extend(NonZeroU16::new(endpoint.port).filter(|port| !is_default(port)));
    let mut by_paths = BTreeMap::<BTreeSet<PathPattern>, BTreeSet<Method>>::new();
    for (method, paths) in requests {
        let patterns = cover(&paths).into_iter().map(|path| format!("/{}", path.join("/")).parse());
        if let Ok(patterns) = patterns.collect() {
            by_paths.entry(patterns).or_default().insert(method.clone());
        }
    }
    let is_tunnel = endpoint.scheme == crate::Scheme::Tcp;
    let rules =
        by_paths.into_iter().map(|(paths, methods)| Rule { paths, methods, ..base.clone() });
    rules.chain(is_tunnel.then(|| base.clone())).filter_map(|it| it.into_allow().ok()).collect()
}

/// Groups the paths at the greatest depth that leaves at most [`MAX_PATHS`] groups, and returns
/// each group's common prefix.
fn cover<'a>(paths: &'a BTreeSet<Segments<'a>>) -> Vec<&'a [&'a str]> {
    let cut_at = |depth: usize| {
        let mut stems: Vec<&[&str]> = Vec::new();
        // The paths are sorted, so each comes after its ancestors.
        for path in paths {
            match stems.last_mut() {
                Some(stem) if path.starts_with(&stem[..stem.len().min(depth)]) => {
                    *stem = &stem[..stem.iter().zip(path).take_while(|(a, b)| a == b).count()];
                }
                _ => stems.push(path),
            }
        }
        stems
    };
    let mut cuts = [usize::MAX].into_iter().chain((0..MAX_DEPTH).rev()).map(cut_at);
    cuts.find(|stems| stems.len() <= MAX_PATHS).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn suggested(requests: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
        let targets = Vec::from_iter(requests.into_iter().map(|request| {
            let (method, url) = request.as_ref().split_once(' ').unwrap();
            Target::from_url(method.parse().unwrap(), url).unwrap().0.unwrap()
        }));
        suggest(&targets).iter().map(Rule::to_string).collect()
    }

    #[test]
    fn a_rule_has_only_the_host_port_methods_and_paths_that_were_asked_for() {
        let rules = suggested([
            "GET https://a.test/x/1?token=2",
            "GET https://a.test/x/1/below",
            "HEAD https://a.test/x/1/",
            "POST https://a.test/y",
            "GET http://a.test:8080/",
            "CONNECT tcp://db.test:5432",
            "GET https://b.test/x/*",
            "GET https://b.test/x/../y",
            "GET https://c.test/debs/./Packages",
        ]);
        let expected = [
            "GET http://a.test:8080 /",
            "GET,HEAD https://a.test /x/1",
            "POST https://a.test /y",
            "GET https://c.test /debs",
            "tcp://db.test:5432",
        ];
        assert_eq!(rules, expected);
    }

    #[test]
    fn more_than_eight_paths_are_merged_into_their_folder() {
        let files = |count| (0..count).map(|n| format!("GET https://a.test/v1/pool/{n}/file"));
        assert_eq!(suggested(files(8))[0].matches("/file").count(), 8);
        let other = ["GET https://a.test/v1/user/keys/1".to_owned()];
        for count in [8, 10_000] {
            let rules = suggested(files(count).chain(other.clone()));
            assert_eq!(rules, ["GET https://a.test /v1/pool /v1/user/keys/1"]);
        }
        let spread = (0..9).map(|n| format!("GET https://a.test/{n}"));
        assert_eq!(suggested(spread), ["GET https://a.test /"]);
    }
}
