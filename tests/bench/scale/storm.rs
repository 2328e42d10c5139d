//! All of a node's pods are deleted at once, and a new one starts meanwhile. The
//! pods are behind `ptp`, and limited both ways by Weir or by the stock plugin.

use std::{
    fs,
    sync::{Barrier, mpsc},
    thread,
    time::Instant,
};

use anyhow::anyhow;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde::Serialize;
use weir_tests::{cni::plugin_config, prelude::*};

use super::fleet::{ADDS_AT_ONCE, in_parallel, static_ipam};
use crate::{
    report::{Bound, Target},
    table::{Table, figure},
};

const TABLE: Table =
    Table(&[("DEL of", -6), ("plugin", -6), ("all DELs s", 10), ("ADD ms", 8), ("in force", 8)]);

/// What each DEL runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Scope {
    /// The shaping plugin alone.
    Plugin,
    /// That, and then `ptp`.
    Chain,
}

impl Scope {
    const fn name(self) -> &'static str {
        match self {
            Self::Plugin => "plugin",
            Self::Chain => "chain",
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Storm {
    /// Until the last DEL returned.
    del_s: f64,
    /// The shaping plugin's own ADD, started when a tenth of the DELs had returned.
    add_ms: f64,
    /// Whether that ADD returned with both limits in force.
    is_in_force: bool,
}

pub fn measure(node: &Node, pods: usize, repeats: u8, targets: &mut Vec<Target>) -> Result<Value> {
    // Each running plugin takes three pipes.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    TABLE.header();
    let mut results = json!({});
    for scope in [Scope::Plugin, Scope::Chain] {
        let (mut weir, mut stock) = (Vec::new(), Vec::new());
        for _ in 0..repeats {
            weir.push(run(node, &conflist::weir(), scope, pods)?);
            stock.push(run(node, &conflist::bandwidth(), scope, pods)?);
        }
        let case = format!("{pods} DELs of the {}", scope.name());
        let over_stock = |what, read: fn(&Storm) -> f64, most| {
            let pairs = weir.iter().zip(&stock);
            let ratios: Vec<_> = pairs.map(|(weir, stock)| read(weir) / read(stock)).collect();
            Target::median(what, &case, &ratios, Bound::AtMost(most))
        };
        let unlimited = weir.iter().filter(|storm| !storm.is_in_force).count() as f64;
        targets.extend([
            over_stock("storm: time of all DELs over stock's", |storm| storm.del_s, 1.2),
            over_stock("storm: time of an ADD over stock's", |storm| storm.add_ms, 3.0),
            Target::new("storm: ADDs with no limit in force", &case, unlimited, Bound::AtMost(0.0)),
        ]);
        results[scope.name()] = json!({"weir": weir, "stock": stock});
    }
    Ok(results)
}

fn run(node: &Node, plugin: &Value, scope: Scope, count: usize) -> Result<Storm> {
    let new_pod = |number| {
        let pod = Pod::new(&format!("storm-{number}"))?.egress("100M").ingress("100M");
        anyhow::Ok((pod, Conflist::new([conflist::ptp(static_ipam(number)), plugin.clone()])))
    };
    let add = |_, number| {
        let (mut pod, list) = new_pod(number)?;
        node.add(&list, &mut pod)?;
        Ok((pod, list))
    };
    let pods = in_parallel(ADDS_AT_ONCE, |number| number < count, add)?;
    let (mut newcomer, list) = new_pod(count)?;
    let wired = node.add(&Conflist::new([list.plugins[0].clone()]), &mut newcomer)?;
    let add = node.call("ADD", &plugin_config(&list, plugin, &newcomer, Some(&wired)), &newcomer);
    wait_for_attachments(node, if *plugin == conflist::weir() { count } else { 0 })?;

    let storm = delete_all(node, &pods, scope, || {
        let start = Instant::now();
        add.run()?;
        let add_ms = start.elapsed().as_secs_f64() * 1e3;
        // The stock plugin has no agent: it fails unless it has set both qdiscs.
        let is_in_force = *plugin != conflist::weir()
            || node.attachment(&newcomer).is_ok_and(|it| it.egress.enforced && it.ingress.enforced);
        Ok((add_ms, is_in_force))
    });
    let (del_s, (add_ms, is_in_force)) = storm?;
    let name = if *plugin == conflist::weir() { "weir" } else { "stock" };
    let cells = [scope.name(), name, &figure(del_s), &figure(add_ms), &is_in_force.to_string()];
    TABLE.row(cells.map(str::to_owned));

    node.del(&list, &mut newcomer)?;
    newcomer.remove()?;
    for (pod, _) in &pods {
        pod.remove()?;
    }
    // What the kernel and the agent have put off must not slow the next run.
    wait_for_attachments(node, 0)?;
    eventually("the pods' links and pins are gone", || {
        ensure!(!node.link_names()?.iter().any(|name| name.starts_with("veth")), "a veth is left");
        ensure!(fs::read_dir(node.bpf_dir().all_links())?.count() == 0, "a pin is left");
        Ok(())
    })?;
    Ok(Storm { del_s, add_ms, is_in_force })
}

/// Returns the seconds that all DELs took, and what `meanwhile` gave.
fn delete_all<T>(
    node: &Node,
    pods: &[(Pod, Conflist)],
    scope: Scope,
    meanwhile: impl FnOnce() -> Result<T>,
) -> Result<(f64, T)> {
    let barrier = Barrier::new(pods.len() + 1);
    let (returned, returns) = mpsc::channel();
    thread::scope(|threads| {
        let mut deleting = Vec::new();
        for (pod, list) in pods {
            let (mut pod, mut list) = (pod.clone(), list.clone());
            if scope == Scope::Plugin {
                list.plugins.remove(0);
            }
            let (barrier, returned) = (&barrier, returned.clone());
            deleting.push(threads.spawn(move || {
                barrier.wait();
                let outcome = node.del(&list, &mut pod);
                returned.send(()).ok();
                outcome.map(|()| Instant::now())
            }));
        }
        drop(returned);
        let start = Instant::now();
        barrier.wait();
        returns.iter().take(pods.len() / 10).for_each(drop);
        let outcome = meanwhile()?;
        let mut last = start;
        for thread in deleting {
            let end = thread.join().map_err(|_| anyhow!("a DEL panicked"))??;
            last = last.max(end);
        }
        Ok(((last - start).as_secs_f64(), outcome))
    })
}

fn wait_for_attachments(node: &Node, count: usize) -> Result<()> {
    eventually(&format!("the agent has {count} attachments"), || {
        let found = node.status()?.attachments;
        ensure!(found == count, "it has {found}");
        Ok(())
    })
}
