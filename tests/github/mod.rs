//! `github connect`, with the real git and gh in a sandbox.

mod lfs;
mod schema;
mod server;

use serde_json::json;
use server::Github;

use crate::harness::*;

const HOSTS: [&str; 7] = [
    lfs::UPLOAD_HOST,
    lfs::DOWNLOAD_HOST,
    "github.com",
    "api.github.com",
    "raw.githubusercontent.com",
    "results-receiver.actions.githubusercontent.com",
    "git.example.test",
];
const CLONE: &str = "git clone -q git@github.com:acme/shop.git && cd shop
    git switch -qc umbra/alice/fix && git commit -q --allow-empty -m Fix";

impl Home {
    /// A home for which GitHub's hosts lead to `github`.
    fn at(github: &Github) -> Self {
        let home = Self::up();
        home.attach("hosts", &HOSTS.map(|host| github.origin.listed_as(host)).concat());
        home.write("ca.pem", &github.origin.ca);
        home
    }

    fn connect_github(&self, options: &str) -> Outcome {
        self.feed(&format!("github connect --ca ca.pem {options}"), TOKEN)
    }

    fn in_shop(&self, script: &str) -> Outcome {
        self.sh(&format!("cd shop; exec 2>&1; {script}"))
    }

    /// Runs each line of `commands` in the checkout, and asserts that the gateway makes it fail.
    #[track_caller]
    fn refuses_each(&self, commands: &str) {
        let lines = commands.lines().map(|line| shlex::try_quote(line.trim()).unwrap());
        let script = format!(
            r#"for command in {}; do
                if output=$(eval "$command" 2>&1) || [[ $output != *"Umbra refused"* && $output != *"error: 403"* ]]; then
                    echo "$command gave: $output"
                fi
            done"#,
            Vec::from_iter(lines).join(" ")
        );
        assert_eq!(self.in_shop(&script).ok(), "");
    }
}

