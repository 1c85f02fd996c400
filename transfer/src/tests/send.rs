//! Nothing that git would not share is sent.

use super::*;

const FILES: &str = "find . -name .git -prune -o ! -type d -printf '%P\\n' | LC_ALL=C sort | xargs";

#[test]
fn untracked_files_are_sent_unless_ignored() {
    let world = World::shop(
        "echo secret >.env; mkdir -p node_modules/a empty; touch node_modules/a/b notes src/x.log local forced.log
        echo local >.git/info/exclude; git add -f forced.log; rm src/b",
    );
    assert_eq!(names(&world.send("shop").ignored), ".env local node_modules/ src/x.log");
    assert_eq!(world.agent(FILES), ".gitignore README forced.log notes src/a\n");
    world.assert_same("test -d empty; git status -s");
}

#[test]
fn included_and_explicitly_named_paths_are_sent() {
    let script = "echo $KEY >.env; mkdir -p node_modules/{a,b}; touch node_modules/{a,b}/{x,y.log} src/x.log";
    let world = World::shop(script).including(&["./.env", "node_modules/a/"]);
    assert_eq!(names(&world.send("shop").ignored), "node_modules/ src/x.log");
    assert_eq!(
        world.agent(FILES),
        ".env .gitignore README node_modules/a/x node_modules/a/y.log src/a src/b\n"
    );

    let world = World::shop(script);
    assert_eq!(names(&world.send("shop/node_modules").ignored), "");
    world.try_send("shop/.env", "work").unwrap();
    assert_eq!(world.agent(FILES), ".env a/x a/y.log b/x b/y.log\n");
}

#[test]
fn a_folder_within_a_checkout_obeys_the_rules_above_it() {
    let world = World::shop("touch src/.env src/new src/c.tmp; echo 'src/*.tmp' >>.gitignore");
    assert_eq!(names(&world.send("shop/src").ignored), ".env c.tmp");
    assert_eq!(world.agent(FILES), "a b new\n");
}

#[test]
fn an_untracked_file_with_a_key_is_withheld() {
    let files = r#"echo "token: $KEY" >notes; echo $KEY | base64 >encoded; echo $KEY | iconv -t UTF-16 >wide
        { head -c 3M /dev/zero; echo " $KEY"; } >large; echo DB_PASSWORD=hunter22 | tee .env.local >.env.example
        echo https://me:hunter22@host.test >.git-credentials; echo DEBUG=1 >.env.test; echo plain >plain"#;
    let keys = ".env.local .git-credentials encoded large notes wide";
    let world = World::shop(&format!("echo $KEY >fixture; git add fixture; {files}"));
    assert_eq!(names(&world.send("shop").withheld), keys);
    let output = world.agent(FILES);
    assert_eq!(output, ".env.example .env.test .gitignore README fixture plain src/a src/b\n");

    let world =
        World::new(&format!("mkdir shop; cd shop; {files}; echo '*.log' >.gitignore; touch a.log"));
    assert_eq!(names(&world.send("shop").withheld), keys);
    assert_eq!(world.agent(FILES), ".env.example .env.test .gitignore plain\n");
    assert_eq!(
        names(&world.including(&["notes"]).send("shop").withheld),
        keys.replace("notes ", "")
    );
}

#[test]
fn a_file_that_git_encrypts_is_withheld() {
    let world = World::shop(
        "git config filter.git-crypt-prod.clean 'tr a-z b-za'; echo 'vault filter=git-crypt-prod' >.gitattributes
        echo hunter >vault; git add .; git commit -qm vault",
    );
    assert_eq!(names(&world.send("shop").withheld), "vault");
    assert_eq!(world.agent("test ! -e vault; git status -s; git show HEAD:vault"), "ivoufs\n");
}

