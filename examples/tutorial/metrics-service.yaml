# A fixed name for the agent of a cluster with one node, by which the API server's proxy finds it.
apiVersion: v1
kind: Service
metadata:
  name: weir-metrics
  namespace: kube-system
spec:
  selector:
    app.kubernetes.io/name: weir
    app.kubernetes.io/component: agent
  ports:
    - {name: metrics, port: 9718}
