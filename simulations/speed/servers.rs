//! nginx, and the proxies that Umbra is compared with, which run with no policy.

use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::harness::{HOST, Running, eventually};

/// How large the file for downloads and uploads is.
pub(crate) const LARGE: usize = 256 << 20;

pub(crate) struct Server {
    process: Running,
    pub(crate) port: u16,
}

/// A folder in memory with the certificates and the files that nginx serves.
pub(crate) struct Site(TempDir);

impl Site {
    pub(crate) fn new() -> Self {
        let site = Self(TempDir::new_in("/dev/shm").unwrap());
        std::fs::set_permissions(site.path(), std::fs::Permissions::from_mode(0o777)).unwrap();
        let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
        site.sh(&format!(
            "openssl req -x509 {key} -subj /CN=CA -keyout ca.key -out ca.pem
            openssl req -x509 {key} -subj /CN=localhost -CA ca.pem -CAkey ca.key -keyout site.key -out site.pem \
                -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:localhost,DNS:{HOST}
            cat ca.key ca.pem >mitmproxy-ca.pem; cat site.pem site.key >haproxy.pem; chmod 644 *; mkdir -m 777 www www/up"
        ));
        let source = site.sh(&format!("cat $(find {} -name '*.rs' -path '*/src/*' -not -path '*/target/*' -not -path '*test*' | sort)", workspace().display()));
        let large: Vec<u8> = source.bytes().cycle().take(LARGE).collect();
        std::fs::write(site.path().join("www/small"), &large[..1024]).unwrap();
        std::fs::write(site.path().join("www/large"), large).unwrap();
        site
    }

    pub(crate) fn path(&self) -> &Path {
        self.0.path()
    }

    pub(crate) fn sh(&self, script: &str) -> String {
        Running::start(piped(Command::new("sh").args(["-ec", script]).current_dir(self.path())))
            .finish(b"")
            .ok()
    }

    pub(crate) fn nginx(&self, model: u16) -> Server {
        let config = |port| {
            format!(
                "daemon off; worker_processes 1; worker_rlimit_nofile 16384; pid nginx.pid; error_log /dev/null;
                events {{ worker_connections 8192; }}
                http {{
                    access_log off; keepalive_requests 100000000; client_max_body_size 0; client_body_temp_path www/up;
                    server {{
                        listen 127.0.0.1:{port} ssl; ssl_protocols TLSv1.2 TLSv1.3;
                        ssl_certificate site.pem; ssl_certificate_key site.key;
                        root www; dav_methods PUT;
                        location = /v1/messages {{ proxy_pass http://127.0.0.1:{model}; proxy_buffering off; client_body_buffer_size 2m; }}
                        location = /echo {{ return 200 $http_authorization; }}
                    }}
                }}"
            )
        };
        self.serve("nginx.conf", config, |_| "nginx -p . -c nginx.conf".into())
    }

    pub(crate) fn squid(&self) -> Server {
        let folder = self.path().display();
        self.sh("/usr/lib/squid/security_file_certgen -c -s leaves -M 4MB; chmod -R a+rwX leaves");
        let config = |port| {
            format!(
                "http_port 127.0.0.1:{port} ssl-bump tls-cert={folder}/ca.pem tls-key={folder}/ca.key generate-host-certificates=on
                sslcrtd_program /usr/lib/squid/security_file_certgen -s {folder}/leaves -M 4MB
                tls_outgoing_options cafile={folder}/ca.pem
                ssl_bump bump all
                http_access allow all
                cache deny all
                # With the default, it drops most fast uploads.
                client_request_buffer_max_size 16 MB
                access_log none
                cache_log /dev/null
                pid_filename none
                pinger_enable off
                dns_nameservers 127.0.0.1
                hosts_file {folder}/hosts
                visible_hostname localhost
                shutdown_lifetime 0 seconds\n"
            )
        };
        self.sh("echo 127.0.0.1 localhost >hosts");
        self.serve("squid.conf", config, |_| "squid -N -n umbrabench -f squid.conf".into())
    }

    /// Two HAProxies in a row, with TLS on every hop. Clients connect to the first.
    pub(crate) fn haproxies(&self, nginx: u16) -> [Server; 2] {
        let before = |next: u16| {
            let file = format!("haproxy-{next}.cfg");
            let config = |port| {
                format!(
                    "listen proxy
                    mode http
                    bind 127.0.0.1:{port} ssl crt haproxy.pem alpn h2,http/1.1
                    http-reuse always
                    timeout connect 1m
                    timeout client 10m
                    timeout server 10m
                    server next 127.0.0.1:{next} ssl verify required ca-file ca.pem\n"
                )
            };
            self.serve(&file, config, |_| format!("haproxy -n 4096 -f {file}"))
        };
        let second = before(nginx);
        [before(second.port), second]
    }

    pub(crate) fn mitmproxy(&self) -> Server {
        self.serve("config.yaml", |_| "{}".into(), |port| {
            format!("mitmdump -q --listen-host 127.0.0.1 -p {port} --set confdir=. --set ssl_verify_upstream_trusted_ca=ca.pem --set stream_large_bodies=1m")
        })
    }

    fn serve(
        &self,
        file: &str,
        config: impl Fn(u16) -> String,
        command: impl Fn(u16) -> String,
    ) -> Server {
        let port = free_port();
        std::fs::write(self.path().join(file), config(port)).unwrap();
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("exec {}", command(port))]).current_dir(self.path());
        // Umbra's local nodes run with this setting, so the baselines do too.
        shell.env("GLIBC_TUNABLES", "glibc.cpu.x86_rep_movsb_threshold=0x100000");
        let server = Server {
            process: Running::start(shell.stdin(Stdio::null()).stdout(Stdio::null())),
            port,
        };
        eventually(file, || TcpStream::connect(("127.0.0.1", port)).is_ok());
        server
    }
}

/// Stops the server with SIGTERM, because SIGKILL would leave its workers running.
impl Drop for Server {
    fn drop(&mut self) {
        let _ = kill_process(Pid::from_child(&self.process.0), Signal::TERM);
        eventually("the server has ended", || self.process.has_ended());
    }
}

pub(crate) fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

pub(crate) fn piped(command: &mut Command) -> &mut Command {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped())
}

pub(crate) fn workspace() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("")
}
