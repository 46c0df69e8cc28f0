{{/* What the sidecar and the DaemonSet's container have in common. */}}

{{- define "stepmeter.image" -}}
{{- with .Values.image }}
{{- .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end }}
{{- end }}

{{/* Takes (list $ moreArguments). */}}
{{- define "stepmeter.container" -}}
{{- $ := first . }}
{{- $values := $.Values }}
{{- $arguments := list "serve"
  (printf "--dir=%s" $values.directory)
  (printf "--web.listen-address=%s:%d" $values.listenHost (int $values.port))
  (printf "--log.level=%s" $values.logLevel) }}
{{- $mounts := include "stepmeter.trainerMounts" $ | fromYamlArray }}
{{- if $values.webConfig.secretName }}
{{- $arguments = append $arguments (printf "--web.config.file=/etc/stepmeter/web/%s" $values.webConfig.key) }}
{{- $mounts = append $mounts (dict "name" "stepmeter-web" "mountPath" "/etc/stepmeter/web" "readOnly" true) }}
{{- end -}}
name: stepmeter
image: {{ include "stepmeter.image" $ | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
args: {{- concat $arguments (last .) $values.extraArgs | toYaml | nindent 2 }}
ports:
  - name: stepmeter
    containerPort: {{ int $values.port }}
volumeMounts: {{- concat $mounts $values.extraVolumeMounts | toYaml | nindent 2 }}
{{- range $key := list "env" "envFrom" "resources" "securityContext" }}
{{- with get $values $key }}
{{ $key }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

{{/* The volumes that only stepmeter's own container mounts. */}}
{{- define "stepmeter.containerVolumes" -}}
{{- with .Values.webConfig.secretName }}
- name: stepmeter-web
  # Optional, or a missing Secret would keep the whole pod from starting. Without its file, stepmeter serves nothing.
  secret: {secretName: {{ quote . }}, optional: true}
{{- end }}
{{- with .Values.extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "stepmeter.hostVolume" -}}
- name: stepmeter
  hostPath: {path: {{ quote .Values.daemonSet.hostPath }}, type: DirectoryOrCreate}
{{- end }}
