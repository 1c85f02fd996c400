//! What the agent, or a person outside the sandbox, can do about a refusal. Each command that the
//! advice gives is one that the sandbox's owner can run as it stands.

use umbra_ledger::audit::Decision;
use umbra_rules::{Key, Name, Reason, Refusal, Scheme};

use crate::context::CvmContext;

const FILE_A_REQUEST: &str = "To ask the sandbox's owner for that from in here, and wait for the answer:\n  \
    umbra request METHOD URL 'why you need it' --wait";

pub(crate) fn advice(
    refusal: &Refusal,
    request: &Decision,
    context: Option<&CvmContext>,
) -> String {
    let Some(context) = context.filter(|_| refusal.reason != Reason::PolicyStale) else {
        return "A person can see what is wrong, outside the sandbox, with:\n  umbra status".into();
    };
    let outside = |commands: String| {
        format!("A person can allow it, outside the sandbox, with:\n  {commands}")
    };
    let rule = refusal.rule.as_ref().and_then(|rule| Some((rule.profile.as_ref()?, &rule.id)));
    let rule = rule.filter(|(profile, _)| **profile != Name::of_allowances());
    let edit =
        |comment: &str| outside(edit_commands(context, rule.map(|(profile, _)| profile), comment));
    match (refusal.reason, rule) {
        (Reason::DestinationNotAllowed, _) => {
            format!("{}\n{FILE_A_REQUEST}", outside(allow_command(context, request)))
        }
        (Reason::BlockedDestination, Some((profile, id))) => {
            outside(format!("umbra profile remove-rule {profile} {id}"))
        }
        (Reason::PrivateAddress, _) => edit(&format!("    # list {} under private_hosts", request.host)),
        (Reason::SecretDetected, _) => format!(
            "Take the secret out of the request. If it is in a conversation's history, every later turn \
             will be refused too: rewind to before it, or start a new conversation. If it is not a secret:\n{}",
            edit("    # change secret_patterns or builtin_secret_patterns")
        ),
        (Reason::InjectionUnfulfilled, Some(_)) => "The command above is for a person, outside the sandbox.".into(),
        (Reason::InjectionUnfulfilled, None) => "A new request will use the new secret.".into(),
        (Reason::InjectionConflict, Some((profile, _))) if !is_required(context, profile) => {
            outside(format!("umbra cvm detach {} --profile {profile}", cvm_name(context)))
        }
        (Reason::AmbiguousRequest, _) => "Send it in a form that is unambiguous.".into(),
        (Reason::BodyUnscannable, _) => "Send the body in UTF-8, plain or under gzip, deflate, br or zstd.".into(),
        (Reason::NotApproved, _) => {
            "Ask your user first. If you then send it again, it is held again for their answer.".into()
        }
        (Reason::ActionNotAllowed, None) => {
            "No rule can allow it. The token's owner chooses what it may do with `umbra github connect`.".into()
        }
        _ => edit(""),
    }
}

/// The command that allows a destination. It is `cvm allow`, unless that would have no effect.
fn allow_command(context: &CvmContext, request: &Decision) -> String {
    let Decision { host, port, scheme, method, .. } = request;
    let policy = &context.policy;
    if let Some(profile) = request.target().and_then(|target| policy.guarding_profile(&target)) {
        return format!("umbra profile edit {profile}");
    }
    let mut command = match policy.boundary() {
        Some(profile) => format!("umbra profile allow {profile} {host}"),
        None => format!("umbra cvm allow {} {host}", cvm_name(context)),
    };
    if *scheme != Scheme::Tcp {
        command += &format!(" --method {method}");
    }
    if *scheme != Scheme::Https {
        command += &format!(" --scheme {scheme}");
    }
    if scheme.default_port() != Some(*port) {
        command += &format!(" --port {port}");
    }
    command
}

/// The commands that edit `profile`. Without one, they edit an attached profile that is neither the
/// whole team's nor a service's, or else make one.
fn edit_commands(context: &CvmContext, profile: Option<&Name>, comment: &str) -> String {
    let CvmContext { policy, team, .. } = context;
    let cvm = cvm_name(context);
    let is_general = |name: &&Name| {
        team.profile(name).is_some()
            && !is_required(context, name)
            && policy.injections().all(|(profile, _)| profile != *name)
    };
    if let Some(profile) = profile.or(policy.profiles().iter().find(is_general)) {
        return format!("umbra profile edit {profile}{comment}");
    }
    let is_free = |name: &String| team.profiles.values().all(|it| it.name.as_str() != name);
    let numbered = (2..).map(|number| format!("work-{number}"));
    let new = ["work".into()].into_iter().chain(numbered).find(is_free).unwrap_or_default();
    format!(
        "umbra profile create {new}\n  umbra profile edit {new}{comment}\n  umbra cvm attach {cvm} --profile {new}"
    )
}

/// In a team, an admin who ran a command with the bare name would change their own CVM of that name.
fn cvm_name(context: &CvmContext) -> String {
    match context.team.current_members().nth(1) {
        Some(_) => format!("{}/{}", context.team.name_of(&context.owner), context.name),
        None => context.name.to_string(),
    }
}

fn is_required(context: &CvmContext, profile: &Name) -> bool {
    context.team.profile(profile).is_some_and(|it| it.places.contains_key(&Key::Required))
}
