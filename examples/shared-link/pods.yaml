# Two web servers with no limit. `api` has the class `high`, and `batch` the default, `normal`.
apiVersion: v1
kind: Pod
metadata:
  name: api
  annotations:
    weir/class: high
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: server
      image: busybox:stable
      command: [sh, -c, "truncate -s 100G /tmp/big && exec httpd -f -h /tmp"]
      startupProbe: {tcpSocket: {port: 80}, periodSeconds: 1, failureThreshold: 60}
---
apiVersion: v1
kind: Pod
metadata:
  name: batch
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: server
      image: busybox:stable
      command: [sh, -c, "truncate -s 100G /tmp/big && exec httpd -f -h /tmp"]
      startupProbe: {tcpSocket: {port: 80}, periodSeconds: 1, failureThreshold: 60}
