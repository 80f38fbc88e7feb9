apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "kubetune.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kubetune.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "kubetune.name" . }}
  labels: {{- include "kubetune.labels" . | nindent 4 }}
rules:
  - apiGroups: [kubetune.io]
    resources: [finetunejobs]
    verbs: [get, list, watch]
  - apiGroups: [kubetune.io]
    resources: [finetunejobs/status]
    verbs: [update]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, create, delete]
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs]
    verbs: [get, list, create, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, create, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "kubetune.name" . }}
  labels: {{- include "kubetune.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "kubetune.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "kubetune.name" . }}
    namespace: {{ .Release.Namespace | quote }}
