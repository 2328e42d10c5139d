//! How long a pod on a full node goes without a qdisc or a hook that was taken from it.

use std::{fs, path::PathBuf, thread, time::Instant};

use aya::programs::{SchedClassifier, TcAttachType};
use weir_api::status::AttachMethod;
use weir_tests::{bpf, prelude::*, stats};

use super::fleet::Fleet;
use crate::{
    report::{Bound, Target},
    table::{Table, figure, spread},
};

const SAMPLES: usize = 6;
/// A repair that takes longer is reported as lost.
const TIMEOUT_S: f64 = 5.0;

const TABLE: Table = Table(&[("repair of", -24), ("median s", 8), ("min-max", 13)]);

#[derive(Debug, Clone, Copy)]
enum Damage {
    PodQdisc,
    HostQdisc,
    Pin,
    Link,
    Filter,
}

impl Damage {
    const fn name(self) -> &'static str {
        match self {
            Self::PodQdisc => "deleted qdisc, pod",
            Self::HostQdisc => "deleted qdisc, host end",
            Self::Pin => "deleted pin",
            Self::Link => "detached tcx link",
            Self::Filter => "deleted filter",
        }
    }
}

pub fn measure(fleet: &Fleet<'_>, targets: &mut Vec<Target>) -> Result<Value> {
    let mut damages = vec![Damage::PodQdisc, Damage::HostQdisc];
    match fleet.node.status()?.attach {
        AttachMethod::Tcx => damages.extend([Damage::Pin, Damage::Link]),
        AttachMethod::Clsact => damages.push(Damage::Filter),
    }
    // A pod for each sample, from all over the fleet.
    let mut pods = fleet.pods.iter().step_by(fleet.pods.len() / (damages.len() * SAMPLES));
    let mut results = json!({});
    TABLE.header();
    for damage in damages {
        let mut times = Vec::new();
        for sample in 0..SAMPLES {
            // So that the samples do not fall in step with a timer of the agent's.
            thread::sleep(millis(70 * sample as u64));
            let pod = pods.next().context("too few pods")?;
            times.push(seconds_to_repair(fleet.node, pod, damage, sample)?);
        }
        TABLE.row([damage.name().to_owned(), figure(stats::median(&times)), spread(&times)]);
        targets.push(Target::worst("time to repair, s", damage.name(), &times, Bound::AtMost(1.0)));
        results[damage.name()] = json!(times);
    }
    Ok(results)
}

/// Samples take a pod's hooks in turn.
fn seconds_to_repair(node: &Node, pod: &Pod, damage: Damage, sample: usize) -> Result<f64> {
    let ends: [(&Ns, &str); 2] =
        [(pod, &pod.interface), (node, pod.host_end().context("no host end")?)];
    match damage {
        Damage::PodQdisc | Damage::HostQdisc => {
            let (ns, link) = ends[usize::from(matches!(damage, Damage::HostQdisc))];
            time(
                || ns.tc(&format!("qdisc delete dev {link} root")).map(drop),
                || Ok(ns.tc(&format!("qdisc show dev {link} root"))?.contains(" 5745:")),
            )
        }
        Damage::Filter => {
            let (end, side) =
                [(0, "parent 5745:"), (1, "parent 5745:"), (1, "ingress")][sample % 3];
            let (ns, link) = ends[end];
            time(
                || ns.tc(&format!("filter delete dev {link} {side}")).map(drop),
                || Ok(ns.tc(&format!("filter show dev {link} {side}"))?.contains("weir_")),
            )
        }
        Damage::Pin | Damage::Link => {
            let pins = pins(node, pod)?;
            let (pin, before) = (&pins[sample % pins.len()], tcx_programs(ends)?);
            time(
                || match damage {
                    Damage::Pin => Ok(fs::remove_file(pin)?),
                    _ => bpf::detach_link(pin),
                },
                || Ok(pin.exists() && tcx_programs(ends)? >= before),
            )
        }
    }
}

fn time(damage: impl FnOnce() -> Result<()>, is_whole: impl Fn() -> Result<bool>) -> Result<f64> {
    ensure!(is_whole()?, "what was to be deleted is not there");
    let start = Instant::now();
    damage()?;
    while !is_whole()? {
        if start.elapsed().as_secs_f64() > TIMEOUT_S {
            return Ok(f64::INFINITY);
        }
        thread::sleep(millis(10));
    }
    Ok(start.elapsed().as_secs_f64())
}

fn pins(node: &Node, pod: &Pod) -> Result<Vec<PathBuf>> {
    let mut pins = Vec::new();
    for entry in fs::read_dir(node.bpf_dir().links(node.attachment(pod)?.id))? {
        pins.push(entry?.path());
    }
    ensure!(!pins.is_empty(), "{} has no pins", pod.name);
    pins.sort();
    Ok(pins)
}

/// How many are attached to both sides of both ends.
fn tcx_programs(ends: [(&Ns, &str); 2]) -> Result<usize> {
    let mut count = 0;
    for (ns, link) in ends {
        for side in [TcAttachType::Ingress, TcAttachType::Egress] {
            count += ns.enter(|| Ok(SchedClassifier::query_tcx(link, side)?.1.len()))?;
        }
    }
    Ok(count)
}
