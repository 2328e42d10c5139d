# The keys of the node config, for templates/_config.tpl. `*` stands for any name. A value says what
# the chart checks: `rate`, `capacity`, a list of choices, or `any` for what is left to the agent.
version: any
mode: [enforce, observe]
standardAnnotations: any
steerWindows: any
unshapedSubnets: any
peerGroups: any
limits:
  default: &rates {ingress: rate, egress: rate}
  max: *rates
  perNamespace: *rates
  excludeNamespaces: any
  unshapedSubnets: any
link:
  device: any
  egress: capacity
  ingress: capacity
  maxClass: [high, normal, low]
  trustedNamespaces: any
  advertise: any
uplinks:
  "*":
    links: any
    namespaces: any
    vlans: any
    mtu: any
    mode: [active-backup, balance-xor]
    xmitHashPolicy: [layer2, layer2+3, layer3+4]
    miimon: any
    ingress: capacity
    egress: capacity
    primary: any
    primaryReselect: any
    updelay: any
    downdelay: any
    numGratArp: any
    arpInterval: any
    arpIpTarget: any
    nsIp6Target: any
    arpMissedMax: any
    xdp: any
networks:
  "*":
    namespaces: any
    containerPrefix: any
    uplink: any
    vlan: any
    mtu: any
    ipam: any
    routes: any
    routeTable: any
