{{- /*
Two rounds, neither of which needs a working agent. Before the release goes, every node is asked
whether pods use bonds; after it, every node is cleaned. A round is a DaemonSet that does the work in
an init container, and a Job that waits for it, because Helm waits for Jobs only.
*/ -}}
{{- $rounds := dict -}}
{{- if .Values.uninstall.cleanup -}}
{{- $_ := set $rounds "cleanup" "post-delete" -}}
{{- if not .Values.uninstall.force }}{{ $_ := set $rounds "check" "pre-delete" }}{{ end -}}
{{- end -}}

{{- range $round, $hook := $rounds }}
{{- $name := printf "%s-%s" (include "weir.name" $) $round }}
{{- $metadata := include "weir.hookMetadata" (dict "root" $ "name" $name "round" $round "hook" $hook) | nindent 2 }}
{{- $withdraws := and (eq $round "cleanup") (include "weir.advertises" $) }}
{{- /* This revision's Secret and the next 19, since a rollback reuses these hooks under a later number. */}}
{{- $secrets := list }}
{{- if eq $round "check" }}{{ range $later := until 20 }}
{{- $secrets = append $secrets (printf "sh.helm.release.v1.%s.v%d" $.Release.Name (add $.Release.Revision $later)) }}
{{- end }}{{ end }}
{{- if $withdraws }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- $metadata }}
    helm.sh/hook-weight: "0"
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- $metadata }}
    helm.sh/hook-weight: "1"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace }}}
{{- end }}
---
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
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ $name }}], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  {{- with $secrets }}
  - {apiGroups: [""], resources: [secrets], resourceNames: {{ toJson . }}, verbs: [get, patch]}
  {{- end }}
  {{- include "weir.sccRule" $ | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- $metadata }}
    helm.sh/hook-weight: "1"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace }}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- $metadata }}
    helm.sh/hook-weight: "2"
spec:
  selector:
    matchLabels: {{- include "weir.selector" (list $ $round) | nindent 6 }}
  template:
    metadata:
      labels: {{- include "weir.labels" (list $ $round) | nindent 8 }}
      annotations: {{- include "weir.appArmorAnnotations" (list $ (list $round)) | nindent 8 }}
    spec:
      {{- include "weir.pod" $ | nindent 6 }}
      tolerations: {{ toJson $.Values.tolerations }}
      hostPID: {{ $.Values.hostPID }}
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 5
      initContainers:
        - name: {{ $round }}
          {{- include "weir.image" $ | nindent 10 }}
          args:
            - uninstall
            {{- /* With the agent's DaemonSet gone, it is too late to refuse. */}}
            - {{ ternary "--check" "--force" (eq $round "check") }}
            {{- if (include "weir.node" $ | fromYaml).keepBinary }}
            - --keep-binary
            {{- end }}
            {{- include "weir.cniArgs" $ | nindent 12 }}
          env: {{- include "weir.dirsEnv" $ | nindent 12 }}
            - {name: WEIR_HOW_TO_FORCE, value: "upgrade with --set uninstall.force=true and uninstall again"}
          resources: {{ toJson $.Values.resources }}
          securityContext: {{- include "weir.nodeSecurity" $ | nindent 12 }}
          volumeMounts:
            # The parents, since a mount point cannot be removed.
            - {name: run, mountPath: /run, mountPropagation: HostToContainer}
            - {name: state, mountPath: {{ dir $.Values.paths.stateDir | quote }}, mountPropagation: HostToContainer}
            {{- include "weir.nodeMounts" $ | nindent 12 }}
      containers:
        - name: done
          {{- include "weir.image" $ | nindent 10 }}
          args: [hook, idle]
          resources: {{ toJson $.Values.resources }}
          securityContext: {{- include "weir.noPrivileges" $ | nindent 12 }}
      volumes:
        - {name: run, hostPath: {path: /run}}
        - {name: state, hostPath: {path: {{ dir $.Values.paths.stateDir | quote }}}}
        {{- include "weir.nodeVolumes" $ | nindent 8 }}
---
apiVersion: batch/v1
kind: Job
metadata: {{- $metadata }}
    helm.sh/hook-weight: "3"
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels: {{- include "weir.labels" (list $ (printf "%s-wait" $round)) | nindent 8 }}
    spec:
      {{- include "weir.hookJobPod" $ | nindent 6 }}
      serviceAccountName: {{ $name }}
      containers:
        - name: wait
          {{- include "weir.image" $ | nindent 10 }}
          args:
            - hook
            - wait
            - {{ $name }}
            - --timeout-seconds={{ $.Values.uninstall.timeoutSeconds }}
            {{- if eq $round "check" }}
            # A dead node must not keep the release from going.
            - --allow-silent-nodes
            {{- end }}
            {{- if $withdraws }}
            - --withdraw-resources
            {{- end }}
          {{- with $secrets }}
          env: [{name: WEIR_RELEASE_SECRETS, value: {{ join "," . | quote }}}]
          {{- end }}
          resources: {{ toJson $.Values.resources }}
          securityContext: {{- include "weir.noPrivileges" $ | nindent 12 }}
{{- end }}
