{{/* A value as a CEL literal. Kubernetes allows one type in a list or map, so every member is made dynamic. */}}
{{- define "stepmeter.cel" -}}
{{- $members := list }}
{{- if kindIs "map" . }}
{{- range $key, $value := . }}
{{- if not (kindIs "invalid" $value) }}
{{- $members = append $members (printf "%s: %s" (toJson $key) (include "stepmeter.cel" $value)) }}
{{- end }}
{{- end }}
{{- printf "dyn({%s})" (join ", " $members) }}
{{- else if kindIs "slice" . }}
{{- range . }}
{{- $members = append $members (include "stepmeter.cel" .) }}
{{- end }}
{{- printf "dyn([%s])" (join ", " $members) }}
{{- else }}
{{- printf "dyn(%s)" (toJson .) }}
{{- end }}
{{- end }}
