//! Profile templates, and the mirrors that they learn from the settings of package managers.

use http::Response;
use serde_json::json;

use crate::harness::origin::{Origin, status, whole};
use crate::harness::*;

fn offline_team() -> Home {
    let home = Home::new();
    home.ok("init acme --attestation emulated");
    home
}

fn allows(home: &Home, profile: &str, request: &str) -> bool {
    home.run(&format!("profile check --profile {profile} {request}")).code == Some(0)
}

#[test]
fn the_github_template_reads_and_clones_or_gives_some_repositories_whole() {
    let home = offline_team();
    home.ok("profile create read --template github");
    home.ok("profile create shop --template github --repo https://github.com/acme/shop");
    home.run("profile create other --template claude --repo acme/shop")
        .fails(1, "--template github");
    for (request, expected) in [
        ("GET https://api.github.com/repos/acme/shop", [true, true]),
        ("POST https://github.com/acme/shop.git/git-upload-pack", [true, true]),
        ("POST https://github.com/acme/shop.git/git-receive-pack", [false, true]),
        ("POST https://github.com/acme/shop.git/git-receive-pack?/git-upload-pack", [false, true]),
        ("POST https://github.com/evil/x.git/git-upload-pack", [true, false]),
        ("POST https://github.com/evil/x.git/git-receive-pack", [false, false]),
        ("POST https://api.github.com/graphql", [false, false]),
    ] {
        assert_eq!(["read", "shop"].map(|it| allows(&home, it, request)), expected, "{request}");
    }
    home.write(
        "block.toml",
        r#"blocked_destinations = [{ host = "a.test", path_endings = ["/x"] }]"#,
    );
    home.run("profile lint block.toml").fails(1, "only an allow");
}

