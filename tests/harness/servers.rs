//! Origins that serve files and git repositories, for tests with real clients.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Mutex;

use http::Response;

use super::origin::{Body, Origin, Seen, status, whole};
use super::read_until;

/// An origin that serves whatever was `PUT` at a path, with the same content type.
pub(crate) fn file_server() -> Origin {
    let files = Mutex::new(HashMap::<String, Seen>::new());
    Origin::answering(true, move |seen| {
        let (method, resource) = seen.line.split_once(' ').unwrap();
        let path = resource.split('?').next().unwrap();
        let mut files = files.lock().unwrap();
        if method == "PUT" {
            files.insert(path.to_owned(), seen.clone());
        }
        let Some(file) = files.get(path) else { return status(404) };
        let kind = file.header("content-type").unwrap_or("application/octet-stream");
        let body = if method == "PUT" { Vec::new() } else { file.body.clone() };
        let head =
            Response::builder().header("content-type", kind).header("content-length", body.len());
        // Over HTTP/2, hyper would send a body even in answer to HEAD.
        head.body(whole(if method == "HEAD" { Vec::new() } else { body })).unwrap()
    })
}

/// A git server with an empty repository at each of `paths`. It requires Basic authentication with
/// `credential`, which has the form `user:password`.
pub(crate) fn git_server(paths: &[&str], credential: &str) -> Origin {
    let root = tempfile::tempdir().unwrap();
    for path in paths {
        let init = Command::new("git")
            .args(["init", "-q", "--bare", "-b", "main", "--object-format"])
            .arg(if path.contains("sha256") { "sha256" } else { "sha1" })
            .arg(root.path().join(path))
            .status();
        assert!(init.unwrap().success());
        let mut config = Command::new("git");
        config.arg("-C").arg(root.path().join(path));
        assert!(
            config
                .args(["config", "receive.advertisePushOptions", "true"])
                .status()
                .unwrap()
                .success()
        );
    }
    let expected = format!("Basic {}", data_encoding::BASE64.encode(credential.as_bytes()));
    Origin::answering(false, move |seen| match seen.header("authorization") {
        _ if seen.line.starts_with("GET /repos/") => {
            Response::new(whole(r#"{"name": "from-the-api"}"#))
        }
        Some(given) if given == expected => git_backend(root.path(), seen),
        _ => status(401),
    })
}

pub(crate) fn git_backend(root: &Path, seen: &Seen) -> Response<Body> {
    let (method, resource) = seen.line.split_once(' ').unwrap();
    let (path, query) = resource.split_once('?').unwrap_or((resource, ""));
    let mut command = Command::new("git");
    command
        .args(
            "-c receive.advertisePushOptions=true -c receive.certNonceSeed=a http-backend"
                .split(' '),
        )
        .env("GIT_PROJECT_ROOT", root)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    command.envs([
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "git"),
        ("REQUEST_METHOD", method),
        ("PATH_INFO", path),
        ("QUERY_STRING", query),
    ]);
    for (variable, header) in [
        ("CONTENT_TYPE", "content-type"),
        ("HTTP_CONTENT_ENCODING", "content-encoding"),
        ("GIT_PROTOCOL", "git-protocol"),
    ] {
        command.envs(seen.header(header).map(|value| (variable, value)));
    }
    let mut backend = command.spawn().unwrap();
    backend.stdin.take().unwrap().write_all(&seen.body).unwrap();
    let mut output = std::io::Cursor::new(backend.wait_with_output().unwrap().stdout);
    let head = read_until(&mut output, "\r\n\r\n");
    let headers = head.lines().filter_map(|line| line.split_once(": "));
    let response =
        headers.fold(Response::builder(), |response, (name, value)| response.header(name, value));
    response.body(whole(output.into_inner().split_off(head.len()))).unwrap()
}
