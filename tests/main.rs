//! End-to-end tests. Each drives the built binary in homes of its own, against origins on loopback.
//! They run real sandboxes, and so need root.
#![cfg(test)]

// Tests start in the order of their names. These build a second sandbox image, so they start first.
#[path = "rootless.rs"]
mod _rootless;
mod admission;
mod agents;
mod approvals;
mod attestation;
mod audit;
mod bad_input;
mod catalog;
mod client;
mod clients;
mod clouds;
mod connection_flood;
mod copies;
mod credentials;
mod damage;
mod destructive_commands;
mod devcontainers;
mod editor;
mod fleet;
mod formats;
mod gateways;
mod github;
mod guests;
mod guides;
mod harness;
mod healing;
mod hosts;
mod images;
mod isolation;
mod limits;
mod longevity;
mod main_job;
mod mcp;
mod mesh;
#[path = "../node/fleet/src/mock/server.rs"]
#[allow(dead_code, reason = "the providers' own tests use the rest")]
mod mock;
mod offline;
mod policy;
mod protocols;
mod pushes;
mod recovery;
mod requests;
mod runs;
mod secrets;
mod sessions;
mod sign_on;
mod snapshots;
mod tasks;
mod team;
mod templates;
mod thresholds;
mod tokens;
mod tools;
mod top;
mod upgrade;
mod usability;
