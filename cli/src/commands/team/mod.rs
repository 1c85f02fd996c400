//! The team itself: founding and joining it, its members, its charter and its proposals.

pub(crate) mod auth;
pub(super) mod charter;
pub(super) mod invite;
pub(super) mod join;
pub(super) mod member;
pub(super) mod proposal;
pub(super) mod recovery;
mod setting;
pub(super) mod sync;
