//! Each interface with its live rates and its limits.

use anyhow::Result;
use weir_api::status::AttachmentStatus;

use crate::{
    live::{Live, LiveAttachment},
    output::{self, Output},
    remarks,
    table::Table,
};

/// A narrower terminal needs the room for the pods' names.
const WIDE: usize = 120;

pub fn show(out: &Output, live: &Live) -> Result<()> {
    remarks::silence(&live.silent_nodes).iter().for_each(|line| out.note(line));
    out.show(live, || {
        if live.attachments.is_empty() {
            out.note("No pod interfaces found.");
            return Vec::new();
        }
        lines(live)
    })
}

/// In a pipe each interface has one line. On a terminal its notes go under the table.
fn lines(live: &Live) -> Vec<String> {
    let width = output::width();
    let place = if live.has_nodes() { ["NODE", "INTERFACE"] } else { ["INTERFACE", "KIND"] };
    let rest = ["INGRESS(bit/s)", "LIMIT", "EGRESS(bit/s)", "LIMIT", "SOURCE"];
    let header = ["POD"].into_iter().chain(place).chain(rest);
    let (mut table, mut notes) =
        (Table::new(header.chain(width.is_none().then_some("NOTE"))), Vec::new());
    for LiveAttachment { node, status, rates } in &live.attachments {
        let (pod, interface) = (status.pod_name().to_string(), status.interface.to_string());
        let mut cells = match node {
            Some(node) => vec![pod.clone(), node.clone(), interface.clone()],
            None => vec![pod.clone(), interface.clone(), status.kind.clone()],
        };
        cells.extend([
            rates.ingress.bits.to_string(),
            remarks::limit_cell(&status.ingress),
            rates.egress.bits.to_string(),
            remarks::limit_cell(&status.egress),
            sources(status, width.is_some_and(|width| width < WIDE)),
        ]);
        let remarks = remarks::about(status);
        if width.is_none() {
            cells.push(remarks.join("; "));
        } else {
            notes.extend(
                remarks
                    .iter()
                    .flat_map(|it| output::wrapped(&format!("{pod} {interface}: {it}"), 2)),
            );
        }
        table.row(cells);
    }
    let gap = (!notes.is_empty()).then(String::new);
    table.lines(width).into_iter().chain(gap).chain(notes).collect()
}

/// Ingress first, if the two differ.
fn sources(status: &AttachmentStatus, is_narrow: bool) -> String {
    let mut names: Vec<_> =
        [&status.ingress, &status.egress].iter().filter_map(|it| it.source_name()).collect();
    names.dedup();
    let names = names.join(",");
    if is_narrow { names.replace("namespace-", "ns-").replace("-default", "-def") } else { names }
}
