//! The interface to the local git, which decides what is tracked, ignored and reachable.

mod command;
mod ignore_rules;
mod lfs;
mod repository;
mod settings;

pub(crate) use command::{Git, fields, lines};
pub(crate) use ignore_rules::{IgnoreRules, enclosing_repository, without_repository};
pub(crate) use lfs::{lfs_object_path, reachable_lfs_objects};
pub(crate) use repository::{
    Head, IndexEntry, Oid, Ref, Repository, SUBMODULE, is_git_dir, is_oid,
};
pub(crate) use settings::Settings;
