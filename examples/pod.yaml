# A pod with a limit in each direction. The two `kubernetes.io/` keys are all that it takes.
apiVersion: v1
kind: Pod
metadata:
  name: limited
  annotations:
    # Bits per second, as the pod sees the directions.
    kubernetes.io/egress-bandwidth: 10M
    kubernetes.io/ingress-bandwidth: 50M
    # New TCP connections a second.
    weir/egress-connection-rate: "500"
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: shell
      image: busybox:stable
      command: [sleep, "86400"]
