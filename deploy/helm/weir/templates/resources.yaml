{{- /*
With link.advertise, each agent offers its link as extended resources. The right to patch nodes/status
reaches every Node, and its labels too, so a policy confines it.
*/ -}}
{{- if include "weir.advertises" . }}
{{- if semverCompare "<1.30-0" .Capabilities.KubeVersion.Version }}
{{- fail "config.link.advertise: it needs Kubernetes 1.30, where a policy can confine each agent to its own Node" }}
{{- end }}
{{- $agent := include "weir.name" . }}
{{- $name := printf "%s-resources" $agent }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "weir.labels" (list . "policy") | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes/status]}
  matchConditions:
    - name: agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $agent }}'
  variables:
    - name: ours
      expression: "['weir/egress-guarantee', 'weir/ingress-guarantee']"
  validations:
    - expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
      message: Weir's agent may change only the Node that it runs on.
    {{- range $list := list "capacity" "allocatable" }}
    - expression: >-
        {{- range $index, $pair := list (list "object" "oldObject") (list "oldObject" "object") }}
        {{ if $index }}&& {{ end }}{{ first $pair }}.status.?{{ $list }}.orValue({}).all(k, k in variables.ours
          || {{ last $pair }}.status.?{{ $list }}[?k] == {{ first $pair }}.status.?{{ $list }}[?k])
        {{- end }}
      message: Weir's agent may change only weir/egress-guarantee and weir/ingress-guarantee.
    {{- end }}
    # Every other field, those of later versions of Kubernetes included.
    {{- range $part, $free := dict "metadata" "['managedFields']" "status" "['capacity', 'allocatable']" }}
    - expression: >-
        {{- range $index, $pair := list (list "object" "oldObject") (list "oldObject" "object") }}
        {{ if $index }}&& {{ end }}dyn({{ first $pair }}.{{ $part }}).all(k, k in {{ $free }}
          || dyn({{ last $pair }}.{{ $part }})[?k] == dyn({{ first $pair }}.{{ $part }})[?k])
        {{- end }}
      message: Weir's agent may change only weir/egress-guarantee and weir/ingress-guarantee.
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "weir.labels" (list . "policy") | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "weir.labels" (list . "agent") | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "weir.labels" (list . "agent") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $agent }}, namespace: {{ .Release.Namespace }}}
{{- end }}
