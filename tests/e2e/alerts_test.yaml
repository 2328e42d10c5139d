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
      - alertname: WeirAgentUnavailable
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: net, daemonset: weir}
            exp_annotations:
              summary: The DaemonSet net/weir has no ready pod on 2 of its nodes.
              description: The logs of those pods say why. The `install` container fails on a kernel that cannot run Weir.
