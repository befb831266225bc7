apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: muster
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: muster, app.kubernetes.io/component: metrics}
  endpoints:
    - port: metrics
      path: /metrics
      interval: 30s
      # In muster's series, `namespace` is the job's.
      honorLabels: true
