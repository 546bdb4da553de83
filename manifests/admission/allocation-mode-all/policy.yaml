# Only for Kubernetes 1.35.0 to 1.35.5, 1.36.0 and 1.36.1. Their scheduler panics when a request
# for all devices matches one that consumes counters, as MIG slices do.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpu-dra-allocation-mode-all
spec:
  failurePolicy: Fail
  # The policy runs once for each DeviceClass.
  paramKind: {apiVersion: resource.k8s.io/v1, kind: DeviceClass}
  matchConstraints:
    resourceRules:
      # A spec cannot be changed later.
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [resourceclaims, resourceclaimtemplates]
  variables:
    - name: spec
      expression: 'request.resource.resource == "resourceclaims" ? dyn(object).spec : dyn(object).spec.spec'
    # The classes that all devices are asked of, as one list for each request. No requests are stored as null.
    - name: classes
      expression: >-
        variables.spec.?devices.?requests.orValue(null) == null ? [] : variables.spec.devices.requests.map(r,
        (has(r.exactly) ? [r.exactly] : r.?firstAvailable.orValue([]))
        .filter(it, it.?allocationMode.orValue("") == "All").map(it, it.deviceClassName))
    # A class is harmless if one of its selectors names another driver, or another type of device.
    - name: isHarmless
      expression: >-
        params.spec.?selectors.orValue([]).map(it, it.?cel.?expression.orValue("")).exists(it,
        it.matches("device[.]driver *==") && !it.matches("['\"]gpu[.]nvidia[.]com['\"]") ||
        it.matches("[.]type *== *['\"]") && !it.matches("['\"]mig['\"]|[|][|]"))
  validations:
    # The class of a profile may be made after the claim.
    - expression: >-
        variables.classes.all(names, names.all(name,
        !name.endsWith(".mig.nvidia.com") && (name != params.metadata.name || variables.isHarmless)))
      reason: Forbidden
      message: >-
        allocationMode All over a DeviceClass that may have MIG slices crashes the scheduler of this version of
        Kubernetes; give a count, or upgrade to 1.35.6, 1.36.2 or later
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpu-dra-allocation-mode-all
spec:
  policyName: gpu-dra-allocation-mode-all
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  validationActions: [Deny]
