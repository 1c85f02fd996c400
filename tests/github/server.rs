//! A stand-in for GitHub, with the repositories `acme/shop` and `acme/other`. It serves git with
//! `git http-backend` and GraphQL from GitHub's published schema, and does whatever the token asks.

use std::io::{BufRead, BufReader, Write};
use std::process::Command;
use std::sync::{Arc, Mutex};

use data_encoding::BASE64;
use http::Response;
use serde_json::{Value, json};

use super::lfs;
use crate::harness::origin::{Body, Origin, Seen, status, whole};
use crate::harness::servers::git_backend;
use crate::harness::*;

pub(super) struct Github {
    pub(super) origin: Origin,
    state: Arc<State>,
}

struct State {
    repositories: tempfile::TempDir,
    bucket: lfs::Bucket,
    graphql: Mutex<Option<Running>>,
    workflow: Mutex<String>,
    extra_scopes: Mutex<String>,
    mutations: Mutex<Vec<String>>,
    rest_writes: Mutex<Vec<String>>,
}

/// Everything that could have changed at the server.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Changes {
    pub(super) refs: String,
    pub(super) mutations: Vec<String>,
    pub(super) rest_writes: Vec<String>,
}

const SETUP: &str = "git init -q -b main work && git -C work commit -q --allow-empty -m first
    git -C work branch carol/work
    for name in shop other; do git clone -q --bare work acme/$name.git; done";

impl Github {
    pub(super) fn start() -> Self {
        let (graphql, extra_scopes, mutations, rest_writes) = Default::default();
        let workflow = Mutex::new(
            "on: [push, pull_request]\npermissions: read-all\njobs: { test: {} }".into(),
        );
        let repositories = tempfile::tempdir().unwrap();
        let state = Arc::new(State {
            repositories,
            bucket: lfs::Bucket::default(),
            graphql,
            workflow,
            extra_scopes,
            mutations,
            rest_writes,
        });
        state.sh(SETUP);
        let shared = state.clone();
        Self { origin: Origin::answering(false, move |seen| shared.answer(seen)), state }
    }

    pub(super) fn set_workflow(&self, text: &str) {
        *self.state.workflow.lock().unwrap() = text.into();
    }

    pub(super) fn grant_workflow_scope(&self) {
        *self.state.extra_scopes.lock().unwrap() = ", workflow".into();
    }

    pub(super) fn changes(&self) -> Changes {
        Changes {
            refs: self.state.sh("for name in shop other; do git -C acme/$name.git show-ref; done"),
            mutations: self.state.mutations.lock().unwrap().clone(),
            rest_writes: self.state.rest_writes.lock().unwrap().clone(),
        }
    }
}

