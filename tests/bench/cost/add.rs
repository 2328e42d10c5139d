//! The time of one plugin's ADD, from the start of its process to its exit, for
//! a pod that `ptp` has wired and that has a limit in each direction.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use weir_tests::{
    cni::plugin_config,
    conflist::{self, Conflist},
    node::Node,
    pod::Pod,
    stats,
};

use crate::{
    report::{Bound, Target},
    table::{Table, figure, spread},
};

const TABLE: Table = Table(&[("ADD", -6), ("median ms", 9), ("min-max", 13)]);

pub fn measure(node: &Node, count: u16, targets: &mut Vec<Target>) -> Result<Value> {
    let (mut weir, mut stock) = (Vec::new(), Vec::new());
    for _ in 0..count {
        weir.push(add_ms(node, &conflist::weir())?);
        stock.push(add_ms(node, &conflist::bandwidth())?);
    }
    TABLE.header();
    for (name, times) in [("weir", &weir), ("stock", &stock)] {
        TABLE.row([name.to_owned(), figure(stats::median(times)), spread(times)]);
    }
    let ratio = stats::median(&weir) / stats::median(&stock);
    targets.push(Target::new("median ADD over stock's", "both limits", ratio, Bound::AtMost(1.0)));
    Ok(json!({"weirMs": weir, "stockMs": stock}))
}

fn add_ms(node: &Node, plugin: &Value) -> Result<f64> {
    let ptp = conflist::ptp(conflist::ipam());
    let mut pod = Pod::new("web")?.egress("100M").ingress("100M");
    let wired = node.add(&Conflist::new([ptp.clone()]), &mut pod)?;
    let list = Conflist::new([ptp, plugin.clone()]);
    let call = node.call("ADD", &plugin_config(&list, plugin, &pod, Some(&wired)), &pod);
    let start = Instant::now();
    call.run()?;
    let elapsed = start.elapsed();
    if *plugin == conflist::weir() {
        let found = node.attachment(&pod)?;
        ensure!(found.egress.enforced && found.ingress.enforced, "not enforced: {found:?}");
    }
    node.del(&list, &mut pod)?;
    pod.remove()?;
    Ok(elapsed.as_secs_f64() * 1e3)
}
