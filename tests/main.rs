//! End-to-end tests. Each drives the built binary in homes of its own, against origins on loopback.
//! They run real sandboxes, and so need root.
#![cfg(test)]

mod admission;
mod agents;
mod attestation;
mod audit;
mod bad_input;
mod clients;
mod damage;
mod fleet;
mod formats;
mod gateways;
mod guests;
mod harness;
mod hosts;
mod images;
mod isolation;
mod limits;
mod main_job;
mod mesh;
mod offline;
mod policy;
mod protocols;
mod rootless;
mod secrets;
mod sessions;
mod strangers;
mod team;
mod thresholds;
mod tools;
mod websockets;
