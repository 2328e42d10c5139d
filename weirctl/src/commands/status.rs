//! `weirctl status`

use anyhow::Result;
use weir_api::{
    protocol::Request,
    status::{KubernetesStatus, NodeStatus},
};

use crate::Context;

pub fn run(context: &Context) -> Result<()> {
    let status: NodeStatus = context.agent.ask(Request::Status)?;
    context.out.show(&status, || lines(&status))
}

fn kubernetes(status: Option<&KubernetesStatus>) -> String {
    match status {
        None => "not used".to_owned(),
        Some(KubernetesStatus { connected: true, node, .. }) => {
            format!("connected, as node {node}")
        }
        Some(KubernetesStatus { error: None, node, .. }) => format!("connecting, as node {node}"),
        Some(KubernetesStatus { node, .. }) => format!("NOT connected, as node {node}"),
    }
}

fn lines(status: &NodeStatus) -> Vec<String> {
    let state = if status.ready { "ready" } else { "starting" };
    let bypass =
        if status.bypass { "ON: no limit holds until `weirctl bypass off`" } else { "off" };
    let problems = match status.problems.len() {
        0 => "none".to_owned(),
        count => count.to_string(),
    };
    let facts = [
        ("Agent:", format!("{state}, version {}", status.version)),
        ("Mode:", status.mode.to_string()),
        ("Kubernetes:", kubernetes(status.kubernetes.as_ref())),
        ("Bypass:", bypass.to_owned()),
        ("Pacer:", status.pacer.to_string()),
        ("Attach:", status.attach.to_string()),
        ("Pins:", status.bpf_dir.display().to_string()),
        ("Interfaces:", format!("{}, {} with a limit", status.attachments, status.limited)),
        ("Problems:", problems),
    ];
    let mut lines: Vec<_> = facts.iter().map(|(name, value)| format!("{name:13}{value}")).collect();
    lines.extend(status.problems.iter().map(|problem| format!("  - {problem}")));
    if !status.warnings.is_empty() {
        lines.push(format!("{:13}{}", "Warnings:", status.warnings.len()));
        lines.extend(status.warnings.iter().map(|warning| format!("  - {warning}")));
    }
    lines
}
