# A bond over two NICs that one pod has to itself. Multus moves the node's enp8s0 and enp9s0 into
# the pod as net1 and net2, and Weir makes bond0 of them. SR-IOV VFs can take the NICs' place.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: nic-a
spec:
  config: |
    {"cniVersion": "1.0.0", "name": "nic-a", "type": "host-device", "device": "enp8s0"}
---
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: nic-b
spec:
  config: |
    {"cniVersion": "1.0.0", "name": "nic-b", "type": "host-device", "device": "enp9s0"}
---
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: bonded
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "name": "bonded",
      "type": "weir",
      "mode": "active-backup",
      "failOverMac": 1,
      "linksInContainer": true,
      "links": ["net1", "net2"],
      "capabilities": {"ips": true},
      "ipam": {"type": "static"}
    }
---
apiVersion: v1
kind: Pod
metadata:
  name: gateway
  annotations:
    # The bond comes last, since its links must be in the pod by then.
    k8s.v1.cni.cncf.io/networks: |
      [
        {"name": "nic-a", "interface": "net1"},
        {"name": "nic-b", "interface": "net2"},
        {"name": "bonded", "interface": "bond0", "ips": ["198.18.0.10/21"]}
      ]
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: shell
      image: busybox:stable
      command: [sleep, "86400"]
