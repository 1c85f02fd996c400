//! Limits on sessions, and on what a sandbox reports about them.

use super::*;

#[test]
fn a_session_starts_with_variables_up_to_the_limits() {
    let home = Home::up();
    for prefix in ["a", "b", "c", "d"] {
        home.attach(prefix, &variables(prefix, 200, 1).to_string());
    }
    home.attach("last", "");
    let enter = |count, length| {
        home.feed(
            "profile configure last --policy-file - --wait",
            variables("e", count, length).to_string(),
        )
        .ok();
        home.capped("ssh -- sudo true", "")
    };
    holds(&[100, 101, 200], "900 variables", |count| enter(count, 1));
    holds(&[12, 13, 95], "100 KiB", |count| enter(count, 8 * KIB));
    home.nodes_kept_within_the_cap();
}

#[test]
fn a_list_of_sessions_is_taken_up_to_the_limit() {
    let home = Home::up();
    home.sh("mkdir /run/umbra-sessions/one; touch /run/umbra-sessions/one/command").ok();
    holds(&[4 * MIB - KIB, 16 * MIB], "4 MiB", |size| {
        let stat = format!("#!/bin/sh\nprintf %0{size}d 0");
        home.feed("ssh -- sudo install /dev/stdin /usr/bin/stat", stat).ok();
        home.capped("ps", "")
    });
    home.nodes_kept_within_the_cap();
}

#[test]
fn a_sessions_history_is_shown_again_up_to_the_limit_and_the_session_goes_on_past_it() {
    let home = Home::up();
    let started = home.spawn("ssh --name job -- cat");
    eventually("it has started", || column(&home.json("ps"), "name") == ["job"]);
    started.finish(b"\x1c").warns("Detached");
    holds(&[2 * MIB - KIB, 8 * MIB], "not restored", |size| {
        let history = format!("{{ head -c {} /dev/zero; echo restored; }}", size / 4 * 3);
        let base64 = format!("#!/bin/sh\n{history} | /usr/bin/base64 -w0");
        home.feed("ssh -- sudo install /dev/stdin /usr/local/bin/base64", base64).ok();
        let is = |state| eventually(state, || column(&home.json("ps"), "state") == [state]);
        is("detached");
        let mut attached = home.spawn("attach job");
        let shown = std::thread::scope(|scope| {
            // The session attaches only after megabytes have been read, which is too slow unbuffered.
            let mut output = std::io::BufReader::new(attached.0.stdout.as_mut().unwrap());
            let shown = scope.spawn(move || read_until(&mut output, "typed"));
            is("attached");
            attached.0.stdin.as_mut().unwrap().write_all(b"typed\n").unwrap();
            shown.join().unwrap()
        });
        attached.finish(b"\x1c").warns("Detached");
        if shown.contains("restored") { Ok(()) } else { Err("not restored".into()) }
    });
    home.nodes_kept_within_the_cap();
}
