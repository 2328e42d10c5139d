//! `bench kubernetes`: how soon an annotation, a policy or a label reaches the kernel, and the agent's
//! memory, on a real cluster with a full node.

use std::{
    fs,
    io::{self, Write},
    net::TcpStream,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use aya::maps::{Array, HashMap, Map, MapData};
use clap::value_parser;
use serde_json::{Value, json};
use weir_api::{protocol::Request, status::Listing, traffic_policy};
use weir_dataplane::{
    Direction,
    maps::{ATTACHMENTS, Attachment, OWNERS, Owner},
};
use weir_tests::{
    agent::Agent,
    cluster::{Cluster, NODE, tools_pod},
    node::Node,
    process::{CommandExt, Daemon, binary},
    stats,
    wait::{eventually, millis, secs},
};

use crate::{
    report::{Bound, Report, Target},
    table::{Table, figure},
};

const EGRESS: &str = "kubernetes.io/egress-bandwidth";
/// Where `kubectl proxy` listens, so that no change pays for starting `kubectl`.
const PROXY: &str = "127.0.0.1:8001";
const PODS: &str = "/api/v1/namespaces/default/pods";
/// The cap of the pods with the label `tier=slow`.
const SLOW: u64 = 1_000_000;
const TABLE: Table = Table(&[("figure", -54), ("value", 8)]);

#[derive(clap::Args)]
pub struct Args {
    /// Pods on the node, each limited in both directions
    #[arg(long, default_value_t = 110, value_parser = value_parser!(u16).range(1..=250))]
    pods: u16,
    /// Policies in the cluster. Each pod is selected by one, and each has selectors to check.
    #[arg(long, default_value_t = 200, value_parser = value_parser!(u16).range(1..))]
    policies: u16,
    /// Changes of each kind to time
    #[arg(long, default_value_t = 50, value_parser = value_parser!(u16).range(1..))]
    changes: u16,
}

pub fn run(args: &Args) -> Result<Report> {
    println!("Starting a cluster with {} pods", args.pods);
    let (cluster, node) = (Cluster::start()?, Node::new()?);
    Command::new(binary("weir-agent")).arg("install").text()?;
    create_policies(&cluster, args.policies)?;
    let flags = format!("--kubeconfig {} --node-name {NODE}", cluster.kubeconfig().display());
    node.start_agent_with(Agent::default().args(&flags))?;
    let empty = Memory::of(&node)?;
    let limits = json!({EGRESS: "10M", "kubernetes.io/ingress-bandwidth": "10M"});
    let mut pods: Vec<_> =
        (0..args.pods).map(|n| tools_pod(&format!("p{n}"), limits.clone())).collect();
    for (n, pod) in (0..).zip(&mut pods) {
        pod["metadata"]["labels"] =
            json!({"app": format!("a{}", n % args.policies), "tier": "web"});
    }
    cluster.run_pods(&pods)?;

    let _proxy = Daemon::spawn("proxy", cluster.command("kubectl").arg("proxy"))?;
    let (mut delays, mut of_policy, mut of_label) = (Vec::new(), Vec::new(), Vec::new());
    let time = |pod: &str, rate, path: &str, patch| {
        anyhow::Ok(time_change(&node, pod, rate, path, &patch)?.as_secs_f64() * 1e3)
    };
    for change in 0..args.changes {
        let (pod, rate) =
            (format!("p{}", change % args.pods), (11 + u64::from(change)) * 1_000_000);
        let patch = json!({"metadata": {"annotations": {EGRESS: rate.to_string()}}});
        delays.push(time(&pod, rate, &format!("{PODS}/{pod}"), patch)?);
        node.metrics()?;
    }
    // This policy caps every pod, and the last by name is timed.
    let last = (0..args.pods).map(|n| format!("p{n}")).max().context("no pods")?;
    for change in 0..u64::from(args.changes) {
        let rate = 9_000_000 - change % 2 * 1_000_000;
        let patch = json!({"spec": {"egress": {"max": rate}}});
        let started = Instant::now();
        time(&last, rate, &format!("{}/all", traffic_policy::PATH), patch)?;
        wait_for_every_pod(&node, rate, args.pods)?;
        of_policy.push(started.elapsed().as_secs_f64() * 1e3);
    }
    for pod in (0..args.changes.min(args.pods)).map(|n| format!("p{n}")) {
        let patch = json!({"metadata": {"labels": {"tier": "slow"}}});
        of_label.push(time(&pod, SLOW, &format!("{PODS}/{pod}"), patch)?);
    }
    ensure_all_limited(&node, args.pods)?;
    let full = Memory::of(&node)?;

    // A restart lists every pod at once, which the first agent never had to.
    node.stop_agent()?;
    node.start_agent_with(Agent::default().args(&flags))?;
    ensure_all_limited(&node, args.pods)?;
    let restarted = Memory::of(&node)?;

    let (worst, peak) = (stats::max(&delays), full.peak.max(restarted.peak));
    TABLE.header();
    for (name, value) in [
        ("sending the patch to the new rate, median (ms)", stats::median(&delays)),
        ("sending the patch to the new rate, worst (ms)", worst),
        ("a policy's patch to the new rate of all, median (ms)", stats::median(&of_policy)),
        ("a policy's patch to the new rate of all, worst (ms)", stats::max(&of_policy)),
        ("a label's patch to the new rate, median (ms)", stats::median(&of_label)),
        ("a label's patch to the new rate, worst (ms)", stats::max(&of_label)),
        ("resident with no pod (MiB)", empty.resident),
        ("resident with every pod (MiB)", full.resident),
        ("  of which not backed by the program's file (MiB)", full.anonymous),
        ("resident after a restart (MiB)", restarted.resident),
        ("resident at the peak (MiB)", peak),
    ] {
        TABLE.row([name.to_owned(), figure(value)]);
    }
    let case = format!("{} pods, {} policies", args.pods, args.policies);
    Ok(Report {
        name: "kubernetes",
        results: json!({
            "changeMillis": delays,
            "policyChangeMillis": of_policy,
            "labelChangeMillis": of_label,
            "memoryMiB": {"empty": empty, "full": full, "restarted": restarted},
        }),
        targets: vec![
            Target::new("annotation to kernel, worst (ms)", &case, worst, Bound::AtMost(1000.0)),
            Target::new(
                "policy to kernel, worst (ms)",
                &case,
                stats::max(&of_policy),
                Bound::AtMost(1000.0),
            ),
            Target::new(
                "label to kernel, worst (ms)",
                &case,
                stats::max(&of_label),
                Bound::AtMost(1000.0),
            ),
            Target::new("agent's resident memory, peak (MiB)", &case, peak, Bound::AtMost(40.0)),
        ],
    })
}

/// The chart's definition, a policy for all pods, one for slow ones, and the rest for one app each.
fn create_policies(cluster: &Cluster, count: u16) -> Result<()> {
    let chart = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/helm/weir");
    let mut helm = cluster.command("helm");
    let definition =
        helm.args(["template", "weir", chart, "--show-only", "templates/crd.yaml"]).text()?;
    cluster.command("kubectl").args(["apply", "-f", "-"]).feed(definition.as_bytes())?;
    cluster.kubectl("wait --for condition=Established crd/trafficpolicies.weir.cni")?;
    let slow = json!({"podSelector": {"matchLabels": {"tier": "slow"}}, "egress": {"max": SLOW}});
    let mut specs =
        vec![("all".to_owned(), json!({"egress": {"max": "1G"}})), ("slow".to_owned(), slow)];
    for n in 0..count.saturating_sub(2) {
        let tiers = json!([{"key": "tier", "operator": "In", "values": ["web", "slow"]}]);
        specs.push((format!("a{n}"), json!({
            "podSelector": {"matchLabels": {"app": format!("a{n}")}, "matchExpressions": tiers},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "default"}},
            "class": "low",
            "egress": {"default": "500M", "max": "2G", "packetRate": "100k", "connectionRate": 500, "dscp": "CS1"},
        })));
    }
    let policy = |(name, spec)| json!({"apiVersion": "weir.cni/v1alpha1", "kind": "TrafficPolicy", "metadata": {"name": name}, "spec": spec});
    let items: Vec<_> = specs.into_iter().map(policy).collect();
    cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}))
}

