//! The egress proxy. It checks each request of a sandbox against policy, scans it, logs it, injects
//! secrets, forwards it, and masks the response. Start reading at `pipeline.rs`.
//!
//! This crate serves any byte stream and may not touch the mesh. The caller says which CVM a stream
//! is from. Nothing in the stream is trusted: policy is checked for whichever host a request names.

mod access_request;
mod advice;
mod allowlist;
mod aws_chunked;
mod body;
mod budget;
mod canonical;
mod context;
mod credentials;
mod decompress;
mod download;
mod dry_run;
mod evaluate;
mod explain;
mod failure;
#[cfg(fuzzing)]
pub mod fuzz;
mod grpc;
mod inbox;
mod inject;
mod inspect;
mod internal_api;
mod live;
mod load;
mod masks;
mod origin;
mod own_request;
mod owners;
mod pipeline;
mod range;
mod request;
mod resources;
mod review;
mod server;
mod services;
#[cfg(test)]
mod tests;
mod tokens;
mod traffic_log;
mod trust;
mod tunnel;
mod upload;
mod watch;
mod websocket;

pub use access_request::{AccessRequest, INTERNAL_HOST};
pub use dry_run::{DryRun, dry_run};
pub use inject::SecretOwner;
pub use owners::VerdictError;
pub use review::Hold;
pub use server::Gateway;
pub use traffic_log::Counts;
