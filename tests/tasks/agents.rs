//! Tasks that run the real Claude Code and Codex, against mocks of their APIs.

use super::*;
use crate::harness::models::{anthropic, body, last_turn, openai};
use crate::harness::origin::Origin;

#[test]
fn one_command_takes_claude_from_a_new_home_and_a_checkout_to_a_pulled_branch() {
    let machine = Machine::new();
    let origin = machine.inside(|| Origin::answering(true, anthropic));
    let home = machine
        .home_with_public("api.anthropic.com", &origin)
        .in_checkout()
        .with("SUDO_USER", "alice");
    let settings = json!({"model": "claude-made-up", "env": {"TRACKER": "key-of-tracker"}});
    home.laptop(&format!(
        "echo {{}} >package-lock.json; cd; echo registry=http://127.0.0.1:9/ >.npmrc; mkdir -p .claude/{{projects,skills/review}}; cd .claude
        echo 'Always be brief.' >CLAUDE.md; echo '{settings}' >settings.json; echo {} >skills/review/key
        echo own-login >.credentials.json; echo own-history | tee history.jsonl >projects/a
        ln -s ../../history.jsonl skills/review/link; echo 'api_key: own-key-9f8e7d6c5b4a3928' >skills/review/config.yaml
        echo 'api_key: YOUR_API_KEY_GOES_HERE' | tee skills/review/SKILL.md >statusline-command.sh",
        leaked_key()
    ))
    .ok();
    let ran = home.feed("claude --yes -- -p hello", TOKEN);
    ran.stderr.has("1 commit").has("skills/review/key").has("env.TRACKER");
    assert_eq!(ran.ok(), "the turn is complete\n");
    home.ok("task pull shop");
    home.git("log --format=%an:%s umbra/alice/shop").has("Alice A:By-the-agent");

    let turn = last_turn(&origin);
    assert_eq!(turn.header("x-api-key"), Some(TOKEN));
    body(&turn)
        .has("Always be brief.")
        .has("claude-made-up")
        .has("umbra/alice/shop")
        .has("umbra why")
        .lacks(TOKEN);
    assert_eq!(home.cvm("task-shop")["profiles"], json!(["claude", "npm"]));
    home.in_task("shop", "! grep -rsE 'own-login|own-history|own-key|key-of-tracker|ghp_' ~/.claude ~/.umbra; echo theirs >~/.claude/CLAUDE.md");

    home.in_task("shop", "cat ~/.claude/{skills/review/SKILL.md,statusline-command.sh}");

    // Typed again, it asks nothing, and goes on with the same conversation.
    home.ok("claude -- -p 'second prompt'");
    body(&last_turn(&origin)).has("hello").has("second prompt");
    assert_eq!(column(&home.json("task list"), "commits"), ["1"]);
    assert_eq!(home.in_task("shop", "cat ~/.claude/CLAUDE.md"), "theirs\n");
    assert_eq!(std::fs::read(home.file(".claude/CLAUDE.md")).unwrap(), b"Always be brief.\n");
}

/// A home in a checkout, whose `agent` is connected to `origin`.
fn connected(agent: &str, host: &str, origin: &Origin) -> Home {
    let home = Home::up();
    home.attach("hosts", &origin.listed_as(host));
    home.write("ca.pem", &origin.ca);
    home.feed(&format!("{agent} connect --ca ca.pem"), TOKEN).ok();
    home.in_checkout().with_desktop()
}

/// Leaves the agent waiting, restarts everything, and checks that it has its conversation again.
fn waits_and_resumes(agent: &str, home: &Home, origin: &Origin) {
    let terminal = Terminal::open(home, 120, 40);
    terminal
        .enter(&format!("umbra {agent} -- --model made-up 'first prompt'"))
        .shows("the turn is complete");
    home.is_notified("Task shop is waiting for you");
    assert_eq!(
        [&home.task("shop")["state"], &home.task("shop")["commits"]],
        [&json!("waiting"), &json!(1)]
    );
    terminal.press("C-\\").shows("umbra task attach shop");

    home.ok("down --yes");
    home.run("up").warns("has resumed");
    eventually("it waits again", || home.task("shop")["state"] == "waiting");
    terminal.enter(&format!("clear; umbra {agent}")).shows("the turn is complete");
    terminal.paste("second prompt");
    terminal.shows("second prompt").press("Enter");
    eventually("the model is asked", || body(&last_turn(origin)).contains("second prompt"));
    let turn = body(&last_turn(origin));
    assert_eq!(turn.has("made-up").has("umbra/alice/shop").matches("first prompt").count(), 1);
}

#[test]
fn claude_reports_that_it_waits_and_resumes_its_conversation_after_a_restart() {
    let origin = Origin::answering(true, anthropic);
    waits_and_resumes("claude", &connected("claude", "api.anthropic.com", &origin), &origin);
}

#[test]
fn codex_reports_that_it_waits_and_resumes_its_conversation_after_a_restart() {
    let origin = Origin::answering(false, openai);
    let home = connected("codex", "api.openai.com", &origin);
    waits_and_resumes("codex", &home, &origin);
    home.ok("codex --task batch -- exec one").has("the turn is complete");
    home.ok("codex --task batch -- exec two");
    body(&last_turn(&origin)).has("\"one\"").has("\"two\"");
}
