//! A real one-node Kubernetes inside the sandbox.
//!
//! The sandbox is the node: its `/run`, `/opt/cni`, `/etc/cni` and BPF file
//! system are the ones that pods mount. It has no uplink and no default route.
//! There is no DNS, kube-proxy runs only on request, and resource limits are not enforced.

mod host;
mod images;
mod kubectl;
mod pki;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{Resource, getrlimit};
use serde_json::{Value, json};

pub use self::{host::overlay, kubectl::tools_pod};
use crate::{
    cgroup::Cgroup,
    conflist::{self, Conflist},
    process::{CommandExt, Daemon, search_path},
    sandbox,
    wait::{eventually_within, secs},
};

pub const NODE: &str = "node1";
pub const NODE_ADDRESS: &str = "10.99.0.1";
/// The `kubernetes` Service. It is on `lo`, and so works without kube-proxy.
const API_ADDRESS: &str = "10.96.0.1";

pub const BIN_DIR: &str = "/opt/cni/bin";
/// The primary CNI's file: `ptp`, then the stock `bandwidth`.
pub const CONFLIST: &str = "/etc/cni/net.d/10-test.conflist";

/// Use it from the thread that started it, or from that thread's children:
/// only they have the node's host name and cgroup namespace.
#[derive(Debug)]
pub struct Cluster {
    daemons: Vec<Daemon>,
    api_server: Option<Daemon>,
    /// Dropped last, to end what the daemons leave behind.
    _cgroup: Cgroup,
}

impl Cluster {
    /// Returns when pods can be scheduled. Kubernetes' programs, `etcd` and
    /// `containerd` must be on `PATH`.
    pub fn start() -> Result<Self> {
        sandbox::require()?;
        fs::create_dir(file(""))?;
        let mut cluster = Self { daemons: Vec::new(), api_server: None, _cgroup: Cgroup::enter()? };
        host::prepare()?;
        pki::create()?;
        let primary = Conflist::new([conflist::ptp(conflist::ipam()), conflist::bandwidth()]);
        fs::write(CONFLIST, format!("{:#}\n", primary.to_json()))?;

        cluster.start_runtime()?;
        cluster.start_api_server()?;
        for archive in images::create()? {
            cluster.import_image(&archive)?;
        }
        cluster.start_controllers()?;
        cluster.start_kubelet()?;
        Ok(cluster)
    }

    /// An administrator's credentials.
    pub fn kubeconfig(&self) -> PathBuf {
        file("admin.kubeconfig")
    }

