//! Held and filed requests, as `request list` and `request watch` print them.

use serde_json::{Value, json};
use umbra_client::Client;
use umbra_client::policy::inbox::Held;
use umbra_client::policy::{AccessRequest, Policies};

use crate::output;

pub(super) const HEADINGS: [&str; 6] =
    ["ID", "FILED", "CVM", "STATE", "REQUEST", "THE SANDBOX'S REASON"];

pub(super) type Entry = (Value, [String; 6]);

/// A held request on one line: its method and URL, and what it would do.
pub(crate) fn describe_held(Held { request, .. }: &Held) -> String {
    match request.actions.is_empty() {
        true => request.request.clone(),
        false => format!("{} ({})", request.request, request.actions),
    }
}

pub(super) fn held(client: &Client, held: &Held) -> Option<Entry> {
    let Held { id, request, .. } = held;
    let team = client.team();
    let cvm = team.cvms.get(&request.cvm)?;
    let value = json!({
        "id": id, "time": output::timestamp(request.time), "cvm": cvm.name,
        "owner": team.name_of(&cvm.owner), "request": request.request, "reason": null,
        "state": "held", "rule": null, "proposal": null,
        "refs": request.actions.refs, "tools": request.actions.tools,
        "mutations": request.actions.mutations, "expires": output::timestamp(request.expires),
    });
    let age = output::age(request.time, client.now());
    Some((
        value,
        [id.short(), age, client.cvm_name(cvm), "held".into(), describe_held(held), String::new()],
    ))
}

pub(super) fn filed(
    client: &Client,
    policies: &mut Policies,
    request: &AccessRequest,
) -> Option<Entry> {
    let team = client.team();
    let cvm = team.cvms.get(&request.cvm)?;
    let rule = request.rule(policies.get(request.cvm)).ok();
    let proposal = rule.as_ref().and_then(|rule| request.proposal(client, rule));
    let target = request.target.to_string();
    let state = proposal.map_or("open", |_| "proposed");
    let value = json!({
        "id": request.id, "time": output::timestamp(request.time), "cvm": cvm.name,
        "owner": team.name_of(&cvm.owner), "request": target, "reason": request.reason,
        "state": state, "rule": rule, "proposal": proposal,
        "refs": [], "tools": [], "mutations": [], "expires": null,
    });
    let age = output::age(request.time, client.now());
    let reason = request.reason.clone()?;
    Some((value, [request.id.short(), age, client.cvm_name(cvm), state.into(), target, reason]))
}