/// Adds to the current repository every kind of secret that must not be sent.
const SECRETS: &str = r#"git remote remove origin 2>/dev/null || true
    git remote add origin https://me:SECRET@host.test/a.git; git remote add other https://SECRET@host.test/b
    git config http.extraHeader 'Authorization: SECRET'; git config credential.helper '!echo SECRET'
    git config url.https://SECRET@host.test/.insteadOf gh:; git config branch.main.pushRemote https://SECRET@host.test/c
    git config remote.origin.proxy http://me:SECRET@proxy.test; git config alias.x '!SECRET'
    dir=$(git rev-parse --git-dir); mkdir -p "$dir/hooks"; echo SECRET | tee "$dir"/{hooks/pre-push,FETCH_HEAD} >"$dir/notes.txt"
    echo SECRET-stashed >stashed; git stash -uq; echo SECRET-dangling | git hash-object -w --stdin
    echo SECRET-dropped >dropped; git add dropped; git commit -qm SECRET; git rev-parse HEAD >"$dir/REBASE_HEAD"; git reset -q --hard HEAD~
    git update-ref refs/remotes/origin/main HEAD; git branch topic; git tag -am tag v1; git repack -qadk"#;

#[test]
fn history_is_sent_without_credentials_hooks_stashes_or_unreachable_objects() {
    let world = World::shop(&format!(
        "git clone -q . ../library; git submodule -q add ../library; git commit -qm library
        git config submodule.library.url https://SECRET@host.test/library
        for top in . library; do (cd $top; {SECRETS}); done; git clone -q --bare . nested.git; git -C nested.git config http.extraHeader SECRET"
    ));
    world.send("shop");
    let refs =
        "git for-each-ref refs/heads refs/tags refs/remotes; git log --format=%H; git status -s";
    for top in [".", "library"] {
        world.assert_same(&format!("cd {top}; {refs}"));
        let inspect =
            "git remote get-url origin; git stash list; git fsck --unreachable --no-reflogs";
        assert_eq!(world.agent(&format!("cd {top}; {inspect}")), "https://host.test/a.git\n");
    }
    let search = "grep -rl SECRET . || true
        for top in . library nested.git; do git -C $top cat-file --batch-all-objects --batch | grep -a SECRET || true; done";
    assert_eq!(world.agent(search), "");
    assert!(world.user(search).contains("SECRET-stashed"));
    assert_eq!(world.agent("git -C nested.git log -1 --format=%s"), "library\n");
}

#[test]
fn a_tracked_folder_that_has_become_a_link_is_not_followed() {
    let world =
        World::shop("mkdir ../outside; echo secret >../outside/a; rm -r src; ln -s ../outside src");
    world.send("shop");
    assert_eq!(world.agent("readlink src; grep -rl secret .. || true"), "../outside\n");
}

#[test]
fn nothing_that_the_repository_configures_is_run() {
    let world = World::shop(
        r#"echo '* filter=x' >.gitattributes; ran="touch ../ran; cat"; echo three >src/a
        git config filter.x.clean "$ran"; git config core.fsmonitor "$ran"; mkdir -p .git/hooks
        for hook in reference-transaction post-index-change; do printf '#!/bin/sh\ntouch ../ran' | install /dev/stdin .git/hooks/$hook; done
        touch -d tomorrow README"#,
    );
    world.run("echo four | tee README >src/a; git commit -qam third");
    world.undo();
    assert_eq!(world.laptop("ls; git -C shop status >/dev/null 2>&1; ls"), "shop\nran\nshop\n");
}

#[test]
fn sending_again_keeps_the_commits_that_only_the_sandbox_has() {
    let world = World::shop("");
    world.send("shop");
    world.agent(
        "git commit -qm theirs --allow-empty; git branch side; touch own; echo edited >src/a",
    );
    world.user("echo three >README; git commit -qam mine");
    let saved = world.send("shop").replaced_work.unwrap();
    assert_eq!(
        world.agent(&format!(
            "git show {saved}uncommitted:src/a; git update-ref -d {saved}uncommitted"
        )),
        "edited\n"
    );
    assert_eq!(world.send("shop").replaced_work, None);
    let inspect = "cat README; git log -1 --format=%s; git status -s; git for-each-ref --format='%(subject)' refs/umbra refs/heads/side";
    assert_eq!(world.agent(inspect), "three\nmine\n?? own\ntheirs\ntheirs\n");
}

