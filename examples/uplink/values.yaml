# Helm values for a network that pods reach over either of two of their node's links.
config:
  uplinks:
    provider:
      links: [lab1, lab2]
  networks:
    storage:
      uplink: provider
      namespaces: [default]
      # A pod's first extra interface is then stor1.
      containerPrefix: stor
      # host-local gives out the same addresses on every node. With more than one node, use a
      # cluster-wide plugin such as whereabouts.
      ipam: {type: host-local, subnet: 198.18.41.0/24}
