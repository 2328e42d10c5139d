# The agent's config: /etc/weir/config.yaml on a node, or the value `config` of the Helm chart.
version: 1
limits:
  # The limit of a pod that asks for none, and the most that one can ask for.
  default: {egress: 1G}
  max: {egress: 5G, ingress: 5G}
  excludeNamespaces: [kube-system]
# Pods share the link of the default route, up to 95% of its speed.
link:
  egress: auto
  ingress: auto
# Each pod's bytes are also counted by these groups of peers.
peerGroups:
  private: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16]
