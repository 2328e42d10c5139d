{{- define "weir.name" -}}
{{- ternary .Release.Name (printf "%s-weir" .Release.Name) (contains "weir" .Release.Name) | trunc 45 | trimSuffix "-" -}}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "weir.selector" -}}
app.kubernetes.io/name: weir
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "weir.labels" -}}
{{ include "weir.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* The preset under the values that override it, as YAML. */}}
{{- define "weir.node" -}}
{{- $presets := .Files.Get "files/presets.yaml" | fromYaml -}}
{{- $name := lower .Values.preset -}}
{{- if not (hasKey $presets $name) -}}
{{- fail (printf "preset: %q is unknown; use one of %s" .Values.preset (keys $presets | sortAlpha | join ", ")) -}}
{{- end -}}
{{- $node := $presets.default -}}
{{- range $layer := list (get $presets $name) .Values.cni .Values.uninstall -}}
{{- range $key, $value := $layer -}}
{{- if or $value (kindIs "bool" $value) }}{{ $_ := set $node $key $value }}{{ end -}}
{{- end -}}
{{- end -}}
{{- toYaml $node -}}
{{- end }}

{{/* The runtime's folders that Weir writes to, as a YAML list. */}}
{{- define "weir.cniDirs" -}}
{{- $node := include "weir.node" . | fromYaml -}}
{{- concat $node.binDirs (ternary (list $node.confDir) list $node.conflist) | uniq | toYaml -}}
{{- end }}

{{/* The folders of pods' network namespaces, as a YAML list. Docker has one of its own. */}}
{{- define "weir.netnsDirs" -}}
{{- concat (list .Values.paths.netns) (ternary (list "/var/run/docker/netns") list .Values.hostPID) | uniq | toYaml -}}
{{- end }}

{{- define "weir.cniArgs" -}}
{{- $node := include "weir.node" . | fromYaml -}}
{{- range $node.binDirs -}}
- {{ printf "--cni-bin-dir=%s" . | quote }}
{{ end -}}
- {{ ternary (printf "--cni-conf-dir=%s" $node.confDir) "--no-conflist" $node.conflist | quote }}
{{- end }}

{{- define "weir.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* Weir's pods use the node's network, so that they start whatever state the CNI is in. */}}
{{- define "weir.pod" -}}
hostNetwork: true
enableServiceLinks: false
priorityClassName: {{ .Values.priorityClassName | quote }}
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
affinity: {{ toJson .Values.affinity }}
{{- end }}

{{- define "weir.dirsEnv" -}}
- {name: WEIR_STATE_DIR, value: {{ quote .Values.paths.stateDir }}}
- {name: WEIR_BPF_DIR, value: {{ printf "%s/weir" .Values.paths.bpffs | quote }}}
- {name: WEIR_NETNS_DIR, value: {{ include "weir.netnsDirs" . | fromYamlArray | join ":" | quote }}}
- {name: WEIR_LOG, value: {{ quote .Values.logLevel }}}
{{- end }}

{{- define "weir.nodeSecurity" -}}
runAsUser: 0
readOnlyRootFilesystem: true
{{- if .Values.privileged }}
privileged: true
{{- else }}
seLinuxOptions: {type: spc_t}
capabilities:
  drop: [ALL]
  add:
    - BPF
    - PERFMON
    - NET_ADMIN
    - NET_BROADCAST # hearing of qdiscs that are deleted in pods
    - NET_RAW # a bond's probes and announcements
    - SYS_ADMIN # entering a pod's network namespace
    - SYS_NICE # failover must not wait for a busy CPU
    - CHOWN # a conflist keeps its owner
    - DAC_OVERRIDE # the CNI folders are often not root's
    {{- if .Values.hostPID }}
    - SYS_PTRACE # opening /proc/PID/ns/net
    {{- end }}
{{- if semverCompare ">=1.30-0" .Capabilities.KubeVersion.Version }}
appArmorProfile: {type: Unconfined}
{{- end }}
{{- end }}
{{- end }}

{{/*
The runtime's AppArmor profile forbids writing under /sys/fs/bpf. Before Kubernetes 1.30, only an
annotation lifts it. Takes (list $ containers), and gives the annotations as YAML.
*/}}
{{- define "weir.appArmorAnnotations" -}}
{{- $annotations := dict -}}
{{- if semverCompare "<1.30-0" (first .).Capabilities.KubeVersion.Version -}}
{{- range last . -}}
{{- $_ := set $annotations (printf "container.apparmor.security.beta.kubernetes.io/%s" .) "unconfined" -}}
{{- end -}}
{{- end -}}
{{- toYaml $annotations -}}
{{- end }}

{{- define "weir.noPrivileges" -}}
runAsNonRoot: true
runAsUser: 65534
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* The plugin and the agent pass each other paths, so each folder is mounted where the node has it. */}}
{{- define "weir.nodeMounts" -}}
- name: bpffs
  mountPath: {{ quote .Values.paths.bpffs }}
  mountPropagation: {{ ternary "Bidirectional" "HostToContainer" .Values.privileged }}
{{- range $index, $dir := include "weir.netnsDirs" . | fromYamlArray }}
- {name: netns{{ with $index }}-{{ . }}{{ end }}, mountPath: {{ quote $dir }}, mountPropagation: HostToContainer}
{{- end }}
{{- range $index, $dir := include "weir.cniDirs" . | fromYamlArray }}
- {name: cni-{{ $index }}, mountPath: {{ quote $dir }}}
{{- end }}
{{- end }}

{{- define "weir.nodeVolumes" -}}
- {name: bpffs, hostPath: {path: {{ quote .Values.paths.bpffs }}, type: Directory}}
{{- range $index, $dir := include "weir.netnsDirs" . | fromYamlArray }}
- {name: netns{{ with $index }}-{{ . }}{{ end }}, hostPath: {path: {{ quote $dir }}, type: DirectoryOrCreate}}
{{- end }}
{{- range $index, $dir := include "weir.cniDirs" . | fromYamlArray }}
- {name: cni-{{ $index }}, hostPath: {path: {{ quote $dir }}, type: DirectoryOrCreate}}
{{- end }}
{{- end }}

{{/* OpenShift admits a pod with host access only through this rule. */}}
{{- define "weir.sccRule" -}}
{{- with (include "weir.node" . | fromYaml).securityContextConstraints -}}
- {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [{{ . }}], verbs: [use]}
{{- end }}
{{- end }}

{{/*
Not empty if the agents may set their Node's extended resources. Keys of the node config match in any
letter case. The right stays once it has been given, since taking the resources off again needs it too.
*/}}
{{- define "weir.advertises" -}}
{{- range $key, $link := .Values.config -}}
{{- if and (eq (lower $key) "link") (kindIs "map" $link) -}}
{{- range $key, $value := $link -}}
{{- if and (eq (lower $key) "advertise") (eq (toString $value | lower) "true") }}yes{{ end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- if lookup "rbac.authorization.k8s.io/v1" "ClusterRole" "" (printf "%s-resources" (include "weir.name" .)) }}yes{{ end -}}
{{- end }}
