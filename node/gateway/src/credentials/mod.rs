//! Dropping the credentials that a sandbox itself sends to a host that has an injection.
//!
//! With a key of its own, an agent could use such a host to upload data to an attacker's account.
//! So `filter` drops every credential from a request, except those in the sandbox's `allowlist`.
//! `capture` fills the allowlist with the credentials that the origin issues in its responses.

pub(crate) mod capture;
pub(crate) mod filter;
mod sent;