/// Until the map that the programs read has the rate for so many pods.
fn wait_for_every_pod(node: &Node, rate: u64, pods: u16) -> Result<()> {
    let pin = MapData::from_pin(node.bpf_dir().map(ATTACHMENTS))?;
    let attachments: Array<_, [u8; size_of::<Attachment>()]> =
        Map::from_map_data(pin)?.try_into()?;
    let has_rate = |bytes: &[u8; _]| {
        bytemuck::pod_read_unaligned::<Attachment>(bytes).shapers[Direction::Egress as usize]
            .bits_per_second
            == rate
    };
    let started = Instant::now();
    // Slots are handed out in turn, and no pod has been deleted.
    while attachments.iter().take(512).flatten().filter(has_rate).count() < pods.into() {
        ensure!(started.elapsed() < secs(30), "some pods never got {rate}");
        thread::sleep(millis(2));
    }
    Ok(())
}

fn ensure_all_limited(node: &Node, pods: u16) -> Result<()> {
    eventually("the agent is connected and holds every limit", || {
        let metrics = node.metrics()?;
        ensure!(metrics.get("weir_agent_kubernetes_connected", &[])? == 1.0, "not connected");
        let held = metrics.get("weir_pod_limit_enforced", &[])?;
        ensure!(held == f64::from(pods) * 2.0, "{held} limits hold");
        Ok(())
    })
}

