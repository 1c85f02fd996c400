//! One-line descriptions of records, for proposals, histories and the audit log.

use std::collections::{BTreeMap, BTreeSet};

use umbra_ledger::act::{Edit, Power, SandboxRecipe, SetPccs};
use umbra_ledger::audit::Event;
use umbra_ledger::{
    Act, Cvm, CvmId, Hash, Issuer, Ledger, Measurements, MemberId, Place, ProfileId, Record,
    SignOnSetting, TcbPolicy, Team,
};
use umbra_rules::{Item, Key};

use crate::output::{clock, counted, list};

/// What a record is about, and what it does in one line.
pub(crate) struct Summary {
    pub(crate) target: String,
    pub(crate) text: String,
}

pub(crate) fn of(ledger: &Ledger, team: &Team, record: &Record) -> Summary {
    let act_of = |hash: &Hash| ledger.get(hash).map(|record| record.act());
    let profile = |id: &ProfileId| match (team.profiles.get(id), act_of(&id.record())) {
        (Some(profile), _) => profile.name.to_string(),
        (None, Some(Act::CreateProfile(create))) => create.name.to_string(),
        _ => id.short(),
    };
    let cvm = |id: &CvmId| team.cvms.get(id).map_or_else(|| id.short(), |it| team.full_name(it));
    let host = |id: &Hash| team.hosts.get(id).map_or_else(|| id.short(), |it| it.name.to_string());
    let anyone = |member: &Option<MemberId>| {
        member.map_or("everyone".into(), |member| team.name_of(&member))
    };
    let accepted = |print: &Hash| {
        let gateway = team.cvms.values().find(|it| team.accepted_with(it).contains(print));
        let is_place = |it: &&Cvm| team.place_of(it).is_some_and(|it| it.fingerprint() == *print);
        let image = team.images.keys().find(|it| team.fingerprint(it) == Some(*print));
        let image = image.or(gateway.map(|it| &it.image)).map(|name| format!("with image {name}"));
        gateway
            .filter(is_place)
            .and_then(|it| place(team, it))
            .or(image)
            .unwrap_or_else(|| print.short())
    };
    let device = |id: &Hash| match team.devices.iter().find(|device| device.id == *id) {
        Some(device) => {
            format!("{}/{} ({})", team.name_of(&device.member), device.name, device.id.short())
        }
        None => id.short(),
    };
    // In each text, the first `@` stands for the target.
    let (target, text): (String, String) = match record.act() {
        Act::CreateTeam(it) => {
            (it.name.to_string(), format!("found team @ with {} attestation", it.attestation))
        }
        Act::SetThreshold(it) => {
            (team.name.to_string(), format!("set the threshold to {}", it.threshold))
        }
        Act::SetStalenessLimit(it) => {
            (team.name.to_string(), format!("set the staleness limit to {}", seconds(it.limit)))
        }
        Act::SetRetention(it) => (team.name.to_string(), retention(it.seconds)),
        Act::ShortenRetention(it) => (team.name.to_string(), retention(it.seconds)),
        Act::SetLogBudget(it) => (team.name.to_string(), log_budget(it.hourly)),
        Act::SetTcbPolicy(it) => {
            (team.name.to_string(), format!("set the TCB policy to {}", tcb(&it.policy)))
        }
        Act::SetPccs(it) => {
            return Summary { target: team.name.to_string(), text: pccs(it) };
        }
        Act::SetSandbox(it) => {
            return Summary {
                target: team.name.to_string(),
                text: format!("make sandboxes of {}", recipe(&it.recipe)),
            };
        }
        Act::SetSignOn(it) => {
            return Summary { target: team.name.to_string(), text: sign_on(&it.setting) };
        }
        Act::Login(it) => (
            format!("{}/{}", team.signer_name(&record.author()), it.device),
            "log in on device @".into(),
        ),
        Act::Update(it) => (cvm(&it.cvm), format!("update CVM @ to image {}", it.image)),
        Act::Retain(it) => {
            (cvm(&it.cvm), format!("keep the disk of CVM @ for a week from {}", clock(it.expires)))
        }
        Act::Recover(it) => {
            let is_known = team.devices.iter().any(|device| device.key == it.device);
            let admin = if is_known { team.signer_name(&it.device) } else { it.name.to_string() };
            (
                admin,
                format!(
                    "recover the team, with @ as admin on {} (key {})",
                    it.device_name,
                    it.device.short()
                ),
            )
        }
        Act::SetRecoveryKey(it) if it.is_for_safe => (
            team.signer_name(&record.author()),
            format!(
                "let the key {}, which @ has made for a safe, recover the team alone",
                it.key.short()
            ),
        ),
        Act::SetRecoveryKey(it) => (
            team.signer_name(&record.author()),
            format!("give @ the recovery key {}", it.key.short()),
        ),
        Act::RevokeInvite(it) => match act_of(&it.invite) {
            Some(Act::Invite(invite)) => (invite.name.to_string(), "revoke the invite of @".into()),
            _ => (it.invite.short(), "revoke the invite @".into()),
        },
        Act::Witness(it) => (device(&it.join), "witness that device @ has joined in time".into()),
        Act::SetQuota(it) => {
            (anyone(&it.member), format!("set the quota of @ to {} dev CVMs", it.cvms))
        }
        Act::Invite(it) => {
            (it.name.to_string(), format!("invite @ as {}, until {}", it.role, clock(it.expires)))
        }
        Act::AddBot(it) => (it.name.to_string(), "add the bot @".into()),
        Act::SetRole(it) => (team.name_of(&it.member), format!("make @ {}", it.role)),
        Act::RemoveMember(it) => (team.name_of(&it.member), "remove member @".into()),
        Act::InviteDevice(_) => {
            (team.signer_name(&record.author()), "invite another device of @".into())
        }
        Act::Join(it) => match act_of(&it.invite) {
            Some(Act::Invite(invite)) => {
                (device(&record.hash()), format!("admit device @ as {}", invite.role))
            }
            _ => (device(&record.hash()), "add device @".into()),
        },
        Act::Choose(it) => (device(&it.join), "choose device @".into()),
        Act::RemoveDevice(it) => (device(&it.device), "remove device @".into()),
        Act::Approve(it) => (it.proposal.short(), "approve proposal @".into()),
        Act::Reject(it) => (it.proposal.short(), "reject proposal @".into()),
        Act::TrustImage(it) if it.measurements == Measurements::Emulated => {
            (it.image.to_string(), "trust image @".into())
        }
        Act::TrustImage(it) => (
            it.image.to_string(),
            format!("trust image @ by the measurements {}", fingerprint(&it.measurements)),
        ),
        Act::DistrustImage(it) => (it.image.to_string(), "distrust image @".into()),
        Act::CreateProfile(it) => (
            it.name.to_string(),
            format!("create profile @ with {}", counted(it.edits.len(), "item")),
        ),
        Act::EditProfile(it) => {
            (profile(&it.profile), format!("edit profile @: {}", edits(&it.edits)))
        }
        Act::DeleteProfile(it) => (profile(&it.profile), "delete profile @".into()),
        Act::SetAccess(it) => {
            let may = if it.allowed { "let" } else { "no longer let" };
            (profile(&it.profile), format!("{may} {} attach profile @", anyone(&it.member)))
        }
        Act::SetSecret(it) => {
            let shared =
                it.binding.profile.map(|id| format!(", shared through profile {}", profile(&id)));
            let ca = it.binding.ca.as_ref().map(|ca| format!(" under CA {}", ca.fingerprint()));
            let headers = list(&it.binding.headers);
            let hosts = list(it.binding.destinations());
            let details = [ca, shared].into_iter().flatten().collect::<String>();
            (
                it.binding.name.to_string(),
                format!("set secret @ for the {headers} header of {hosts}{details}"),
            )
        }
        Act::Accept(it) => (
            team.signer_name(&record.author()),
            format!(
                "accept gateways [{}] for the secrets of @",
                list(it.images.iter().map(accepted))
            ),
        ),
        Act::Reseal(it) => {
            let name = |(secret, _): &(Hash, _)| {
                if let Some(Act::SetSecret(set)) = act_of(secret) {
                    set.binding.name.to_string()
                } else {
                    secret.short()
                }
            };
            let gateways: BTreeSet<_> =
                it.seals.iter().map(|(_, seal)| team.signer_name(&seal.node)).collect();
            (
                list(it.seals.iter().map(name).collect::<BTreeSet<_>>()),
                format!("pass secret @ on to {}", list(gateways)),
            )
        }
        Act::RemoveSecret(it) => (it.name.to_string(), "remove secret @".into()),
        Act::AddHost(it) => (it.name.to_string(), format!("add host @ at {}", it.address)),
        Act::RemoveHost(it) => (host(&it.host), "remove host @".into()),
        Act::SetDefaultHost(it) => {
            (it.host.as_ref().map_or("none".into(), host), "set the default host to @".into())
        }
        Act::Launch(it) => (
            it.name.to_string(),
            format!(
                "launch {} CVM @ with image {} on {}",
                it.role,
                it.image,
                it.placement.as_ref().map_or(it.provider.to_string(), |it| host(&it.host))
            ),
        ),
        Act::SetPower(it) => {
            let verb = match it.power {
                Power::Running => "start",
                Power::Stopped => "stop",
                Power::Terminated => "terminate",
            };
            (cvm(&it.cvm), format!("{verb} CVM @"))
        }
        Act::Enrol(it) => (cvm(&it.cvm), "enrol the node of @".into()),
        Act::AddKeyHolders(it) => {
            let holders: BTreeSet<_> =
                it.disk_keys.iter().map(|it| team.signer_name(&it.holder)).collect();
            (cvm(&it.cvm), format!("let more keys of {} unlock @", list(holders)))
        }
        Act::Idle(_) => {
            let stopped = team.cvm_with(&record.author()).map(|it| team.full_name(it));
            (
                stopped.unwrap_or_else(|| record.author().short()),
                "stop the idle or abandoned CVM @".into(),
            )
        }
        Act::SetIdleStop(it) => {
            return Summary { target: team.name.to_string(), text: idle_stop(it.after) };
        }
        Act::Announce(it) => (cvm(&it.cvm), format!("@ listens on {}", list(&it.addresses))),
        Act::Attach(it) => {
            let (verb, way) = if it.attached { ("attach", "to") } else { ("detach", "from") };
            (cvm(&it.cvm), format!("{verb} {} {way} @", list(it.profiles.iter().map(profile))))
        }
        Act::AllowCvm(it) => {
            (cvm(&it.cvm), format!("allow @ to reach {} until {}", it.rule, clock(it.until)))
        }
        Act::Share(it) => {
            let may = if it.shared { "let" } else { "no longer let" };
            (cvm(&it.cvm), format!("{may} {} enter @", team.name_of(&it.member)))
        }
        Act::Attend(it) => (cvm(&it.cvm), "stop @ if its client goes away".into()),
        Act::Checkpoint(it) => (
            team.name.to_string(),
            format!("sign a checkpoint that keeps {}", counted(it.kept.len(), "record")),
        ),
        Act::Opaque => (String::new(), format!("a record of the unknown kind {}", record.kind())),
    };
    Summary { text: text.replacen('@', &target, 1), target }
}

