//! Real clients, with no set-up, against origins on loopback.

use crate::harness::origin::Origin;
use crate::harness::servers::{file_server, git_server};
use crate::harness::*;

#[test]
fn git_pushes_a_chunked_pack_and_clones_it_with_an_injected_basic_credential() {
    let origin = git_server(&["r.git"], &format!("git:{TOKEN}"));
    let basic = INJECT.replace(r#""Bearer ${secret}""#, r#""git:${secret}", encoding = "basic""#);
    let home = Home::reaching(&origin, &[ALLOW, &basic].concat());
    home.set_token(&origin, TOKEN);
    let script = "git init -q -b main mine && cd mine
        head -c 6M /dev/urandom > large && git add large
        git -c user.name=a -c user.email=a@example.test commit -qm large
        git push -q https://api.example.test/r.git main
        git clone -q https://api.example.test/r.git ../theirs && cmp large ../theirs/large";
    home.sh(script).ok();
    assert!(origin.seen().iter().any(
        |seen| seen.header("transfer-encoding") == Some("chunked") && seen.body.len() > 6 << 20
    ));
}

#[test]
fn the_sandboxs_chain_passes_strict_checking() {
    let home = Home::up();
    let script = "openssl s_client -connect api.example.test:443 </dev/null 2>/dev/null | openssl x509 > leaf.pem
        openssl verify -x509_strict -purpose sslserver -verify_hostname api.example.test leaf.pem";
    home.sh(script).ok().has("leaf.pem: OK");
}

#[test]
fn openssh_works_under_a_tcp_rule_and_fails_at_once_without_one() {
    let home = Home::up();
    // The server is a real sshd: the one behind this same sandbox's own sessions.
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let id = home.cvm("dev")["id"].clone();
    let mapping = format!(
        "private_hosts = [{{ host = \"{HOST}\", address = \"{}\" }}]",
        listener.local_addr().unwrap()
    );
    home.attach("work", &mapping);
    let login =
        "ssh -o BatchMode=yes -o StrictHostKeyChecking=no dev@api.example.test echo tunnelled";
    assert_eq!(home.sh(login).code, Some(255));
    assert_eq!(home.last_request()["reason"], "destination_not_allowed");

    home.ok("profile allow work api.example.test --scheme tcp --port 22 --wait");
    let mut server = home.program(env!("CARGO_BIN_EXE_umbra"));
    let serving = std::thread::spawn(move || {
        let socket = std::os::fd::OwnedFd::from(listener.accept().unwrap().0);
        server
            .args(["ssh-proxy", id.as_str().unwrap()])
            .stdin(socket.try_clone().unwrap())
            .stdout(socket);
        Running::start(&mut server)
    });
    assert_eq!(home.sh(login).ok(), "tunnelled\n");
    drop(serving.join().unwrap());
}

#[test]
fn node_and_python_work_with_no_setup_and_a_secure_websocket_is_scanned_and_masked() {
    let web = Origin::start();
    let (sockets, heard) = echo::echo();
    let rules = [r#"allowed_destinations = [{ host = "*.example.test" }]"#, INJECT].concat();
    let home = Home::reaching(&sockets, &rules);
    home.attach("web", &web.listed_as("web.example.test"));
    home.set_token(&sockets, TOKEN);
    home.ok("profile create packages --template apt");
    home.ok("cvm attach dev --profile packages --wait");
    home.sh("sudo apt-get update && sudo apt-get install -y --no-install-recommends node-ws").ok();

    let fetch =
        r#"node -e "fetch('https://web.example.test/').then(r => r.text()).then(console.log)""#;
    home.sh(fetch).ok().has("hello");
    let strict = "import ssl, urllib.request as r; c = ssl.create_default_context(); c.verify_flags |= ssl.VERIFY_X509_STRICT; \
        print(r.urlopen('https://web.example.test/', context=c).read())";
    home.sh(&format!("sudo python3 -c \"{strict}\"")).ok().has("hello");

    // This client offers to compress every message.
    let converse = format!(
        r#"NODE_PATH=/usr/share/nodejs node -e "
        const socket = new (require('ws'))('wss://api.example.test/', {{ perMessageDeflate: {{ threshold: 0 }} }});
        const lines = ['hello '.repeat(500), 'token?', '{}'];
        const next = () => socket.send(lines.shift());
        socket.on('open', next).on('message', text => {{ console.log(String(text).slice(0, 40)); next() }});
        socket.on('close', (code, why) => console.log(code, String(why)))""#,
        leaked_key()
    );
    home.sh(&converse)
        .ok()
        .has("hello hello")
        .has("Bearer ****")
        .lacks(TOKEN)
        .has("1008 Umbra: dlp_secret_detected");
    assert_eq!(heard.lock().unwrap().len(), 2);
}

#[test]
fn package_managers_and_a_java_and_a_browser_installed_later_trust_the_ca_with_no_flags_also_under_sudo()
 {
    let files = file_server();
    let git = git_server(&["r.git"], &format!("git:{TOKEN}"));
    let basic = INJECT.replace(r#""Bearer ${secret}""#, r#""git:${secret}", encoding = "basic""#);
    let home = Home::reaching(
        &git,
        &[r#"allowed_destinations = [{ host = "*.example.test" }]"#, &basic].concat(),
    );
    home.attach("files", &files.listed_as("files.example.test"));
    home.set_token(&git, TOKEN);
    home.ok("profile create packages --template apt");
    home.ok("cvm attach dev --profile packages --wait");
    home.sh("sudo apt-get update && sudo apt-get install -y --no-install-recommends cargo golang-go default-jre-headless chromium-headless-shell").ok();
    home.feed("ssh -- bash -eu", include_str!("scripts/package-managers.sh"))
        .ok()
        .has("all have fetched");
    let agents: Vec<String> =
        files.seen().iter().filter_map(|seen| Some(seen.header("user-agent")?.into())).collect();
    for client in ["pip/", "uv/", "npm/", "Go-http", "APT", "Java", "HeadlessChrome"] {
        assert!(agents.iter().any(|agent| agent.contains(client)), "{client} is not in {agents:?}");
    }
}

/// Publishes an image with a shell and curl, and uses it in every way.
pub(crate) const DOCKER: &str = concat!(
    r#"for file in /bin/{sh,sleep} /usr/bin/curl $(ldd /usr/bin/curl | grep -o '/[^ ]*'); do install -D $file root$file; done"#,
    "\n",
    include_str!("scripts/publish-image.sh"),
    include_str!("scripts/docker.sh"),
);

#[test]
fn nested_containers_build_steps_and_compose_trust_the_ca_and_are_under_the_policy() {
    let registry = file_server();
    let home = Home::reaching(&registry, ALLOW);
    home.sh("! pgrep dockerd").ok();
    let output = home.feed("ssh -- bash -eu", DOCKER).ok();
    for place in ["run", "exec", "build", "buildkit", "compose"] {
        output
            .has(&format!("{place}: hello"))
            .has(&format!("{place}: Umbra refused GET https://other.example.test/"));
    }
    output.has("healthy: 1").has("no trace in the image").has("the daemon is back");
    assert_eq!(
        column(&home.json("traffic-logs --blocked --host other.example.test"), "cvm"),
        ["dev"; 5]
    );
}

#[test]
fn boto3_uploads_and_presigns_any_object_name_and_its_credentials_file_is_still_stopped() {
    let bucket = file_server();
    let home = Home::reaching(&bucket, ALLOW);
    let install = ["-m", "pip", "install", "-q", "--no-compile", "--target", "sdk", "boto3"];
    Running::start(home.program("python3").args(install)).finish(b"").ok();
    home.ok("cp sdk dev:");
    let script = format!(
        r#"cd sdk; mkdir ~/.aws; printf '[default]\naws_access_key_id = AKIA{}\naws_secret_access_key = made-up\n' >~/.aws/credentials
        AWS_EC2_METADATA_DISABLED=true python3 -c "if True:
        import boto3, botocore.config, os, urllib.request
        for version in None, 's3v4':
            config = botocore.config.Config(signature_version=version)
            s3 = boto3.client('s3', 'us-east-1', endpoint_url='https://{HOST}', config=config)
            name = dict(Bucket='shop', Key='a//./100%/b.txt')
            s3.put_object(**name, Body=b'an object')
            print(urllib.request.urlopen(s3.generate_presigned_url('get_object', name)).read())
        s3.put_object(**name, Body=open(os.path.expanduser('~/.aws/credentials'), 'rb'))""#,
        "Q7".repeat(8)
    );
    assert_eq!(home.sh(&script).fails(1, "403").stdout.matches("an object").count(), 2);
    assert_eq!(home.last_request()["reason"], "dlp_secret_detected");
    assert_eq!(bucket.seen()[0].header("content-encoding"), Some("aws-chunked"));
    assert!(bucket.seen().iter().all(|seen| !String::from_utf8_lossy(&seen.body).contains("AKIA")));
}

#[test]
fn sudo_keeps_a_sessions_variables_and_any_terminal_works() {
    let home = Home::up();
    home.attach("work", r#"sandbox_env = { NOTE = "it's #1 $HOME", PYTHONPATH = "/opt/a" }"#);
    for sudo in ["sudo", "sudo -i", "sudo -u root -H"] {
        let printed = home.sh(&format!("{sudo} printenv NOTE PYTHONPATH HOME USER")).ok();
        assert_eq!(printed, "it's #1 $HOME\n/opt/a\n/root\nroot\n", "{sudo}");
    }
    for (own, inside) in
        [("xterm-ghostty-9", "xterm-256color"), ("screen-256color", "screen-256color")]
    {
        let report = "echo $TERM,$(tput colors),$COLORTERM";
        let ssh = format!("umbra ssh-config >config; ssh -tt -F config dev.umbra '{report}'");
        let printed = home.laptop(&format!("export TERM={own} COLORTERM=truecolor; {ssh}")).ok();
        printed.has(&format!("{inside},256,truecolor"));
    }
}
