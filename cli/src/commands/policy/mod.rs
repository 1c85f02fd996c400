//! What sandboxes may reach, and the credentials that they use there.

pub(super) mod connect;
pub(super) mod profile;
pub(super) mod replay;
pub(super) mod request;
pub(super) mod reseal;
pub(super) mod secret;
