{{- $name := include "weir.name" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "weir.labels" (list . "agent") | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "weir.labels" (list . "agent") | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods, namespaces, nodes], verbs: [list, watch]}
  - {apiGroups: [weir.cni], resources: [trafficpolicies], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  {{- if .Values.startupTaint }}
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
  {{- end }}
  {{- include "weir.sccRule" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "weir.labels" (list . "agent") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
