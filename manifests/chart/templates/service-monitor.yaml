{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: muster
  namespace: {{ .Release.Namespace }}
  {{- with .Values.serviceMonitor.labels }}
  labels: {{ toJson . }}
  {{- end }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: muster, app.kubernetes.io/component: metrics}
  endpoints:
    - port: metrics
      path: /metrics
      scheme: https
      bearerTokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
      tlsConfig:
        serverName: muster-webhook.{{ .Release.Namespace }}.svc
        ca:
          secret: {name: muster-webhook-cert, key: ca.crt}
      interval: 30s
      honorLabels: true
{{- end }}
