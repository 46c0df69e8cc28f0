{{- define "stepmeter.name" -}}
{{ .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "stepmeter.fullname" -}}
{{- $name := include "stepmeter.name" . }}
{{- $joined := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) }}
{{- .Values.fullnameOverride | default $joined | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* For objects outside any namespace, so that releases of one name do not collide. */}}
{{- define "stepmeter.clusterName" -}}
{{ include "stepmeter.fullname" . }}.{{ .Release.Namespace }}
{{- end }}

{{- define "stepmeter.selectorLabels" -}}
app.kubernetes.io/name: {{ include "stepmeter.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes (list $ extraLabels). Nothing overrides the selector's labels. */}}
{{- define "stepmeter.labels" -}}
{{- $ := first . }}
{{- $standard := dict
  "helm.sh/chart" (printf "%s-%s" $.Chart.Name $.Chart.Version | replace "+" "_" | trunc 63)
  "app.kubernetes.io/version" $.Chart.AppVersion
  "app.kubernetes.io/managed-by" $.Release.Service }}
{{- $selector := include "stepmeter.selectorLabels" $ | fromYaml }}
{{- mergeOverwrite $standard ($.Values.commonLabels | default dict) (last . | default dict) $selector | toYaml }}
{{- end }}

{{/* Takes (list $ enabled clusterHasItsAPI), and is empty for no. */}}
{{- define "stepmeter.wanted" -}}
{{- $enabled := index . 1 | toString }}
{{- if or (eq $enabled "true") (and (eq $enabled "auto") (first .).Chart.IsRoot (last .)) }}yes{{ end }}
{{- end }}

{{- define "stepmeter.hasPodMonitor" -}}
{{ include "stepmeter.wanted" (list . .Values.podMonitor.enabled (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor")) }}
{{- end }}

{{- define "stepmeter.hasRules" -}}
{{ include "stepmeter.wanted" (list . .Values.prometheusRule.enabled (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PrometheusRule")) }}
{{- end }}

{{/* The apiVersion of the admission policy, or nothing if there is to be none. */}}
{{- define "stepmeter.injectionAPI" -}}
{{- $served := "" }}
{{- range list "v1beta1" "v1" }}
{{- if $.Capabilities.APIVersions.Has (printf "admissionregistration.k8s.io/%s/MutatingAdmissionPolicy" .) }}
{{- $served = . }}
{{- end }}
{{- end }}
{{- if include "stepmeter.wanted" (list . .Values.injection.enabled $served) -}}
admissionregistration.k8s.io/{{ $served | default (semverCompare ">=1.36.0-0" .Capabilities.KubeVersion.Version | ternary "v1" "v1beta1") }}
{{- end }}
{{- end }}
