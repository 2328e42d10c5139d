# A web server that serves one very large file, at no more than 10 Mbit/s from each replica.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
      annotations:
        kubernetes.io/egress-bandwidth: 10M
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: server
          image: busybox:stable
          # The file is sparse, and takes no room.
          command: [sh, -c, "truncate -s 100G /tmp/big && exec httpd -f -h /tmp"]
---
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  selector: {app: web}
  ports:
    - port: 80