#[test]
fn a_failed_send_leaves_the_sandbox_unchanged() {
    let world = World::shop("head -c 1M /dev/urandom >large");
    world.send("shop");
    world.user("head -c 1M /dev/urandom >large; echo three >README");
    world.shell("sandbox", "echo old >file");
    let before = tree(&world.path("sandbox"));
    // The second length ends between two entries, which tar accepts as the end of the archive.
    for length in [600_000, 1536] {
        world.replace_program("tar", &format!("#!/bin/sh\nhead -c {length} | /usr/bin/tar \"$@\""));
        for (from, to) in [("shop/.", "work"), ("shop", "new"), ("shop/large", "file")] {
            world.try_send(from, to).unwrap_err();
            assert!(tree(&world.path("sandbox")) == before, "{from} {length}");
        }
    }
    world.shell("bin", "rm tar");
    world.user("rm -r src; touch src");
    let error = world.try_send("shop/.", "work").unwrap_err();
    assert!(error.to_string().contains("work/src is a file on one side"));
    assert!(tree(&world.path("sandbox")) == before);
}

#[test]
fn names_of_any_kind_go_in_and_come_back() {
    let make = r#"mkdir -p -- "$1"/{'a b',-x,':(top)'}; cd -- "$1"; long=$(printf %0200d 0)
        touch -- 'a b/*' -x/-y ':(top)/[a]' $'line\nbreak' $'\xff\xfe' 'back\slash' 'é' $long; ln -s ./-x//-y link"#;
    let world = World::shop(&format!("set -- one; {make}"));
    world.run(&format!("set -- two; {make}"));
    assert_eq!(tree(&world.path("sandbox/work")), tree(&world.path("laptop/shop")));
    assert_eq!(tree(&world.path("laptop/shop/two")).len(), 12);
}

#[test]
fn a_key_hidden_by_skip_worktree_or_assume_unchanged_is_withheld() {
    let world = World::shop(
        "git update-index --skip-worktree README src/b; git update-index --assume-unchanged src/a
        echo $KEY | tee README >src/a; echo harmless >src/b",
    );
    assert_eq!(names(&world.send("shop").withheld), "README src/a");
    assert_eq!(world.agent(&format!("git status -s; {FILES}")), ".gitignore src/b\n");
}

#[test]
fn umbras_own_folder_is_neither_sent_nor_written_to() {
    let world = World::shop("mkdir -p ci/home; echo secret >ci/home/key; touch ci/script")
        .including(&["*"]);
    assert_eq!(names(&world.send("shop").withheld), "ci/home/");
    world.run("test ! -e ci/home; mkdir ci/home; touch ci/home/planted ci/fine");
    assert_eq!(world.user("find ci -type f | sort"), "ci/fine\nci/home/key\nci/script\n");
}

#[test]
fn a_baselines_folder_is_read_without_the_rest() {
    let world = World::shop("");
    let path = world.path("baseline");
    let baseline = world.send("shop").baseline;
    baseline.save(&path).unwrap();
    world.shell("", "truncate -s -100 baseline");
    Baseline::load(&path).unwrap_err();
    assert_eq!(Baseline::load_folder(&path).unwrap().unwrap(), baseline.folder());
}

#[test]
fn a_key_or_password_is_found_in_utf16_with_or_without_a_byte_order_mark() {
    let world = World::new(
        r#"mkdir shop; cd shop; for form in 16 16LE 16BE; do
            echo "token: $KEY" | iconv -t UTF-$form >key$form
            echo DB_PASSWORD=hunter22 | iconv -t UTF-$form >.env.$form
            echo plain | iconv -t UTF-$form >plain$form
        done"#,
    );
    let withheld = ".env.16 .env.16BE .env.16LE key16 key16BE key16LE";
    assert_eq!(names(&world.send("shop").withheld), withheld);
    assert_eq!(world.agent(FILES), "plain16 plain16BE plain16LE\n");
}