#[test]
fn an_agent_pushes_its_branch_and_opens_a_pull_request_and_can_change_nothing_else() {
    let github = Github::start();
    let home = Home::at(&github);
    home.connect_github("--repo acme/shop").fails(0, "acme/shop: pushes to umbra/{member}/*");
    home.sh(&format!("{CLONE}; git push -qu origin HEAD")).ok();
    let job = "gh auth status
        gh pr create --title 'Fix the shop' --body 'Fixes #1' --label bug --reviewer carol --assignee alice
        gh pr edit --title 'Fix the whole shop' --add-label bug
        gh pr ready --undo
        gh pr comment --body 'Ready for review'
        gh pr view; gh pr view 3 --comments; gh pr view 2 --json title,files,commits,reviews,statusCheckRollup
        gh pr list; gh pr list --label bug; gh pr diff; gh pr checks
        gh issue create --title 'Another bug' --body 'Found it' --label bug --assignee alice
        gh issue comment 1 --body 'Working on it'
        gh issue view 1; gh issue view 1 --comments; gh issue list; gh issue list --search 'a bug'
        gh run view 5 --verbose; gh api repos/acme/shop/actions/jobs/6/logs
        gh api --paginate repos/acme/shop/issues
        curl -fsS https://raw.githubusercontent.com/acme/shop/main/file";
    let printed = home.in_shop(job).ok();
    for expected in [
        "Logged in to github.com",
        "https://github.com/acme/shop/pull/3",
        "Fix the whole shop",
        "Ready for review",
        "diff --git",
        "unit-tests",
        "Working on it",
        "Another bug",
        "the job's log",
        "on the second page",
        "a raw file",
    ] {
        printed.has(expected);
    }
    let before = github.changes();
    before.refs.has("refs/heads/umbra/alice/fix");
    home.ok("traffic-logs --limit 1000")
        .has("mutation createPullRequest")
        .has("create refs/heads/umbra/alice/fix");

    // Neither the broadest profile nor an admin's edit widens what the token does.
    home.ok("profile create everything --template internet");
    home.ok("cvm attach dev --profile everything");
    home.ok("profile allow github api.github.com --wait");
    home.in_shop("! git push origin HEAD:main")
        .ok()
        .has("! [remote rejected] HEAD -> main")
        .has("umbra/alice/*");
    home.refuses_each(
        r#"git push --force origin HEAD:carol/work
        git push origin HEAD:umbra/bob/fix
        git push origin HEAD:refs/tags/v1
        git push origin :umbra/alice/fix
        git push origin HEAD:umbra/alice/second HEAD:main
        gh pr merge 3 --merge
        gh pr merge 3 --merge --auto
        gh pr review 2 --approve
        gh pr edit 2 --title Mine
        gh pr close 2
        gh pr view 2 --repo acme/other
        gh issue comment 1 --repo acme/other --body Leak
        gh issue transfer 1 acme/other
        gh issue list --search repo:acme/other
        gh release create v1 --notes Notes
        gh repo edit --description Mine
        gh repo delete acme/shop --yes
        gh secret set KEY --body value
        gh api -X PUT repos/acme/shop/contents/file -f branch=main
        gh api -X PATCH repos/acme/shop/git/refs/heads/main -f sha=1
        gh api repos/acme/shop/merges -f base=main
        gh api -X PUT repos/acme/shop/pulls/3/merge
        gh api -X PATCH repos/acme/shop/pulls/2 -f title=Mine
        gh api repos/acme/shop/actions/workflows/4/dispatches -f ref=main
        gh api repos/acme/shop/hooks -f name=web
        gh api repos/acme/shop/keys -f key=ssh
        gh api repositories/7/keys
        printf '{"body": "%2000000s"}' | gh api repos/acme/shop/issues --input -
        gh api -X PUT repos/acme/shop/collaborators/eve
        gh api repos/acme/shop/transfer -f new_owner=eve
        gh api graphql -f query='{ node(id: "Issue_other_1") { ... on Issue { title } } }'
        gh api graphql -f query='{ viewer { repositories(first: 1) { nodes { name } } } }'
        gh api graphql -f query='mutation { addComment(input: { subjectId: "Issue_other_1", body: "Leak" }) { clientMutationId } }'
        gh api graphql -f query='mutation { addComment: deleteRef(input: { refId: "R_shop" }) { clientMutationId } }'"#,
    );
    // Everything else goes out without the token, so that public repositories can still be read.
    for path in [
        "api.github.com/user/keys",
        "api.github.com/gists -d {}",
        "api.github.com/repositories/8",
        "github.com/acme/other.git/info/refs",
    ] {
        home.curl(&format!("https://{path}")).has(" 401 ");
    }
    assert_eq!(github.changes(), before);
    home.in_shop("gh api -X PATCH repos/acme/shop/pulls/3 -f title=Mine").ok();
    assert_eq!(github.changes().rest_writes.last().unwrap(), "PATCH /repos/acme/shop/pulls/3");
    home.assert_nowhere(TOKEN);
}

