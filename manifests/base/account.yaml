apiVersion: v1
kind: ServiceAccount
metadata:
  name: muster
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: muster-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: muster-controller}
subjects:
  - {kind: ServiceAccount, name: muster}
---
# Its Lease, its certificates, its workers' kubeconfigs, and the Secrets in which records wait while the history's database is away.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: muster
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [muster]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: muster
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: muster}
subjects:
  - {kind: ServiceAccount, name: muster}
