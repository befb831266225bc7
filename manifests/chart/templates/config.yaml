{{- /* The name changes with the settings, so that new settings roll out new pods. */}}
{{- define "muster.configName" -}}
muster-config-{{ toYaml .Values.config | sha256sum | trunc 10 }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "muster.configName" . }}
  namespace: {{ .Release.Namespace }}
data:
  config.yaml: |
    {{- toYaml .Values.config | nindent 4 }}