/// A record as an event of the audit log.
pub(crate) fn event(ledger: &Ledger, team: &Team, record: &Record) -> Event {
    let Summary { target, text } = of(ledger, team, record);
    Event { time: record.time(), ..Event::by(team, &record.author(), record.kind(), target, text) }
}

/// Where a gateway runs. It is `None` with TDX, where whoever has the machine cannot read its secrets.
pub(crate) fn place(team: &Team, gateway: &Cvm) -> Option<String> {
    Some(match team.place_of(gateway)? {
        Place::Host(_) => format!("on the host {}", team.host_of(gateway)?.name),
        Place::Device(member) if gateway.provider.as_str() == "local" => {
            format!("on a device of the member {}", team.name_of(&member))
        }
        Place::Device(_) | Place::Node(_) => {
            format!("wherever {} has started it", team.name_of(&gateway.owner))
        }
    })
}

pub(crate) fn idle_stop(after: Option<u64>) -> String {
    format!("set the idle time after which dev CVMs stop to {}", seconds(after))
}

fn edits(edits: &[Edit]) -> String {
    match edits {
        [Edit::Put(item)] => item.to_string(),
        [Edit::Remove(key)] => format!("remove {key}"),
        _ => counted(edits.len(), "change"),
    }
}

/// What `edits` do to `before`, as lines that start with `-` and `+`.
pub(crate) fn diff(before: &BTreeMap<Key, Item>, edits: &[Edit]) -> Vec<String> {
    let lines = edits.iter().flat_map(|edit| {
        let old = before.get(&edit.key()).filter(|old| Some(*old) != edit.item());
        [old.map(|item| format!("- {item}")), edit.item().map(|item| format!("+ {item}"))]
    });
    lines.flatten().map(|line| crate::output::sanitize(&line)).collect()
}

