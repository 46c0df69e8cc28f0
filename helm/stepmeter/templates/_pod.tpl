{{/*
The five pieces of a metered training pod. A chart that depends on this one includes them with `.Subcharts.stepmeter`,
and the admission policy adds the same pieces. With the DaemonSet there is no sidecar, and the volume is the node's.
*/}}

{{/* For the pod's metadata.labels. */}}
{{- define "stepmeter.podLabels" -}}
stepmeter/enabled: "true"
{{- end }}

{{/* For the pod's initContainers. It has no probe: the trainer would wait for one. */}}
{{- define "stepmeter.sidecar" -}}
{{- if not .Values.daemonSet.enabled -}}
{{- $lastScrape := printf "--web.last-scrape=%d" (int .Values.sidecar.lastScrapeSeconds) -}}
- {{ include "stepmeter.container" (list . (list $lastScrape)) | indent 2 | trim }}
  restartPolicy: Always
{{- end }}
{{- end }}

{{/* For the pod's volumes. */}}
{{- define "stepmeter.volumes" -}}
{{- if .Values.daemonSet.enabled }}
{{- include "stepmeter.hostVolume" . }}
{{- else -}}
- name: stepmeter
  emptyDir: {medium: Memory, sizeLimit: {{ quote .Values.sidecar.volumeSizeLimit }}}
{{- include "stepmeter.containerVolumes" . }}
{{- end }}
{{- end }}

{{/* For the trainer's volumeMounts. */}}
{{- define "stepmeter.trainerMounts" -}}
- name: stepmeter
  mountPath: {{ quote .Values.directory }}
{{- end }}

{{/* For the trainer's env. */}}
{{- define "stepmeter.trainerEnv" -}}
{{ include "stepmeter.placeEnv" . }}
{{ include "stepmeter.runEnv" (list . .Values.sidecar.runLabel) }}
{{- end }}

{{- define "stepmeter.placeEnv" -}}
- name: STEPMETER_DIR
  value: {{ quote .Values.directory }}
- name: STEPMETER_HOST
  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
{{- end }}

{{/*
Takes (list $ podLabel). The DaemonSet's series all carry the DaemonSet's namespace, so there the run's own name has
to tell two namespaces' jobs apart.
*/}}
{{- define "stepmeter.runEnv" -}}
{{- $job := printf "metadata.labels['%s']" (last .) | quote }}
{{- if (first .).Values.daemonSet.enabled -}}
- name: STEPMETER_POD_NAMESPACE
  valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
- name: STEPMETER_POD_JOB
  valueFrom: {fieldRef: {fieldPath: {{ $job }}}}
- name: STEPMETER_RUN
  value: $(STEPMETER_POD_NAMESPACE)/$(STEPMETER_POD_JOB)
{{- else -}}
- name: STEPMETER_RUN
  valueFrom: {fieldRef: {fieldPath: {{ $job }}}}
{{- end }}
{{- end }}
