//! Asking this machine's package managers where they download from, so that a sandbox's do the same.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context as _, Result, ensure};
use serde_json::Value;
use umbra_client::Config;
use umbra_images::{SandboxImage, host_sources};
use umbra_ledger::act::SandboxRecipe;
use umbra_rules::{Item, ProfileFile, decode_text};

use super::archive::Archive;

/// A crate that every mirror has, and its folder in an index.
const CRATE: [&str; 3] = ["itoa", "1.0.0", "it/oa"];

/// What a program prints. It runs in the root folder, where no project's settings apply.
pub(super) fn ask(command: &mut Command) -> Result<String> {
    let name = command.get_program().to_string_lossy().into_owned();
    let output = command.current_dir("/").env("COLUMNS", "1000").stdin(Stdio::null()).output();
    let output =
        output.with_context(|| format!("it goes by this machine's {name}, so install that"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{name} failed: {}", said.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub(super) fn set(file: &mut ProfileFile, name: &str, value: impl ToString) -> Result<()> {
    Ok(file.add(Item::Variable(name.parse()?, value.to_string()))?)
}

pub(super) fn apt(file: &mut ProfileFile, config: &Config) -> Result<()> {
    let mut archives = Vec::from_iter(host_sources(None).into_iter().map(|source| source.url));
    // On another distribution, only the image knows where Debian's archive is.
    if archives.is_empty() {
        let image = SandboxImage::for_host(&config.cache, &SandboxRecipe::default())?;
        umbra_client::image::build_sandbox(config, &image)?;
        archives = image.archives();
    }
    archives.iter().try_for_each(|url| Archive::at(url.as_str(), file).map(drop))
}

pub(super) async fn pip(file: &mut ProfileFile) -> Result<()> {
    let pip =
        |arguments: [&str; 2]| ask(Command::new("python3").args(["-m", "pip"]).args(arguments));
    // Only its help has the index when nothing has set one.
    let help = pip(["install", "--help"])?;
    let settings = pip(["config", "list"])?;
    let index =
        || help.split_once("--index-url <url>")?.1.split_once("(default ")?.1.split(')').next();
    let extra = settings.lines().filter_map(|line| line.split_once(".extra-index-url="));
    let extra = extra
        .flat_map(|(_, urls)| urls.trim_matches('\'').split("\\n"))
        .flat_map(str::split_whitespace);
    let last_link =
        |page: &str| Some(page.rsplit_once("href=\"")?.1.split('"').next()?.replace("&amp;", "&"));
    let mut urls = Vec::new();
    for url in [index().context("pip does not say which index it uses")?].into_iter().chain(extra) {
        let mut archive = Archive::at(url, file)?;
        archive.explore("pip/", last_link).await;
        urls.push(archive.url);
    }
    let plain = urls.iter().filter(|url| url.scheme() == "http").map(|url| url.authority());
    for (name, words) in [
        ("PIP_INDEX_URL", vec![urls[0].as_str()]),
        ("UV_DEFAULT_INDEX", vec![urls[0].as_str()]),
        ("PIP_EXTRA_INDEX_URL", urls[1..].iter().map(url::Url::as_str).collect()),
        ("PIP_TRUSTED_HOST", plain.collect()),
    ] {
        if !words.is_empty() {
            set(file, name, words.join(" "))?;
        }
    }
    Ok(())
}

pub(super) async fn npm(file: &mut ProfileFile) -> Result<()> {
    let settings = ask(Command::new("npm").args(["config", "list", "--json"]))?;
    let settings: serde_json::Map<String, Value> = serde_json::from_str(&settings)?;
    let of_scopes =
        settings.iter().filter(|(key, _)| key.starts_with('@') && key.ends_with(":registry"));
    for url in of_scopes.filter_map(|(_, url)| url.as_str()) {
        Archive::at(url, file)?;
    }
    let registry = settings.get("registry").and_then(Value::as_str);
    let mut archive =
        Archive::at(registry.context("npm does not say which registry it uses")?, file)?;
    let tarball = |page: &str| {
        let page: Value = serde_json::from_str(page).ok()?;
        Some(
            page["versions"].as_object()?.values().next_back()?["dist"]["tarball"].as_str()?.into(),
        )
    };
    archive.explore("ms", tarball).await;
    let url = archive.url;
    // An audit would send the project's list of packages, in a POST that no rule allows.
    set(file, "NPM_CONFIG_REGISTRY", url).and(set(file, "NPM_CONFIG_AUDIT", false))
}

pub(super) async fn cargo(file: &mut ProfileFile) -> Result<()> {
    let settings = cargo_settings()?;
    let mut name = "crates-io";
    // A row of replacements that is no circle has each source once at most.
    for _ in settings["source"].as_object().into_iter().flatten() {
        name = settings["source"][name]["replace-with"].as_str().unwrap_or(name);
    }
    let mirror = settings["source"][name]["registry"]
        .as_str()
        .or(settings["registries"][name]["index"].as_str());
    match mirror {
        Some(index) => cargo_registry(file, index, Some("UMBRA_CARGO_MIRROR")).await?,
        None => cargo_registry(file, &cargo_default()?, None).await?,
    }
    for (name, registry) in settings["registries"].as_object().into_iter().flatten() {
        if let Some(index) = registry["index"].as_str() {
            let variable =
                format!("CARGO_REGISTRIES_{}_INDEX", name.to_uppercase().replace('-', "_"));
            cargo_registry(file, index, Some(&variable)).await?;
        }
    }
    Ok(())
}

fn cargo_settings() -> Result<Value> {
    let home = std::env::var_os("CARGO_HOME").map(PathBuf::from);
    let home = home.or_else(|| Some(std::env::home_dir()?.join(".cargo"))).unwrap_or_default();
    let path =
        ["config", "config.toml"].map(|name| home.join(name)).into_iter().find(|it| it.exists());
    let read =
        |path: &Path| Ok::<_, anyhow::Error>(toml::from_str(&decode_text(&std::fs::read(path)?)?)?);
    path.map_or(Ok(Value::Null), |path| read(&path).with_context(|| path.display().to_string()))
}

/// cargo names its own index nowhere but in the folder in which it caches it.
fn cargo_default() -> Result<String> {
    let home = tempfile::tempdir()?;
    let asked = ask(Command::new("cargo").args(["info", CRATE[0]]).env("CARGO_HOME", home.path()));
    let folders =
        std::fs::read_dir(home.path().join("registry/index")).into_iter().flatten().flatten();
    let mut hosts =
        folders.filter_map(|it| Some(it.file_name().to_str()?.rsplit_once('-')?.0.to_owned()));
    match hosts.next() {
        Some(host) => Ok(format!("sparse+https://{host}/")),
        None => asked.and(Err(anyhow::anyhow!("cargo does not show which index it uses"))),
    }
}

async fn cargo_registry(file: &mut ProfileFile, index: &str, variable: Option<&str>) -> Result<()> {
    let Some(url) = index.trim().strip_prefix("sparse+") else {
        crate::output::warn(
            "a registry whose index is in git is left out; only sparse ones are learnt",
        );
        return Ok(());
    };
    let download = |config: &str| {
        let [name, version, prefix] = CRATE;
        let config = serde_json::from_str::<Value>(config).ok()?;
        let url = config["dl"].as_str()?;
        let url = if url.contains('{') {
            url.into()
        } else {
            format!("{url}/{{crate}}/{{version}}/download")
        };
        let marks = [
            ("{crate}", name),
            ("{version}", version),
            ("{prefix}", prefix),
            ("{lowerprefix}", prefix),
        ];
        Some(marks.into_iter().fold(url, |url, (mark, text)| url.replace(mark, text)))
    };
    let mut archive = Archive::at(url, file)?;
    archive.explore("config.json", download).await;
    let index = format!("sparse+{}", archive.url);
    variable.map_or(Ok(()), |variable| set(file, variable, index))
}
