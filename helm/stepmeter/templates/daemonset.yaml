{{- if .Values.daemonSet.enabled }}
{{- $set := .Values.daemonSet -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "stepmeter.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stepmeter.labels" (list . dict) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "stepmeter.selectorLabels" . | nindent 6 }}
  updateStrategy: {{- toYaml $set.updateStrategy | nindent 4 }}
  template:
    metadata:
      labels: {{- include "stepmeter.labels" (list . $set.podLabels) | nindent 8 }}
      {{- with $set.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      {{- $fields := pick $set "serviceAccountName" "priorityClassName" "nodeSelector" "affinity" "tolerations" }}
      {{- $_ := set $fields "securityContext" $set.podSecurityContext }}
      {{- $_ := set $fields "imagePullSecrets" .Values.imagePullSecrets }}
      {{- range $field, $value := $fields }}
      {{- if $value }}
      {{- dict $field $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      initContainers:
        # The kubelet makes the folder for root alone. Trainers of any user must write to it, and stepmeter must own
        # it to delete their ended ranks. Root takes it back first, since only the owner may change its mode.
        - name: share-folder
          image: {{ include "stepmeter.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - sh
            - -c
            - chown 0 "$1" && chmod 1777 "$1" && chown "$2" "$1"
            - sh
            - {{ quote .Values.directory }}
            - {{ dig "runAsUser" 65532 (.Values.securityContext | default dict) | int | quote }}
          volumeMounts: {{- include "stepmeter.trainerMounts" . | nindent 12 }}
          {{- with .Values.resources }}
          resources: {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            runAsUser: 0
            runAsNonRoot: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
            seccompProfile: {type: RuntimeDefault}
      containers:
        - {{ include "stepmeter.container" (list . list) | indent 10 | trim }}
          {{- range $probe, $path := dict "livenessProbe" "/-/healthy" "readinessProbe" "/-/ready" }}
          {{ $probe }}:
            {{- if $.Values.webConfig.secretName }}
            tcpSocket: {port: stepmeter} # the kubelet has neither a password nor a certificate
            {{- else }}
            httpGet: {port: stepmeter, path: {{ $path }}}
            {{- end }}
            timeoutSeconds: 5
            failureThreshold: 6
          {{- end }}
      volumes:
        {{- print (include "stepmeter.hostVolume" .) (include "stepmeter.containerVolumes" .) | nindent 8 }}
{{- end }}
