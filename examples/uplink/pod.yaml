# A pod with a second interface, on the network of values.yaml. It needs no Multus.
apiVersion: v1
kind: Pod
metadata:
  name: db
  annotations:
    weir/interfaces: '[{"network": "storage"}]'
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: shell
      image: busybox:stable
      command: [sleep, "86400"]
