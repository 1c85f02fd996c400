//! The commands that change a profile.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use anyhow::{Context as _, Result, bail, ensure};
use umbra_ledger::act::{Binding, CreateProfile, DeleteProfile, Edit, EditProfile, SetAccess};
use umbra_ledger::{Hash, ProfileId, Team, TeamProfile};
use umbra_rules::{HostPattern, Id, InlineSecret, Item, Key, Name, ProfileFile};

use crate::context::{Context, Session};
use crate::{input, lookup, output};

/// Those of `edits` that would change `profile`, or settle a conflict in it.
pub(super) fn effective(profile: &TeamProfile, edits: impl IntoIterator<Item = Edit>) -> Vec<Edit> {
    let changes = |edit: &Edit| match profile.places.get(&edit.key()) {
        Some(versions) => versions.iter().any(|version| version.item.as_ref() != edit.item()),
        None => edit.item().is_some(),
    };
    edits.into_iter().filter(changes).collect()
}

/// The edits that make `profile` hold exactly `items`.
pub(super) fn toward(profile: &TeamProfile, items: &BTreeMap<Key, Item>) -> Vec<Edit> {
    let removals =
        profile.places.keys().filter(|key| !items.contains_key(key)).cloned().map(Edit::Remove);
    effective(profile, removals.chain(items.values().cloned().map(Edit::put)))
}

impl Session<'_> {
    /// Signs the edits that `edits` makes of the profile as it stands, if there are any.
    pub(super) fn sign_edits(
        &self,
        name: &Name,
        edits: impl FnOnce(&TeamProfile) -> Result<Vec<Edit>>,
    ) -> Result<Option<Hash>> {
        self.sign(|team| {
            let profile = lookup::profile(team, name)?;
            let edits = effective(profile, edits(profile)?);
            Ok((!edits.is_empty()).then(|| EditProfile { profile: profile.id, edits }.into()))
        })
    }

    pub(super) async fn finish(mut self, record: Option<Hash>, what: impl Display) -> Result<()> {
        let change = self.send(record).await?;
        self.report(change, what)
    }

    /// Seals a file's inline values as secrets of the profile. Without one, it only checks that
    /// they could be, so that a failure comes before anything has changed.
    async fn seal_inline(
        &self,
        secrets: &[InlineSecret],
        profile: Option<ProfileId>,
    ) -> Result<()> {
        for InlineSecret { injection, value } in secrets {
            let name = injection.id.clone();
            let host = injection.requests.host.clone();
            ensure!(
                host != HostPattern::Any,
                "injection {name} would send its value to any host; name the host"
            );
            let binding = Binding {
                name,
                profile,
                hosts: [host].into(),
                headers: [injection.header.clone()].into(),
                ca: None,
                environment: BTreeMap::new(),
                paths: BTreeMap::new(),
            };
            let sealed =
                self.device.seal(binding, value).await.context("the file has inline values")?;
            if profile.is_some() {
                self.sign(|_| Ok(Some(sealed.into())))?;
                output::note(format_args!(
                    "The value of {} is sealed as a shared secret. Take it out of the file.",
                    injection.id
                ));
            }
        }
        Ok(())
    }
}

pub(super) async fn create(session: Session<'_>, name: Name, file: ProfileFile) -> Result<()> {
    session.seal_inline(&file.secrets, None).await?;
    let record = session.sign(|team| {
        ensure!(name != Name::of_allowances(), "{name} stands for the rules that `umbra cvm allow` makes; choose another name");
        if team.profile(&name).is_some() {
            bail!("there is a profile called {name} already; change it with `umbra profile configure {name} --policy-file FILE`");
        }
        Ok(Some(CreateProfile { name: name.clone(), edits: file.items.into_values().map(Edit::put).collect() }.into()))
    })?;
    session.seal_inline(&file.secrets, record.map(umbra_ledger::ProfileId::of)).await?;
    session.finish(record, format_args!("create profile {name}")).await
}

pub(super) async fn configure(session: Session<'_>, name: &Name, file: ProfileFile) -> Result<()> {
    replace(session, name, &file.secrets, |profile| toward(profile, &file.items)).await
}

async fn replace(
    session: Session<'_>,
    name: &Name,
    secrets: &[InlineSecret],
    edits: impl FnOnce(&TeamProfile) -> Vec<Edit>,
) -> Result<()> {
    let id = lookup::profile(&session.team(), name)?.id;
    session.seal_inline(secrets, None).await?;
    let record = session.sign_edits(name, |profile| {
        let edits = effective(profile, edits(profile));
        crate::summary::diff(&profile.items(), &edits).iter().take(50).for_each(output::note);
        Ok(edits)
    })?;
    session.seal_inline(secrets, Some(id)).await?;
    session.finish(record, format_args!("configure profile {name}")).await
}

