//! The state that all requests and tunnels share.

use std::sync::Arc;

use crate::context::ContextCache;
use crate::inbox::Inbox;
use crate::origin::Origins;
use crate::traffic_log::TrafficLog;

pub(crate) struct Services {
    pub(crate) contexts: Arc<ContextCache>,
    pub(crate) origins: Origins,
    pub(crate) log: Arc<TrafficLog>,
    pub(crate) inbox: Inbox,
}
