{{/* The node config's text. */}}
{{- define "weir.config" -}}
{{- include "weir.checkConfig" (list "config" .Values.config (.Files.Get "files/config-keys.yaml" | fromYaml)) -}}
{{ toYaml .Values.config }}
{{ end }}

{{/*
Fails on an unknown key, a bad rate or a bad choice, before a new node is left without an agent.
Takes (list path value rule), with a rule from files/config-keys.yaml.
*/}}
{{- define "weir.checkConfig" -}}
{{- $path := index . 0 }}{{ $value := index . 1 }}{{ $rule := index . 2 -}}
{{- $text := toString $value | trim -}}
{{- if kindIs "invalid" $value -}}
{{- else if kindIs "map" $rule -}}
  {{- $keys := keys $rule | sortAlpha | join ", " -}}
  {{- if not (kindIs "map" $value) }}{{ fail (printf "%s: %q is not a mapping with the keys %s" $path $text $keys) }}{{ end -}}
  {{- $rules := dict -}}
  {{- range $key, $inner := $rule }}{{ $_ := set $rules (lower $key) $inner }}{{ end -}}
  {{- $seen := dict -}}
  {{- range $key, $inner := $value -}}
    {{- $name := ternary $key (lower $key) (hasKey $rule "*") -}}
    {{- $innerRule := get $rules "*" | default (get $rules $name) -}}
    {{- if not $innerRule }}{{ fail (printf "%s.%s is unknown; the keys of %s are %s" $path $key $path $keys) }}{{ end -}}
    {{- if hasKey $seen $name }}{{ fail (printf "%s.%s and %s.%s are the same key" $path (get $seen $name) $path $key) }}{{ end -}}
    {{- $_ := set $seen $name $key -}}
    {{- include "weir.checkConfig" (list (printf "%s.%s" $path $key) $inner $innerRule) -}}
  {{- end -}}
{{- else if kindIs "slice" $rule -}}
  {{- if not (has (lower $text) $rule) }}{{ fail (printf "%s: %q is not one of %s" $path $text (join ", " $rule)) }}{{ end -}}
{{- else if and (ne $rule "any") (not (and (eq $rule "capacity") (eq (lower $text) "auto"))) -}}
  {{- $isQuantity := regexMatch "^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([numkMGTP]|[KMGTP]i|[eE][+-]?[0-9]+)?$" $text -}}
  {{- if or (not $isQuantity) (regexMatch "^[+]?([0-9]{0,3}([.][0-9]*)?|[0.]+[A-Za-z]*|[0-9]{0,5}([.][0-9]*)?[num])$" $text) -}}
    {{- fail (printf "%s: %q is not a rate; give bits per second from 1k to 1P with no unit, such as 500k, 10M or 1.5G" $path $text) -}}
  {{- end -}}
{{- end -}}
{{- end }}
