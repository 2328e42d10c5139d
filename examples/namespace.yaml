# A tenant's namespace. The roles `admin` and `edit` cannot change these annotations.
apiVersion: v1
kind: Namespace
metadata:
  name: team-a
  annotations:
    # The limit of a pod that asks for none.
    weir/default-egress-bandwidth: 100M
    # The caps: no interface gets more, whatever its pod asks for.
    weir/max-egress-bandwidth: 500M
    weir/max-ingress-bandwidth: 1G
    # The budget: all of the namespace's pods on one node get this much together.
    weir/per-node-egress-bandwidth: 2G
