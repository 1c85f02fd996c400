//! Giving a task the user's newer commits, as the remote-tracking branches `laptop/NAME`.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::Write;

use bstr::ByteSlice;
use umbra_rules::Scanner;

use super::TaskCheckout;
use crate::paths::{from_path, join, to_path};
use crate::receive::history::remote::{Probe, describe};
use crate::sandbox::{Script, argument};
use crate::send::{Archive, export};
use crate::{Baseline, Error, Result, Transfer};

const UPDATE: &str = include_str!("../../inside/update.sh");

impl Transfer<'_> {
    /// Sends the commits that the task lacks, and changes none of its files or branches. Returns how many
    /// commits the branch that it began from has gained. The caller must store `checkout`.
    pub fn update_task(&self, checkout: &mut TaskCheckout, scanner: &Scanner) -> Result<usize> {
        let scratch = self.store.scratch()?;
        let folder = argument(checkout.remote());
        let git_paths = Vec::from_iter(checkout.repositories.keys().map(|top| join(top, b".git")));
        let probes = describe(self.sandbox, &from_path(&folder), &Vec::from_iter(&git_paths))?;
        let mut updated = checkout.repositories.clone();
        let mut args = vec![folder];
        let mut exports = Vec::new();
        let mut gained = 0;
        for ((top, tracked), probe) in updated.iter_mut().zip(probes) {
            let theirs = match probe {
                Probe::Repository(theirs) => theirs,
                _ if top.is_empty() => return Err(Error::NoRepository),
                _ => continue,
            };
            let repository = checkout.open(top)?;
            let have = BTreeSet::from_iter(theirs.refs.into_values());
            let export = export(&repository, top, Vec::new(), &have, scanner, &scratch)?;
            let sent = &export.sent;
            let on_branch = tracked.base_branch.as_ref().and_then(|name| sent.refs.get(name));
            let upstream = on_branch.or(sent.head.commit.as_ref()).cloned();
            if let Some(new) = upstream.as_ref().filter(|_| top.is_empty()) {
                let old = tracked.upstream.iter().map(|oid| format!("^{oid}"));
                let args =
                    ["rev-list", "--ignore-missing", new].map(String::from).into_iter().chain(old);
                gained = repository.git.run(&Vec::from_iter(args))?.lines().count();
            }
            tracked.safe.extend(sent.refs.values().cloned());
            args.extend([argument(to_path(top)), upstream.clone().unwrap_or_default().into()]);
            tracked.upstream = upstream;
            exports.push(export);
        }
        let write = |to: &mut dyn Write| {
            let mut archive = Archive::new(to, self.progress);
            self.add_repositories(&mut archive, exports, &mut Baseline::default())?;
            archive.finish()
        };
        let args = Vec::from_iter(args.iter().map(OsString::as_os_str));
        Script { source: UPDATE, args: &args, as_root: false }
            .run(self.sandbox, write, |_| Ok(()))?;
        checkout.repositories = updated;
        Ok(gained)
    }
}
