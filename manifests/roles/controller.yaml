# The controller's rights across the cluster: every ClusterRole with this label. The other files
# here add to it, and so can you.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: muster-controller
aggregationRule:
  clusterRoleSelectors:
    - matchLabels: {muster.dev/aggregate-to-controller: "true"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: muster-scheduling
  labels: {muster.dev/aggregate-to-controller: "true"}
rules:
  # What decides where a pod fits, and what it costs.
  - apiGroups: [""]
    resources: [limitranges, persistentvolumeclaims, persistentvolumes, resourcequotas]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers, csinodes, csistoragecapacities, storageclasses]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceclaims, resourceclaimtemplates, resourceslices]
    verbs: [list, watch]
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [list, watch]
  # The only patch is the annotation that sets a node aside.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch, patch]

  # Queues. Patches add and remove the in-use finalizer.
  - apiGroups: [kueue.x-k8s.io]
    resources: [admissionchecks, cohorts, multikueueclusters, multikueueconfigs, provisioningrequestconfigs, workloadpriorityclasses]
    verbs: [list, watch]
  - apiGroups: [kueue.x-k8s.io]
    resources: [clusterqueues, localqueues]
    verbs: [get, list, watch]
  - apiGroups: [kueue.x-k8s.io]
    resources: [clusterqueues, resourceflavors, topologies]
    verbs: [list, watch, patch]
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [kueue.x-k8s.io]
    resources: [admissionchecks/status, clusterqueues/status, cohorts/status, localqueues/status, multikueueclusters/status, workloads/status]
    verbs: [update]

  # Which operators' kinds of job exist. The rights to the jobs are in job-kinds.yaml.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [list, watch]

  # What a job is made of. Patching a pod pins it to its node; logs tell whether a gang hangs.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [autoscaling]
    resources: [horizontalpodautoscalers]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]

  # Asking an autoscaler for nodes: whether there is one, the placeholder pods' class, and provisioning requests.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [cluster-autoscaler-status]
    verbs: [list, watch]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    resourceNames: [muster-placeholder]
    verbs: [create, patch]
  - apiGroups: [autoscaling.x-k8s.io]
    resources: [provisioningrequests]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [""]
    resources: [podtemplates]
    verbs: [get, list, watch, create, patch, delete]

  # Whose Deployment or CronJob has made a pod or a Job.
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [get]
  - apiGroups: [batch]
    resources: [cronjobs]
    verbs: [get]

  # Whether a submitter may create what an AppWrapper wraps, and a user may see a queue.
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]

  # Whether Kueue, the AppWrapper controller or the training operator still runs.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames:
      - 1ca428e5.training-operator.kubeflow.org
      - c1f6bfd2.kueue.x-k8s.io
      - f134c674.codeflare.dev
    verbs: [list, watch]
  # Whether such a Lease is in the namespace of a controller, or of a team.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterrolebindings, clusterroles]
    verbs: [list, watch]

  # Registering the visibility API, and recognising the API server when it calls.
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    resourceNames: [v1beta1.visibility.kueue.x-k8s.io, v1beta2.visibility.kueue.x-k8s.io]
    verbs: [get, create, patch, delete]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [extension-apiserver-authentication]
    verbs: [get]

  # Publishing the webhooks' certificates.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [muster]
    verbs: [get, update]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames:
      - clusterqueues.kueue.x-k8s.io
      - localqueues.kueue.x-k8s.io
      - multikueueclusters.kueue.x-k8s.io
      - workloads.kueue.x-k8s.io
    verbs: [get, patch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames:
      - admissionchecks.kueue.x-k8s.io
      - appwrappers.workload.codeflare.dev
      - cohorts.kueue.x-k8s.io
      - multikueueconfigs.kueue.x-k8s.io
      - provisioningrequestconfigs.kueue.x-k8s.io
      - pytorchjobs.kubeflow.org
      - resourceflavors.kueue.x-k8s.io
      - topologies.kueue.x-k8s.io
      - workloadpriorityclasses.kueue.x-k8s.io
    verbs: [get]
