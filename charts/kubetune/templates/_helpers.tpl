{{- define "kubetune.name" -}}
{{ .Release.Name | trunc 54 | trimSuffix "-" }}-operator
{{- end }}

{{- define "kubetune.selector" -}}
app.kubernetes.io/name: kubetune
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kubetune.labels" -}}
{{ include "kubetune.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "kubetune.metricsReaders" -}}
{{ append (.Values.networkPolicy.metricsFrom | default list) .Release.Namespace | uniq | toJson }}
{{- end }}

{{- define "kubetune.monitoringMetadata" -}}
namespace: {{ .Release.Namespace | quote }}
labels: {{ merge (include "kubetune.labels" . | fromYaml) (.Values.monitoring.labels | default dict) | toJson }}
{{- end }}
