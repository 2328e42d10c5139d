# For `promtool test rules`, beside a copy of the chart's alerts.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: an agent under any instance name stays down until it answers again
    interval: 1m
    input_series:
      - {series: 'up{job="pods", instance="node-a"}', values: 1x4 0x200 1x10}
      - {series: 'weir_build_info{job="pods", instance="node-a"}', values: 1x4 stale}
    alert_rule_test:
      - {alertname: WeirAgentDown, eval_time: 10m}
      - alertname: WeirAgentDown
        eval_time: 3h
        exp_alerts:
          - exp_labels: {severity: warning, job: pods, instance: node-a}
            exp_annotations:
              summary: Weir's agent at node-a does not answer.
              description: &effect Running pods keep their limits. New pods get none, and bonded pods cannot start.
      - {alertname: WeirAgentDown, eval_time: 210m}

  - name: an agent that never started is down, and another program's target is not Weir's
    interval: 1m
    input_series:
      - {series: 'up{job="pods", instance="192.0.2.1:9718"}', values: 0x30}
      - {series: 'up{job="pods", instance="192.0.2.2:9718"}', values: 1x30}
      - {series: 'up{job="pods", instance="192.0.2.1:9100"}', values: 0x30}
    alert_rule_test:
      - alertname: WeirAgentDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: pods, instance: "192.0.2.1:9718"}
            exp_annotations:
              summary: Weir's agent at 192.0.2.1:9718 does not answer.
              description: *effect

  - name: a pod that never becomes a target
    interval: 1m
    input_series:
      - {series: 'kube_daemonset_status_number_unavailable{namespace="net", daemonset="weir"}', values: 2x40}
      - {series: 'kube_daemonset_status_number_unavailable{namespace="net", daemonset="other"}', values: 1x40}
    alert_rule_test:
      - {alertname: WeirAgentUnavailable, eval_time: 25m}
      - alertname: WeirAgentUnavailable
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: net, daemonset: weir}
            exp_annotations:
              summary: The DaemonSet net/weir has no ready pod on 2 of its nodes.
              description: The logs of those pods say why. The `install` container fails on a kernel that cannot run Weir.

  - name: one link is full and has too many guarantees, and the other is just short of both
    interval: 1m
    input_series:
      - {series: 'weir_link_capacity_bytes_per_second{instance="a", link="eth0", direction="egress"}', values: 1000x60}
      - {series: 'weir_link_bytes_total{instance="a", link="eth0", direction="egress"}', values: 0+59000x60}
      - {series: 'weir_link_allocated_bytes_per_second{instance="a", link="eth0", direction="egress"}', values: 1001x60}
      - {series: 'weir_link_capacity_bytes_per_second{instance="b", link="eth0", direction="egress"}', values: 1000x60}
      - {series: 'weir_link_bytes_total{instance="b", link="eth0", direction="egress"}', values: 0+54000x60}
      - {series: 'weir_link_allocated_bytes_per_second{instance="b", link="eth0", direction="egress"}', values: 1000x60}
    alert_rule_test:
      - {alertname: WeirLinkFull, eval_time: 20m}
      - alertname: WeirLinkFull
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: info, instance: a, link: eth0, direction: egress}
            exp_annotations:
              summary: The egress of eth0 at a has been full for half an hour.
              description: Its pods are held to their shares. `weirctl link` on the node shows who uses it.
      - {alertname: WeirGuaranteesDoNotFit, eval_time: 3m}
      - alertname: WeirGuaranteesDoNotFit
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, link: eth0, direction: egress}
            exp_annotations:
              summary: The egress guarantees on eth0 at a add up to more than its capacity.
              description: All of them are scaled down. Move a pod to another node, or lower its guarantee.

  - name: a link that cannot be shared, and a tenant who asks for too much
    interval: 1m
    input_series:
      - {series: 'weir_agent_conditions{instance="a", reason="SharingFailed"}', values: 1x20}
      - {series: 'weir_agent_conditions{instance="b", reason="SharingFailed"}', values: 0x20}
      - {series: 'weir_agent_conditions{instance="b", reason="ShareOverruled"}', values: 1x20}
    alert_rule_test:
      - {alertname: WeirSharingFailed, eval_time: 8m}
      - alertname: WeirSharingFailed
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, reason: SharingFailed}
            exp_annotations:
              summary: The agent at a cannot share or offer a link as its node config says.
              description: "`weirctl status` on the node says why."

  - name: a pod that has gone counts while its node is there, and a node that has gone does not
    interval: 1m
    input_series:
      - {series: 'up{job="pods", instance="a"}', values: 1x4 stale _x200 1x10}
      - {series: 'weir_node_info{job="pods", instance="a", node="n1"}', values: 1x4 stale _x200 1x10}
      - {series: 'kube_node_info{node="n1"}', values: 1x220}
      - {series: 'up{job="pods", instance="b"}', values: 1x4 stale}
      - {series: 'weir_node_info{job="pods", instance="b", node="n2"}', values: 1x4 stale}
      - {series: 'kube_node_info{node="n2"}', values: 1x6 stale}
    alert_rule_test:
      - {alertname: WeirAgentDown, eval_time: 10m}
      - alertname: WeirAgentDown
        eval_time: 3h
        exp_alerts:
          - exp_labels: {severity: warning, job: pods, instance: a, node: n1}
            exp_annotations:
              summary: Weir's agent at a does not answer.
              description: Running pods keep their limits. New pods get none, and bonded pods cannot start.
      - {alertname: WeirAgentDown, eval_time: 210m}

  - name: no agent is scraped
    interval: 1m
    input_series:
      - {series: 'weir_build_info{instance="a"}', values: 1x20 stale}
    alert_rule_test:
      - {alertname: WeirAgentsAbsent, eval_time: 20m}
      - alertname: WeirAgentsAbsent
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Prometheus finds no agent of Weir's.
              description: Either none runs, or none is scraped, and then no other alert of Weir's can fire.

  - name: a wrong annotation
    interval: 1m
    input_series:
      - {series: 'weir_agent_conditions{instance="a", reason="InvalidLimit"}', values: 1x10}
      - {series: 'weir_agent_conditions{instance="b", reason="InvalidLimit"}', values: 0x10}
      - {series: 'weir_agent_conditions{instance="b", reason="CapLifted"}', values: 1x10}
    alert_rule_test:
      - {alertname: WeirAnnotationIgnored, eval_time: 3m}
      - alertname: WeirAnnotationIgnored
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, reason: InvalidLimit}
            exp_annotations:
              summary: The agent at a ignores an annotation with a wrong key or value.
              description: The last good value, if any, stays in force. The pods' Events and `weirctl status` name it.

  - name: a limit does not hold, on a node that enforces and on one in bypass
    interval: 1m
    input_series:
      - {series: 'weir_pod_limit_enforced{instance="a", namespace="shop", pod="web", direction="egress"}', values: 0x10}
      - {series: 'weir_pod_limit_enforced{instance="b", namespace="shop", pod="web", direction="egress"}', values: 0x10}
      - {series: 'weir_agent_bypass{instance="b"}', values: 1x10}
      - {series: 'weir_pod_limit_enforced{instance="c"}', values: 1x10}
    alert_rule_test:
      - {alertname: WeirLimitNotEnforced, eval_time: 3m}
      - alertname: WeirLimitNotEnforced
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, namespace: shop, pod: web, direction: egress}
            exp_annotations:
              summary: The egress limit of shop/web is not enforced.
              description: The pod's Events and `weirctl list` on its node say why.

  - name: bypass is left on
    interval: 1m
    input_series:
      - {series: 'weir_agent_bypass{instance="a"}', values: 1x70}
      - {series: 'weir_agent_bypass{instance="b"}', values: 1x30 0x40}
    alert_rule_test:
      - {alertname: WeirBypassLeftOn, eval_time: 50m}
      - alertname: WeirBypassLeftOn
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Every limit at a is lifted.
              description: Run `weirctl bypass off` on the node when the incident is over.

  - name: a refused config
    interval: 1m
    input_series:
      - {series: 'weir_agent_config_valid{instance="a"}', values: 0x10}
      - {series: 'weir_agent_config_valid{instance="b"}', values: 1x10}
    alert_rule_test:
      - {alertname: WeirConfigRefused, eval_time: 3m}
      - alertname: WeirConfigRefused
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The agent at a refuses its node config.
              description: The last good config stays in use. `weirctl status` names the key.

  - name: no API server
    interval: 1m
    input_series:
      - {series: 'weir_agent_kubernetes_connected{instance="a"}', values: 0x20}
      - {series: 'weir_agent_kubernetes_connected{instance="b"}', values: 1x20}
    alert_rule_test:
      - {alertname: WeirCannotWatchKubernetes, eval_time: 8m}
      - alertname: WeirCannotWatchKubernetes
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The agent at a cannot watch the API server.
              description: Limits stay as they are, and changed annotations do not apply. The agent's log says why.

  - name: a nearly full node
    interval: 1m
    input_series:
      - {series: 'weir_agent_attachments{instance="a"}', values: 91x20}
      - {series: 'weir_agent_attachments{instance="b"}', values: 90x20}
      - {series: 'weir_agent_attachments_max{instance="a"}', values: 100x20}
      - {series: 'weir_agent_attachments_max{instance="b"}', values: 100x20}
    alert_rule_test:
      - {alertname: WeirNodeNearlyFull, eval_time: 10m}
      - alertname: WeirNodeNearlyFull
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The agent at a has little room for more pod interfaces.
              description: Interfaces past the maximum are neither counted nor limited.

  - name: a pod sends around its queue
    interval: 1m
    input_series:
      - {series: 'weir_pod_dropped_packets_total{instance="a", namespace="shop", pod="web", direction="egress", reason="backstop"}', values: 0+700x30}
      - {series: 'weir_pod_dropped_packets_total{instance="b", namespace="shop", pod="web", direction="egress", reason="backstop"}', values: 0+500x30}
    alert_rule_test:
      - {alertname: WeirPodEvadesItsQueue, eval_time: 8m}
      - alertname: WeirPodEvadesItsQueue
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, namespace: shop, pod: web, direction: egress, reason: backstop}
            exp_annotations:
              summary: shop/web sends around its own queue.
              description: The host end holds it to its limit. The pod may have NET_ADMIN or NET_RAW.

  - name: a pod at its limit, one just under it, and one whose traffic is mostly exempt
    interval: 1m
    input_series:
      - {series: 'weir_pod_bandwidth_limit_bytes_per_second{instance="a", namespace="shop", pod="web", direction="egress"}', values: 1000x80}
      - {series: 'weir_pod_bandwidth_limit_bytes_per_second{instance="b", namespace="shop", pod="web", direction="egress"}', values: 1100x80}
      - {series: 'weir_pod_bandwidth_limit_bytes_per_second{instance="c", direction="egress"}', values: 300x80}
      - {series: 'weir_pod_transmit_bytes_total{instance="c"}', values: 0+60000x80}
      - {series: 'weir_pod_exempt_bytes_total{instance="c", direction="egress"}', values: 0+50000x80}
      - {series: 'weir_pod_exempt_bytes_total{instance="c", direction="ingress"}', values: 0x80}
      - {series: 'weir_pod_transmit_bytes_total{instance="a", namespace="shop", pod="web"}', values: 0+59000x80}
      - {series: 'weir_pod_transmit_bytes_total{instance="b", namespace="shop", pod="web"}', values: 0+59000x80}
    alert_rule_test:
      - {alertname: WeirPodAtItsLimit, eval_time: 50m}
      - alertname: WeirPodAtItsLimit
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: info, instance: a, namespace: shop, pod: web, direction: egress}
            exp_annotations:
              summary: shop/web has been at its egress limit for an hour.
              description: Raise the limit if the pod needs more.

  - name: a bond loses one link, and later the other
    interval: 1m
    input_series:
      - {series: 'weir_bond_link_up{instance="a", network="stor", link="x"}', values: 0x20}
      - {series: 'weir_bond_link_up{instance="a", network="stor", link="y"}', values: 1x9 0x10}
      - {series: 'weir_bond_link_up{instance="b", network="stor", link="x"}', values: 1x20}
      - {series: 'weir_bond_link_up{instance="b", network="stor", link="y"}', values: 0x20}
      - {series: 'weir_bond_link_drained{instance="b", network="stor", link="y"}', values: 1x20}
    alert_rule_test:
      - {alertname: WeirBondLinkDown, eval_time: 3m}
      - alertname: WeirBondLinkDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, network: stor, link: x}
            exp_annotations:
              summary: The link x of stor at a is down.
              description: Its bond has one link less to fall back on. See `weirctl bonds` on the node.
      - {alertname: WeirBondDown, eval_time: 8m}
      - alertname: WeirBondDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, network: stor}
            exp_annotations:
              summary: A bond of stor at a has no working link.
              description: Its pods have lost that network. See `weirctl bonds` on the node.

  - name: a bond keeps switching
    interval: 1m
    input_series:
      - {series: 'weir_bond_failovers_total{instance="a", network="stor", reason="carrier"}', values: 0+1x20}
      - {series: 'weir_bond_failovers_total{instance="b", network="stor", reason="carrier"}', values: 0 1x20}
    alert_rule_test:
      - {alertname: WeirBondFlapping, eval_time: 2m}
      - alertname: WeirBondFlapping
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, network: stor}
            exp_annotations:
              summary: A bond of stor at a keeps switching links.
              description: Check the cables and the switch, or set `updelay`.

  - name: a policy that cannot be read
    interval: 1m
    input_series:
      - {series: 'weir_agent_conditions{instance="a", reason="InvalidPolicy"}', values: 1x10}
      - {series: 'weir_agent_conditions{instance="b", reason="InvalidPolicy"}', values: 0x10}
    alert_rule_test:
      - {alertname: WeirPolicyNotInForce, eval_time: 3m}
      - alertname: WeirPolicyNotInForce
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, reason: InvalidPolicy}
            exp_annotations:
              summary: The agent at a cannot read a policy, or cannot apply a packet rate, connection rate or DSCP.
              description: "`weirctl status` on the node says why."
