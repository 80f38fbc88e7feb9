{{- /* Here and not in crds/, which Helm never upgrades. */ -}}
{{- if .Values.crd.install }}
{{ .Files.Get "files/finetunejobs.yaml" }}
{{- end }}
