//! Traffic to Services, which kube-proxy rewrites between the client's limit and the server's.

use std::{ops::Range, thread};

use weir_tests::{cluster::tools_pod, prelude::*};

use super::{
    iperf::{held_to, rate_to},
    release::{EGRESS, Release},
};

/// The Services of `peer`, which has no limit, and of `old`, with 10M out and 20M in.
const PEER: &str = "10.96.0.101";
const OLD: &str = "10.96.0.102";
/// A second Service of `peer`.
const EXEMPT: &str = "10.96.0.103";
const PODS: &str = "198.18.0.0/21";
const NOT_HELD: Range<f64> = 40e6..f64::INFINITY;

/// What it shows, the client, where that sends, and the rate that must arrive.
type Transfer<'a> = (&'a str, &'a str, &'a str, Range<f64>);

pub fn limits_hold_through_kube_proxy(release: &Release) -> Result<()> {
    let free = start_clients_and_services(release)?;
    let (limited, unlimited) = ("clients/limited", "clients/free");
    // A server takes one client at a time, and no limit may be shared within a pair.
    let pairs: [[Transfer<'_>; 2]; 3] = [
        [
            ("the client's limit, though the server's pod is exempt", limited, PEER, held_to(10e6)),
            ("the server's limit", unlimited, OLD, held_to(20e6)),
        ],
        [
            ("an exempt Service", limited, EXEMPT, NOT_HELD),
            ("a pod's own Service", "old", OLD, held_to(10e6)),
        ],
        [
            ("no limit", unlimited, PEER, NOT_HELD),
            ("an exempt pod, without a Service", limited, &free, NOT_HELD),
        ],
    ];
    for pair in pairs {
        thread::scope(|scope| {
            let running = pair.map(|transfer| scope.spawn(move || check(release, transfer)));
            running.into_iter().try_for_each(|transfer| transfer.join().expect("no panic"))
        })?;
    }
    release.kubectl("delete pods -n clients --all --wait=false").map(drop)
}

fn check(release: &Release, (what, client, address, expected): Transfer<'_>) -> Result<()> {
    let rate = rate_to(release, client, address).context(what.to_owned())?;
    println!("{what}: {rate:.0} bit/s");
    ensure!(expected.contains(&rate), "{what}: {rate:.0} bit/s is not in {expected:?}");
    Ok(())
}

/// Gives the address of the client with no limit.
fn start_clients_and_services(release: &Release) -> Result<String> {
    let annotations = json!({"weir/unshaped-subnets": format!("{EXEMPT}/32,{PODS}")});
    let metadata = json!({"name": "clients", "annotations": annotations});
    let services = [("peer", PEER, "peer"), ("old", OLD, "old"), ("exempt", EXEMPT, "peer")];
    let mut items = vec![json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})];
    items.extend(services.map(|(name, address, pod)| {
        json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": name},
            "spec": {"clusterIP": address, "selector": {"server": pod}, "ports": [{"port": 5201}]},
        })
    }));
    release.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}))?;
    for pod in ["peer", "old"] {
        release.kubectl(&format!("label pod {pod} server={pod}"))?;
    }

    let mut pods = [tools_pod("free", json!({})), tools_pod("limited", json!({EGRESS: "10M"}))];
    pods.iter_mut().for_each(|pod| pod["metadata"]["namespace"] = json!("clients"));
    let addresses = release.run_pods(&pods)?;
    eventually("kube-proxy has an endpoint for each Service", || {
        let rules = release.node.nft("list table ip kube-proxy")?;
        ensure!(rules.matches(":5201").count() == services.len(), "{rules}");
        Ok(())
    })?;
    addresses.into_iter().next().context("no pod")
}
