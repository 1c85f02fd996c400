//! What the tests share: a home, commands in it, and waiting for a condition.

mod command;
pub(crate) mod echo;
pub(crate) mod history;
pub(crate) mod models;
pub(crate) mod network;
pub(crate) mod origin;
pub(crate) mod servers;
pub(crate) mod terminal;
mod text;
pub(crate) mod tools;

use std::cell::LazyCell;
use std::ffi::OsString;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use command::*;
use origin::Origin;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;
pub(crate) use text::*;
use umbra_client::{Client, Config};
use umbra_store::Clock;

pub(crate) const HOST: &str = "api.example.test";
pub(crate) const TOKEN: &str = "real-token-5f1c9e27";
/// How long a test waits for any condition. It allows for a busy machine.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) fn now() -> umbra_ledger::Time {
    Clock::system().now()
}

/// One device, with its own `UMBRA_HOME` in a temporary folder. Dropping it stops the CVMs that it
/// started.
pub(crate) struct Home {
    folder: TempDir,
    variables: Vec<(String, String)>,
    /// The program and the first arguments by which `umbra` is run.
    umbra: Vec<OsString>,
    /// The subfolder in which commands run.
    subfolder: &'static str,
}

impl Home {
    pub(crate) fn new() -> Self {
        Self::within(&std::env::temp_dir())
    }

    pub(crate) fn within(parent: &Path) -> Self {
        // Paths with spaces, quotes, commas and percent signs must work, and long ones too.
        let prefix = format!("umbra test, 100% 'real' {}", "x".repeat(100));
        let folder = TempDir::with_prefix_in(prefix, parent).unwrap();
        let umbra = vec![env!("CARGO_BIN_EXE_umbra").into()];
        Self { folder, variables: Vec::new(), umbra, subfolder: "" }
    }

    /// A home whose commands run without root.
    pub(crate) fn of_ordinary_user(has_subordinate_ids: bool) -> Self {
        let mut home = Self::new();
        let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("ordinary-cache");
        for folder in [&cache, &home.file(""), &home.file("cache"), &home.file(".etc")] {
            std::fs::create_dir_all(folder).unwrap();
            std::os::unix::fs::chown(folder, Some(61234), Some(61234)).unwrap();
        }
        home.write("umbra", "");
        let ids = if has_subordinate_ids { "ordinary:1900000000:65536" } else { "" };
        let script =
            ["unshare", "--mount", "sh", "-c", include_str!("../scripts/ordinary-user.sh"), "sh"]
                .map(Into::into);
        home.umbra.splice(
            ..0,
            script.into_iter().chain([home.file("").into(), cache.into(), ids.into()]),
        );
        home
    }

    /// A home in which `umbra up` has run, for the admin `alice`.
    pub(crate) fn up() -> Self {
        let home = Self::new();
        home.ok("up --name alice");
        home
    }

    /// A home whose sandbox has the profile `work`: `rules`, plus a mapping of [`HOST`] to `origin`.
    pub(crate) fn reaching(origin: &Origin, rules: &str) -> Self {
        let home = Self::up();
        home.attach("work", &format!("{rules}\n{}", origin.listed_as(HOST)));
        home
    }

    /// A team with a gateway and no sandbox, for the admin `alice`.
    pub(crate) fn founded() -> Self {
        let home = Self::new();
        home.ok("init acme --name alice --attestation emulated");
        home.ok("cvm launch --role gateway");
        home
    }

    /// A new home, joined with the ticket that `invite ARGUMENTS` prints here.
    pub(crate) fn invite(&self, arguments: &str) -> Self {
        self.invite_into(Self::new(), arguments)
    }

    /// Like [`Self::invite`], for a home that already exists, such as one on another machine.
    pub(crate) fn invite_into(&self, home: Self, arguments: &str) -> Self {
        home.feed("join -", self.ok(&format!("invite {arguments}"))).ok();
        home
    }

    pub(crate) fn with(mut self, variable: &str, value: impl ToString) -> Self {
        self.variables.push((variable.into(), value.to_string()));
        self
    }

    /// Makes the checkout `shop`, with one commit and Alice's git identity, and runs later commands in it.
    pub(crate) fn in_checkout(mut self) -> Self {
        self.write(
            ".gitconfig",
            "[user]\nname = Alice A\nemail = alice@example.test\n[safe]\ndirectory = *\n",
        );
        self.laptop(
            "git init -q -b main shop; cd shop; mkdir src; echo one >src/a; printf '.env\\nnode_modules\\n' >.gitignore
            git add .; git commit -qm first; chown -R --reference=.. .",
        )
        .ok();
        self.subfolder = "shop";
        self
    }

