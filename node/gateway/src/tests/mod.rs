//! Tests of the whole gateway, in process. They need no container, no CLI and no root.

mod credentials;
#[path = "../../../../tests/harness/echo.rs"]
mod echo;
mod harness;
mod limits;
#[allow(dead_code, reason = "the end-to-end tests' origin, of which a part is needed")]
#[path = "../../../../tests/harness/origin.rs"]
mod origin;
mod policy;
mod protocols;
mod restrictions;
mod secrets;
#[path = "../../../../tests/harness/text.rs"]
mod text;
mod websockets;

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use harness::*;
use http::{Request, Response};
use origin::{Origin, whole};
use text::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use umbra_rules::Reason;
