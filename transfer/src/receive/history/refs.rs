//! Planning the refs for a sandbox's commits. A branch is created or fast-forwarded, never deleted or
//! rewound. Commits without a branch are saved under `refs/umbra/`.

use std::collections::{BTreeMap, BTreeSet};

use bstr::{BStr, BString, ByteSlice};

use super::remote::RemoteRepository;
use crate::Result;
use crate::baseline::SentRepository;
use crate::git::{Git, Head, Oid, Ref, is_oid, lines};
use crate::paths::{join, parents};
use crate::receive::mode::Mode;
use crate::receive::report::HistoryEvent;
use crate::undo::{Change, RefChange};

const BRANCHES: &str = "refs/heads/";
/// The refs that keep their names in a new repository.
const CLONED: [&str; 4] = [BRANCHES, "refs/tags/", "refs/remotes/", "refs/notes/"];

pub(super) struct RefPlanner<'a> {
    pub(super) git: &'a Git,
    pub(super) mode: Mode,
    pub(super) sandbox_name: &'a str,
    pub(super) theirs: &'a RemoteRepository,
    pub(super) sent: Option<&'a SentRepository>,
    pub(super) head: &'a Head,
    /// The local refs, with the changes that are planned so far.
    pub(super) refs: BTreeMap<BString, Ref>,
    pub(super) changes: Vec<RefChange>,
    pub(super) events: Vec<HistoryEvent>,
}

impl<'a> RefPlanner<'a> {
    /// The refs that the sandbox has changed and that differ from the local ones.
    fn changed_refs(&self) -> Vec<(&'a BString, &'a Oid)> {
        let is_changed = |(name, oid): &(&BString, &Oid)| {
            self.sent.and_then(|sent| sent.refs.get(*name)) != Some(oid)
                && self.refs.get(*name).is_none_or(|ours| ours.oid != **oid)
                && !name.starts_with(b"refs/remotes/")
                && *name != "refs/stash"
        };
        self.theirs.refs.iter().filter(is_changed).collect()
    }

