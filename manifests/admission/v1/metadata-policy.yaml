apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpu-dra-controller-metadata
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [resourceclaims]
  matchConditions:
    - name: is-controller
      expression: request.userInfo.username == "system:serviceaccount:gpu-dra:gpu-dra-controller"
  variables:
    - {name: before, expression: "oldObject.metadata.?annotations.orValue({})"}
    - {name: after, expression: "object.metadata.?annotations.orValue({})"}
  validations:
    - expression: >-
        object.metadata.?labels == oldObject.metadata.?labels &&
        oldObject.metadata.?finalizers.orValue([]).all(it, it in object.metadata.?finalizers.orValue([])) &&
        object.metadata.?finalizers.orValue([]).all(it, it == "resource.kubernetes.io/delete-protection" ||
          it in oldObject.metadata.?finalizers.orValue([])) &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        variables.before.all(key, key in variables.after) &&
        variables.after.all(key, key in ["gpu.resource.nvidia.com/reminders", "gpu.resource.nvidia.com/abandoned"] ||
          key in variables.before && variables.before[key] == variables.after[key])
      reason: Forbidden
      message: the controller may only add Kubernetes' finalizer to a claim, and change its own annotations
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpu-dra-controller-metadata
spec:
  policyName: gpu-dra-controller-metadata
  validationActions: [Deny]
