//! Tasks and runs in a checkout's dev container, with the reference CLI and a registry on loopback.

use crate::harness::models::{anthropic, body, last_turn};
use crate::harness::origin::Origin;
use crate::harness::servers::file_server;
use crate::harness::terminal::Terminal;
use crate::harness::*;

/// A home in a checkout with these `files` committed, whose sandboxes can pull `api.example.test/base`.
fn checkout_with(registry: &Origin, files: &[(&str, &str)]) -> Home {
    let home = Home::reaching(registry, ALLOW).in_checkout();
    home.ok("cp /usr/bin/busybox dev:");
    // This image has neither bash nor a C library.
    let busybox = "mkdir -p root/{bin,etc,root,tmp,usr/bin,var}; cd root; install ../busybox bin
        for program in $(bin/busybox --list); do [ -e bin/$program ] || ln -s busybox bin/$program; done
        ln -s /bin/env usr/bin; echo ID=busybox >etc/os-release
        echo root:x:0:0::/root:/bin/sh >etc/passwd; echo root:x:0: >etc/group";
    home.sh(busybox).ok();
    home.feed("ssh -- bash -eu", include_str!("scripts/publish-image.sh")).ok();
    home.laptop("mkdir .devcontainer").ok();
    files.iter().for_each(|(name, text)| home.write(&format!("shop/.devcontainer/{name}"), text));
    home.laptop("git add .; git commit -qm container").ok();
    home
}

#[test]
fn an_agent_works_in_the_dev_container_and_a_second_task_reuses_what_the_first_built() {
    let registry = file_server();
    let settings = r#"{
        // The comment and the last comma are allowed.
        "build": {"dockerfile": "Dockerfile"}, "containerEnv": {"PLACE": "in-the-container", "PIP_BREAK_SYSTEM_PACKAGES": "own"},
        "initializeCommand": "touch ~/initialized", "postCreateCommand": "echo created >/created",
    }"#;
    let dockerfile = "FROM api.example.test/base\nRUN cat /proc/sys/kernel/random/uuid >/built && printf '#!/bin/sh\\nexec \"$@\"' >/bin/sudo && chmod +x /bin/sudo";
    let home =
        checkout_with(&registry, &[("devcontainer.json", settings), ("Dockerfile", dockerfile)]);
    let model = Origin::answering(true, anthropic);
    home.attach("model", &model.listed_as("api.anthropic.com"));
    home.write("ca.pem", &model.ca);
    home.feed("claude connect --ca ../ca.pem", TOKEN).ok();

    home.ok("claude --task first -- -p hello").has("the turn is complete");
    body(&last_turn(&model))
        .has("PLACE=in-the-container")
        .has("ANTHROPIC_API_KEY=umbra-proxy-injected");
    let built = home.ok("task start first -- sh -c 'cat /built /created; echo new >src/b'");
    built.has("created");
    assert_eq!(home.ok("task shell first -- sh -c 'echo $PIP_BREAK_SYSTEM_PACKAGES'"), "own\n");
    home.ok("task pull first");
    home.laptop("git log --stat --format=%an:%s umbra/alice/first")
        .ok()
        .has("Alice A:By-the-agent")
        .has("src/b");
    assert!(!home.file("initialized").exists());
    home.ok("task drop first");

    let layers =
        || registry.seen().iter().filter(|it| it.line.starts_with("GET /v2/base/blobs/")).count();
    let pulled = layers();
    assert_eq!(home.ok("task start second -- cat /built /created"), built);
    assert_eq!(layers(), pulled);
    let private =
        "FROM api.example.test/base\nCOPY .env /\nRUN cat /proc/sys/kernel/random/uuid >/built";
    home.write("shop/.devcontainer/Dockerfile", private);
    home.write("shop/.devcontainer/.env", "A=b");
    let with_env = |name: &str| home.ok(&format!("task start {name} --include .env -- cat /built"));
    assert_ne!(with_env("private"), with_env("again"));
    home.laptop("git checkout -q .").ok();
    home.ok("task start third --no-devcontainer -- sh -c '! test -e /built'");

    let late = "sh -c 'echo $PLACE $A >made; sleep 600'";
    let run = home
        .run(&format!("run --profile work --copy . --copy-back --env A=b --timeout 20 -- {late}"));
    run.fails(124, "--timeout ran out");
    assert_eq!(home.laptop("cat made").ok(), "in-the-container b\n");
}

#[test]
fn compose_services_start_and_their_ports_are_forwarded_and_a_refused_image_says_why() {
    let registry = file_server();
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let settings = format!(
        r#"{{"dockerComposeFile": "compose.yml", "service": "app", "workspaceFolder": "/app", "forwardPorts": ["db:{port}"]}}"#
    );
    let compose = format!(
        "name: fixed\nservices:
          app: {{image: api.example.test/base, command: sleep 600, volumes: ['..:/app']}}
          db: {{image: api.example.test/base, command: httpd -f -p {port} -h /etc}}"
    );
    let home =
        checkout_with(&registry, &[("devcontainer.json", &settings), ("compose.yml", &compose)]);
    let terminal = Terminal::open(&home, 120, 40);
    let command =
        format!("sh -c 'cat src/a; wget -qO- db:{port}/group; read line; echo got-$line'");
    terminal.enter(&format!("umbra task start web --cvm dev -- {command}"));
    terminal.shows("Go on?").enter("n").shows("root:x:0:").shows("one");
    home.laptop(&format!("curl -fsS http://127.0.0.1:{port}/group")).ok().has("root:x:0:");
    terminal.enter("typed").shows("got-typed").shows("is done");
    home.run("task start other --cvm dev -- touch own").warns("is taken in this sandbox");
    home.sh("test -e tasks/other/own && ! test -e tasks/web/own").ok();
    home.ok("task drop other --yes");
    home.ok("task drop web");
    assert_eq!(home.sh("docker ps --all --quiet").ok(), "");

    // A set-up command that has failed is run again at the next start.
    let flaky = r#"{"image": "api.example.test/base", "postCreateCommand": "test -e tried && touch done; touch tried; test -e done"}"#;
    home.write("shop/.devcontainer/devcontainer.json", flaky);
    home.run("task start flaky --cvm dev -- true").fails(255, "did not start");
    home.ok("task start flaky -- test -e done");
    home.ok("task drop flaky --yes");

    home.write("shop/.devcontainer/devcontainer.json", r#"{"image": "other.example.test/base"}"#);
    home.run("task start refused --cvm dev -- true")
        .fails(255, "other.example.test")
        .stderr
        .has("--no-devcontainer");
    assert_eq!(home.json("task list"), serde_json::json!([]));
}
