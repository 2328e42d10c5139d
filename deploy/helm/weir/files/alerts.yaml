groups:
  - name: weir
    rules:
      # A target is Weir's if it has the agent's port, or has served Weir's metrics. That is
      # forgotten after an hour, by when the alert itself is the evidence. An agent whose pod has
      # gone has no target, and counts while other series show that its node is still there.
      - alert: WeirAgentDown
        expr: |
          up == 0 and on (job, instance) (
            up{instance=~".+:9718"}
            or last_over_time(weir_build_info[1h])
            or ALERTS{alertname="WeirAgentDown"}
          )
          or (
            max by (job, instance, node) (last_over_time(weir_node_info[1h]) or ALERTS{alertname="WeirAgentDown", node!=""})
            unless on (job, instance) up
            unless on (node) weir_node_info
            and on (node) (kube_node_info or up == 1)
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Weir's agent at {{ $labels.instance }} does not answer.
          description: Running pods keep their limits. New pods get none, and bonded pods cannot start.
      # A pod whose init container fails may be no target at all. This needs kube-state-metrics.
      - alert: WeirAgentUnavailable
        expr: kube_daemonset_status_number_unavailable{daemonset=~".*weir.*"} > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The DaemonSet {{ $labels.namespace }}/{{ $labels.daemonset }} has no ready pod on {{ $value }} of its nodes.
          description: The logs of those pods say why. The `install` container fails on a kernel that cannot run Weir.
      - alert: WeirAgentsAbsent
        expr: absent(weir_build_info) unless on () up{instance=~".+:9718"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Prometheus finds no agent of Weir's.
          description: Either none runs, or none is scraped, and then no other alert of Weir's can fire.
      - alert: WeirAnnotationIgnored
        expr: weir_agent_conditions{reason=~"InvalidLimit|InvalidNodeAnnotation|UnknownAnnotation"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The agent at {{ $labels.instance }} ignores an annotation with a wrong key or value.
          description: The last good value, if any, stays in force. The pods' Events and `weirctl status` name it.
      - alert: WeirPolicyNotInForce
        expr: weir_agent_conditions{reason=~"InvalidPolicy|ControlsFailed"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The agent at {{ $labels.instance }} cannot read a policy, or cannot apply a packet rate, connection rate or DSCP.
          description: "`weirctl status` on the node says why."
      - alert: WeirLimitNotEnforced
        expr: weir_pod_limit_enforced == 0 unless on (instance) (weir_agent_enforcing == 0 or weir_agent_bypass == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.direction }} limit of {{ $labels.namespace }}/{{ $labels.pod }} is not enforced.
          description: The pod's Events and `weirctl list` on its node say why.
      - alert: WeirBypassLeftOn
        expr: weir_agent_bypass == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Every limit at {{ $labels.instance }} is lifted.
          description: Run `weirctl bypass off` on the node when the incident is over.
      - alert: WeirConfigRefused
        expr: weir_agent_config_valid == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The agent at {{ $labels.instance }} refuses its node config.
          description: The last good config stays in use. `weirctl status` names the key.
      - alert: WeirCannotWatchKubernetes
        expr: weir_agent_kubernetes_connected == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The agent at {{ $labels.instance }} cannot watch the API server.
          description: Limits stay as they are, and changed annotations do not apply. The agent's log says why.
      - alert: WeirNodeNearlyFull
        expr: weir_agent_attachments / weir_agent_attachments_max > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The agent at {{ $labels.instance }} has little room for more pod interfaces.
          description: Interfaces past the maximum are neither counted nor limited.
      - alert: WeirPodEvadesItsQueue
        expr: rate(weir_pod_dropped_packets_total{reason="backstop", direction="egress"}[5m]) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} sends around its own queue."
          description: The host end holds it to its limit. The pod may have NET_ADMIN or NET_RAW.
      # Exempt traffic uses none of a limit. An agent of release 0.1.0 does not count it apart.
      - alert: WeirPodAtItsLimit
        expr: |
          (
            rate(weir_pod_transmit_bytes_total[5m]) - ignoring (direction) rate(weir_pod_exempt_bytes_total{direction="egress"}[5m])
            or rate(weir_pod_transmit_bytes_total[5m])
          )
            / ignoring (direction) group_right weir_pod_bandwidth_limit_bytes_per_second{direction="egress"} > 0.95
          or
          (
            rate(weir_pod_receive_bytes_total[5m]) - ignoring (direction) rate(weir_pod_exempt_bytes_total{direction="ingress"}[5m])
            or rate(weir_pod_receive_bytes_total[5m])
          )
            / ignoring (direction) group_right weir_pod_bandwidth_limit_bytes_per_second{direction="ingress"} > 0.95
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} has been at its {{ $labels.direction }} limit for an hour."
          description: Raise the limit if the pod needs more.
      - alert: WeirLinkFull
        expr: rate(weir_link_bytes_total[5m]) / weir_link_capacity_bytes_per_second > 0.95
        for: 30m
        labels: {severity: info}
        annotations:
          summary: The {{ $labels.direction }} of {{ $labels.link }} at {{ $labels.instance }} has been full for half an hour.
          description: Its pods are held to their shares. `weirctl link` on the node shows who uses it.
      - alert: WeirGuaranteesDoNotFit
        expr: weir_link_allocated_bytes_per_second > weir_link_capacity_bytes_per_second
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.direction }} guarantees on {{ $labels.link }} at {{ $labels.instance }} add up to more than its capacity.
          description: All of them are scaled down. Move a pod to another node, or lower its guarantee.
      - alert: WeirSharingFailed
        expr: weir_agent_conditions{reason=~"SharingFailed|AdvertiseFailed"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The agent at {{ $labels.instance }} cannot share or offer a link as its node config says.
          description: "`weirctl status` on the node says why."
      # Every pod on an uplink shows its links, so these alert once for each node and network.
      - alert: WeirBondLinkDown
        expr: count by (instance, node, network, link) (weir_bond_link_up == 0 unless weir_bond_link_drained == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The link {{ $labels.link }} of {{ $labels.network }} at {{ $labels.instance }} is down.
          description: Its bond has one link less to fall back on. See `weirctl bonds` on the node.
      - alert: WeirBondDown
        expr: count by (instance, node, network) (max without (link) (weir_bond_link_up) == 0)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A bond of {{ $labels.network }} at {{ $labels.instance }} has no working link.
          description: Its pods have lost that network. See `weirctl bonds` on the node.
      - alert: WeirBondFlapping
        expr: max by (instance, node, network) (sum without (reason) (increase(weir_bond_failovers_total[15m]))) > 5
        labels: {severity: warning}
        annotations:
          summary: A bond of {{ $labels.network }} at {{ $labels.instance }} keeps switching links.
          description: Check the cables and the switch, or set `updelay`.
