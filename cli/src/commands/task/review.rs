//! `task diff`, `pull`, `update` and `drop`.

use anyhow::Result;
use serde_json::{Value, json};
use umbra_rules::Name;
use umbra_transfer::{Obstacle, PulledBranch};

use super::{find, pager};
use crate::advice::explain;
use crate::commands::sandbox::copy_report;
use crate::context::Context;
use crate::input;
use crate::output::{self, counted, sanitize};

pub(super) async fn diff(context: &Context, name: &Name, is_stat: bool) -> Result<()> {
    let (client, task) = find(context, name).await?;
    let (diff, left_behind) = task.diff(&client, is_stat).await?;
    warn_of_left_behind(&left_behind);
    if context.json {
        output::json(
            &json!({"name": name, "diff": String::from_utf8_lossy(&diff), "left_behind": left_behind}),
        );
    } else if diff.is_empty() {
        output::note(format_args!("Task {name} has changed nothing."));
    } else {
        pager::show_diff(&diff, task.checkout.local())?;
    }
    Ok(())
}

fn warn_of_left_behind(paths: &[String]) {
    if !paths.is_empty() {
        output::warn(format_args!(
            "git cannot bring all that is in {}, because of a nested repository, an unreadable file or one that is kept out of commits; `umbra cp` can",
            output::some_of(paths, 20)
        ));
    }
}

pub(super) async fn pull(context: &Context, name: &Name) -> Result<()> {
    let (client, mut task) = find(context, name).await?;
    let pulled = task.pull(&client).await?;
    let mut lines =
        Vec::from_iter(pulled.branches.iter().flat_map(|it| describe(it, &task.branch)));
    if lines.is_empty() {
        lines.push(format!("Task {name} has no commit and no file yet."));
    }
    let left_behind = Vec::from_iter(pulled.left_behind.iter().map(ToString::to_string));
    let own = pulled.branches.first().filter(|branch| branch.top.is_empty());
    let auto_run =
        Value::from_iter(pulled.notes.auto_run.iter().flatten().map(ToString::to_string));
    let value = json!({
        "name": name, "branch": task.branch, "ref": own.map(|it| it.name.to_string()),
        "commit": own.map(|it| &it.commit), "uncommitted": own.is_some_and(|it| it.is_uncommitted),
        "auto_run": auto_run, "left_behind": left_behind,
    });
    context.result(value, Vec::from_iter(lines.iter().map(|line| sanitize(line))).join("\n"));
    copy_report::print_received(&pulled.notes, None);
    warn_of_left_behind(&left_behind);
    Ok(())
}

fn describe(pulled: &PulledBranch, branch: &str) -> Vec<String> {
    let PulledBranch { top, name, commit, .. } = pulled;
    let place = if top.is_empty() { String::new() } else { format!(" in {top}") };
    let elsewhere = |why: &str| {
        format!(
            "{branch}{place} {why}, so the task's work is at {name}. Merge it with `git merge {name}`."
        )
    };
    let mut lines = vec![match &pulled.obstacle {
        None if pulled.is_unchanged => format!("{branch}{place} is up to date, at {commit:.12}."),
        None => format!("{branch}{place} is now at {commit:.12}."),
        Some(Obstacle::CheckedOut) => elsewhere("is checked out"),
        Some(Obstacle::OtherCommits) => elsewhere("has commits that are not this task's"),
        Some(Obstacle::Branch(other)) => {
            elsewhere(&format!("cannot exist beside your branch {other}"))
        }
    }];
    lines.extend(pulled.replaced.iter().map(|old| {
        format!("The task has rewritten or dropped commits that you pulled before. They end at {old:.12}.")
    }));
    lines.extend(pulled.is_uncommitted.then(|| {
        "Its last commit is the task's uncommitted work, which the next pull replaces.".into()
    }));
    lines.extend(pulled.has_users_changes.then(|| {
        "The task began with uncommitted changes of yours. If you still have them, `git stash -u` before you merge.".into()
    }));
    lines.extend(
        pulled
            .others
            .iter()
            .take(20)
            .map(|(theirs, ours)| format!("The task's {theirs}{place} is at {ours}.")),
    );
    lines
}

pub(super) async fn update(context: &Context, name: &Name) -> Result<()> {
    let (client, mut task) = find(context, name).await?;
    let commits = task.update(&client).await?;
    let text = format!(
        "Task {name} has your branches as laptop/NAME. The one that it began from has {}; there, `git merge laptop` or `git rebase laptop` takes them in.",
        counted(commits, "new commit")
    );
    context.result(json!({"name": name, "commits": commits}), text);
    Ok(())
}

pub(super) async fn drop(context: &Context, name: &Name) -> Result<()> {
    let (client, task) = find(context, name).await?;
    let client = &client;
    if !context.yes {
        let mut losses = Vec::new();
        match task.has_unsaved_work(client).await {
            Ok(is_unsaved) => {
                losses.extend(is_unsaved.then(|| "work that was neither pulled nor pushed".into()))
            }
            Err(error) => losses.push(sanitize(&format!(
                "any work in it, which cannot be checked ({})",
                explain(&error)
            ))),
        }
        let snapshots = task.own_snapshots(client).await.unwrap_or_default();
        losses.extend(
            (!snapshots.is_empty()).then(|| format!("its snapshots {}", output::list(snapshots))),
        );
        input::confirm(
            losses.is_empty(),
            &format!("delete task {name}, with {}", losses.join(", and ")),
        )?;
    }
    task.remove(client).await?;
    context.result(json!({"dropped": name}), format_args!("Dropped task {name}."));
    Ok(())
}
