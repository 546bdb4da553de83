//! From a claim's allocation and opaque configuration to the ledger's form.

use gpu_dra_crds::{Allocation, Failure, TimeSlice};
use gpu_dra_e2e::tenant::Tenant;
use gpu_dra_v1::{Catalog, Config, Granted};
use k8s_openapi::api::resource::v1::ResourceClaim;
use nvml_sim::Spec;
use serde_json::{Value, json};

use crate::*;

const SLICE: &str = "gpu-1-mig-3g40gb-9-4";

fn result(request: &str, device: &str) -> Value {
    json!({"driver": "gpu.nvidia.com", "pool": "n1", "request": request, "device": device})
}

fn parameters(kind: &str, sharing: Value) -> Value {
    json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": kind, "sharing": sharing})
}

fn interval(source: &str, requests: &[&str], interval: &str) -> Value {
    let parameters = parameters("GpuConfig", json!({"timeSlicingConfig": {"interval": interval}}));
    let opaque = json!({"driver": "gpu.nvidia.com", "parameters": parameters});
    json!({"source": source, "requests": requests, "opaque": opaque})
}

fn allocation(results: &[Value], config: &[Value]) -> Option<Result<Allocation, Failure>> {
    let claim = json!({
        "metadata": {"name": "c", "namespace": "ml", "uid": "u"},
        "spec": {},
        "status": {"allocation": {"devices": {"results": results, "config": config}}},
    });
    let model = models::A100_PCIE_80GB;
    let status = offer(&Spec::new().gpus(1, model).mig_gpus(1, model)).status;
    Some(Granted::of(&serde_json::from_value(claim).unwrap())?.allocation(&Catalog::of(&status)))
}

#[test]
fn only_our_devices_count_and_a_chosen_alternative_serves_its_request() {
    let foreign = json!({"driver": "nic.example.com", "pool": "p", "request": "n", "device": "d"});
    assert_eq!(allocation(std::slice::from_ref(&foreign), &[]), None);

    let found = allocation(&[foreign, result("part/large", SLICE), result("whole", "gpu-0")], &[]);
    let expected = json!({
        "gpu": {"devices": [{"uuid": "GPU-n1-0"}]},
        "mig": {"devices": [{"parentUUID": "GPU-n1-1", "profile": "3g.40gb", "placement": {"start": 4, "size": 4}}]},
        "named": [{"name": "gpu-0", "request": "whole"}, {"name": SLICE, "request": "part"}],
    });
    assert_eq!(json!(found.unwrap().unwrap()), expected);
}

#[test]
fn a_claims_configuration_beats_its_classes_and_a_later_one_an_earlier() {
    let time_slices = |config: &[Value]| {
        let found = allocation(&[result("a/first", "gpu-0"), result("b", SLICE)], config);
        let named = found.unwrap().unwrap().named.into_iter();
        named.map(|it| Some(it.sharing?.time_slicing_config?.time_slice)).collect::<Vec<_>>()
    };
    let (class, claim) =
        (interval("FromClass", &["a", "b"], "Short"), interval("FromClaim", &[], "Long"));
    let mut foreign = interval("FromClaim", &[], "nonsense");
    foreign["opaque"]["driver"] = "nic.example.com".into();

    assert_eq!(time_slices(&[class.clone(), foreign]), [Some(TimeSlice::Short), None]);
    assert_eq!(time_slices(&[claim.clone(), class]), [Some(TimeSlice::Long), None]);
    for request in ["a", "a/first"] {
        let later = interval("FromClaim", &[request], "Default");
        assert_eq!(time_slices(&[claim.clone(), later]), [None, None]);
    }
}

#[test]
fn admin_access_takes_no_device_and_no_setting() {
    let mut admin = result("watch", "gpu-0");
    admin["adminAccess"] = true.into();
    let slice = result("b", SLICE);
    let mixed = allocation(&[admin, slice.clone()], &[interval("FromClaim", &["watch"], "Long")]);
    assert_eq!(mixed.unwrap().unwrap(), allocation(&[slice], &[]).unwrap().unwrap());
}