    /// Runs this home's later commands with another build of umbra.
    pub(crate) fn install(&mut self, program: impl Into<OsString>) {
        self.umbra.pop();
        self.umbra.push(program.into());
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.folder.path().join("home")
    }

    /// The settings with which the client library works in this home.
    pub(crate) fn config(&self) -> Config {
        let home = umbra_client::Home::new(self.path(), Clock::system(), Arc::new(()));
        let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache");
        Config::new(home, cache, env!("CARGO_BIN_EXE_umbra").into())
    }

    pub(crate) fn client(&self) -> Client {
        Client::named(&self.config(), None).unwrap()
    }

    /// The path of a file in the user's own folder, in which commands run by default.
    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.file(name), contents).unwrap();
    }

    /// `program`, with this home's environment.
    pub(crate) fn program(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.file(self.subfolder))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command.env("UMBRA_HOME", self.path()).env("UMBRA_CACHE", self.config().cache);
        command
            .env_remove("UMBRA_TOKEN")
            .env("HOME", self.folder.path())
            .env("NO_PROXY", ".test,127.0.0.1,localhost")
            .envs(self.variables.iter().cloned());
        command
    }

    /// Starts `umbra` with the arguments in `line`, split as a shell would split them.
    pub(crate) fn spawn(&self, line: &str) -> Running {
        Running::start(
            self.program(&self.umbra[0]).args(&self.umbra[1..]).args(shlex::split(line).unwrap()),
        )
    }

    pub(crate) fn feed(&self, line: &str, input: impl AsRef<[u8]>) -> Outcome {
        self.spawn(line).finish(input.as_ref())
    }

    pub(crate) fn run(&self, line: &str) -> Outcome {
        self.feed(line, "")
    }

    #[track_caller]
    pub(crate) fn ok(&self, line: &str) -> String {
        self.run(line).ok()
    }

    #[track_caller]
    pub(crate) fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("--json {line}"))).unwrap()
    }

    /// Runs a shell script in the sandbox.
    pub(crate) fn sh(&self, script: &str) -> Outcome {
        self.run(&format!("ssh -- bash -euo pipefail -c {}", shlex::try_quote(script).unwrap()))
    }

    /// Runs a shell script on the device, with `umbra` on its path.
    pub(crate) fn laptop(&self, script: &str) -> Outcome {
        let binary = Path::new(env!("CARGO_BIN_EXE_umbra")).parent().unwrap().display();
        let path = format!("{binary}:{}", std::env::var("PATH").unwrap());
        Running::start(self.program("bash").args(["-euc", script]).env("PATH", path)).finish(b"")
    }

    /// Runs `curl` in the sandbox, and returns the response with its headers.
    #[track_caller]
    pub(crate) fn curl(&self, arguments: &str) -> String {
        self.sh(&format!("curl -sSi --max-time 60 {arguments}")).ok()
    }

    /// Creates a profile and attaches it to the CVM `dev`.
    #[track_caller]
    pub(crate) fn attach(&self, name: &str, toml: &str) {
        self.write("profile.toml", toml);
        self.ok(&format!(
            "profile create {name} --policy-file {}",
            shlex::try_quote(self.file("profile.toml").to_str().unwrap()).unwrap()
        ));
        self.ok(&format!("cvm attach dev --profile {name} --wait"));
    }

    /// Sets the secret `token` for [`HOST`], under the CA of `origin`.
    #[track_caller]
    pub(crate) fn set_token(&self, origin: &Origin, value: &str) {
        self.write("ca.pem", &origin.ca);
        self.feed(
            &format!("secret set token --host {HOST} --ca ca.pem --wait"),
            format!("{value}\n"),
        )
        .ok();
    }

    /// This member's entry of `cvm list` with that name.
    #[track_caller]
    pub(crate) fn cvm(&self, name: &str) -> Value {
        let all = self.json("cvm list");
        let me = LazyCell::new(|| self.json("--offline status")["member"].clone());
        let is_it =
            |cvm: &&Value| cvm["name"] == name && (cvm["role"] == "gateway" || cvm["owner"] == *me);
        all.as_array().unwrap().iter().find(is_it).unwrap().clone()
    }

    pub(crate) fn address(&self, cvm: &str) -> String {
        self.cvm(cvm)["addresses"][0].as_str().unwrap().to_owned()
    }

    pub(crate) fn pid(&self, cvm: &str) -> i32 {
        self.cvm(cvm)["pid"].as_i64().unwrap() as i32
    }

    /// Ends the supervisor of one of this home's CVMs, so that its node stays down once it is killed.
    pub(crate) fn unsupervise(&self, cvm: &str) {
        let process = PathBuf::from(format!("/proc/{}", self.pid(cvm)));
        // A node that a test has started directly has none.
        if !std::fs::read_to_string(process.join("cmdline")).unwrap().contains("--detach") {
            return;
        }
        let environment = std::fs::read(process.join("environ")).unwrap();
        let mut variables = environment.split(|byte| *byte == 0);
        let home = variables.find_map(|it| it.strip_prefix(b"UMBRA_HOME=")).unwrap();
        let local = umbra_fleet::Local::at(str::from_utf8(home).unwrap().into());
        eventually("it has a supervisor", || local.supervisor().is_some());
        let pid = local.supervisor().unwrap() as i32;
        signal(pid, Signal::KILL);
        eventually("the supervisor has ended", || !is_alive(pid));
    }

    /// Kills the node of one of this home's CVMs with SIGKILL, and keeps it down.
    pub(crate) fn kill(&self, cvm: &str) {
        self.unsupervise(cvm);
        let pid = self.pid(cvm);
        signal(pid, Signal::KILL);
        eventually("the node has ended", || !is_alive(pid));
    }

    /// Founds a team for the admin `alice`, and runs its host `build` in `server`, at `address`.
    pub(crate) fn found_with_host(&self, server: &Self, address: &str) -> Running {
        self.ok("init acme --name alice --attestation emulated");
        server.write("ticket", self.ok(&format!("host add build --address {address}")));
        server.daemon("host run --ticket-file ticket")
    }

    /// Runs a node directly, without a provider. Its log is the file `node.log`.
    pub(crate) fn node(&self, ticket: impl AsRef<[u8]>, options: &str) -> Running {
        self.write("ticket", ticket);
        self.daemon(&format!("node run --ticket-file ticket {options}"))
    }

    /// Starts a node or a host, and waits until it is listening.
    pub(crate) fn daemon(&self, line: &str) -> Running {
        let mut command = self.program(&self.umbra[0]);
        command.args(&self.umbra[1..]).args(line.split_whitespace());
        let node = Running::without_timeout(
            command.stderr(std::fs::File::create(self.file("node.log")).unwrap()),
        );
        self.logged("listening on ");
        node
    }

    /// Waits for `text` in `node.log`, and returns the rest of its line.
    pub(crate) fn logged(&self, text: &str) -> String {
        let rest = || {
            let log = std::fs::read_to_string(self.file("node.log")).ok()?;
            Some(log.split_once(text)?.1.split_once('\n')?.0.to_owned())
        };
        eventually(text, || rest().is_some());
        rest().unwrap()
    }

    /// Copies this device's records to `other` in a file, with no node involved.
    pub(crate) fn sync_by_file_to(&self, other: &Self) {
        self.ok("--offline sync --export carried");
        std::fs::copy(self.file("carried"), other.file("carried")).unwrap();
        other.ok("--offline sync --import carried");
    }

    pub(crate) fn recovery_key(&self) -> Vec<u8> {
        std::fs::read(
            files_in(&self.path()).iter().find(|path| path.ends_with("recovery-key.txt")).unwrap(),
        )
        .unwrap()
    }

    /// The files in this home that have `text` in them.
    pub(crate) fn files_with(&self, text: &str) -> Vec<PathBuf> {
        let has_it = |path: &PathBuf| {
            path.symlink_metadata().is_ok_and(|found| found.is_file())
                && memchr::memmem::find(&without_holes(path), text.as_bytes()).is_some()
        };
        files_in(&self.path()).into_iter().filter(has_it).collect()
    }

    /// Asserts that `secret` is in no file or environment of the sandbox, and in no file of this
    /// home.
    pub(crate) fn assert_nowhere(&self, secret: &str) {
        let (head, tail) = secret.split_at(secret.len() - 5);
        let search = format!(
            "sudo grep -rlsE -e '{head}({tail})' /etc /home /run /tmp /proc/[0-9]*/environ || true"
        );
        assert_eq!(self.sh(&search).ok(), "");
        assert_eq!(self.files_with(secret), [] as [PathBuf; 0]);
    }

    /// Waits until a request is held for this member, and returns its entry of `request list`.
    pub(crate) fn held(&self) -> Value {
        let first = || self.json("request list")[0].clone();
        eventually("a request is held", || first()["state"] == "held");
        first()
    }

    /// The first value of the metric `umbra_NAME`.
    pub(crate) fn metric(&self, name: &str) -> u64 {
        let metrics = self.ok("metrics");
        let line = metrics.lines().find(|it| it.starts_with(&format!("umbra_{name}{{")));
        line.unwrap().rsplit(' ').next().unwrap().parse().unwrap()
    }

    /// The newest entry of the traffic log.
    pub(crate) fn last_request(&self) -> Value {
        self.json("traffic-logs --limit 1")[0].clone()
    }

    /// The pid of the sandbox's init process, as seen from the host.
    pub(crate) fn sandbox_pid(&self) -> i32 {
        self.running_sandbox().unwrap()
    }

    /// Like [`Self::sandbox_pid`], but `None` while no sandbox is running.
    pub(crate) fn running_sandbox(&self) -> Option<i32> {
        let homes = self.config().home.local_cvms().into_iter().chain([self.path()]);
        let mut files = homes.flat_map(|home| files_in(&home.join("node/sandbox/runc")));
        let state = files.find(|path| path.ends_with("state.json"))?;
        let state: Value = serde_json::from_slice(&std::fs::read(state).ok()?).ok()?;
        Some(state["init_process_pid"].as_i64()? as i32)
    }

    /// A connection to `HOST:port` from inside the sandbox's network, through its proxy port.
    pub(crate) fn connect(&self, port: u16) -> TcpStream {
        let network = std::fs::File::open(format!("/proc/{}/ns/net", self.sandbox_pid())).unwrap();
        let inside = std::thread::spawn(move || {
            rustix::thread::move_into_link_name_space(network.as_fd(), None).unwrap();
            TcpStream::connect("198.18.0.1:3128").unwrap()
        });
        let mut stream = inside.join().unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.set_nodelay(true).unwrap();
        write!(stream, "CONNECT {HOST}:{port} HTTP/1.1\r\n\r\n").unwrap();
        assert!(read_until(&mut stream, "\r\n\r\n").starts_with("HTTP/1.1 200"));
        stream
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        self.variables.clear();
        if self.path().exists() {
            self.run("down --yes");
        }
    }
}

