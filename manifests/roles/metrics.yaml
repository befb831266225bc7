# Bind this to the service account that scrapes muster.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: muster-metrics-reader
rules:
  - nonResourceURLs: [/metrics]
    verbs: [get]
---
# With this, muster learns whose token a scraper has.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: muster-metrics-auth
  labels: {muster.dev/aggregate-to-controller: "true"}
rules:
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
