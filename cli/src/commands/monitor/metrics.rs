//! `metrics`: the nodes' metrics, in Prometheus's text format.

use std::collections::BTreeMap;

use anyhow::Result;
use itertools::Itertools;
use serde_json::json;
use umbra_client::node::{self, Metric};
use umbra_ledger::Cvm;

use crate::context::Context;
use crate::{exit, output};

/// Print the nodes' metrics in Prometheus's format, fetched over attested connections
#[derive(Debug, clap::Args)]
pub(crate) struct Metrics {
    /// Only this CVM's [default: those of all that you may see]
    #[arg(long)]
    cvm: Option<String>,
}

impl Metrics {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        if context.config.offline {
            return Err(exit::with(
                exit::USAGE,
                "metrics are on the nodes, which --offline does not ask",
            ));
        }
        let client = &context.connect().await?;
        let team = client.team();
        let me = client.member()?;
        let now = client.now();
        let is_wanted = |cvm: &&Cvm| cvm.should_be_reachable(now) && me.may_watch(cvm);
        let cvms = match &self.cvm {
            Some(name) => vec![client.cvm(name)?],
            None => team.live_cvms().filter(is_wanted).cloned().collect(),
        };
        let mut families = BTreeMap::<_, (_, Vec<_>)>::new();
        let mut values = Vec::new();
        for (cvm, metrics) in cvms.iter().zip(node::metrics(client, &cvms).await) {
            let owner = team.name_of(&cvm.owner);
            let up = metrics.is_ok().into();
            let mut metrics = match metrics {
                Err(why) if why.is_refusal() && self.cvm.is_some() => return Err(why.into()),
                metrics => metrics
                    .inspect_err(|why| output::warn(format_args!("{}: {why}", cvm.name)))
                    .unwrap_or_default(),
            };
            let help = "Whether the node answered and attested.".into();
            metrics.push(Metric { name: "umbra_up".into(), help, value: up });
            metrics.retain(|it| it.name.bytes().all(|b| b.is_ascii_lowercase() || b == b'_'));
            // The names of CVMs and members hold no character that needs escaping.
            let labels = format!(r#"cvm="{}",owner="{owner}",role="{}""#, cvm.name, cvm.role);
            for Metric { name, help, value } in metrics {
                values.push(json!({"name": name, "cvm": cvm.name, "owner": owner, "role": cvm.role, "value": value}));
                let sample = format!("{name}{{{labels}}} {value}");
                families.entry(name).or_insert((help, Vec::new())).1.push(sample);
            }
        }
        let mut text = families.into_iter().map(|(name, (help, samples))| {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            format!(
                "# HELP {name} {}\n# TYPE {name} {kind}\n{}",
                output::sanitize(&help),
                samples.join("\n")
            )
        });
        context.result(json!(values), text.join("\n"));
        Ok(())
    }
}
