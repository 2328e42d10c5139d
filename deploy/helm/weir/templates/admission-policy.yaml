{{- if .Values.admissionPolicy.enabled }}
{{- $name := printf "%s-bandwidth" (include "weir.name" .) -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "weir.labels" (list . "policy") | nindent 4 }}
spec:
  # A fault here must not stop every pod in the cluster.
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods, namespaces]}
      - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [deployments, statefulsets, daemonsets]}
      - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [jobs, cronjobs]}
  variables:
    {{- range $variable, $object := dict "now" "object" "before" "oldObject" }}
    - name: {{ $variable }}
      expression: >-
        {{ $object }} == null ? {} :
        request.kind.group == '' ? {{ $object }}.?metadata.?annotations.orValue({}) :
        request.kind.kind == 'CronJob' ? {{ $object }}.?spec.?jobTemplate.?spec.?template.?metadata.?annotations.orValue({}) :
        {{ $object }}.?spec.?template.?metadata.?annotations.orValue({})
    {{- end }}
    - name: keys
      expression: >-
        (request.kind.kind == 'Namespace' ? ['weir/default-', 'weir/max-'] : ['kubernetes.io/', 'weir/'])
    # A value that is already there may stay, or its pod could lose no finalizer. The pattern keeps a
    # huge exponent from the quantity parser.
    - name: invalid
      expression: >-
        (variables.keys.map(k, k + 'ingress-bandwidth') + variables.keys.map(k, k + 'egress-bandwidth'))
        .filter(k, k in variables.now
          && !(k in variables.before && variables.before[k] == variables.now[k])
          && !(variables.now[k].matches('^[+]?[0-9.]{1,40}([a-zA-Z]{0,2}|[eE][+-]?[0-9]{1,2})$')
            && isQuantity(variables.now[k])
            && quantity(variables.now[k]).isGreaterThan(quantity('999'))
            && !quantity(variables.now[k]).isGreaterThan(quantity('1P'))))
  validations:
    - expression: size(variables.invalid) == 0
      reason: Invalid
      message: A bandwidth annotation is bits per second from 1k to 1P, such as 10M.
      messageExpression: >-
        variables.invalid[0] + ': ' + strings.quote(variables.now[variables.invalid[0]]) +
        ' is not a rate. Give bits per second from 1k to 1P with no unit, such as 500k, 10M or 1.5G' +
        ' (a lower-case m means milli). For no limit, leave the annotation out.'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "weir.labels" (list . "policy") | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: {{ toJson .Values.admissionPolicy.actions }}
  matchResources:
    namespaceSelector: {{ toJson .Values.admissionPolicy.namespaceSelector }}
{{- end }}
