//! A cluster with Weir's image loaded, and Helm's view of it.

use std::{fs, ops::Deref, path::Path};

use weir_tests::{
    cluster::{Cluster, NODE_ADDRESS, tools_pod},
    http,
    metrics::Metrics,
    prelude::*,
    sandbox,
};

use crate::packages::packaged;

pub const EGRESS: &str = "kubernetes.io/egress-bandwidth";
pub const INGRESS: &str = "kubernetes.io/ingress-bandwidth";
pub const AGENT_PODS: &str = "-n kube-system -l app.kubernetes.io/component=agent";
pub const STARTUP_TAINT: &str = "weir/not-ready";

pub struct Release {
    cluster: Cluster,
    /// The cluster's only node.
    pub node: Ns,
    /// The far end of the node's uplink.
    pub switch: Ns,
}

impl Release {
    /// The cluster is empty: it has no pods, and Weir is not installed.
    pub fn prepare() -> Result<Self> {
        let mut cluster = Cluster::start()?;
        cluster.start_proxy()?;
        cluster.import_image(&packaged("-image-")?)?;
        let node = Ns::current("node")?;
        super::sharing::wire_link(&node)?;
        Ok(Self { cluster, switch: super::bonds::wire_switch(&node)?, node })
    }

    /// Before Weir is installed. `peer` has no limit, and the stock plugin shapes `old`.
    pub fn start_first_pods(&self) -> Result<()> {
        let limited = json!({EGRESS: "10M", INGRESS: "20M"});
        self.run_pods(&[tools_pod("peer", json!({})), tools_pod("old", limited)]).map(drop)
    }

    pub fn into_cluster(self) -> Cluster {
        self.cluster
    }

    /// Runs `helm` on the release's namespace with `args`, split at spaces.
    pub fn helm(&self, args: &str) -> Result<String> {
        self.command("helm").args(["--namespace", "kube-system"]).args(args.split(' ')).text()
    }

    /// Installs or upgrades the packaged chart. `extra` is added to the usual values.
    pub fn deploy(&self, extra: Value) -> Result<()> {
        self.deploy_with(extra, json!({})).map(drop)
    }

    /// The same, with further keys in the node config. Returns what the hooks have said.
    pub fn deploy_with(&self, extra: Value, config: Value) -> Result<String> {
        let link = conflist::with(json!({"link": super::sharing::link_config()}), config);
        let values = json!({
            "config": conflist::with(super::bonds::node_config(), link),
            "admissionPolicy": {"enabled": true, "namespaceSelector": {"matchExpressions":
                [{"key": "unchecked", "operator": "DoesNotExist"}]}},
            "metrics": {"dashboard": {"enabled": true}},
            "viewers": [{"kind": "User", "name": "viewer"}],
            "startupTaint": STARTUP_TAINT,
        });
        let file = sandbox::scratch("values.json");
        fs::write(&file, conflist::with(values, extra).to_string())?;
        let mut helm = self.command("helm");
        helm.args(["upgrade", "--namespace", "kube-system", "--install", "weir"]);
        let output = helm.arg(packaged(".tgz")?).arg("-f").arg(file).output()?;
        let said = String::from_utf8([output.stdout, output.stderr].concat())?;
        ensure!(output.status.success(), "{said}");
        Ok(said)
    }

    pub fn wait_for_rollout(&self) -> Result<()> {
        self.kubectl("-n kube-system rollout status daemonset/weir --timeout 120s").map(drop)
    }

    pub fn metrics(&self) -> Result<Metrics> {
        Metrics::parse(http::get(&format!("{NODE_ADDRESS}:9718"), "/metrics")?.success()?)
    }

    /// Waits until the agent reports this egress limit, in bit/s, as enforced.
    pub fn wait_for_limit(&self, pod: &str, limit: f64) -> Result<()> {
        eventually(&format!("{pod} is limited to {limit}"), || {
            let (metrics, labels) = (self.metrics()?, [("pod", pod), ("direction", "egress")]);
            let found = metrics.get("weir_pod_bandwidth_limit_bytes_per_second", &labels)? * 8.0;
            ensure!(found == limit, "its limit is {found}");
            ensure!(metrics.get("weir_pod_limit_enforced", &labels)? == 1.0, "not enforced");
            Ok(())
        })
    }

    pub fn wait_for_event(&self, namespace: &str, pod: &str, text: &str) -> Result<()> {
        eventually(&format!("{pod} has an Event with {text:?}"), || {
            let selector = format!("involvedObject.name={pod}");
            let events =
                self.kubectl(&format!("get events -n {namespace} --field-selector {selector}"))?;
            ensure!(events.contains(text), "{events}");
            Ok(())
        })
    }

    /// Puts the logs of Weir's pods among those that a failed case prints.
    pub fn save_logs(&self) {
        let logs = Path::new(sandbox::LOGS);
        for noisy in ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"] {
            fs::remove_file(Daemon::log_path(noisy)).ok();
        }
        let all = "logs -n kube-system -l app.kubernetes.io/name=weir --all-containers --prefix";
        let pods = self.kubectl(&format!("{all} --tail 40 --ignore-errors"));
        fs::write(logs.join("weir.log"), pods.unwrap_or_else(|error| error.to_string())).ok();
        fs::write(logs.join("events.log"), self.warnings()).ok();
    }
}

impl Deref for Release {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}
