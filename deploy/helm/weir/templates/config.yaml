apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "weir.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "weir.labels" (list . "agent") | nindent 4 }}
data:
  config.yaml: | {{- include "weir.config" . | nindent 4 | trimSuffix "    " }}
