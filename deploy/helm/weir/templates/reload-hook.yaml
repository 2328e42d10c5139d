{{- /*
After an upgrade, a Job has the running agents read the node config at once, and fails if they refuse
it. An agent of another image is about to be replaced, and may not know the new keys.
*/ -}}
{{- $pods := list -}}
{{- /* With --reuse-values, a release from before this value lacks it. */ -}}
{{- $reload := .Values.configReload | default dict -}}
{{- $image := (include "weir.image" . | fromYaml).image -}}
{{- /* The image of release 0.1.0 has no such command. */ -}}
{{- if and .Release.IsUpgrade (ne (toString $reload.wait) "false") (not (hasSuffix ":0.1.0" $image)) -}}
{{- $selector := include "weir.selector" (list . "agent") | fromYaml -}}
{{- range $pod := (lookup "v1" "Pod" .Release.Namespace "").items -}}
{{- $labels := pick ($pod.metadata.labels | default dict) "app.kubernetes.io/name" "app.kubernetes.io/instance" "app.kubernetes.io/component" -}}
{{- if and (deepEqual $labels $selector) (eq (first $pod.spec.containers).image $image) -}}
{{- range $pod.status.conditions -}}
{{- if and (eq .type "Ready") (eq .status "True") }}{{ $pods = append $pods $pod.metadata.name }}{{ end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{- if $pods }}
{{- $name := printf "%s-reload" (include "weir.name" .) }}
{{- $metadata := include "weir.hookMetadata" (dict "root" . "name" $name "round" "reload" "hook" "post-upgrade") | nindent 2 }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- $metadata }}
    helm.sh/hook-weight: "0"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- $metadata }}
    helm.sh/hook-weight: "0"
rules:
  - {apiGroups: [""], resources: [pods], resourceNames: {{ toJson $pods }}, verbs: [patch]}
  {{- include "weir.sccRule" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- $metadata }}
    helm.sh/hook-weight: "1"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata: {{- $metadata }}
    helm.sh/hook-weight: "2"
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels: {{- include "weir.labels" (list . "reload") | nindent 8 }}
    spec:
      {{- include "weir.hookJobPod" . | nindent 6 }}
      serviceAccountName: {{ $name }}
      containers:
        - name: reload
          {{- include "weir.image" . | nindent 10 }}
          args:
            - hook
            - reload
            - --sha256={{ include "weir.config" . | sha256sum }}
            - --timeout-seconds={{ $reload.timeoutSeconds | default 120 }}
            {{- toYaml $pods | nindent 12 }}
          resources: {{ toJson .Values.resources }}
          securityContext: {{- include "weir.noPrivileges" . | nindent 12 }}
{{- end }}
