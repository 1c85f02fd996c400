//! The laptop's own tools on a sandbox, and files going both ways.

use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;

use crate::harness::terminal::Terminal;
use crate::harness::*;

impl Home {
    /// Runs a shell script on the device, with `umbra` on its path.
    fn laptop(&self, script: &str) -> Outcome {
        let binary = std::path::Path::new(env!("CARGO_BIN_EXE_umbra")).parent().unwrap().display();
        let path = format!("{binary}:{}", std::env::var("PATH").unwrap());
        Running::start(self.program("bash").args(["-euc", script]).env("PATH", path)).finish(b"")
    }
}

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
    let opened = home.laptop("PATH=$PWD:$PATH umbra code --workspace shop -- --new-window").ok();
    assert_eq!(
        opened,
        "--remote ssh-remote+dev.umbra /home/dev/shop --new-window\n/home/dev/shop\n"
    );
}

#[test]
fn a_tunnel_leads_to_a_port_of_the_sandbox_also_after_its_node_has_restarted() {
    let home = Home::up();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let _server = home.spawn("ssh --name web -- python3 -m http.server --bind 127.0.0.1 3000");
    let _tunnel = home.spawn(&format!("tunnel {port}:3000"));
    let answers = || {
        let Ok(mut stream) = TcpStream::connect(("127.0.0.1", port)) else { return false };
        std::io::Write::write_all(&mut stream, b"GET / HTTP/1.0\r\n\r\n").is_ok()
            && read_all(stream).contains(".bashrc")
    };
    eventually("the server answers", answers);
    home.run(&format!("tunnel {port}:1")).fails(1, "cannot listen on port");
    home.kill("dev");
    home.ok("cvm start dev");
    eventually("the server answers again", answers);
}

#[test]
fn cp_copies_files_and_folders_both_ways_as_cp_does_and_shows_progress() {
    let home = Home::up();
    let script = r#"mkdir -p 'a tree/empty' back; head -c 3M /dev/urandom >'a tree/-big'; echo x >'a tree/run'
        chmod +x 'a tree/run'; ln -s run 'a tree/link'
        umbra cp 'a tree' dev:; umbra cp 'a tree' :renamed; umbra cp 'a tree/run' 'dev:~/renamed/empty'
        umbra cp 'dev:a tree' back; diff -r --no-dereference 'a tree' 'back/a tree'
        umbra cp dev:renamed/empty/run copy; test -x copy; test -x 'back/a tree/run'
        umbra cp dev:/proc/version /dev/stdout | grep Linux; umbra cp dev:/proc/version version; test -s version
        umbra ssh -- sh -ec 'git init -qb trunk new; cd new; echo plain >head; git add .; git -c user.name=a -c user.email=a@b commit -qm one'
        umbra cp dev:new .; grep plain new/head; git -C new log trunk | grep one; test -z "$(git -C new status -s)""#;
    home.laptop(script).ok();
    home.run("cp dev:missing .").fails(1, "No such file");
    home.run("cp one two").fails(4, "CVM:PATH");
    // A FIFO that nobody writes to holds the copy up for as long as it takes to see the bar.
    home.sh("mkfifo slow").ok();
    Terminal::open(&home, 100, 10).enter("umbra cp dev:slow .").shows("] 0 B/0 B");
}

#[test]
fn run_brings_changes_and_commits_back_and_no_hook_configuration_or_way_out() {
    let home = Home::new();
    let before = "git init -qb main project; cd project; mkdir .hooks ../outside; ln -s ../outside out; git config core.hooksPath .hooks
        echo old | tee edited deleted both >.hooks/pre-commit; git add .; git -c user.name=a -c user.email=a@example.test commit -qm first";
    home.laptop(before).ok();
    let config = std::fs::read(home.file("project/.git/config")).unwrap();
    let agent = r#"echo ready; read go; echo new | tee edited both >added; rm deleted; ln -s added fine
        git add .; git -c user.name=a -c user.email=a@example.test commit -qm second
        git config core.fsmonitor evil; mkdir -p .git/hooks; echo evil | tee .git/hooks/post-checkout >.hooks/pre-commit; echo . >.git/commondir
        git init -q --bare bare; git -C bare config core.fsmonitor evil; mkdir sub; echo 'gitdir: ../bare' >sub/.GIT
        rm out; mkdir out; echo evil >out/file; ln -s /etc/passwd absolute; ln -s ../.. sub/up; ln -s .git/config sneaky
        cp /bin/true setuid; chmod 4755 setuid; mkfifo pipe; exit 5"#;
    let mut run = home.spawn(&format!(
        "run --copy project --copy-back -- bash -ec {}",
        shlex::try_quote(agent).unwrap()
    ));
    run.expect("ready");
    home.write("project/both", "mine\n");
    run.finish(b"\n").fails(5, "both has changed here too").fails(5, "could change git's hooks");
    assert_eq!(std::fs::read(home.file("project/.git/config")).unwrap(), config);
    let after = "cd project; cat edited fine both both.sandbox .hooks/pre-commit; git log --format=%s; stat -c %a setuid; ls -A ../outside
        for gone in deleted .git/hooks/post-checkout .git/commondir bare/HEAD sub/.GIT absolute sub/up sneaky pipe; do
            [ ! -e $gone ] && [ ! -L $gone ] || echo $gone; done";
    assert_eq!(home.laptop(after).ok(), "new\nnew\nmine\nnew\nold\nsecond\nfirst\n755\n");
    assert_eq!(column(&home.json("cvm list"), "name"), ["gateway"]);
}

