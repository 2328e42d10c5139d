{{- /* A template, since Helm never upgrades the folder crds. With --reuse-values, the value may be absent. */ -}}
{{- $existing := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" "trafficpolicies.weir.cni" -}}
{{- $owner := list (dig "metadata" "annotations" "meta.helm.sh/release-namespace" "" $existing) (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $existing) -}}
{{- /* Helm would refuse to take it over from another release, even one that is gone. */ -}}
{{- $isOurs := or (not $existing) (deepEqual $owner (list .Release.Namespace .Release.Name)) -}}
{{- if and $isOurs (ne (toString .Values.installCRD) "false") -}}
{{- $string := dict "type" "string" "maxLength" 317 -}}
{{- $term := dict "type" "object" "required" (list "key" "operator") "properties" (dict
  "key" $string
  "operator" (dict "type" "string" "enum" (list "In" "NotIn" "Exists" "DoesNotExist"))
  "values" (dict "type" "array" "maxItems" 1024 "items" $string)) -}}
{{- $_ := set $term "x-kubernetes-validations" (list (dict
  "rule" "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)"
  "message" "In and NotIn need values, and Exists and DoesNotExist take none")) -}}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: trafficpolicies.weir.cni
  labels: {{- include "weir.labels" (list . "crd") | nindent 4 }}
  annotations:
    # Deleting the definition would delete every policy.
    helm.sh/resource-policy: keep
spec:
  group: weir.cni
  scope: Cluster
  names: {kind: TrafficPolicy, plural: trafficpolicies, singular: trafficpolicy, categories: [weir]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Precedence, type: integer, jsonPath: .spec.precedence}
        - {name: Class, type: string, jsonPath: .spec.class}
        - {name: Ingress, type: string, jsonPath: .spec.ingress.default}
        - {name: Ingress-Max, type: string, jsonPath: .spec.ingress.max}
        - {name: Egress, type: string, jsonPath: .spec.egress.default}
        - {name: Egress-Max, type: string, jsonPath: .spec.egress.max}
        - {name: Network, type: string, jsonPath: .spec.network, priority: 1}
        - {name: Pods, type: string, jsonPath: .spec.podSelector, priority: 1}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          description: Limits, a class and guarantees for the pods that it selects.
          required: [spec]
          properties:
            spec:
              type: object
              properties:
                {{- range $object := list "pod" "namespace" "node" }}
                {{ $object }}Selector:
                  type: object
                  description: Selects by the labels of the {{ $object }}. Absent means all.
                  properties:
                    matchLabels: {type: object, maxProperties: 1024, additionalProperties: {{ toJson $string }}}
                    matchExpressions: {type: array, maxItems: 1024, items: {{ toJson $term }}}
                {{- end }}
                network:
                  type: string
                  description: The network whose interfaces it is for. Absent means the primary interface.
                  minLength: 1
                  maxLength: 253
                precedence:
                  type: integer
                  description: Each field comes from the highest policy that sets it. Ties go to the first name.
                  default: 0
                  minimum: -1000000000
                  maximum: 1000000000
                class:
                  type: string
                  description: The class on a shared link. A pod can ask for a lower one.
                  enum: [high, normal, low]
                {{- range $key, $about := dict "unshapedSubnets" "Peers that no bandwidth limit holds." "shapedSubnets" "The only peers that a bandwidth limit holds." }}
                {{ $key }}:
                  type: array
                  description: {{ $about }}
                  maxItems: 256
                  items: {type: string, format: cidr, maxLength: 49}
                {{- end }}
                {{- range $direction := list "ingress" "egress" }}
                {{ $direction }}:
                  type: object
                  properties:
                    default: {{- include "weir.crdQuantity" (list "The limit of a pod that asks for none, in bits per second." "1k" "1P") | nindent 22 }}
                    max: {{- include "weir.crdQuantity" (list "A cap, in bits per second. The lowest of all policies holds." "1k" "1P") | nindent 22 }}
                    guarantee: {{- include "weir.crdQuantity" (list "What each pod gets of a shared link before any class counts, in bits per second." "1k" "1P") | nindent 22 }}
                    packetRate: {{- include "weir.crdQuantity" (list "The most packets a second." "1" "1G") | nindent 22 }}
                    connectionRate: {{- include "weir.crdQuantity" (list "The most new TCP connections a second." "1" "1G") | nindent 22 }}
                    {{- if eq $direction "egress" }}
                    dscp:
                      description: Replaces the DSCP of every packet.
                      x-kubernetes-int-or-string: true
                      x-kubernetes-validations:
                        - rule: string(self).matches('^(?i)([1-5]?[0-9]|6[0-3]|CS[0-7]|AF[1-4][1-3]|EF|VA|LE|BE|DF)$')
                          message: give 0 to 63, or a name such as EF, AF41 or CS1
                    {{- end }}
                {{- end }}
{{- end }}

{{- /* Takes (list description least most). */ -}}
{{- define "weir.crdQuantity" -}}
{{- $least := index . 1 }}{{ $most := index . 2 -}}
{{- /* A pattern, since the function quantity needs Kubernetes 1.29. */ -}}
{{- $number := "[1-9][0-9]{0,%d}([.][0-9]+)?" -}}
{{- $rates := printf "[1-9][0-9]{3,14}|%s(k|Ki)|%sMi?|%sGi?|%sT|%sTi|0[.]0{0,2}[1-9][0-9]*[MGT]i?|1P" (printf $number 10) (printf $number 7) (printf $number 4) (printf $number 2) (printf $number 1) -}}
{{- $counts := printf "[1-9][0-9]{0,8}|%sk|%sKi|%sM|0[.]0{0,2}[1-9][0-9]*[kM]|1000M|1G" (printf $number 5) (printf $number 4) (printf $number 2) -}}
description: {{ first . }}
x-kubernetes-int-or-string: true
pattern: ^({{ ternary $rates $counts (eq $most "1P") }})$
minimum: {{ ternary "1000" "1" (eq $most "1P") }}
maximum: {{ ternary "1000000000000000" "1000000000" (eq $most "1P") }}
{{- /* For the usual mistakes, a message that is easier to read than that pattern. */}}
x-kubernetes-validations:
  - rule: string(self).matches('^[0-9.]+(k|Ki|[MGTP]i?)?$')
    message: give {{ $least }} to {{ $most }} with no unit, such as 500k, 10M or 1.5M
{{- end }}
