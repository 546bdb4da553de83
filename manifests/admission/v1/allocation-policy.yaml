apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpu-dra-controller-allocations
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [resourceclaims/status]
  matchConditions:
    - name: is-controller
      expression: request.userInfo.username == "system:serviceaccount:gpu-dra:gpu-dra-controller"
  variables:
    - {name: before, expression: "oldObject.?status.?allocation.?devices.?results.orValue([])"}
    - {name: after, expression: "object.?status.?allocation.?devices.?results.orValue([])"}
  validations:
    - expression: >-
        variables.before.size() == 0
        ? variables.after.size() > 0 && variables.after.all(r, r.driver == "gpu.nvidia.com")
        : variables.after.size() == 0 && variables.before.exists(r, r.driver == "gpu.nvidia.com")
      reason: Forbidden
      message: the controller may only allocate devices of gpu.nvidia.com, or clear an allocation that has some
    - expression: >-
        variables.after.all(r, !r.?adminAccess.orValue(false) ||
        object.spec.devices.requests.exists(it, it.name == r.request && it.?exactly.?adminAccess.orValue(false)))
      reason: Forbidden
      message: the controller may give admin access only to a request that asks for it
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpu-dra-controller-allocations
spec:
  policyName: gpu-dra-controller-allocations
  validationActions: [Deny]
