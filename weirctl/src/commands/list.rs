//! `weirctl list`

use std::{thread, time::Duration};

use anyhow::Result;
use weir_api::{
    protocol::Request,
    status::{AttachmentStatus, Listing},
};

use crate::{
    Context,
    agent::Agent,
    live::{self, Live, LiveAttachment},
    table::Table,
};

/// Long enough to hold dozens of packets at 1M, and short enough not to bore.
const SAMPLE: Duration = Duration::from_millis(500);

#[derive(Debug, clap::Args)]
pub struct Filter {
    /// Only this namespace's pods
    #[arg(short, long)]
    namespace: Option<String>,
}

impl Filter {
    pub fn listing(&self, agent: &Agent) -> Result<Listing> {
        let mut listing: Listing = agent.ask(Request::List)?;
        if let Some(namespace) = &self.namespace {
            listing.attachments.retain(|attachment| attachment.namespace == *namespace);
        }
        Ok(listing)
    }
}

pub fn run(context: &Context, filter: &Filter) -> Result<()> {
    let before = filter.listing(&context.agent)?;
    if !before.attachments.is_empty() {
        thread::sleep(SAMPLE);
    }
    let live = Live::between(&before, &filter.listing(&context.agent)?);
    context.out.show(&live, || {
        if live.attachments.is_empty() {
            context.out.note("No pod interfaces found.");
            return Vec::new();
        }
        lines(&live)
    })
}

fn lines(live: &Live) -> Vec<String> {
    let mut table = Table::new([
        "POD",
        "INTERFACE",
        "KIND",
        "INGRESS(bit/s)",
        "LIMIT",
        "EGRESS(bit/s)",
        "LIMIT",
        "SOURCE",
        "NOTE",
    ]);
    for LiveAttachment { status, rates } in &live.attachments {
        table.row([
            status.pod_name().to_string(),
            status.interface.to_string(),
            status.kind.clone(),
            rates.ingress.bits.to_string(),
            live::limit_cell(&status.ingress),
            rates.egress.bits.to_string(),
            live::limit_cell(&status.egress),
            sources(status),
            live::remarks(status).join("; "),
        ]);
    }
    table.lines()
}

/// Ingress first, if the two differ.
fn sources(status: &AttachmentStatus) -> String {
    let sources = [status.ingress.source, status.egress.source];
    let mut names: Vec<_> = sources.iter().flatten().map(ToString::to_string).collect();
    names.dedup();
    names.join(",")
}
