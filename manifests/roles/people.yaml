# For researchers and their workbenches. Bind it in a team's namespace, with a RoleBinding.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: muster-user
aggregationRule:
  clusterRoleSelectors:
    - matchLabels: {muster.dev/aggregate-to-user: "true"}
---
# For those who set quotas. Bind it with a ClusterRoleBinding.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: muster-admin
aggregationRule:
  clusterRoleSelectors:
    - matchLabels: {muster.dev/aggregate-to-user: "true"}
    - matchLabels: {muster.dev/aggregate-to-admin: "true"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: muster-view-jobs
  labels:
    muster.dev/aggregate-to-user: "true"
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [kueue.x-k8s.io]
    resources: [localqueues, workloads]
    verbs: [get, list, watch]
  # The first counts only where the role is bound for the whole cluster.
  - apiGroups: [visibility.kueue.x-k8s.io]
    resources: [clusterqueues/pendingworkloads, localqueues/pendingworkloads, localqueues/quota]
    verbs: [get]
  - apiGroups: [visibility.kueue.x-k8s.io]
    resources: [history, usage]
    verbs: [list]
  - apiGroups: [""]
    resources: [configmaps, events, persistentvolumeclaims, pods, services]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims, resourceclaimtemplates]
    verbs: [get, list, watch]
---
# No right to write a Workload, a queue or a status is here: each would be a way round quota.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: muster-edit-jobs
  labels:
    muster.dev/aggregate-to-user: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  # `muster submit --code` wraps a ConfigMap, and Kubeflow's SDK makes claims.
  - apiGroups: [""]
    resources: [configmaps, persistentvolumeclaims]
    verbs: [create, update, patch, delete]
  # A ResourceClaim itself would take devices with no quota.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaimtemplates]
    verbs: [create, update, patch, delete]
  # The logs of earlier attempts. Whoever can run a job can mount any Secret of its namespace anyway.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
  # `muster shell`, `exec` and `port-forward`. A WebSocket is opened with `get`, and newer API servers also ask for `create`.
  - apiGroups: [""]
    resources: [pods/exec, pods/portforward]
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: muster-edit-queues
  labels:
    muster.dev/aggregate-to-admin: "true"
rules:
  - apiGroups: [kueue.x-k8s.io]
    resources:
      - admissionchecks
      - clusterqueues
      - cohorts
      - localqueues
      - multikueueclusters
      - multikueueconfigs
      - provisioningrequestconfigs
      - resourceflavors
      - topologies
      - workloadpriorityclasses
      - workloads
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  # `muster drain` sets an annotation.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  # What `muster check` and the dashboard compare quotas with.
  - apiGroups: [""]
    resources: [limitranges, namespaces, nodes, persistentvolumes]
    verbs: [get, list, watch]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [get, list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceslices]
    verbs: [get, list, watch]
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [get, list, watch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [get]
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    verbs: [get]
