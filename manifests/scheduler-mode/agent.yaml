apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-dra-agent-scheduler-mode
rules:
  # Claims cannot be selected by node.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get, list, watch]
  # manifests/admission/v1 keeps these two to its own node's devices.
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [create, update]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/status]
    verbs: [update, patch]
  # From Kubernetes 1.36, a change to status.devices also needs this.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/driver]
    resourceNames: [gpu.nvidia.com]
    verbs: ["associated-node:update", "associated-node:patch"]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpu-dra-agent-scheduler-mode
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpu-dra-agent-scheduler-mode}
subjects:
  - {kind: ServiceAccount, name: gpu-dra-agent, namespace: gpu-dra}
