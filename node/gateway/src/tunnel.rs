//! Raw TCP under a `tcp` rule: judged and logged, and then passed uninspected.

use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use umbra_ledger::CvmId;
use umbra_ledger::audit::Outcome;
use umbra_rules::{Endpoint, Target};

use crate::Gateway;
use crate::canonical::Protocol;
use crate::failure::Failure;
use crate::logbook::{Exchange, Logbook};

impl Gateway {
    pub(crate) async fn tunnel(
        self: &Arc<Self>,
        cvm: CvmId,
        endpoint: Endpoint,
        io: impl AsyncRead + AsyncWrite,
    ) {
        let mut logbook = Logbook::for_tunnel(self, cvm, &endpoint);
        // A tunnel has no way to say why it closes. The traffic log does.
        if let Err(failure) =
            self.dig(cvm, Target { endpoint, request: None }, io, &mut logbook).await
        {
            logbook.fail(failure);
        }
    }

    async fn dig(
        self: &Arc<Self>,
        cvm: CvmId,
        target: Target,
        sandbox: impl AsyncRead + AsyncWrite,
        logbook: &mut Logbook,
    ) -> Result<(), Failure> {
        let grant = self.grants.current(cvm)?;
        logbook.judged_by(&grant);
        let permit = Arc::new(grant.policy.decide(&target)?.permit(None)?);
        logbook.permitted_by(&permit);
        let mut scanner = grant.policy.scanner(&target.endpoint.host);
        scanner.scan_head("host name", target.endpoint.to_string().as_bytes())?;
        let credentials = self.grants.credentials(&grant, &permit, |_, _| false)?;
        let route = self
            .origins
            .route(&grant, &permit, Protocol::Negotiated, credentials.trust(&permit))
            .await?;

        let exchange =
            logbook.allow(scanner.log_matches(), self.watch(&grant, &permit, &credentials))?;
        let (from_origin, to_origin) =
            tokio::io::split(exchange.unless_cut(route.connect()).await?);
        let (from_sandbox, to_sandbox) = tokio::io::split(sandbox);
        let out = pump(from_sandbox, to_origin, &exchange, |outcome| &mut outcome.bytes_out);
        let back = pump(from_origin, to_sandbox, &exchange, |outcome| &mut outcome.bytes_in);
        // A reset is how many protocols end, and no failure of the gateway's.
        let _ = exchange.unless_cut(async { Ok(tokio::try_join!(out, back)) }).await;
        Ok(())
    }
}

/// Copies one direction, and passes its end on while the other goes on.
async fn pump(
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