/// Polls until `holds` returns true. A check that runs a command is expensive, so the pause grows
/// with the cost of the check, and a waiting test leaves the processor to the others.
#[track_caller]
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    // A real agent can take over a minute to start while other tests build images.
    let deadline = Instant::now() + 3 * TIMEOUT;
    loop {
        let start = Instant::now();
        if holds() {
            return;
        }
        assert!(start < deadline, "timed out waiting until {what}");
        let pause = 3 * start.elapsed();
        std::thread::sleep(pause.clamp(Duration::from_millis(20), Duration::from_secs(1)));
    }
}

pub(crate) fn is_alive(pid: i32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/status"))
        .is_ok_and(|status| !status.contains("State:\tZ"))
}

/// Every file and folder below `folder`.
pub(crate) fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let with_contents =
        |entry: std::fs::DirEntry| match entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            true => [files_in(&entry.path()), vec![entry.path()]].concat(),
            false => vec![entry.path()],
        };
    entries.flat_map(with_contents).collect()
}

/// Reads a file, skipping holes. A sandbox's disk is a sparse file of many gigabytes.
fn without_holes(path: &Path) -> Vec<u8> {
    use rustix::fs::{SeekFrom, seek};
    let Ok(file) = std::fs::File::open(path) else { return Vec::new() };
    let mut bytes = Vec::new();
    let mut end = 0;
    while let Ok(start) = seek(&file, SeekFrom::Data(end)) {
        end = seek(&file, SeekFrom::Hole(start)).unwrap_or(u64::MAX);
        let _ = seek(&file, SeekFrom::Start(start));
        let _ = (&file).take(end - start).read_to_end(&mut bytes);
    }
    bytes
}

