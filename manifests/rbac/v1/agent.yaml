apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-dra-agent-v1
rules:
  # It tells who allocates.
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses]
    resourceNames: [gpu.nvidia.com]
    verbs: [list, watch]
  # To withdraw what it has published. manifests/admission/v1 keeps it to its own node's.
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpu-dra-agent-v1
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpu-dra-agent-v1}
subjects:
  - {kind: ServiceAccount, name: gpu-dra-agent, namespace: gpu-dra}