#[test]
fn what_cannot_be_served_is_refused_by_name() {
    let for_gpus = interval("FromClaim", &["b"], "Long");
    for (result, config, reason, text) in [
        (result("a", "../gpu-7"), vec![], "UnknownDevice", "no device \"../gpu-7\""),
        (result("b", SLICE), vec![for_gpus], "InvalidConfig", "GpuConfig does not apply to a MIG"),
    ] {
        let failure = allocation(&[result], &config).unwrap().unwrap_err();
        assert!(failure.reason == reason && failure.message.contains(text), "{failure:?}");
    }
}

#[test]
fn no_setting_is_ignored() {
    let gpu = |sharing| parameters("GpuConfig", sharing);
    for (parameters, text) in [
        (json!([]), "invalid length"),
        (json!({"kind": "GpuConfig"}), "missing field `apiVersion`"),
        (parameters("GPUConfig", json!({})), "use GpuConfig or MigDeviceConfig"),
        (gpu(json!({"strategy": "mps"})), "sharing.strategy: unknown variant `mps`"),
        (gpu(json!({"timeSlicingConfig": {"timeSlice": "Long"}})), "expected `interval`"),
        (gpu(json!({"strategy": "MPS", "mpsConfig": {"threads": 5}})), "no field \"threads\""),
        (parameters("VfioDeviceConfig", Value::Null), "needs NVIDIA's own DRA driver"),
        (gpu(json!({"mpsConfig": {}})), "needs strategy MPS"),
        (gpu(json!({"strategy": "MPS", "timeSlicingConfig": {}})), "needs strategy TimeSlicing"),
        (parameters("MigDeviceConfig", json!({"timeSlicingConfig": {}})), "has no time slice"),
    ] {
        let error = Config::parse(&parameters).unwrap_err().to_string();
        assert!(error.contains(text), "{parameters}: {error}");
    }
}

#[test]
fn a_configuration_is_written_as_it_is_read() {
    let mps =
        json!({"defaultActiveThreadPercentage": 50, "defaultPinnedDeviceMemoryLimit": "10Gi"});
    let long = json!({"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}});
    for written in [
        parameters("MigDeviceConfig", json!({"strategy": "MPS", "mpsConfig": mps})),
        parameters("GpuConfig", long),
    ] {
        assert_eq!(Config::parse(&written).unwrap().parameters(), written);
    }
}

#[test]
fn f48_a_configuration_is_held_to_what_the_ledger_takes() {
    let limit = |it: Value| json!({"defaultPinnedDeviceMemoryLimit": it});
    let many = Value::from_iter((0..33).map(|it| (format!("GPU-{it}"), "1Gi")));
    for (mps, text) in [
        (limit("8GB".into()), "\"8GB\" is no pinned memory limit"),
        (limit("8Gi ".into()), "is no pinned memory limit"),
        (limit(1.5.into()), "expected a whole number or a quantity"),
        (json!({"defaultActiveThreadPercentage": 101}), "make it 1 to 100"),
        (json!({"defaultPerDevicePinnedMemoryLimit": {"0": "8GB"}}), "is no pinned memory limit"),
        (json!({"defaultPerDevicePinnedMemoryLimit": many}), "more keys"),
    ] {
        let config = parameters("MigDeviceConfig", json!({"strategy": "MPS", "mpsConfig": mps}));
        let error = Config::parse(&config).unwrap_err().to_string();
        assert!(error.contains(text), "{config}: {error}");
    }
}

#[test]
fn f48_whatever_a_claim_holds_its_failure_is_short() {
    let status = a100s(1).status;
    let mut failures = 0;
    for seed in 0..1000 {
        let bytes = Tenant::new(seed).v1_claim("c", Some(("n1", "gpu-0-mig-3g40gb-9-4")));
        let mut claim = gpu_dra_client::read::<ResourceClaim>(&bytes).unwrap();
        let stored = &mut claim.object.metadata;
        (stored.namespace, stored.uid) = (Some("ml".into()), Some("u".into()));
        if let Err(failure) = Granted::of(&claim.object).unwrap().allocation(&Catalog::of(&status))
        {
            assert!(
                failure.reason == "InvalidConfig" && failure.message.len() < 600,
                "{failure:?}"
            );
            failures += 1;
        }
    }
    assert!((200..900).contains(&failures), "{failures}");
}
