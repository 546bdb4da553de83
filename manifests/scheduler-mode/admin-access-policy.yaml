apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpu-dra-controller-claims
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
  validations:
    - expression: >-
        !oldObject.?status.?allocation.hasValue() &&
        !object.?status.?reservedFor.hasValue() && !object.?status.?devices.hasValue() &&
        object.spec.?devices.?requests.orValue([]).all(r, r.?exactly.?adminAccess.orValue(false)) &&
        object.?status.?allocation.?devices.?results.orValue([]).size() > 0 &&
        object.status.allocation.devices.results.all(r, r.driver == "gpu.nvidia.com" && r.?adminAccess.orValue(false))
      reason: Forbidden
      message: the controller may only allocate admin access to gpu.nvidia.com, for a claim that asks for nothing else
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpu-dra-controller-claims
spec:
  policyName: gpu-dra-controller-claims
  validationActions: [Deny]
