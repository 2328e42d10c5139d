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
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods, namespaces, nodes]}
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
    - name: syntax
      expression: >-
        request.kind.kind == 'Namespace' ? {
          'weir/default-ingress-bandwidth': 'rate', 'weir/default-egress-bandwidth': 'rate',
          'weir/max-ingress-bandwidth': 'rate', 'weir/max-egress-bandwidth': 'rate',
          'weir/per-node-ingress-bandwidth': 'rate', 'weir/per-node-egress-bandwidth': 'rate',
          'weir/max-class': 'class', 'weir/unshaped-subnets': 'subnets'
        } : request.kind.kind == 'Node' ? {
          'weir/link-ingress-bandwidth': 'capacity', 'weir/link-egress-bandwidth': 'capacity',
          'weir/mode': 'mode', 'weir/drained-links': 'links'
        } : {
          'kubernetes.io/ingress-bandwidth': 'rate', 'kubernetes.io/egress-bandwidth': 'rate',
          'weir/ingress-bandwidth': 'rate', 'weir/egress-bandwidth': 'rate',
          'weir/ingress-burst': 'burst', 'weir/egress-burst': 'burst',
          'weir/ingress-packet-rate': 'frequency', 'weir/egress-packet-rate': 'frequency',
          'weir/ingress-connection-rate': 'frequency', 'weir/egress-connection-rate': 'frequency',
          'weir/dscp': 'dscp', 'weir/class': 'class', 'weir/steer-windows': 'switch', 'weir/interfaces': 'interfaces'
        }
    # A value that is already there may stay, or its pod could lose no finalizer.
    - name: changed
      expression: >-
        variables.now.filter(k, (k in variables.syntax || k.matches('^(?i)weir/|^kubernetes[.]io/.*band'))
          && !(k in variables.before && variables.before[k] == variables.now[k]))
    - name: unknown
      expression: >-
        variables.changed.filter(k, !(k in variables.syntax)
          && !(request.kind.kind == 'Node' && k.startsWith('weir/uplink.')))
    {{- $octet := "(25[0-5]|2[0-4][0-9]|1?[0-9]?[0-9])" }}
    {{- $cidr := printf "(%s([.]%s){3}/(3[0-2]|[12]?[0-9])|([0-9a-f:]*::[0-9a-f:.]*|([0-9a-f]{1,4}:){6}[0-9a-f:.]+)/(12[0-8]|1[01][0-9]|[0-9]?[0-9]))" $octet $octet }}
    - name: patterns
      expression: >-
        {
          'class': r'^(?i)\s*(high|normal|low)\s*$', 'switch': r'^(?i)\s*(true|false)\s*$',
          'dscp': r'^(?i)\s*([+]?0*([1-5]?[0-9]|6[0-3])|CS[0-7]|AF[1-4][1-3]|EF|VA|LE|BE|DF)\s*$',
          'mode': '^(?i)(enforce|observe)$', 'capacity': r'^(?i)\s*auto\s*$', 'links': '',
          'interfaces': r'^(?s)\x{feff}?\s*(\[.*\]\s*)?$', 'subnets': r'^(?i)[\s,]*({{ $cidr }}([\s,]+|$))*$'
        }
    # The pattern of a quantity keeps a huge exponent from its parser.
    - name: invalid
      expression: >-
        variables.changed.filter(k, k in variables.syntax
          && !(variables.syntax[k] in variables.patterns && variables.now[k].matches(variables.patterns[variables.syntax[k]]))
          && !(variables.syntax[k] in ['rate', 'burst', 'capacity', 'frequency']
            && variables.now[k].matches('^[+]?[0-9.]{1,40}([a-zA-Z]{0,2}|[eE][+-]?[0-9]{1,2})$')
            && !(variables.syntax[k] == 'frequency' && variables.now[k].matches('[mun]$'))
            && isQuantity(variables.now[k])
            && quantity(variables.now[k]).isGreaterThan(quantity(variables.syntax[k] == 'burst' ? '0' : variables.syntax[k] == 'frequency' ? '999m' : '999'))
            && !quantity(variables.now[k]).isGreaterThan(quantity(variables.syntax[k] == 'frequency' ? '1G' : '1P'))))
    - name: expected
      expression: >-
        {
          'rate': 'a rate. Give bits per second from 1k to 1P with no unit, such as 500k, 10M or 1.5G'
            + ' (a lower-case m means milli). For no limit, leave the annotation out.',
          'capacity': 'a rate such as 9.5G, or auto.', 'burst': 'a burst. Give bits with no unit, such as 1M.',
          'class': 'high, normal or low.', 'switch': 'true or false.', 'mode': 'enforce or observe.',
          'frequency': 'a number a second from 1 to 1G, such as 500 or 100k.',
          'dscp': '0 to 63, or a name such as EF, AF41 or CS1.',
          'interfaces': 'a JSON list.', 'subnets': 'a list of CIDRs, such as 10.0.0.0/8,fd00::/8.'
        }
  validations:
    - expression: size(variables.invalid) == 0
      reason: Invalid
      message: An annotation of Weir's has a value that Weir cannot read.
      messageExpression: >-
        variables.invalid[0] + ': ' + strings.quote(variables.now[variables.invalid[0]]) +
        ' is not ' + variables.expected[variables.syntax[variables.invalid[0]]]
    - expression: size(variables.unknown) == 0
      reason: Invalid
      message: Weir reads no such annotation on this kind of object.
      messageExpression: >-
        'Weir reads no ' + variables.unknown[0] + ' on a ' + request.kind.kind + '. It reads ' +
        variables.syntax.map(k, k).join(', ') + '.'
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
