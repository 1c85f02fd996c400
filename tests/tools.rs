//! The laptop's own tools on a sandbox.

use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use crate::harness::network::in_private_network;
use crate::harness::terminal::Terminal;
use crate::harness::*;

#[test]
fn plain_ssh_scp_rsync_and_git_work_and_nothing_is_forwarded_back_unless_asked_for() {
    let alice = Home::up();
    let script = r#"mkdir .ssh; printf 'ForwardAgent yes\nForwardX11 yes\n' >.ssh/config
        umbra ssh-config --install; umbra ssh-config --install; [ $(grep -c Include .ssh/config) = 1 ]
        umbra ssh-config | cat - .ssh/config | grep -v Include >config
        export GIT_SSH_COMMAND='ssh -F config' RSYNC_RSH='ssh -F config'
        echo one >one; scp -F config one dev.umbra:; rsync dev.umbra:one two; cmp one two
        ssh -F config dev.umbra git init -q --bare repo; git clone -q dev.umbra:repo
        look='echo "[${SSH_AUTH_SOCK:+agent}${DISPLAY:-}]"'
        DISPLAY=:0 ssh-agent sh -c 'ssh -F config dev.umbra "$0"; umbra ssh -- sh -c "$0"; ssh -A -o IdentityAgent=SSH_AUTH_SOCK -F config dev.umbra "$0"' "$look""#;
    alice.laptop(script).ok().has("[]\n[]\n[agent]\n");

    let bob = alice.invite("bob");
    let enter = "umbra ssh-config >config; ssh -F config dev.alice.umbra hostname";
    bob.laptop(enter).fails(255, "only its owner");
    alice.ok("cvm share dev bob --wait");
    assert_eq!(bob.laptop(enter).ok(), "dev\n");
}

#[test]
fn an_editor_is_opened_on_a_host_that_its_ssh_can_reach() {
    let home = Home::up();
    home.run("cursor").fails(255, "cursor is not on the path");
    // As Remote-SSH does, with the user's own configuration.
    home.write(
        "code",
        "#!/bin/sh\necho \"$@\"; exec ssh -F ~/.ssh/config \"${2#ssh-remote+}\" \"cd $3 && pwd\"",
    );
    std::fs::set_permissions(home.file("code"), PermissionsExt::from_mode(0o755)).unwrap();
    home.sh("mkdir shop").ok();
    let code =
        |options: &str| home.laptop(&format!("PATH=$PWD:$PATH umbra code --remote-ssh {options}"));
    code("").fails(255, "run code on this machine; say so with --yes");
    assert!(!home.file(".ssh").exists());
    let opened = code("--yes --workspace shop -- --new-window").ok();
    assert_eq!(
        opened,
        "--remote ssh-remote+dev.umbra /home/dev/shop --new-window\n/home/dev/shop\n"
    );

    // The question is asked once for each CVM.
    code("").ok();
    home.ok("cvm launch other");
    let terminal = Terminal::open(&home, 200, 30);
    terminal
        .enter("PATH=$PWD:$PATH umbra code --remote-ssh --cvm other; echo code $?")
        .shows("[y/N]");
    terminal.enter("n").shows("code 255").screen().lacks("ssh-remote");
    terminal.enter("clear; PATH=$PWD:$PATH umbra code --remote-ssh --cvm other").shows("[y/N]");
    terminal.enter("y").shows("ssh-remote+other.umbra");
    code("--cvm other").ok();
}

#[test]
fn a_tunnel_leads_to_a_port_of_the_sandbox_also_after_its_node_has_restarted() {
    in_private_network(|| {
        let home = Home::up();
        let _server = home.spawn("ssh --name web -- python3 -m http.server --bind 127.0.0.1 3000");
        let _tunnel = home.spawn("tunnel 8000:3000");
        let answers = || {
            let Ok(mut stream) = TcpStream::connect("127.0.0.1:8000") else { return false };
            std::io::Write::write_all(&mut stream, b"GET / HTTP/1.0\r\n\r\n").is_ok()
                && read_all(stream).contains(".bashrc")
        };
        eventually("the server answers", answers);
        home.run("tunnel 8000:1").fails(1, "cannot listen on port");
        home.kill("dev");
        home.ok("cvm start dev");
        eventually("the server answers again", answers);
    });
}
