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
      scheme: https
      # Prometheus's own token. Its account needs the ClusterRole muster-metrics-reader.
      bearerTokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
      tlsConfig:
        # The webhooks' certificate serves here too.
        serverName: muster-webhook.muster-system.svc
        ca:
          secret: {name: muster-webhook-cert, key: ca.crt}
      interval: 30s
      # In muster's series, `namespace` is the job's.
      honorLabels: true
