apiVersion: v1
kind: Service
metadata:
  name: muster-webhook
spec:
  selector: {app.kubernetes.io/name: muster}
  ports:
    - {name: webhook, port: 9443, targetPort: webhook}
---
# muster adds its certificates to these two, and the webhooks that depend on its settings. Until it
# has, AppWrappers are refused: muster must not run one whose submitter's rights it never checked.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: muster
webhooks:
  - name: appwrappers.muster.dev
    clientConfig:
      service: {name: muster-webhook, namespace: muster-system, port: 9443, path: /admit}
    rules:
      - apiGroups: [workload.codeflare.dev]
        apiVersions: ["*"]
        resources: [appwrappers]
        operations: [CREATE, UPDATE]
        scope: "*"
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    sideEffects: None
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: muster
webhooks:
  - name: queues.muster.dev
    clientConfig:
      service: {name: muster-webhook, namespace: muster-system, port: 9443, path: /admit}
    rules:
      - apiGroups: [kueue.x-k8s.io]
        apiVersions: [v1beta1, v1beta2]
        resources: [admissionchecks, clusterqueues, cohorts, localqueues, multikueueclusters, multikueueconfigs, provisioningrequestconfigs, resourceflavors, topologies, workloads]
        operations: [CREATE, UPDATE]
        scope: "*"
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    sideEffects: None
