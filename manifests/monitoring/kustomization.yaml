# Needs the Prometheus operator's CRDs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: muster-system
resources:
  - rules.yaml
  - service-monitor.yaml
configMapGenerator:
  - name: muster-dashboard
    files: [muster.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
