# Limits for every pod with the label `tier: reports`, in any namespace but kube-system.
apiVersion: weir.cni/v1alpha1
kind: TrafficPolicy
metadata:
  name: reports
spec:
  podSelector:
    matchLabels: {tier: reports}
  namespaceSelector:
    matchExpressions:
      - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
  # These pods give way first on a shared link.
  class: low
  egress:
    # The limit of a pod that asks for none, and the most that one can ask for.
    default: 200M
    max: 400M
    packetRate: 100k
  ingress:
    max: 800M
