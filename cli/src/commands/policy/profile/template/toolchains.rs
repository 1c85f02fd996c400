//! Where this machine's Go, Maven, RubyGems, conda and Hugging Face clients download from.

use std::collections::BTreeSet;
use std::process::Command;

use anyhow::{Context as _, Result, ensure};
use serde_json::Value;
use umbra_rules::ProfileFile;
use url::Url;

use super::archive::Archive;
use super::packages::{ask, set};
use crate::checkout;

/// A Go proxy fetches a module from whichever host its name begins with, so only these are allowed.
const GO_HOSTS: &str = "bitbucket.org cloud.google.com dario.cat filippo.io github.com gitlab.com go.etcd.io \
    go.opentelemetry.io go.uber.org go.yaml.in golang.org google.golang.org gopkg.in gorm.io gotest.tools honnef.co \
    k8s.io modernc.org mvdan.cc rsc.io sigs.k8s.io";
/// A file so large that a proxy would keep it elsewhere.
const GO_TOOLCHAIN: &str = "golang.org/toolchain/@v/v0.0.1-go1.24.0.linux-amd64.zip";
const HUB: &str = "https://huggingface.co";
const HUB_FILES: [&str; 5] = [
    "cdn-lfs.hf.co",
    "cdn-lfs-us-1.hf.co",
    "cdn-lfs-eu-1.hf.co",
    "cas-bridge.xethub.hf.co",
    "*.cdn.hf.co",
];

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

/// The URLs in what a program has printed.
fn urls(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| c.is_whitespace() || "\"'(),|".contains(c));
    words.filter(|word| word.starts_with("http://") || word.starts_with("https://"))
}

pub(super) async fn go(file: &mut ProfileFile) -> Result<()> {
    let setting = |name| ask(Command::new("go").args(["env", name]));
    let proxies =
        variable("GOPROXY").map_or_else(|| setting("GOPROXY"), Ok).context("GOPROXY is not set")?;
    let checksums = variable("GOSUMDB").or_else(|| setting("GOSUMDB").ok()).unwrap_or_default();
    let database = checksums.split(['+', ' ', '\n']).next().filter(|name| name.contains('.'));
    let sums = checkout::top().and_then(|top| std::fs::read_to_string(top.join("go.sum")).ok());
    let used =
        sums.iter().flat_map(|text| text.lines()).filter_map(|line| line.split(['/', ' ']).next());
    let hosts =
        BTreeSet::from_iter(GO_HOSTS.split_whitespace().chain(used.filter(|it| it.contains('.'))));
    let lookups = hosts.iter().map(|host| format!("lookup/{host}"));
    let of_database =
        Vec::from_iter(lookups.chain(["latest", "supported", "tile"].map(String::from)));

    let mut allowed = Vec::new();
    for proxy in urls(&proxies) {
        let proxied = database
            .iter()
            .flat_map(|name| of_database.iter().map(move |it| format!("sumdb/{name}/{it}")));
        let folders = Vec::from_iter(hosts.iter().map(|host| (*host).to_owned()).chain(proxied));
        let mut archive = Archive::below(proxy, &folders, file)?;
        archive
            .explore("golang.org/x/text/@v/list", |_| Some(format!("../../../../{GO_TOOLCHAIN}")))
            .await;
        allowed.push(archive.url.to_string());
    }
    ensure!(!allowed.is_empty(), "GOPROXY names no proxy");
    if let Some(database) = database {
        Archive::below(&format!("https://{database}"), &of_database, file)?;
    }
    set(file, "GOPROXY", allowed.join(","))?;
    Some(checksums.trim()).filter(|it| !it.is_empty()).map_or(Ok(()), |it| set(file, "GOSUMDB", it))
}

pub(super) fn maven(file: &mut ProfileFile) -> Result<()> {
    // Offline, Maven names the repository from which it would have fetched a plugin, after any mirror.
    let empty = tempfile::tempdir()?;
    let mut mvn = Command::new("mvn");
    mvn.args(["--batch-mode", "--offline", "umbra:none:1:none"]).current_dir(empty.path());
    let output = mvn.arg(format!("-Dmaven.repo.local={}", empty.path().display())).output();
    let output = output.context("it goes by this machine's mvn, so install that")?;
    let said = String::from_utf8_lossy(&output.stdout);
    let (_, repository) =
        said.split_once("Cannot access ").context("mvn does not say which repository it uses")?;
    let url = Archive::at(urls(repository).next().unwrap_or_default(), file)?.url;
    if repository.starts_with("central ") {
        return Ok(());
    }
    set(file, "UMBRA_MAVEN_MIRROR", url)?;
    set(file, "MAVEN_ARGS", "--global-settings /run/umbra/maven.xml")
}

pub(super) fn rubygems(file: &mut ProfileFile) -> Result<()> {
    if let Some(mirror) = variable("BUNDLE_MIRROR__ALL") {
        let url = Archive::at(&mirror, file)?.url;
        return set(file, "BUNDLE_MIRROR__ALL", url);
    }
    let sources =
        ask(Command::new("gem").arg("sources")).context("BUNDLE_MIRROR__ALL is not set")?;
    for source in urls(&sources) {
        let url = Archive::at(source, file)?.url;
        // The public source keeps its index on a host of its own.
        if let Some(host) = url.domain().filter(|host| host.split('.').count() == 2) {
            Archive::at(&format!("https://index.{host}"), file)?;
        }
    }
    Ok(())
}

pub(super) fn conda(file: &mut ProfileFile) -> Result<()> {
    let program = ["conda", "mamba", "micromamba"].into_iter().find(|it| which::which(it).is_ok());
    let mut command = Command::new(program.unwrap_or("conda"));
    // Without channels of its own it would name none, and so not its server either.
    command
        .args(["info", "--json"])
        .env("CONDA_CHANNELS", variable("CONDA_CHANNELS").unwrap_or("conda-forge".into()));
    let info: Value = serde_json::from_str(&ask(&mut command)?)?;
    let platforms = info["channels"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let channels =
        BTreeSet::from_iter(platforms.filter_map(|url| Url::parse(url).ok()?.join(".").ok()));
    let channels = channels.iter().filter(|url| url.scheme().starts_with("http"));
    let channels =
        channels.map(|url| Ok(Archive::at(url.as_str(), file)?.url)).collect::<Result<Vec<_>>>()?;
    let forge = channels.iter().find_map(|url| url.as_str().strip_suffix("/conda-forge/"));
    ensure!(!channels.is_empty(), "it names no channel");
    let mut variables = forge.iter().flat_map(|alias| ["CONDA", "MAMBA"].map(|it| (it, alias)));
    variables.try_for_each(|(program, alias)| set(file, &format!("{program}_CHANNEL_ALIAS"), alias))
}

pub(super) fn huggingface(file: &mut ProfileFile) -> Result<()> {
    let url = Archive::at(&variable("HF_ENDPOINT").unwrap_or(HUB.into()), file)?.url;
    let rules = HUB_FILES.map(|host| serde_json::json!({"host": host, "methods": ["GET", "HEAD"]}));
    let rules = ProfileFile::parse(
        serde_json::json!({"allowed_destinations": rules}).to_string().as_bytes(),
    )?;
    rules.items.into_values().try_for_each(|item| file.add(item))?;
    set(file, "HF_ENDPOINT", url.as_str().trim_end_matches('/'))?;
    // Xet's own protocol needs more hosts and methods. Plain downloads get the same files.
    set(file, "HF_HUB_DISABLE_XET", 1)
}