    /// Nothing of the caller's environment can point it at another cluster.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", search_path()).env("HOME", file(""));
        command.env("KUBECONFIG", self.kubeconfig()).current_dir(file(""));
        command
    }

    /// Loads an OCI or Docker archive into the runtime.
    pub fn import_image(&self, archive: &Path) -> Result<()> {
        let mut import = self.command("ctr");
        import.args(["--namespace", "k8s.io", "images", "import"]).arg(archive).text().map(drop)
    }

    /// Runs a daemon until the cluster ends. `args` are split at spaces.
    fn spawn(&mut self, program: &str, args: &str) -> Result<()> {
        let daemon = Daemon::spawn(program, self.command(program).args(args.split_whitespace()))?;
        self.daemons.push(daemon);
        Ok(())
    }

    fn start_runtime(&mut self) -> Result<()> {
        // Without the first two settings, no pod starts where the machine lacks
        // CAP_SYS_RESOURCE or the cgroup v2 controllers.
        let config = format!(
            "version = 2
             [plugins.\"io.containerd.grpc.v1.cri\"]
             restrict_oom_score_adj = true
             disable_cgroup = true
             disable_apparmor = true
             sandbox_image = {:?}
             [plugins.\"io.containerd.grpc.v1.cri\".cni]
             bin_dir = {BIN_DIR:?}
             conf_dir = \"/etc/cni/net.d\"",
            images::PAUSE
        );
        fs::write(file("containerd.toml"), config)?;
        self.spawn("containerd", "--config containerd.toml")
    }

    fn start_api_server(&mut self) -> Result<()> {
        self.spawn(
            "etcd",
            "--data-dir etcd --listen-client-urls http://127.0.0.1:2379
             --advertise-client-urls http://127.0.0.1:2379 --listen-peer-urls http://127.0.0.1:2380
             --heartbeat-interval 50 --election-timeout 250",
        )?;
        self.resume_api_server()
    }

    /// Kills the API server. Pods, the kubelet and etcd run on.
    pub fn kill_api_server(&mut self) {
        self.api_server = None;
    }

    /// Starts the API server, and waits until it answers.
    pub fn resume_api_server(&mut self) -> Result<()> {
        let args = format!(
            "--etcd-servers http://127.0.0.1:2379 --secure-port 443 --allow-privileged
             --advertise-address {NODE_ADDRESS} --service-cluster-ip-range 10.96.0.0/24
             --tls-cert-file apiserver.crt --tls-private-key-file apiserver.key
             --client-ca-file ca.crt --authorization-mode Node,RBAC
             --service-account-issuer https://kubernetes.default.svc
             --service-account-key-file tokens.key --service-account-signing-key-file tokens.key
             --kubelet-client-certificate admin.crt --kubelet-client-key admin.key
             --kubelet-preferred-address-types InternalIP"
        );
        let mut command = self.command("kube-apiserver");
        self.api_server =
            Some(Daemon::spawn("kube-apiserver", command.args(args.split_whitespace()))?);
        eventually_within(secs(180), "the API server and the runtime answer", || {
            crate::http::get("127.0.0.1:2379", "/health")?.success()?;
            std::net::TcpStream::connect("127.0.0.1:443")?;
            self.kubectl("get --raw /readyz")?;
            self.command("ctr").arg("version").text().map(drop)
        })
    }

    fn start_controllers(&mut self) -> Result<()> {
        let common = "--kubeconfig admin.kubeconfig --leader-elect=false --secure-port 0";
        let args = format!(
            "{common} --root-ca-file ca.crt --service-account-private-key-file tokens.key
             --flex-volume-plugin-dir /var/lib/kubelet/volumeplugins"
        );
        self.spawn("kube-controller-manager", &args)?;
        self.spawn("kube-scheduler", common)
    }

    fn start_kubelet(&mut self) -> Result<()> {
        let oom_score: i32 = fs::read_to_string("/proc/self/oom_score_adj")?.trim().parse()?;
        let config = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "authentication": {"x509": {"clientCAFile": file("ca.crt")}},
            "tlsCertFile": file("node.crt"),
            "tlsPrivateKeyFile": file("node.key"),
            "cgroupDriver": "cgroupfs",
            "cgroupsPerQOS": false,
            "enforceNodeAllocatable": [],
            "oomScoreAdj": oom_score,
            "maxOpenFiles": getrlimit(Resource::RLIMIT_NOFILE)?.1,
            "maxPods": 250,
            "failSwapOn": false,
            "makeIPTablesUtilChains": false,
            "volumePluginDir": "/var/lib/kubelet/volumeplugins",
            "imageGCHighThresholdPercent": 100,
            "evictionHard":
                {"memory.available": "0%", "nodefs.available": "0%", "imagefs.available": "0%"},
        });
        fs::write(file("kubelet.json"), config.to_string())?;
        let args =
            format!("--config kubelet.json --kubeconfig node.kubeconfig --node-ip {NODE_ADDRESS}");
        self.spawn("kubelet", &args)?;
        eventually_within(secs(180), "pods can be scheduled", || {
            let node = self.get(&format!("node {NODE}"))?;
            ensure!(kubectl::is_ready(&node) && node["spec"]["taints"].is_null(), "{node}");
            self.kubectl("get serviceaccount/default configmap/kube-root-ca.crt")
                .context("the default namespace is not set up")
                .map(drop)
        })
    }

    /// Starts kube-proxy, and returns at once.
    pub fn start_proxy(&mut self) -> Result<()> {
        let oom_score = fs::read_to_string("/proc/self/oom_score_adj")?;
        // With any other conntrack size, it would resize the whole machine's table.
        let args = format!(
            "--kubeconfig admin.kubeconfig --proxy-mode nftables --nodeport-addresses primary
             --conntrack-max-per-core 0 --oom-score-adj {oom_score}"
        );
        self.spawn("kube-proxy", &args)
    }

    /// Runs `kubectl` with `args`, split at spaces.
    pub fn kubectl(&self, args: &str) -> Result<String> {
        self.command("kubectl").args(args.split_whitespace()).text()
    }

    /// What `kubectl get ARGS` finds.
    pub fn get(&self, args: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.kubectl(&format!("get {args} -o json"))?)?)
    }

    /// The error holds the API server's message.
    pub fn apply(&self, manifest: &Value) -> Result<()> {
        let mut apply = self.command("kubectl");
        apply.args(["apply", "--validate=false", "-f", "-"]);
        let output = apply.feed(manifest.to_string().as_bytes())?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(())
    }

    /// Creates the pods together, waits until they run, and gives their addresses.
    pub fn run_pods(&self, pods: &[Value]) -> Result<Vec<String>> {
        // A new namespace refuses pods until it has its service account.
        eventually_within(secs(30), "the pods are accepted", || {
            self.apply(&json!({"apiVersion": "v1", "kind": "List", "items": pods}))
        })?;
        eventually_within(secs(120 + pods.len() as u64 * 3), "the pods run", || {
            let found = self.get("pods --all-namespaces")?;
            pods.iter().map(|pod| kubectl::address_if_ready(&found, &pod["metadata"])).collect()
        })
        .with_context(|| self.warnings())
    }

    /// The cluster's Warning events, for an error message.
    pub fn warnings(&self) -> String {
        let selector = "type=Warning,reason!=MissingClusterDNS";
        self.kubectl(&format!("get events --all-namespaces --field-selector {selector}"))
            .unwrap_or_default()
    }
}

/// A file in the folder that every program of the cluster runs in.
fn file(name: &str) -> PathBuf {
    sandbox::scratch("cluster").join(name)
}
