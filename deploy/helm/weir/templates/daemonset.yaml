{{- $name := include "weir.name" . -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "weir.labels" (list . "agent") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "weir.selector" (list . "agent") | nindent 6 }}
  updateStrategy: {{ toJson .Values.updateStrategy }}
  template:
    metadata:
      labels:
        {{- include "weir.labels" (list . "agent") | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        kubectl.kubernetes.io/default-container: agent
        {{- if and .Values.metrics.scrapeAnnotations (not .Values.metrics.podMonitor.enabled) }}
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ quote .Values.metrics.port }}
        {{- end }}
        {{- $appArmor := include "weir.appArmorAnnotations" (list . (list "install" "agent")) | fromYaml }}
        {{- with merge dict (.Values.podAnnotations | default dict) $appArmor }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "weir.pod" . | nindent 6 }}
      tolerations: {{ toJson .Values.tolerations }}
      hostPID: {{ .Values.hostPID }}
      serviceAccountName: {{ $name }}
      terminationGracePeriodSeconds: 10
      # Nothing is undone when this pod stops: only the uninstall hooks do that.
      initContainers:
        - name: install
          {{- include "weir.image" . | nindent 10 }}
          args:
            - install
            - --defer-takeover
            {{- include "weir.cniArgs" . | nindent 12 }}
            {{- range .Values.cni.aliases }}
            - --alias={{ . }}
            {{- end }}
          env: {{- include "weir.dirsEnv" . | nindent 12 }}
          resources: {{ toJson .Values.resources }}
          securityContext: {{- include "weir.nodeSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: state, mountPath: {{ quote .Values.paths.stateDir }}}
            {{- include "weir.nodeMounts" . | nindent 12 }}
      containers:
        - name: agent
          {{- include "weir.image" . | nindent 10 }}
          args: {{ prepend .Values.extraArgs "run" | toJson }}
          env:
            {{- include "weir.dirsEnv" . | nindent 12 }}
            - {name: WEIR_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NODE_ADDRESS, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: WEIR_LISTEN, value: "$(NODE_ADDRESS):{{ .Values.metrics.port }}"}
            - {name: WEIR_CONFIG, value: /etc/weir/config.yaml}
            {{- with .Values.startupTaint }}
            - {name: WEIR_STARTUP_TAINT, value: {{ quote . }}}
            {{- end }}
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          # Quick at first, so that a rollout does not wait on the slower probes below.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 3
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          securityContext: {{- include "weir.nodeSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/weir, readOnly: true}
            - {name: run, mountPath: /run/weir}
            - {name: state, mountPath: {{ quote .Values.paths.stateDir }}}
            {{- include "weir.nodeMounts" . | nindent 12 }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        - {name: run, hostPath: {path: /run/weir, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: {{ quote .Values.paths.stateDir }}, type: DirectoryOrCreate}}
        {{- include "weir.nodeVolumes" . | nindent 8 }}
