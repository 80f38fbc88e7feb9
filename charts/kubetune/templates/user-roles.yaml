{{- /* Kubernetes adds these to its own view, edit and admin roles. Nobody but the operator gets to write a status. */ -}}
{{- if (.Values.rbac).aggregate }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-finetunejobs-view
  labels: {{- include "kubetune.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [kubetune.io]
    resources: [finetunejobs, finetunejobs/status]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-finetunejobs-edit
  labels: {{- include "kubetune.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [kubetune.io]
    resources: [finetunejobs]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
{{- end }}
