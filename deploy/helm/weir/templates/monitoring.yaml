{{- $name := include "weir.name" . -}}
{{- $labels := include "weir.labels" (list . "agent") | fromYaml -}}
{{- if .Values.metrics.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ merge dict .Values.metrics.podMonitor.labels $labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "weir.selector" (list . "agent") | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.metrics.podMonitor.interval }}
      # `namespace` and `pod` name the limited pod, not the agent's.
      honorLabels: true
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
{{- if .Values.metrics.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ merge dict .Values.metrics.alerts.labels $labels | toJson }}
spec: {{- .Files.Get "files/alerts.yaml" | replace ":9718" (printf ":%d" (int .Values.metrics.port)) | nindent 2 }}
{{- end }}
{{- if .Values.metrics.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{ merge dict .Values.metrics.dashboard.labels $labels | toJson }}
data:
  weir.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