impl State {
    fn sh(&self, script: &str) -> String {
        let mut shell = Command::new("sh");
        for role in ["AUTHOR", "COMMITTER"] {
            shell
                .env(format!("GIT_{role}_NAME"), "Carol")
                .env(format!("GIT_{role}_EMAIL"), "c@example.test");
        }
        let output =
            shell.args(["-ec", script]).current_dir(self.repositories.path()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn answer(&self, seen: &Seen) -> Response<Body> {
        let basic =
            format!("Basic {}", BASE64.encode(format!("x-access-token:{TOKEN}").as_bytes()));
        let has_token = seen
            .header("authorization")
            .is_some_and(|it| it == basic || it == format!("Bearer {TOKEN}"));
        let (method, resource) = seen.line.split_once(' ').unwrap();
        let host = seen.header("host").unwrap();
        let api = resource.strip_prefix("/api/v3").or(resource.strip_prefix("/api"));
        match api.or((host == "api.github.com").then_some(resource)) {
            _ if host == "results-receiver.actions.githubusercontent.com" => {
                Response::new(whole("the job's log\n"))
            }
            _ if [lfs::UPLOAD_HOST, lfs::DOWNLOAD_HOST].contains(&host) => self.bucket.answer(seen),
            _ if !has_token => status(401),
            None if resource.ends_with("/info/lfs/objects/batch") => lfs::batch(seen),
            None if resource.ends_with("/info/lfs/locks/verify") => lfs::json_response(&json!({})),
            _ if host == "raw.githubusercontent.com" => Response::new(whole("a raw file\n")),
            Some("/graphql") => self.graphql(&seen.body),
            Some(resource) if method == "GET" => {
                self.read(resource, seen.header("accept").unwrap_or_default())
            }
            Some(resource) => {
                self.rest_writes.lock().unwrap().push(format!("{method} {resource}"));
                Response::new(whole("{}"))
            }
            None => git_backend(self.repositories.path(), seen),
        }
    }

    fn graphql(&self, body: &[u8]) -> Response<Body> {
        let mut running = self.graphql.lock().unwrap();
        let start =
            || Running::start(&mut tools::node("github", include_str!("../scripts/github.mjs")));
        let server = &mut running.get_or_insert_with(start).0;
        let request: Value = serde_json::from_slice(body).unwrap();
        writeln!(server.stdin.as_mut().unwrap(), "{request}").unwrap();
        let line = BufReader::new(server.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        let mut answer: Value = serde_json::from_str(&line).unwrap();
        *self.mutations.lock().unwrap() =
            serde_json::from_value(answer["mutations"].take()).unwrap();
        let response = Response::builder().header("content-type", "application/json");
        response.body(whole(answer["response"].to_string())).unwrap()
    }

    fn read(&self, resource: &str, accept: &str) -> Response<Body> {
        let path = resource.split('?').next().unwrap();
        let mut response = Response::builder().header("content-type", "application/json");
        response = response.header(
            "x-oauth-scopes",
            format!("repo, read:org{}", self.extra_scopes.lock().unwrap()),
        );
        let api = "https://api.github.com/repos/acme/shop";
        let job = json!({"id": 6, "run_id": 5, "name": "unit-tests", "status": "completed", "conclusion": "success"});
        let body = match path.strip_prefix("/repos/acme/shop").unwrap_or(path) {
            "/" | "/user/keys" | "/keys" => json!({}),
            "/meta" => json!({"installed_version": "3.18.0"}),
            "" => json!({"id": 7, "full_name": "acme/shop"}),
            "/repos/acme/other" => json!({"id": 8, "full_name": "acme/other"}),
            "/contents/.github/workflows" => json!([{"name": "ci.yml"}, {"name": "README.md"}]),
            "/contents/.github/workflows/ci.yml" => {
                json!({"name": "ci.yml", "content": BASE64.encode(self.workflow.lock().unwrap().as_bytes())})
            }
            "/issues" => {
                response = response.header(
                    "link",
                    r#"<https://api.github.com/repositories/7/issues?page=2>; rel="next""#,
                );
                json!([{"title": "on the first page"}])
            }
            "/repositories/7/issues" => json!([{"title": "on the second page"}]),
            _ if accept.contains("diff") => {
                return Response::new(whole("diff --git a/file b/file\n"));
            }
            "/actions/runs/5" => json!({
                "id": 5, "name": "CI", "workflow_id": 4, "status": "completed", "conclusion": "success",
                "head_branch": "carol/work", "jobs_url": format!("{api}/actions/runs/5/jobs"),
            }),
            "/actions/workflows/4" => json!({"id": 4, "name": "CI"}),
            "/actions/runs/5/jobs" => json!({"total_count": 1, "jobs": [job]}),
            "/actions/runs/5/artifacts" => json!({"artifacts": []}),
            "/check-runs/6/annotations" => json!([]),
            "/actions/jobs/6/logs" => {
                let location = "https://results-receiver.actions.githubusercontent.com/logs/6";
                return response.status(302).header("location", location).body(whole("")).unwrap();
            }
            _ => return status(404),
        };
        response.body(whole(body.to_string())).unwrap()
    }
}
