//! Verifying TDX quotes, and managing the collateral from Intel that this needs.

pub(super) mod attest;
pub(super) mod collateral;