/// The given field of each entry of a JSON list.
pub(crate) fn column(list: &Value, field: &str) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    list.as_array().unwrap().iter().map(|entry| text(&entry[field])).collect()
}

/// Rules that allow HTTP and HTTPS to [`HOST`].
pub(crate) const ALLOW: &str = r#"
allowed_destinations = [{ host = "api.example.test" }, { host = "api.example.test", scheme = "http" }]"#;

/// Injects the personal secret `token` into requests to [`HOST`].
pub(crate) const INJECT: &str = r#"
sandbox_env = { API_TOKEN = "umbra-proxy-injected" }
secret_injections = [
  { match = { host = "api.example.test" }, header = "authorization", value_template = "Bearer ${secret}", value_from = { user_secret = "token" } },
]"#;

/// A memory figure from `/proc/PID/status`, such as `VmRSS`.
#[allow(dead_code, reason = "not every benchmark measures memory")]
pub(crate) fn kibibytes(pid: i32, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let size = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    size.unwrap().trim_end_matches("kB").trim().parse().unwrap()
}

/// For benchmarks: runs `work` `rounds` times, and returns the median duration.
#[allow(dead_code, reason = "no test is timed")]
pub(crate) fn median(rounds: usize, mut work: impl FnMut(usize)) -> Duration {
    let timed = |round| {
        let start = Instant::now();
        work(round);
        start.elapsed()
    };
    let mut times: Vec<Duration> = (0..rounds).map(timed).collect();
    times.sort();
    times[rounds / 2]
}

pub(crate) fn signal(pid: i32, signal: Signal) {
    kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}
