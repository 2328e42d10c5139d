//! Weir beside other CNIs, VM runtimes and sandboxes, by stand-ins that do to a pod's
//! links what those do.

mod consumer;
mod links;
mod matrix;
mod room;
mod status;
mod traces;
mod wiring;

use weir_api::{protocol::Request, status::AttachmentStatus};
use weir_tests::prelude::*;

pub fn cases() -> Vec<Case> {
    [matrix::cases(), room::cases(), links::cases(), status::cases()]
        .into_iter()
        .flatten()
        .collect()
}

/// Has the agent look at the pod now, as it does by itself at a change or a resync.
fn resync(node: &Node, pod: &Pod) -> Result<AttachmentStatus> {
    node.ask(Request::Apply { id: node.attachment(pod)?.id })
}

/// Calls Weir alone, behind a plugin that has made the pod's `interfaces`.
fn call_weir(node: &Node, verb: &str, pod: &Pod, interfaces: &[&str]) -> Result<()> {
    let listed = interfaces.iter().map(|name| json!({"name": name, "sandbox": pod.path()}));
    let result = json!({"cniVersion": "1.0.0", "interfaces": listed.collect::<Vec<_>>()});
    let list = Conflist::chained();
    let config = weir_tests::cni::plugin_config(&list, &conflist::weir(), pod, Some(&result));
    node.call(verb, &config, pod).run()?;
    Ok(())
}