    /// The commits in the sandbox's reflogs and at its `HEAD`, except the tips that were sent.
    fn visited(&self) -> BTreeSet<&'a Oid> {
        let sent = self.sent.iter().flat_map(|sent| sent.refs.values().chain(&sent.head.commit));
        let sent = BTreeSet::from_iter(sent);
        let visited = self.theirs.reflog.iter().chain(&self.theirs.head.commit);
        visited.filter(|oid| !sent.contains(oid)).collect()
    }

    /// The objects that must be fetched before planning.
    pub(super) fn wanted(&self) -> BTreeSet<Oid> {
        let changed = self.changed_refs().into_iter().map(|(_, oid)| oid);
        changed.chain(&self.theirs.stashes).chain(self.visited()).cloned().collect()
    }

    /// Plans the refs of a new repository, and returns its `HEAD`.
    pub(super) fn plan_clone(&mut self, is_bare: bool) -> Result<Head> {
        for (name, oid) in self.theirs.refs.iter().filter(|(name, _)| *name != "refs/stash") {
            let is_cloned = CLONED.iter().any(|start| name.starts_with_str(start));
            if is_cloned || (is_bare && !name.starts_with(b"refs/replace/")) {
                self.set(name.as_ref(), oid);
            } else {
                self.save(&name["refs/".len()..], oid);
            }
        }
        let Head { branch, commit } = self.theirs.head.clone();
        let commit = branch.as_ref().map_or(commit, |it| self.theirs.refs.get(it).cloned());
        let is_missing = branch.is_none() && commit.is_none();
        let head = if is_missing { self.head.clone() } else { Head { branch, commit } };
        self.save_unreferenced(head.commit.as_ref())?;
        Ok(head)
    }

    /// Plans the refs of an existing repository, and returns its new `HEAD`.
    pub(super) fn plan_update(&mut self, is_bare: bool) -> Result<Head> {
        let theirs = &self.theirs.head;
        // The current branch is planned last, because whether it may move depends on where `HEAD` goes.
        let is_current = |(name, _): &(&BString, _)| self.head.branch.as_ref() == Some(name);
        let (current, others): (Vec<_>, _) = self.changed_refs().into_iter().partition(is_current);
        for (name, oid) in others {
            if name.starts_with_str(BRANCHES) {
                let is_in_use = self.refs.get(name).is_some_and(|it| it.is_checked_out);
                self.update_branch(name.as_ref(), oid, !is_in_use)?;
            } else {
                let saved = self.save(&name["refs/".len()..], oid);
                self.events.extend(saved.map(|name| HistoryEvent::Saved { name }));
            }
        }
        let follows = !is_bare && self.may_follow()?;
        for (name, oid) in current {
            let may_move = is_bare || follows || theirs.branch == self.head.branch;
            self.update_branch(name.as_ref(), oid, may_move)?;
        }
        let their_head =
            || theirs.branch.clone().or(theirs.commit.clone().map(Into::into)).unwrap_or_default();
        let has_moved =
            self.mode == Mode::Replace || self.sent.is_none_or(|sent| sent.head != *theirs);
        let is_elsewhere =
            theirs.branch != self.head.branch || (theirs.branch.is_none() && theirs != self.head);
        if follows {
            self.events.push(HistoryEvent::Switched { to: their_head() });
        } else if is_elsewhere && has_moved && !is_bare {
            self.events.push(HistoryEvent::Stayed { theirs: their_head() });
        }
        self.save_unreferenced(None)?;
        Ok(match &self.head.branch {
            _ if follows => theirs.clone(),
            Some(branch) => {
                Head { commit: self.refs.get(branch).map(|it| it.oid.clone()), ..self.head.clone() }
            }
            None => self.head.clone(),
        })
    }

    fn update_branch(&mut self, name: &BStr, oid: &Oid, may_move: bool) -> Result<()> {
        let moves = match self.refs.get(name) {
            None => may_move && self.is_free(name) && !self.would_shadow(name),
            Some(ours) if self.git.is_ancestor(oid, &ours.oid)? => return Ok(()),
            Some(ours) => {
                may_move
                    && ours.target.is_none()
                    && self.git.is_ancestor(&ours.oid, oid)?
                    && !self.was_rewound(name, ours)?
            }
        };
        if moves {
            self.set(name, oid);
            self.events.push(HistoryEvent::Branch { name: name.into() });
            return Ok(());
        }
        let aside = match self.refs.contains_key(name) {
            true => self.first_free(oid, |suffix| {
                [name.as_bytes(), b".sandbox", suffix.as_bytes()].concat()
            }),
            false => self.save(&name["refs/".len()..], oid),
        };
        self.events.extend(aside.map(|aside| HistoryEvent::Diverged { name: name.into(), aside }));
        Ok(())
    }

    /// Whether the user has dropped commits from the branch since it was sent.
    fn was_rewound(&self, name: &BStr, ours: &Ref) -> Result<bool> {
        match self.sent.and_then(|sent| sent.refs.get(name)) {
            Some(sent) if *sent != ours.oid => {
                Ok(!self.git.is_ancestor(sent, &ours.oid).unwrap_or(false))
            }
            _ => Ok(false),
        }
    }

    /// Whether the branch's short name could be mistaken for something else, such as the remote branch
    /// `origin/main`, a tag, an object id or an option.
    fn would_shadow(&self, name: &BStr) -> bool {
        let short = &name[BRANCHES.len()..];
        let first = short.split_str("/").next().unwrap_or_default();
        let remote = [b"refs/remotes/", first, b"/"].concat();
        let exists_in = |folder: &[u8]| self.refs.contains_key(&join(folder, short));
        short.starts_with(b"-")
            || is_oid(short)
            || short.ends_with(b"HEAD")
            || [&b"refs"[..], b"heads", b"tags", b"remotes"].contains(&first)
            || exists_in(b"refs/remotes")
            || exists_in(b"refs/tags")
            || (short == first && self.has_below(&remote))
    }

    /// Whether the local `HEAD` moves to the sandbox's. After a copy back it does if the user has not moved
    /// it, the histories are related and no commit becomes unreachable. Otherwise only a detached `HEAD`
    /// moves, and only by a fast-forward.
    fn may_follow(&self) -> Result<bool> {
        let theirs = &self.theirs.head;
        let Some(commit) = theirs.commit.as_ref().filter(|_| theirs != self.head) else {
            return Ok(false);
        };
        let is_untouched =
            self.mode == Mode::Merge && self.sent.is_some_and(|sent| sent.head == *self.head);
        let is_ready = match &theirs.branch {
            Some(branch) => {
                self.refs.get(branch).is_some_and(|it| it.oid == *commit && !it.is_checked_out)
            }
            None => self.head.branch.is_none(),
        };
        let Some(ours) = self.head.commit.as_ref().filter(|_| is_ready) else {
            return Ok(is_ready && is_untouched && theirs.branch != self.head.branch);
        };
        let is_ahead = self.git.is_ancestor(ours, commit)?;
        if !is_untouched {
            return Ok(is_ahead && theirs.branch.is_none());
        }
        let is_related = is_ahead || self.git.query(&["merge-base", ours, commit], b"")?.is_some();
        let containing_refs = || self.git.run(&["for-each-ref", "--count=1", "--contains", ours]);
        Ok(is_related && (is_ahead || self.head.branch.is_some() || !containing_refs()?.is_empty()))
    }

    /// Saves the stashes, and the commits that neither a planned ref nor `head` would reach.
    fn save_unreferenced(&mut self, head: Option<&Oid>) -> Result<()> {
        let mut tips = Vec::from_iter(self.theirs.stashes.iter().map(|oid| ("stash", oid.clone())));
        let visited = self.visited();
        if !visited.is_empty() {
            let planned = self.refs.values().map(|it| &it.oid);
            // Commits that the sandbox has only fetched are not its work.
            let fetched =
                self.theirs.refs.iter().filter(|(name, _)| name.starts_with(b"refs/remotes/"));
            let fetched =
                fetched.map(|(_, oid)| oid).filter(|oid| !self.theirs.reflog.contains(*oid));
            let referenced = planned.chain(fetched).chain(&self.theirs.stashes).chain(head);
            let referenced = referenced.map(|oid| format!("^{oid}"));
            let input = lines(visited.into_iter().cloned().chain(referenced));
            let unreferenced = self.git.run_with_input(
                &["rev-list", "--ignore-missing", "--parents", "--stdin"],
                &input,
            )?;
            let parents = BTreeSet::from_iter(
                unreferenced.lines().flat_map(|line| line.split_str(" ").skip(1)),
            );
            let commits = unreferenced.lines().filter_map(|line| line.split_str(" ").next());
            let last = commits.filter(|commit| !parents.contains(commit));
            tips.extend(last.map(|commit| ("detached", commit.to_str_lossy().into_owned())));
        }
        for (kind, oid) in tips {
            let saved = self.save(format!("{kind}/{}", &oid[..12]).as_bytes(), &oid);
            self.events.extend(saved.map(|name| HistoryEvent::Saved { name }));
        }
        Ok(())
    }

    /// Saves `oid` under `refs/umbra/`. Returns the ref, or `None` if an earlier copy created it.
    fn save(&mut self, name: &[u8], oid: &Oid) -> Option<BString> {
        let sandbox_name = self.sandbox_name;
        self.first_free(oid, |suffix| {
            [format!("refs/umbra/{sandbox_name}{suffix}/").as_bytes(), name].concat()
        })
    }

    fn first_free(&mut self, oid: &Oid, name_with: impl Fn(&str) -> Vec<u8>) -> Option<BString> {
        let suffixes =
            (1..).map(|number| if number == 1 { String::new() } else { format!("-{number}") });
        let mut names = suffixes.map(|suffix| BString::from(name_with(&suffix)));
        let is_saved = |name: &BString| self.refs.get(name).is_some_and(|it| it.oid == *oid);
        let name = names.find(|name| is_saved(name) || self.is_free(name.as_ref()));
        let name = name.filter(|name| !is_saved(name))?;
        self.set(name.as_ref(), oid);
        Some(name)
    }

    /// Whether `name` can be created. git cannot have both `a` and `a/b`.
    fn is_free(&self, name: &BStr) -> bool {
        // Skip `refs` and `refs/umbra`: if either were a ref, `first_free` would never find a name.
        let above = parents(name).skip(2);
        !above.chain([name]).any(|it| self.refs.contains_key(it))
            && !self.has_below(&[name.as_bytes(), b"/"].concat())
    }

    fn has_below(&self, folder: &[u8]) -> bool {
        let next = self.refs.range(BString::from(folder)..).next();
        next.is_some_and(|(name, _)| name.starts_with(folder))
    }

    fn set(&mut self, name: &BStr, oid: &Oid) {
        let is_checked_out = self.refs.get(name).is_some_and(|it| it.is_checked_out);
        let before =
            self.refs.insert(name.into(), Ref { oid: oid.clone(), target: None, is_checked_out });
        let oid = Change { before: before.map(|it| it.oid), after: Some(oid.clone()) };
        self.changes.push(RefChange { name: name.into(), oid });
    }
}
