//! Telling a sandbox why its request failed, and which `umbra` command would allow it.

use http::{HeaderValue, Response, StatusCode, header};
use umbra_ledger::audit::Decision;
use umbra_rules::{Name, Reason, Refusal, Scheme};

use crate::body::{Body, full};
use crate::context::CvmContext;
use crate::failure::Failure;

/// The profiles that `umbra SERVICE connect` creates. Each is for one service and is shared by all
/// the members who use it, so the advice never suggests adding an unrelated rule to one.
const SERVICE_PROFILES: [&str; 3] = ["claude", "codex", "github"];

/// The response to a failed request. `request` is its log entry, in which secrets are redacted.
pub(crate) fn response(
    failure: &Failure,
    request: &Decision,
    context: Option<&CvmContext>,
) -> Response<Body> {
    let line = request_line(request);
    let (kind, text) = match failure {
        Failure::Refused(refusal @ Refusal { reason, detail, .. }) => {
            let advice = advice(refusal, request, context);
            let text = format!(
                "Umbra refused {line}: {detail}.\nReason: {reason}\nRetrying will not help. {advice}\n"
            );
            ("http_request_denied", text)
        }
        Failure::Error { kind, cause, .. } => {
            (*kind, format!("Umbra could not complete {line}: {cause}.\n"))
        }
    };
    let mut response = text_response(failure.status(), text);
    let headers = response.headers_mut();
    if let Ok(status) = HeaderValue::try_from(format!("umbra; error={kind}")) {
        headers.insert("proxy-status", status);
    }
    if let Failure::Refused(refusal) = failure {
        headers.insert("x-umbra-blocked", HeaderValue::from_static("true"));
        headers.insert("x-umbra-block-reason", HeaderValue::from_static(refusal.reason.as_str()));
    }
    response
}

pub(crate) fn text_response(status: StatusCode, text: String) -> Response<Body> {
    let mut response = Response::new(full(text));
    *response.status_mut() = status;
    let plain = HeaderValue::from_static("text/plain; charset=utf-8");
    response.headers_mut().insert(header::CONTENT_TYPE, plain);
    response
}

/// The method and URL of a logged request, such as `GET https://a.test/docs`.
pub(crate) fn request_line(request: &Decision) -> String {
    let Decision { method, scheme, host, port, path, .. } = request;
    match scheme.default_port() == Some(*port) {
        true => format!("{method} {scheme}://{host}{path}"),
        false => format!("{method} {scheme}://{host}:{port}{path}"),
    }
}

/// The first attached profile to which a new rule could be added.
fn general_profile(context: &CvmContext) -> Option<&str> {
    let profiles = context.policy.profiles().iter().filter(|it| **it != Name::of_allowances());
    profiles.map(Name::as_str).find(|name| !SERVICE_PROFILES.contains(name))
}

/// What the agent, or a person outside the sandbox, can do about a refusal.
pub(crate) fn advice(
    refusal: &Refusal,
    request: &Decision,
    context: Option<&CvmContext>,
) -> String {
    let Decision { host, port, scheme, method, .. } = request;
    let cvm = context.map_or("CVM", |context| context.name.as_str());
    let attached = context.and_then(general_profile);
    let by_rule =
        refusal.rule.as_ref().and_then(|rule| Some((rule.profile.as_ref()?.as_str(), &rule.id)));
    let name = by_rule.map(|(profile, _)| profile).or(attached).unwrap_or("work");
    let outside = |commands: &[String]| {
        format!("A person can allow it, outside the sandbox, with:\n  {}", commands.join("\n  "))
    };
    let edit = format!("umbra profile edit {name}");
    match (refusal.reason, by_rule) {
        (Reason::DestinationNotAllowed, _) => {
            let mut allow = format!("umbra profile allow {name} {host}");
            if *scheme != Scheme::Tcp {
                allow += &format!(" --method {method}");
            }
            if *scheme != Scheme::Https {
                allow += &format!(" --scheme {scheme}");
            }
            if scheme.default_port() != Some(*port) {
                allow += &format!(" --port {port}");
            }
            let create = format!("umbra profile create {name}");
            let attach = format!("umbra cvm attach {cvm} --profile {name}");
            let commands =
                if attached.is_some() { vec![allow] } else { vec![create, allow, attach] };
            let ask = "To ask the sandbox's owner for that from in here:\n  umbra request METHOD URL 'why you need it'";
            format!("{}\n{ask}", outside(&commands))
        }
        (Reason::BlockedDestination, Some((_, id))) => {
            outside(&[format!("umbra profile remove-rule {name} {id}")])
        }
        (Reason::PrivateAddress, _) => {
            outside(&[format!("{edit}    # list {host} under private_hosts")])
        }
        (Reason::SecretDetected, _) => format!(
            "Take the secret out of the request. If it is in a conversation's history, every later turn \
             will be refused too: rewind to before it, or start a new conversation. If it is not a secret:\n{}",
            outside(&[format!("{edit}    # change secret_patterns or builtin_secret_patterns")])
        ),
        (Reason::InjectionUnfulfilled, Some(_)) => {
            "The command above is for a person, outside the sandbox.".into()
        }
        (Reason::InjectionUnfulfilled, None) => "A new request will use the new secret.".into(),
        (Reason::InjectionConflict, _) => {
            outside(&[format!("umbra cvm detach {cvm} --profile {name}")])
        }
        (Reason::AmbiguousRequest, _) => {
            "No rule can allow it. Send it in a form that is unambiguous.".into()
        }
        (Reason::BodyUnscannable, _) => {
            "Send the body in UTF-8, plain or under gzip, deflate, br or zstd.".into()
        }
        (Reason::PolicyStale, _) => {
            "A person can see what is wrong, outside the sandbox, with:\n  umbra status".into()
        }
        (Reason::BodyAssertionFailed | Reason::BlockedDestination, _) => outside(&[edit]),
    }
}