#[test]
fn package_templates_learn_a_mirror_from_the_clients_settings_and_its_files_from_its_answers() {
    let files = Origin::start();
    let elsewhere = format!("http://{}/bucket/1", files.address);
    let target = elsewhere.clone();
    let mirror = Origin::answering(false, move |seen| {
        let own = format!("http://{}", seen.header("host").unwrap());
        let text = match seen.line.split_once(' ').unwrap().1 {
            "/py/simple/pip/" => r##"<a href="../../files/ab/pip-1.whl#sha256=0">pip-1.whl</a>"##.into(),
            "/js/ms" => json!({"versions": {"1.0.0": {"dist": {"tarball": format!("{own}/js/ms/-/ms.tgz")}}}}).to_string(),
            "/rs/index/config.json" => json!({"dl": format!("{own}/rs/api")}).to_string(),
            "/js/ms/-/ms.tgz" | "/rs/api/itoa/1.0.0/download" => {
                return Response::builder().status(302).header("location", &target).body(whole("")).unwrap();
            }
            _ => return status(404),
        };
        Response::new(whole(text))
    });
    let own = format!("http://{}", mirror.address);
    let home = offline_team();
    let cargo_home = home.file("");
    let home = (home
        .with("PIP_INDEX_URL", format!("http://me:hunter2@{}/py/simple", mirror.address)))
    .with("PIP_CONFIG_FILE", "/dev/null")
    .with("NPM_CONFIG_REGISTRY", format!("{own}/js"))
    .with("CARGO_HOME", cargo_home.display());
    let source = format!(
        "source.crates-io.replace-with = 'm'\r\nsource.m.registry = 'sparse+{own}/rs/index/'"
    );
    home.write("config.toml", format!("\u{feff}{source}"));
    for (name, setting, allowed) in [
        ("pip", r#"PIP_INDEX_URL = "OWN/py/simple/"#, &["OWN/py/files/cd/six.whl"][..]),
        ("npm", r#"NPM_CONFIG_REGISTRY = "OWN/js/"#, &["OWN/js/@a%2fb", &elsewhere]),
        ("cargo", r#"MIRROR = "sparse+OWN/rs/index/"#, &["OWN/rs/api/x", &elsewhere]),
    ] {
        let setting = setting.replace("OWN", &own);
        home.run(&format!("profile create {name} --template {name}"))
            .fails(0, "+ allow")
            .stderr
            .lacks("cannot learn");
        home.ok(&format!("profile show {name}")).has(&setting).lacks("hunter2");
        for url in allowed.iter().map(|url| url.replace("OWN", &own)) {
            assert!(allows(&home, name, &format!("GET {url}")));
            assert!(!allows(&home, name, &format!("PUT {url}")));
        }
        assert!(!allows(&home, name, &format!("GET {own}/admin")));
    }
    assert!(!allows(&home, "npm", &format!("GET http://{}/other/1", files.address)));
    drop(mirror);
    home.run("profile create down --template npm").warns("cannot learn");
    assert!(allows(&home, "down", &format!("GET {own}/js/ms")));
    let home = home.with("NPM_CONFIG_REGISTRY", format!("{own}/Zq7Xw3Lk9Zq7Xw3L/js"));
    home.run("profile create leaky --template npm")
        .fails(1, "seems to hold a token")
        .stderr
        .lacks("Zq7");
}

#[test]
fn toolchain_templates_follow_this_machines_clients_and_a_go_proxy_fetches_from_no_strangers_host()
{
    let mirror = Origin::start();
    let own = format!("http://{}", mirror.address);
    let home = offline_team().in_checkout();
    let home = home
        .with("GOPROXY", format!("{own}/go,direct"))
        .with("BUNDLE_MIRROR__ALL", format!("{own}/gems"));
    let home = home
        .with("CONDA_CHANNEL_ALIAS", format!("{own}/conda"))
        .with("HF_ENDPOINT", format!("{own}/hub"));
    let home = home.with("MAMBA_CHANNEL_ALIAS", format!("{own}/conda"));
    let folder = tempfile::tempdir().unwrap();
    let home = home.with("MAVEN_OPTS", format!("-Duser.home={}", folder.path().display()));
    home.write("shop/go.sum", "go.acme.test/tool v1.0.0 h1:a=\r\n");
    std::fs::create_dir(folder.path().join(".m2")).unwrap();
    let settings = format!(
        "<settings><mirrors><mirror><id>m</id><mirrorOf>*</mirrorOf><url>{own}/m2</url></mirror></mirrors></settings>"
    );
    std::fs::write(folder.path().join(".m2/settings.xml"), settings).unwrap();
    for (template, allowed, refused) in [
        ("go", "OWN/go/github.com/a/b/@v/list", "OWN/go/leak.test/secret/@v/list"),
        ("go", "OWN/go/go.acme.test/tool/@v/list", "OWN/go/sumdb/a.test/lookup/leak.test/secret"),
        ("maven", "OWN/m2/junit/junit/maven-metadata.xml", "OWN/admin"),
        ("rubygems", "OWN/gems/info/rake", "OWN/admin"),
        (
            "conda",
            "OWN/conda/conda-forge/noarch/repodata.json",
            "OWN/conda/stranger/noarch/repodata.json",
        ),
        ("huggingface", "OWN/hub/gpt2/resolve/main/config.json", "https://stranger.hf.space/"),
        (
            "docker",
            "https://registry-1.docker.io/v2/library/redis/manifests/7",
            "https://stranger.pkg.dev/v2/",
        ),
    ] {
        // Each of these two needs a client that not every machine has.
        let clients: &[&str] =
            if template == "maven" { &["mvn"] } else { &["conda", "mamba", "micromamba"] };
        if ["maven", "conda"].contains(&template)
            && !clients.iter().any(|it| which::which(it).is_ok())
        {
            home.run(&format!("profile create {template} --template {template}"))
                .fails(1, "install that");
            continue;
        }
        home.run(&format!("profile create {template} --template {template}"));
        let request = |method: &str, url: &str| format!("{method} {}", url.replace("OWN", &own));
        assert!(allows(&home, template, &request("GET", allowed)), "{allowed}");
        assert!(!allows(&home, template, &request("PUT", allowed)), "{allowed}");
        assert!(!allows(&home, template, &request("GET", refused)), "{refused}");
    }
}
