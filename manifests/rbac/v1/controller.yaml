apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-dra-controller-v1
rules:
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims, devicetaintrules]
    verbs: [list, watch]
  # A finalizer and its own annotations. manifests/admission/v1 keeps it to those.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get, patch, update]
  # Allocations. manifests/admission/v1 keeps it to our devices. Kubernetes asks for the binding from 1.36.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/status, resourceclaims/binding]
    verbs: [patch]
  - apiGroups: [gpu.resource.nvidia.com]
    resources: [computeinstanceclaimparameters, gpuclaimparameters, migdeviceclaimparameters]
    verbs: [list, watch]
  - apiGroups: [gpu.resource.nvidia.com]
    resources:
      - computeinstanceclaimparameters/status
      - gpuclaimparameters/status
      - migdeviceclaimparameters/status
    verbs: [patch]
  # One class for each MIG profile that the cluster has. manifests/admission/v1 keeps it to those.
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses]
    verbs: [list, watch, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpu-dra-controller-v1
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpu-dra-controller-v1}
subjects:
  - {kind: ServiceAccount, name: gpu-dra-controller, namespace: gpu-dra}
