{{/* Takes (dict "root" $ "name" NAME "round" COMPONENT "hook" EVENT). */}}
{{- define "weir.hookMetadata" -}}
name: {{ .name }}
namespace: {{ .root.Release.Namespace }}
labels: {{- include "weir.labels" (list .root .round) | nindent 2 }}
annotations:
  helm.sh/hook: {{ .hook }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{/* Where a hook's Job runs. */}}
{{- define "weir.hookJobPod" -}}
{{ include "weir.pod" . }}
restartPolicy: Never
# Any node will do, so long as it is alive.
tolerations:
  - {key: node-role.kubernetes.io/control-plane, operator: Exists}
  - {key: CriticalAddonsOnly, operator: Exists}
  {{- range $.Values.tolerations }}{{ if .key }}
  - {{ toJson . }}
  {{- end }}{{ end }}
  {{- with $.Values.startupTaint }}
  - {key: {{ quote . }}, operator: Exists}
  {{- end }}
{{- end }}
