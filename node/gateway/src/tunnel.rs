//! Raw TCP under a `tcp` rule. A tunnel is evaluated and logged like a request, and its bytes are
//! then copied without inspection.

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tracing::Instrument;
use umbra_ledger::CvmId;
use umbra_ledger::audit::Outcome;
use umbra_rules::Endpoint;

use crate::failure::Failure;
use crate::pipeline;
use crate::request::SandboxRequest;
use crate::services::Services;
use crate::traffic_log::{Exchange, request_span};

pub(crate) async fn serve(
    services: &Services,
    cvm: CvmId,
    endpoint: Endpoint,
    mut sandbox: impl AsyncRead + AsyncWrite + Unpin,
) {
    services.contexts.spend_log_budget(cvm, 0).await;
    let span = request_span();
    let mut log = services.log.begin(&span, cvm, Some(&endpoint), "CONNECT", "");
    let relay = async {
        let context = services.contexts.current(cvm)?;
        log.set_context(&context);
        let mut request = SandboxRequest::tunnel(endpoint);
        let (exchange, route) =
            pipeline::authorize(services, &context, &mut request, &mut log).await?;
        let (from_origin, to_origin) = tokio::io::split(route.connect(&exchange).await?);
        let (from_sandbox, to_sandbox) = tokio::io::split(&mut sandbox);
        let outbound = copy(from_sandbox, to_origin, &exchange, |outcome| &mut outcome.bytes_out);
        let inbound = copy(from_origin, to_sandbox, &exchange, |outcome| &mut outcome.bytes_in);
        // Many protocols end with a reset, so an I/O error here is not logged as a failure.
        let _ = exchange.unless_revoked(async { Ok(tokio::try_join!(outbound, inbound)) }).await;
        Ok::<_, Failure>(())
    };
    // TCP cannot tell the sandbox why the connection closes. So the reason is only in the log, and
    // is written before `sandbox` is dropped.
    if let Err(failure) = relay.instrument(span.clone()).await {
        log.fail(failure);
    }
}

/// Copies one direction and then half-closes it, so that the other direction can continue.
async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    exchange: &Exchange,
    counter: fn(&mut Outcome) -> &mut u64,
) -> std::io::Result<()> {
    let mut buffer = Vec::with_capacity(32 << 10);
    while from.read_buf(&mut buffer).await? > 0 {
        to.write_all(&buffer).await?;
        to.flush().await?;
        exchange.update(|outcome| *counter(outcome) += buffer.len() as u64);
        buffer.clear();
    }
    to.shutdown().await
}
