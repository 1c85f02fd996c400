//! VS Code in a browser, with its server in a sandbox. `docs/specs/editor.md` has the threat model.
//!
//! An extension can run any script in the editor's page. So this device serves that page from an origin of
//! its own, inside a frame that it cannot leave, and takes nothing but file contents and one WebSocket
//! from the sandbox.

mod front_end;
mod pages;
mod proxy;

use std::convert::Infallible;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use front_end::FrontEnd;
use futures::future::select_all;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use proxy::Site;
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;
use tokio::process::Child;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use umbra_ledger::{Hash, random};

use crate::sandbox::{Sandbox, from_home};
use crate::{Error, Result};

const SCRIPT: &str = "/run/umbra/editor.sh";
const START_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_CONNECTIONS: usize = 256;
const MAX_ERROR: u64 = 2000;

/// An editor that is ready to be served.
pub struct Editor {
    sandbox: Sandbox,
    site: Arc<Site>,
    listeners: Vec<TcpListener>,
    /// The ssh command that runs the server and forwards its socket.
    server: Child,
    _socket_folder: tempfile::TempDir,
}

impl Editor {
    /// The command line that gives `arguments` to code-server itself, such as `--install-extension ID`.
    pub fn command(arguments: Vec<OsString>) -> Vec<OsString> {
        [vec![SCRIPT.into(), "run".into()], arguments].concat()
    }

    /// Starts the server in the sandbox's workspace, and listens on this machine's loopback.
    pub async fn start(sandbox: Sandbox) -> Result<Self> {
        let workspace = from_home(&sandbox.workspace.clone().unwrap_or_default());
        let workspace = PathBuf::from_iter(Path::new("/home/dev").join(workspace).components());
        let socket_folder =
            tempfile::tempdir().map_err(|error| Error::Io("make a folder", error))?;
        let socket = socket_folder.path().join("editor");
        let server = start_server(&sandbox, &socket).await?;
        let front_end = FrontEnd::load(&sandbox).await?;
        let cvm = sandbox.cvm();
        let label = cvm.id.short();
        // A browser keeps the editor's state for each port, so a sandbox gets the same one if it is free.
        let preferred = 20_000 + u16::from_str_radix(&label[..4], 16).unwrap_or(0) % 10_000;
        let listening = match listen(preferred).await {
            Err(_) => listen(0).await,
            listening => listening,
        };
        let (port, listeners) =
            listening.map_err(|error| Error::Io("listen on loopback", error))?;
        let site = Site {
            domain: format!("{label}.localhost"),
            port,
            title: cvm.name.to_string(),
            folder: workspace.to_string_lossy().into_owned(),
            token: Hash(random()).to_string(),
            single_use_token: Mutex::default(),
            front_end,
            socket,
        };
        Ok(Self { sandbox, site: Arc::new(site), listeners, server, _socket_folder: socket_folder })
    }

    /// The address that opens the editor, with its token.
    pub fn url(&self) -> String {
        self.site.url(&self.site.token)
    }

    /// An address that works once, for a browser's command line, which other users can read.
    pub fn single_use_url(&self) -> String {
        self.site.url(self.site.single_use_token.lock().insert(Hash(random()).to_string()))
    }

    /// Serves browsers, through any loss of the connection to the sandbox, until that is stopped.
    pub async fn serve(mut self) -> Result<Infallible> {
        let keep_server = async {
            loop {
                let _ = self.server.wait().await;
                self.sandbox.wait_until_reachable().await?;
                self.server = start_server(&self.sandbox, &self.site.socket).await?;
            }
        };
        tokio::select! {
            failed = keep_server => failed,
            never = accept(&self.listeners, &self.site) => match never {},
        }
    }
}

/// A browser tries both loopback addresses, so another program must not be left the second one.
async fn listen(port: u16) -> io::Result<(u16, Vec<TcpListener>)> {
    let first = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    let port = first.local_addr()?.port();
    match TcpListener::bind((Ipv6Addr::LOCALHOST, port)).await {
        Ok(second) => Ok((port, vec![first, second])),
        Err(error) if error.kind() == ErrorKind::AddrInUse => Err(error),
        Err(_) => Ok((port, vec![first])),
    }
}

async fn accept(listeners: &[TcpListener], site: &Arc<Site>) -> Infallible {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let Ok(place) = room.clone().acquire_owned().await else { continue };
        let (accepted, ..) = select_all(listeners.iter().map(|it| Box::pin(it.accept()))).await;
        let Ok((stream, _)) = accepted else { continue };
        let _ = stream.set_nodelay(true);
        let site = site.clone();
        tokio::spawn(async move {
            let _place = place;
            let service =
                service_fn(|request| async { Ok::<_, Infallible>(site.respond(request).await) });
            let mut server = http1::Builder::new();
            let _ = server
                .timer(TokioTimer::new())
                .serve_connection(TokioIo::new(stream), service)
                .with_upgrades()
                .await;
        });
    }
}

/// Starts the sandbox's server, with `socket` on this machine leading to it.
async fn start_server(sandbox: &Sandbox, socket: &Path) -> Result<Child> {
    let remote = format!("/tmp/umbra-editor-{}", Hash(random()).short());
    let forward = format!("-L{}:{remote}", socket.display());
    let options = ["-T", "-oExitOnForwardFailure=yes", "-oStreamLocalBindUnlink=yes", &forward];
    let mut ssh =
        tokio::process::Command::from(sandbox.ssh(&options, &[SCRIPT, "serve", &remote])?);
    // `wait` closes a pipe that the child's handle has, so the handle gets none.
    let start = async {
        let (input, held) = io::pipe()?;
        ssh.stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let mut child = ssh.spawn()?;
        let mut output = child.stdout.take().ok_or(ErrorKind::BrokenPipe)?;
        let mut errors = child.stderr.take().ok_or(ErrorKind::BrokenPipe)?;
        if output.read_u8().await.is_err() {
            let mut said = Vec::new();
            errors.take(MAX_ERROR).read_to_end(&mut said).await?;
            return Err(io::Error::other(String::from_utf8_lossy(&said).trim().to_owned()));
        }
        // The server ends when this does, with ssh or with this process.
        tokio::spawn(async move {
            let _held = held;
            let _output = output;
            tokio::io::copy(&mut errors, &mut tokio::io::sink()).await
        });
        Ok(child)
    };
    let started = timeout(START_TIMEOUT, start).await.map_err(io::Error::from).flatten();
    started.map_err(|error| Error::Io("start the editor", error))
}