/// Runs `script` with `--copy-back` in a copy of the folder `project`.
fn copy_back(home: &Home, options: &str, script: &str) -> Outcome {
    let script = format!(
        "git config --global user.name a; git config --global user.email a@example.test; {script}"
    );
    home.run(&format!(
        "run --copy project --copy-back {options} -- bash -ec {}",
        shlex::try_quote(&script).unwrap()
    ))
}

#[test]
fn copy_back_neither_loses_work_nor_wrecks_or_blinds_the_repository() {
    let home = Home::new();
    let before = "git config --global user.name a; git config --global user.email a@example.test
        git init -qb main library; git -C library commit -qm library --allow-empty
        git init -qb main project; cd project; mkdir folder; echo old | tee file folder/inner >Makefile
        git -c protocol.file.allow=always submodule -q add ../library; git add .; git commit -qm first; git branch kept";
    home.laptop(before).ok();
    let agent = "rm -r file folder; mkdir file; echo work | tee file/new >folder; git -C library commit -qm inner --allow-empty
        git checkout -qb feature; git add .; git commit -qm second; git branch -qD kept; git replace HEAD main
        git update-index --skip-worktree Makefile; echo hidden >Makefile";
    assert_eq!(
        copy_back(&home, "", agent).fails(0, "Brought back").stderr.matches("warning").count(),
        0
    );
    let look = "cd project; cat file/new folder; git log --format=%s; git -C library log -1 --format=%s; git status -s; git branch --format='%(refname:short)'";
    let seen = "work\nwork\nsecond\nfirst\ninner\n M Makefile\nfeature\nkept\nmain\n";
    assert_eq!(home.laptop(look).ok(), seen);

    copy_back(&home, "", "rm -rf .git").ok();
    assert_eq!(home.laptop(look).ok(), seen);
    copy_back(&home, "", "git commit -q --amend -m rewritten")
        .warns("on the branch feature.sandbox");
    assert_eq!(
        home.laptop("cd project; git log -1 --format=%s; git log -1 --format=%s feature.sandbox")
            .ok(),
        "second\nrewritten\n"
    );
    copy_back(&home, "--ttl 40s", "echo late >late; sleep 600").fails(255, "time to live");
    assert!(home.file("project/late").exists());
}

#[test]
fn nothing_that_git_would_run_comes_back_however_deep_it_is_kept_nor_a_link_by_way_of_another() {
    let home = Home::new();
    let before = "mkdir outside; git init -q project; cd project; ln -s ../outside out; git config include.path ../first.cfg
        git config -f first.cfg includeIf.onbranch:other.path sub/second.cfg; mkdir sub; git config -f sub/second.cfg include.path third.cfg
        git init -q nested; git -C nested config core.hooksPath hooks; chown -R 61234 nested";
    home.laptop(before).ok();
    copy_back(&home, "", "mkdir nested/hooks; echo '#' | tee sub/third.cfg nested/hooks/pre-commit sub/fine >nested/fine; ln -s out dist").ok();
    assert_eq!(
        home.laptop("cd project; ls . nested sub").ok(),
        ".:\nfirst.cfg\nnested\nout\nsub\n\nnested:\nfine\n\nsub:\nfine\nsecond.cfg\n"
    );
    home.ok("up");
    home.sh("mkdir out; touch out/planted").ok();
    home.run("cp dev:out project").fails(1, "is a link");
    home.ok("cp dev:out project/out");
}

#[test]
fn a_sandbox_that_replaces_tar_cannot_write_outside_the_folder() {
    let home = Home::up();
    let evil = format!(
        r#"#!/usr/bin/python3
import io, sys, tarfile
with tarfile.open(fileobj=sys.stdout.buffer, mode='w|') as out:
    for name, kind, link in [('../up', b'0', ''), ({:?}, b'0', ''), ('hard', b'1', '../secret'), ('here', b'2', '.'),
                             ('chain', b'2', 'here/..'), ('here/../through', b'0', ''), ('here/linked', b'0', ''), ('fine', b'0', '')]:
        entry = tarfile.TarInfo(name)
        entry.type, entry.linkname = kind, link
        out.addfile(entry, io.BytesIO())
"#,
        home.file("absolute")
    );
    home.feed("ssh -- sudo install /dev/stdin /usr/local/bin/tar", evil).ok();
    home.write("secret", "");
    home.run("cp dev:/opt got").fails(0, "../up is left out: it is outside the folder");
    assert_eq!(home.laptop("ls; ls got").ok(), "got\nhome\nsecret\nfine\nhere\n");
}

#[test]
fn a_throwaway_cvm_ends_at_its_time_to_live_even_if_run_was_killed() {
    let home = Home::new();
    home.ok("run -- true");
    let mut run = home.spawn("run --ttl 15s -- sh -c 'echo in; sleep 600'");
    run.expect("in\n");
    let (node, sandbox) =
        (home.json("cvm list")[1]["pid"].as_i64().unwrap() as i32, home.sandbox_pid());
    drop(run);
    eventually("the node and its sandbox have ended", || !is_alive(node) && !is_alive(sandbox));
    assert_eq!(column(&home.json("cvm list"), "name"), ["gateway"]);
    home.ok("run -- true");
    assert!(!files_in(&home.path()).iter().any(|path| path.ends_with("sandbox")));
}
