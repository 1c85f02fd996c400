//! Hosts, paths, URLs, and the other short values in profiles and on the command line.

use umbra_mesh::Address;
use umbra_rules::{
    Certificates, Endpoint, HeaderName, Host, HostPattern, Id, Item, Layer, Method, Name,
    PathPattern, Pin, Policy, Rule, Target, Variable,
};

use crate::input::{canonical, fields, join};
use crate::samples::parsed;

/// The input is a URL, a host pattern and a path pattern. Each value has one canonical form, and an
/// independent parser reads an accepted request the same way.
pub fn check(input: &[u8]) -> bool {
    let [url, hosts, path] = fields(input).map(String::from_utf8_lossy);
    words(&hosts);
    let hosts = canonical::<HostPattern>(&hosts);
    let path = canonical::<PathPattern>(&path);
    let Ok((Ok(target), _)) = Target::from_url(parsed("GET"), &url) else { return false };
    let Target { endpoint, request } = &target;
    assert_eq!(canonical(&endpoint.host.to_string()).as_ref(), Some(&endpoint.host));
    assert_eq!(
        Endpoint::from_authority(endpoint.scheme, &endpoint.authority()).as_ref(),
        Ok(endpoint)
    );
    if let Some((_, path)) =
        request.as_ref().filter(|(_, it)| it.as_str().parse::<PathPattern>().is_ok())
    {
        // The slash keeps the parser from trimming spaces off the end.
        let read = url::Url::parse(&format!("{endpoint}{}/", path.as_str())).unwrap();
        assert_eq!(read.host_str(), Some(&*endpoint.host.to_string()));
        assert_eq!(read.port_or_known_default(), Some(endpoint.port));
        assert_eq!(read.path().matches('/').count(), path.as_str().matches('/').count() + 1);
    }
    if let Some((hosts, path)) = hosts.zip(path) {
        let exact = HostPattern::Exact(endpoint.host.clone());
        assert_eq!(hosts.overlaps(&exact), hosts.matches(&endpoint.host));
        let mut by_segment = Rule::for_host(hosts.clone());
        let mut by_prefix = Rule::for_host(hosts);
        by_segment.paths.insert(path.clone());
        by_prefix.path_prefixes.insert(path);
        blocks_what_it_would_allow(by_segment, &target);
        blocks_what_it_would_allow(by_prefix, &target);
    }
    true
}

fn words(text: &str) {
    canonical::<Host>(text);
    canonical::<Pin>(text);
    canonical::<Name>(text);
    canonical::<Id>(text);
    canonical::<Method>(text);
    canonical::<HeaderName>(text);
    canonical::<Variable>(text);
    canonical::<Certificates>(text);
    if let Ok(address) = text.parse::<Address>() {
        assert_eq!(
            parsed::<Address>(&address.with_port(1).to_string()).with_port(1),
            address.with_port(1)
        );
    }
}

fn blocks_what_it_would_allow(rule: Rule, target: &Target) {
    let refusal = |item: Item| {
        let items = [(item.key(), item)].into();
        Policy::compose(&[Layer::new(parsed("work"), &items)]).decide(target).err()
    };
    if refusal(Item::Allow(rule.clone().into_allow().unwrap())).is_none() {
        assert!(refusal(Item::Block(rule.into_block().unwrap())).unwrap().rule.is_some());
    }
}

/// Several spellings of each.
pub fn seeds() -> Vec<Vec<u8>> {
    let seeds = [
        ["https://API.a.test.:443/a;v=1/%61%2fb?q#f", "*.a.test", "/a"],
        ["https://bücher。test/é", "xn--bcher-kva.test", "/é"],
        ["http://0x7f.1:8080/.git", "127.0.0.1", "/."],
        ["tcp://[::ffff:10.0.0.1]:22", "[::1]:22", "/"],
        ["https://a.test", "/dns/a.test/tcp/1", ""],
    ];
    seeds.iter().map(|seed| join(&seed.map(str::as_bytes))).collect()
}
