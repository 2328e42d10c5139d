# A Prometheus on your own machine, which reaches the agent through `kubectl proxy`.
scrape_configs:
  - job_name: weir
    scrape_interval: 1s
    metrics_path: /api/v1/namespaces/kube-system/services/weir-metrics:metrics/proxy/metrics
    static_configs:
      - targets: ["127.0.0.1:8001"]
