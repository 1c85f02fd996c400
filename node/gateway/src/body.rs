//! The type of every HTTP body that the gateway sends, to an origin or to a sandbox.

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};

use crate::failure::Failure;

pub(crate) type Body = UnsyncBoxBody<Bytes, Failure>;

pub(crate) fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}
