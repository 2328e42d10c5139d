image:
  # The name that `cargo xtask package` gives a local build. A released chart names its registry.
  repository: localhost/weir
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Where the distribution keeps its CNI files: default, k3s, rke2, gke, eks, bottlerocket, openshift,
# microk8s, talos or starlingx. See files/presets.yaml.
preset: default

# Each of these overrides the preset.
cni:
  binDirs: []
  confDir: ""
  # false installs only the binary, and the agent adopts pods once they run.
  conflist: null
  # Further names for the plugin: bandwidth, bond. Another package's file is set aside, not lost.
  aliases: []

# The node config. Agents reload it without a restart. For example:
#   mode: observe
#   limits: {default: {egress: 1G}, excludeNamespaces: [kube-system]}
#   link: {egress: auto, ingress: auto}
# With link.advertise, the chart lets each agent set two extended resources on its own Node.
config:
  version: 1

# After an upgrade, a Job has the running agents read the node config at once, and fails if they
# refuse it. Without it, a change takes about a minute to reach them.
configReload:
  wait: true
  timeoutSeconds: 120

# The key of a taint that your provisioner puts on new nodes, for the agent to remove when it is
# ready. Setting it lets the agent patch nodes.
startupTaint: ""

metrics:
  # On the node's address.
  port: 9718
  # prometheus.io/* on the agent's pods. Left out when there is a PodMonitor.
  scrapeAnnotations: true
  podMonitor:
    enabled: false
    interval: 30s
    labels: {}
  # A PrometheusRule of files/alerts.yaml.
  alerts:
    enabled: false
    labels: {}
  # A ConfigMap of files/dashboard.json, for Grafana's sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

# Rejects Weir's annotations with a wrong key, or a value such as 10Mbps. Needs Kubernetes 1.30.
admissionPolicy:
  enabled: false
  # Deny, Warn, Audit. Deny and Warn exclude each other.
  actions: [Deny]
  namespaceSelector: {}

# false leaves the definition of TrafficPolicy out.
installCRD: true

# Who may use `kubectl weir`, as the subjects of a RoleBinding. It also lets them send GET requests to
# any pod of the release's namespace. For example: [{kind: Group, name: netops}]
viewers: []

uninstall:
  # false leaves every node as it is when the release goes.
  cleanup: true
  # Uninstall even where pods use bonds, and cut those links.
  force: false
  # Leave the plugin's file. CRI-O and Multus call it when they delete a pod that started under
  # Weir. The preset's if null.
  keepBinary: null
  # How long to wait for the nodes. Keep it under half of Helm's --timeout.
  timeoutSeconds: 120

# The same paths on the node and in the agent's container.
paths:
  stateDir: /var/lib/weir
  bpffs: /sys/fs/bpf
  # Where the runtime mounts pods' network namespaces.
  netns: /var/run/netns

# For runtimes that name a pod's network namespace as /proc/PID/ns/net, as cri-dockerd does. It also
# mounts /var/run/docker/netns, where the agent finds Docker's running pods.
hostPID: false
# Lets the agent mount the BPF file system on a node that has none.
privileged: false

# As WEIR_LOG.
logLevel: info

resources:
  requests: {cpu: 20m, memory: 64Mi}
  # No CPU limit: throttling would delay a failover. BPF maps count as this container's memory.
  limits: {memory: 512Mi}

priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
affinity: {}
updateStrategy:
  type: RollingUpdate
  # Two agents cannot share a node, so there is no surge.
  rollingUpdate: {maxUnavailable: 10%}
podAnnotations: {}
podLabels: {}
extraArgs: []
extraEnv: []
