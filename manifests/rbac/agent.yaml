apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpu-dra-agent
  namespace: gpu-dra
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-dra-agent
rules:
  # Its Node: the uid that owns the NodeAllocationState, cordons, the pause label, device plugins.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpu-dra-agent
  namespace: gpu-dra
rules:
  # No update, patch or delete: an agent cannot change a ledger.
  - apiGroups: [nas.gpu.resource.nvidia.com]
    resources: [nodeallocationstates]
    verbs: [get, list, watch, create]
  - apiGroups: [nas.gpu.resource.nvidia.com]
    resources: [nodeallocationstates/status]
    verbs: [update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpu-dra-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpu-dra-agent}
subjects:
  - {kind: ServiceAccount, name: gpu-dra-agent, namespace: gpu-dra}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpu-dra-agent
  namespace: gpu-dra
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpu-dra-agent}
subjects:
  - {kind: ServiceAccount, name: gpu-dra-agent, namespace: gpu-dra}
