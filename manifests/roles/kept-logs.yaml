# Keeps the end of a failed rank's log in a Secret beside its AppWrapper. With the setting
# `faults.keepLogs: false`, leave this role out, and muster reads no Secret but its own.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: muster-kept-logs
  labels: {muster.dev/aggregate-to-controller: "true"}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create, patch]