/// From sending the patch until the map that the programs read has the rate.
fn time_change(node: &Node, pod: &str, rate: u64, path: &str, patch: &Value) -> Result<Duration> {
    let listing: Listing = node.ask(Request::List)?;
    let id = listing.attachments.iter().find(|row| row.pod == pod).context("no such pod")?.id;
    let open = |name| anyhow::Ok(Map::from_map_data(MapData::from_pin(node.bpf_dir().map(name))?)?);
    let owners: HashMap<_, u32, [u8; size_of::<Owner>()]> = open(OWNERS)?.try_into()?;
    let (slot, _) = (owners.iter().flatten())
        .find(|(_, owner)| bytemuck::pod_read_unaligned::<Owner>(owner).attachment == id.0)
        .context("the pod has no slot")?;
    let attachments: Array<_, [u8; size_of::<Attachment>()]> = open(ATTACHMENTS)?.try_into()?;
    let has_rate = || {
        let attachment: Attachment = bytemuck::pod_read_unaligned(&attachments.get(&slot, 0)?);
        anyhow::Ok(attachment.shapers[Direction::Egress as usize].bits_per_second == rate)
    };

    ensure!(!has_rate()?, "{pod} has the rate already");
    let body = patch.to_string();
    let request = format!(
        "PATCH {path} HTTP/1.0\r\nHost: {PROXY}\r\n\
         Content-Type: application/merge-patch+json\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    let mut stream = eventually("the proxy listens", || Ok(TcpStream::connect(PROXY)?))?;
    let started = Instant::now();
    stream.write_all(request.as_bytes())?;
    while !has_rate()? && started.elapsed() < secs(30) {
        thread::sleep(millis(1));
    }
    let delay = started.elapsed();
    let reply = io::read_to_string(stream)?;
    ensure!(reply.split(' ').nth(1) == Some("200"), "the API server said {reply}");
    Ok(delay)
}

/// In MiB.
#[derive(serde::Serialize)]
struct Memory {
    resident: f64,
    anonymous: f64,
    peak: f64,
}

impl Memory {
    fn of(node: &Node) -> Result<Self> {
        let status = fs::read_to_string(format!("/proc/{}/status", node.agent_pid()?))?;
        let read = |key: &str| {
            let value = status.lines().find_map(|line| line.strip_prefix(key)?.strip_suffix("kB"));
            anyhow::Ok(value.with_context(|| format!("no {key}"))?.trim().parse::<f64>()? / 1024.0)
        };
        Ok(Self { resident: read("VmRSS:")?, anonymous: read("RssAnon:")?, peak: read("VmHWM:")? })
    }
}