#[test]
fn connect_takes_the_checkouts_remote_and_holds_pushes_that_could_get_the_secrets_of_ci() {
    let github = Github::start();
    let home = Home::at(&github);
    home.connect_github("").fails(4, "give --repo OWNER/REPO, or --all-repos");
    home.laptop("git init -q && git remote add origin git@github.com:acme/shop.git").ok();
    github.set_workflow("on: push\njobs: { test: { env: { KEY: '${{ secrets.DEPLOY_KEY }}' } } }");
    home.connect_github("")
        .fails(0, "ci.yml runs on push")
        .stderr
        .has("DEPLOY_KEY")
        .has("each push is held");

    // git sends a probe before a push of this size, and the owner is still asked only once.
    home.sh(&format!(
        "{CLONE}; head -c 2M /dev/urandom >large; git add large; git commit -qm Large"
    ))
    .ok();
    let before = github.changes();
    let push = || home.spawn("ssh -- git -C shop push origin HEAD");
    let denied = push();
    let held = home.held();
    assert_eq!(held["refs"][0]["ref"], "refs/heads/umbra/alice/fix");
    home.ok(&format!("request deny {}", held["id"]));
    denied.finish(b"").fails(1, "alice has denied it");
    assert_eq!(github.changes(), before);
    let approved = push();
    home.ok(&format!("request approve {}", home.held()["id"]));
    approved.finish(b"").ok();

    home.connect_github("--no-hold-pushes --push 'agent/*'").fails(0, "DEPLOY_KEY");
    home.in_shop("git push origin HEAD:agent/fix && ! git push origin HEAD:umbra/alice/second")
        .ok();
    home.connect_github("--repo acme/other --read-only").fails(0, "acme/shop: pushes to agent/*.");
    // A new token keeps those limits, and replaces the old one only if GitHub accepts it.
    home.feed("github connect --ca ca.pem", "mistyped").fails(1, "the earlier token stays");
    github.grant_workflow_scope();
    home.connect_github("--repo acme/other")
        .fails(0, "acme/other: read only")
        .stderr
        .has("agent/*, each held");
    home.in_shop(
        "git fetch -q https://github.com/acme/other.git && gh issue view 1 --repo acme/other",
    )
    .ok();
    home.refuses_each("git push https://github.com/acme/other.git HEAD:agent/fix\ngh issue comment 1 --repo acme/other --body a");

    home.connect_github("--all-repos --no-hold-pushes").ok();
    home.in_shop("git push https://github.com/acme/other.git HEAD:umbra/alice/fix").ok();
    home.refuses_each("git push https://github.com/acme/other.git HEAD:main\ngh api gists -f a=b");
    assert_eq!(github.changes().mutations, [""; 0]);
}

#[test]
fn an_enterprise_server_gets_the_same_limits() {
    let github = Github::start();
    let home = Home::at(&github);
    home.connect_github("--repo https://git.example.test/acme/shop")
        .fails(4, "--host git.example.test");
    home.connect_github("--host git.example.test --repo acme/shop").ok();
    home.sh(&CLONE.replace("github.com", "git.example.test")).ok();
    home.in_shop("git push -qu origin HEAD && gh pr create --fill").ok().has("/pull/3");
    home.refuses_each(
        "git push origin HEAD:main\ngh pr merge 3 --merge\ngh api repos/acme/shop/hooks",
    );
    assert_eq!(github.changes().mutations, ["createPullRequest"]);
}

#[test]
fn graphql_is_not_opened_to_a_colleagues_token_that_has_no_limits() {
    let github = Github::start();
    let alice = Home::founded();
    alice.write("hosts.toml", HOSTS.map(|host| github.origin.listed_as(host)).concat());
    alice.ok("profile create hosts --policy-file hosts.toml");
    alice.write("ca.pem", &github.origin.ca);
    let bob = alice.invite("bob");
    bob.feed("secret set github --host api.github.com --host github.com", TOKEN).ok();
    let allows_graphql = || {
        alice.run("profile check --profile github POST https://api.github.com/graphql").code
            == Some(0)
    };
    alice.connect_github("--repo acme/shop").fails(0, "the token of bob");
    assert!(!allows_graphql());
    bob.ok("secret remove github");
    alice.connect_github("--repo acme/shop").ok();
    assert!(allows_graphql());
    let grant = json!({"id": 7, "push_branches": ["umbra/{member}/*"], "holds_pushes": false});
    assert_eq!(alice.json("secret list")[0]["github"]["repositories"]["acme/shop"], grant);
}

#[test]
fn git_lfs_pushes_and_fetches_through_signed_requests_to_s3() {
    let github = Github::start();
    let home = Home::at(&github);
    home.connect_github("--repo acme/shop").ok();
    let script = "git lfs install; git lfs track '*.bin'; head -c 2M /dev/urandom >model.bin
        git add .; git commit -qm Model; git push -q origin HEAD
        git clone -qb umbra/alice/fix https://github.com/acme/shop ../again; cmp model.bin ../again/model.bin";
    home.sh(&format!("set -e; {CLONE}; {script}")).ok();
    home.ok("traffic-logs").has(lfs::UPLOAD_HOST).has(lfs::DOWNLOAD_HOST);
}
