//! The agent's watch, on a real cluster. The agent runs outside any pod, with
//! `--kubeconfig`, so that it can be restarted while the API server is away.

use std::process::Command;

use weir_api::{
    node_config::Mode,
    protocol::Request,
    rate::Rate,
    record::Record,
    status::{AttachmentStatus, LimitSource, Listing},
};
use weir_tests::{
    cluster::{Cluster, NODE, tools_pod},
    prelude::*,
};

use super::release::EGRESS;

const CONNECTED: &str = "weir_agent_kubernetes_connected";

struct World {
    cluster: Cluster,
    node: Node,
}

/// Takes a cluster on which Weir is not installed.
pub fn follow(cluster: Cluster) -> Result<()> {
    let mut world = World { cluster, node: Node::new()? };
    world.start_pods()?;
    world.the_node_annotation_sets_the_mode().context("mode")?;
    world.namespaces_give_defaults_and_exemptions().context("namespaces")?;
    world.pods_hear_of_limits_that_do_not_hold().context("Events")?;
    world.real_calls_end_an_adoption().context("adoption")?;
    world.limits_outlast_the_api_server_and_the_agent().context("API server away")
}

impl World {
    fn start_pods(&self) -> Result<()> {
        let annotations =
            json!({"weir/default-egress-bandwidth": "5M", "weir/max-egress-bandwidth": "20M"});
        let metadata = json!({"name": "shop", "annotations": annotations});
        self.cluster
            .apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}))?;
        let mut pods =
            ["kept", "doomed", "host"].map(|name| tools_pod(name, json!({EGRESS: "10M"})));
        pods.iter_mut().for_each(|pod| pod["metadata"]["namespace"] = json!("shop"));
        pods[2]["spec"]["hostNetwork"] = json!(true);
        self.cluster.run_pods(&pods)?;
        Command::new(binary("weir-agent")).arg("install").text().map(drop)
    }

    fn start_agent(&self) -> Result<()> {
        let args =
            format!("--kubeconfig {} --node-name {NODE}", self.cluster.kubeconfig().display());
        self.node.start_agent_with(Agent::default().args(&args))
    }

    fn rows(&self, pod: &str) -> Result<Vec<AttachmentStatus>> {
        let mut rows = self.node.ask::<Listing>(Request::List)?.attachments;
        rows.retain(|row| row.namespace == "shop" && row.pod == pod);
        Ok(rows)
    }

    fn row(&self, pod: &str) -> Result<AttachmentStatus> {
        match <[_; 1]>::try_from(self.rows(pod)?) {
            Ok([row]) => Ok(row),
            Err(rows) => bail!("{pod} has {} rows: {rows:?}", rows.len()),
        }
    }

    fn ensure_limit(&self, pod: &str, limit: &str, source: LimitSource) -> Result<()> {
        let egress = self.row(pod)?.egress;
        let wanted = (Some(limit.parse::<Rate>()?), Some(source), true);
        ensure!(
            (egress.limit_bits_per_second, egress.source, egress.enforced) == wanted,
            "{egress:?}"
        );
        Ok(())
    }

    fn annotate(&self, what: &str, annotation: &str) -> Result<()> {
        self.cluster.kubectl(&format!("annotate --overwrite -n shop {what} {annotation}")).map(drop)
    }

    fn the_node_annotation_sets_the_mode(&self) -> Result<()> {
        let node = format!("node/{NODE}");
        self.annotate(&node, "weir/mode=observe")?;
        self.start_agent()?;
        let row = eventually("the pod is adopted", || self.row("kept"))?;
        ensure!(row.kind == "adopted" && !row.egress.enforced, "{row:?}");
        let status = self.node.weirctl("status")?;
        ensure!(status.contains("observe") && status.contains("  connected, as node"), "{status}");

        self.annotate(&node, "weir/mode=watch")?;
        eventually("the bad value is named", || {
            let problems = self.node.status()?.problems.join("\n");
            ensure!(problems.contains("weir/mode: \"watch\""), "{problems}");
            Ok(())
        })?;
        ensure!(self.node.status()?.mode == Mode::Observe, "the last good mode has gone");
        self.annotate(&node, "weir/mode-")?;
        eventually("the limit holds", || self.ensure_limit("kept", "10M", LimitSource::Annotation))
    }

    fn namespaces_give_defaults_and_exemptions(&self) -> Result<()> {
        let (exempt, other) = (self.node.peer()?, self.node.peer()?);
        self.annotate("namespace/shop", &format!("weir/unshaped-subnets={}/32", exempt.v4()))?;
        let mut pod = Pod::new("plain")?.in_namespace("shop");
        self.node.add(&Conflist::chained(), &mut pod)?;
        self.ensure_limit("plain", "5M", LimitSource::NamespaceDefault)?;
        let rate = |peer| anyhow::Ok(Tcp::lasting(secs(1)).run(pod.to(peer))?.received.mean());
        let held = rate(&other)?;
        ensure!(
            (least_load() * 5e6..6e6).contains(&held),
            "{held:.0} bit/s to a peer that is not exempt"
        );
        // The agent does not say when the annotation has reached it.
        eventually_within(secs(10), "the exempt peer gets more", || {
            let free = rate(&exempt)?;
            ensure!(free > 30e6, "{free:.0} bit/s");
            Ok(())
        })?;
        Ok(self.node.del(&Conflist::chained(), &mut pod)?)
    }

    /// The messages of a pod's Events with this reason.
    fn events(&self, pod: &str, reason: &str) -> Result<Vec<String>> {
        let selector = format!("involvedObject.name={pod},reason={reason}");
        let events = self.cluster.get(&format!("events -n shop --field-selector {selector}"))?;
        let items = events["items"].as_array().context("no list")?;
        Ok(items.iter().map(|event| event["message"].to_string()).collect())
    }

    fn ensure_one_event(&self, pod: &str, reason: &str, text: &str) -> Result<()> {
        let events = self.events(pod, reason)?;
        ensure!(matches!(&events[..], [only] if only.contains(text)), "{pod}: {events:?}");
        Ok(())
    }

    fn pods_hear_of_limits_that_do_not_hold(&self) -> Result<()> {
        self.annotate("pod/doomed", "weir/egress-bandwidth=10Mbps")?;
        eventually("both pods have their Event", || {
            self.ensure_one_event("doomed", "InvalidBandwidthLimit", "10Mbps")?;
            self.ensure_one_event("host", "BandwidthLimitNotEnforced", "host's network")
        })?;
        let described = self.cluster.kubectl("describe pod -n shop doomed")?;
        ensure!(described.contains("InvalidBandwidthLimit"), "{described}");
        let list = self.node.weirctl("list -n shop")?;
        let line = list.lines().find(|line| line.starts_with("shop/host ")).unwrap_or_default();
        ensure!(line.contains("10M!") && line.contains("host's network"), "{list}");
        ensure!(self.doctor("limits")?.contains("shop/host"));
        let labels = [("pod", "host"), ("direction", "egress")];
        ensure!(self.node.metrics()?.get("weir_pod_limit_enforced", &labels)? == 0.0);
        Ok(())
    }

    fn record(&self, pod: &str) -> Result<Record> {
        self.node.run_dir().load_record(self.row(pod)?.id)?.context("there is no record")
    }

    fn real_calls_end_an_adoption(&self) -> Result<()> {
        let adopted = self.record("kept")?;
        let mut stand_in = Pod::new("kept")?.in_namespace("shop").egress("10M");
        stand_in.uid = adopted.pod_uid.clone().context("no UID")?;
        let previous = json!({"cniVersion": "1.0.0"});
        let (list, entry) = (Conflist::chained(), conflist::weir());
        let config = weir_tests::cni::plugin_config(&list, &entry, &stand_in, Some(&previous));
        let netns = adopted.netns.path.to_string_lossy();
        self.node.call("ADD", &config, &stand_in).env("CNI_NETNS", &netns).run()?;
        ensure!(self.row("kept")?.kind == "chained");
        ensure!(!self.node.run_dir().record(adopted.id()).exists(), "the old record is left");
        self.ensure_limit("kept", "10M", LimitSource::Annotation)?;

        let swept = || self.node.metrics()?.get("weir_agent_swept_total", &[]);
        let swept_before = swept()?;
        let doomed = self.node.run_dir().record(self.record("doomed")?.id());
        self.cluster.kubectl("delete pod -n shop doomed --timeout 120s")?;
        ensure!(!doomed.exists() && self.rows("doomed")?.is_empty(), "DEL left the pod behind");
        ensure!(swept()? == swept_before, "it took a sweep");
        Ok(())
    }

    /// The state of one of `weirctl doctor`'s checks, and what it says.
    fn doctor(&self, check: &str) -> Result<String> {
        let output = Command::new(binary("weirctl")).arg("doctor").output()?;
        let text = String::from_utf8(output.stdout)?;
        let lines = text.lines().filter(|line| line.split_whitespace().nth(1) == Some(check));
        Ok(lines.collect::<Vec<_>>().join("\n"))
    }

    fn wait_for_connection(&self, state: f64) -> Result<()> {
        eventually(&format!("{CONNECTED} is {state}"), || {
            ensure!(self.node.metrics()?.get(CONNECTED, &[])? == state);
            Ok(())
        })
    }

    fn limits_outlast_the_api_server_and_the_agent(&mut self) -> Result<()> {
        self.annotate("pod/kept", &format!("{EGRESS}=7M"))?;
        eventually("the change arrives", || {
            self.ensure_limit("kept", "7M", LimitSource::Annotation)
        })?;
        self.cluster.kill_api_server();
        self.wait_for_connection(0.0)?;

        self.node.kill_agent();
        let earlier = self.node.agent_log().len();
        self.start_agent()?;
        self.ensure_limit("kept", "7M", LimitSource::Annotation)?;
        let mut greedy = Pod::new("greedy")?.in_namespace("shop").egress("1G");
        self.node.add(&Conflist::chained(), &mut greedy)?;
        self.ensure_limit("greedy", "20M", LimitSource::NamespaceCap)?;
        eventually("status gives the cause", || {
            let status = self.node.weirctl("status")?;
            ensure!(status.contains("NOT connected") && status.contains("refused"), "{status}");
            Ok(())
        })?;
        ensure!(self.doctor("kubernetes")?.starts_with("FAILED"));

        self.cluster.resume_api_server()?;
        self.wait_for_connection(1.0)?;
        ensure!(self.doctor("kubernetes")?.starts_with("ok"));
        self.annotate("pod/kept", &format!("{EGRESS}=8M"))?;
        eventually("changes arrive again", || {
            self.ensure_limit("kept", "8M", LimitSource::Annotation)
        })?;
        // Each limit that the agent sets is logged, however briefly it stood.
        let log = self.node.agent_log();
        let set: Vec<_> = (log[earlier..].lines())
            .filter(|line| line.contains("limits set") && line.contains("shop/kept"))
            .filter_map(|line| line.rsplit("egress=").next())
            .collect();
        ensure!(set == ["7M", "8M"], "the pod's limits were {set:?}");
        self.ensure_one_event("host", "BandwidthLimitNotEnforced", "host's network")
    }
}
