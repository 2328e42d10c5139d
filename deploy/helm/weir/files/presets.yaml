# Each preset lists only what differs from the default.
default:
  binDirs: [/opt/cni/bin]
  confDir: /etc/cni/net.d
  conflist: true
  keepBinary: false
  securityContextConstraints: ""
k3s:
  binDirs: [/var/lib/rancher/k3s/data/cni]
  confDir: /var/lib/rancher/k3s/agent/etc/cni/net.d
rke2: {}
gke:
  binDirs: [/home/kubernetes/bin]
eks: {}
# Both folders are wiped at boot. The agent's pod installs again when it starts.
bottlerocket: {}
# The network operator owns the config, and Multus calls the plugin by name.
openshift:
  binDirs: [/var/lib/cni/bin]
  conflist: false
  keepBinary: true
  securityContextConstraints: privileged
microk8s:
  binDirs: [/var/snap/microk8s/current/opt/cni/bin]
  confDir: /var/snap/microk8s/current/args/cni-network
talos: {}
# /usr is read-only, and Multus is in use.
starlingx:
  binDirs: [/var/opt/cni/bin]
  keepBinary: true
