{{- range list "controller" "job-kinds" "metrics" "people" "wrapped-kinds" }}
---
{{ $.Files.Get (printf "files/roles/%s.yaml" .) }}
{{- end }}
{{- if dig "faults" "keepLogs" true .Values.config }}
---
{{ .Files.Get "files/roles/kept-logs.yaml" }}
{{- end }}
{{- with .Values.extraWrappedKinds }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: muster-extra-wrapped-kinds
  labels: {muster.dev/aggregate-to-controller: "true"}
rules:
  {{- range . }}
  - apiGroups: {{ toJson .apiGroups }}
    resources: {{ toJson .resources }}
    verbs: [get, list, watch, create, delete]
  {{- end }}
{{- end }}
