# Values for a first installation. deploy/helm/weir/values.yaml has all the others.

# Where the distribution keeps its CNI files. `default` suits kind and kubeadm.
preset: default

# The API server refuses an annotation such as `10Mbps`. It needs Kubernetes 1.30.
admissionPolicy:
  enabled: true

# A ConfigMap with the Grafana dashboard.
metrics:
  dashboard:
    enabled: true

# The node config, as in node-config.yaml. With `observe`, Weir only counts traffic.
config:
  mode: enforce