pub(crate) fn seconds(limit: Option<u64>) -> String {
    limit.map_or("none".into(), |seconds| format!("{seconds} s"))
}

pub(crate) fn retention(seconds: u64) -> String {
    match seconds % 86_400 {
        0 => format!("keep audit entries for {}", counted((seconds / 86_400) as usize, "day")),
        _ => format!("keep audit entries for {seconds} s"),
    }
}

pub(crate) fn log_budget(hourly: u32) -> String {
    format!("slow a CVM that logs over {hourly} requests an hour")
}

pub(crate) fn tcb(policy: &TcbPolicy) -> String {
    let TcbPolicy { statuses, grace, least_evaluation, platforms, interval } = policy;
    let parts = [
        Some(format!(
            "accept {}",
            if statuses.is_empty() { "nothing".into() } else { list(statuses) }
        )),
        (*grace > 0).then(|| format!("grace {grace} s")),
        (*least_evaluation > 0).then(|| format!("evaluation {least_evaluation} or later")),
        platforms.as_ref().map(|only| format!("only platforms [{}]", list(only))),
        Some(format!("attest every {interval} s")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
}

pub(crate) fn sign_on(setting: &SignOnSetting) -> String {
    match setting {
        SignOnSetting::Issuer(None) => "take no more logins".into(),
        SignOnSetting::Issuer(Some(issuer)) => format!("take logins from {}", self::issuer(issuer)),
        SignOnSetting::Client(client) => format!("take logins for the client {client}"),
        SignOnSetting::Allowed(accounts) => {
            format!("let [{}] log in as developers", list(accounts))
        }
        SignOnSetting::Lifetime(seconds) => format!("have a login last {seconds} s"),
    }
}

pub(crate) fn issuer(Issuer { url, keys }: &Issuer) -> String {
    format!("{url}, by {} with the fingerprint {}", counted(keys.len(), "key"), fingerprint(keys))
}

pub(crate) fn pccs(SetPccs { url, ca }: &SetPccs) -> String {
    let ca = ca.as_ref().map(|ca| format!(" under CA {}", ca.fingerprint())).unwrap_or_default();
    format!("fetch collateral from {}{ca}", url.as_deref().unwrap_or("Intel"))
}

/// A hash of measurements or keys, which an approver can compare with that of their own copy.
pub(crate) fn fingerprint(value: &impl serde::Serialize) -> String {
    Hash::of(umbra_ledger::Domain::Body, &umbra_ledger::cbor::encode(value)).to_string()
}

pub(crate) fn recipe(recipe: &SandboxRecipe) -> String {
    match recipe {
        SandboxRecipe::Packages(packages) if packages.is_empty() => "the default image".into(),
        SandboxRecipe::Packages(packages) => format!("the default image with {}", list(packages)),
        SandboxRecipe::Oci(image) => format!("the image {image}"),
    }
}