pub(super) async fn in_editor(context: &Context, name: &Name) -> Result<()> {
    let opened = lookup::profile(&context.session().await?.team(), name)?.clone();
    let mut draft = tempfile::Builder::new().prefix(name.as_str()).suffix(".toml").tempfile()?;
    std::fs::write(draft.path(), super::show::toml(&opened)?)?;
    let editor = ["VISUAL", "EDITOR"]
        .into_iter()
        .find_map(|it| std::env::var(it).ok().filter(|it| !it.is_empty()));
    let editor = editor.unwrap_or("vi".into());
    // The setting is a shell command, as it is for git.
    let status = std::process::Command::new("/bin/sh")
        .args(["-c", &format!("{editor} \"$1\""), "sh"])
        .arg(draft.path())
        .status()?;
    ensure!(
        status.success(),
        "the editor ({editor}) failed, so nothing was changed; set EDITOR to another"
    );
    draft.disable_cleanup(true);
    let saved = async {
        let file = super::read(draft.path())?;
        // Only what the person changed is recorded, so that edits made meanwhile survive.
        let shown = opened.items();
        let mut edits = toward(&opened, &file.items);
        edits.retain(|edit| shown.get(&edit.key()) != edit.item());
        replace(context.session().await?, name, &file.secrets, |_| edits).await
    };
    saved.await.with_context(|| format!("your text is kept in {}", draft.path().display()))?;
    draft.disable_cleanup(false);
    Ok(())
}

pub(super) async fn put(context: &Context, name: &Name, item: Item) -> Result<()> {
    let session = context.session().await?;
    let what = format!("{item} in profile {name}");
    let record = session.sign_edits(name, |_| Ok(vec![Edit::put(item)]))?;
    session.finish(record, what).await
}

pub(super) async fn remove_rule(session: Session<'_>, name: &Name, id: Id) -> Result<()> {
    let record = session.sign_edits(name, |profile| {
        let mut keys =
            [Key::Rule, Key::Pattern, Key::Injection].into_iter().map(|kind| kind(id.clone()));
        let key = keys.find(|key| profile.places.contains_key(key)).ok_or_else(|| {
            let ids = profile.places.keys().filter_map(|key| match key {
                Key::Rule(id) | Key::Pattern(id) | Key::Injection(id) => Some(id.to_string()),
                _ => None,
            });
            lookup::unknown("rule", id.as_str(), ids, &format!("profile show {name}"))
        })?;
        Ok(vec![Edit::Remove(key)])
    })?;
    session.finish(record, format_args!("remove {id} from profile {name}")).await
}

pub(super) async fn delete(mut session: Session<'_>, name: &Name) -> Result<()> {
    let team = session.team();
    let profile = lookup::profile(&team, name)?.id;
    let users: BTreeSet<String> = team
        .live_cvms()
        .filter(|it| it.profiles.contains_key(&profile))
        .map(|it| session.cvm_name(it))
        .collect();
    let detached = if users.is_empty() {
        String::new()
    } else {
        format!(", and detach it from {}", output::list(users))
    };
    input::confirm(
        session.context.yes,
        &format!("delete profile {name} and its shared secrets{detached}"),
    )?;
    session.change(DeleteProfile { profile }, format_args!("delete profile {name}")).await
}

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Members {
    /// Let a member, or everyone, attach the profile
    Add(Access),
    /// Take that back. Where it is attached, only its blocks go on counting
    Remove(Access),
}

#[derive(Debug, clap::Args)]
pub(crate) struct Access {
    /// The profile
    profile: Name,
    /// The member
    #[arg(required_unless_present = "everyone")]
    member: Option<Name>,
    /// All members, present and future
    #[arg(long, conflicts_with = "member")]
    everyone: bool,
}

impl Members {
    pub(super) async fn run(self, mut session: Session<'_>) -> Result<()> {
        let allowed = matches!(self, Self::Add(_));
        let (Self::Add(Access { profile: name, member, .. })
        | Self::Remove(Access { profile: name, member, .. })) = self;
        let who = member.as_ref().map_or("everyone", Name::as_str);
        let what = format!(
            "{} {who} attach profile {name}",
            if allowed { "let" } else { "no longer let" }
        );
        let act = |team: &Team| {
            let profile = lookup::profile(team, &name)?;
            let member = member
                .as_ref()
                .map(|name| lookup::member(team, name).map(|it| it.id))
                .transpose()?;
            if !allowed && member.is_some() && profile.access.contains(&None) {
                output::warn(format_args!(
                    "everyone may still attach it, until `umbra profile members remove {name} --everyone`"
                ));
            }
            Ok(Some(SetAccess { profile: profile.id, member, allowed }.into()))
        };
        session.change_with(act, what).await
    }
}
