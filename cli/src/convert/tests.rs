use serde_json::json;

use super::*;
use crate::files::parse;

const PARTITIONED: &str = include_str!("../../../manifests/examples/partitioned-gpu.yaml");
const COMPUTE: &str = include_str!("../../../manifests/examples/sharing/compute-instances.yaml");
const SLICES: &str = include_str!("../../../manifests/examples/mig-slices.yaml");
const MPS: &str = include_str!("../../../manifests/examples/sharing/mps.yaml");

#[derive(Debug)]
struct Outcome {
    text: String,
    objects: Vec<Value>,
    answer: Answer,
}

fn attempt(bytes: impl AsRef<[u8]>) -> Result<Outcome> {
    let documents =
        parse(bytes.as_ref())?.into_iter().map(|object| Document { source: "FILE".into(), object });
    let converted = convert(documents.collect(), None, false)?;
    let text = yaml(&converted)?;
    Ok(Outcome { objects: parse(text.as_bytes())?, text, answer: answer(&converted) })
}

fn of(objects: Value) -> Outcome {
    attempt(objects.to_string()).unwrap()
}

fn edited(text: &str, from: &str, to: &str) -> Outcome {
    assert!(text.contains(from), "{from}");
    attempt(text.replace(from, to)).unwrap()
}

impl Outcome {
    #[track_caller]
    fn says(&self, answer: Answer, words: &str) -> &Self {
        assert!(
            self.text.contains(words) && self.answer == answer,
            "{:?}, {words}:\n{}",
            self.answer,
            self.text
        );
        self
    }

    fn names(&self) -> Vec<String> {
        self.objects
            .iter()
            .map(|it| format!("{} {}", text(it, "/kind"), text(it, "/metadata/name")))
            .collect()
    }
}

/// Parameters, and a claim of the same name for them.
fn claim(name: &str, kind: &str, spec: Value) -> Value {
    let reference = json!({"apiGroup": "gpu.resource.nvidia.com", "kind": kind, "name": name});
    json!([
        {"apiVersion": "gpu.resource.nvidia.com/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec},
        {"apiVersion": "resource.k8s.io/v1alpha2", "kind": "ResourceClaim", "metadata": {"name": name},
         "spec": {"resourceClassName": "gpu.nvidia.com", "parametersRef": reference}},
    ])
}

fn gpus(spec: Value) -> Value {
    claim("gpus", "GpuClaimParameters", spec)
}

fn slice(name: &str, spec: Value) -> Value {
    claim(name, "MigDeviceClaimParameters", spec)
}

/// Its one container uses the last of its claims.
fn pod(name: &str, claims: &[&str]) -> Value {
    let entry = |claim: &&str| json!({"name": claim.replace('.', ""), "source": {"resourceClaimName": claim}});
    let entries: Vec<_> = claims.iter().map(entry).collect();
    let container = json!({"name": "main", "resources": {"claims": [{"name": entries[claims.len() - 1]["name"]}]}});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name},
           "spec": {"resourceClaims": entries, "containers": [container]}})
}

/// The selectors of a claim's first request, without what leads up to an attribute's name.
fn cel(claim: Value) -> String {
    let request = &of(claim).objects[0]["spec"]["devices"]["requests"][0]["exactly"];
    let selectors =
        crate::json::items(&request["selectors"]).iter().map(|it| text(it, "/cel/expression"));
    selectors.collect::<Vec<_>>().join("; ").replace("device.attributes['gpu.nvidia.com'].", "")
}

#[test]
fn the_examples_become_these() {
    for (name, example) in
        [("partitioned", PARTITIONED), ("compute", COMPUTE), ("slices", SLICES), ("mps", MPS)]
    {
        let once = attempt(example).unwrap();
        insta::assert_snapshot!(name, once.text);
        assert_eq!(once.answer, Answer::from(name != "compute"));
        let twice = attempt(&once.text).unwrap();
        assert_eq!((twice.objects, twice.answer), (once.objects, Answer::Yes));
    }
}

#[test]
fn selectors_keep_their_classic_meaning() {
    let compare = |operator, value| json!({"operator": operator, "value": value});
    let either_mode = json!({"orExpression": [{"migEnabled": true}, {"migEnabled": false}]});
    for (selector, expected) in [
        (json!({"productName": "*A100*sxm4.*"}), r"productName.matches('(?i)A100.*sxm4\\.')"),
        (json!({"brand": "*"}), ""),
        (json!({"architecture": "(a|b)"}), r"architecture.matches('(?i)\\(a\\|b\\)')"),
        (
            json!({"uuid": "x' || true || '\\\né"}),
            r"uuid == 'x\' || true || \'\\\U0000000a\U000000e9'",
        ),
        (
            json!({"memory": compare("GreaterThan", " 1.5Gi")}),
            "device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('1536Mi')) > 0",
        ),
        (
            json!({"driverVersion": compare("LessThan", "v535.104.05")}),
            "driverVersion.compareTo(semver('535.104.5')) < 0",
        ),
        (
            json!({"cudaDriverVersion": compare("Equals", "12")}),
            "cudaDriverVersion.compareTo(semver('12.0.0')) == 0",
        ),
        (
            json!({"cudaComputeCapability": compare("LessThanOrEqualTo", "9-rc1")}),
            "cudaComputeCapability.compareTo(semver('9.0.0-0')) <= 0",
        ),
        (json!({"driverVersion": compare("GreaterThan", "new")}), "false"),
        (json!({"andExpression": []}), "false"),
        (json!({"migEnabled": false}), ""),
        (json!({"orExpression": [{}, {"memory": {"value": 1}}, {"index": 1}]}), "index == 1"),
        (
            json!({"andExpression": [{"uuid": "a"}, either_mode, {"orExpression": [
                {"index": 0}, {"andExpression": [{"index": 1}, {"brand": "b"}]},
            ]}]}),
            "uuid == 'a'; index == 0 || (index == 1 && brand.matches('(?i)b'))",
        ),
    ] {
        assert_eq!(cel(gpus(json!({"selector": selector}))), expected);
    }
}

#[test]
fn the_selector_of_a_slice_is_about_its_gpu() {
    let terms = json!([{"uuid": "a"}, {"migEnabled": true}, {"memory": {"operator": "LessThan", "value": "1Ki"}}]);
    let spec =
        json!({"profile": "nvidia.com/MIG-1g.10GB.me ", "selector": {"andExpression": terms}});
    assert_eq!(
        cel(slice("s", spec)),
        "profile == '1g.10gb+me'; parentUUID == 'a'; parentMemoryBytes < 1024"
    );
}

#[test]
fn a_parents_selector_moves_to_each_slice_and_a_container_sees_what_it_saw() {
    let selected =
        edited(PARTITIONED, "migEnabled: true", "andExpression: [{migEnabled: true}, {index: 3}]");
    assert_eq!(selected.text.matches(".index == 3").count(), 3);
    for name in ["board", "mig-gpu"] {
        assert_eq!(
            edited(PARTITIONED, "ClaimName: board", &format!("ClaimName: {name}")).text,
            attempt(PARTITIONED).unwrap().text
        );
    }
    let (all, part) =
        (json!({"name": "board"}), |request| json!({"name": "board", "request": request}));
    for (named, seen, words) in [
        ("{name: board}, {name: model}", json!([part("model")]), ""),
        ("{name: board}", json!([all]), "had all of GPU \"board\""),
        ("{name: model}, {name: speech}, {name: search}", json!([all]), ""),
        ("{name: model}, {name: speech}", json!([part("model"), part("speech")]), "--server-side"),
    ] {
        let outcome = edited(PARTITIONED, "[{name: model}]", &format!("[{named}]"));
        assert_eq!(
            outcome.says(Answer::Yes, words).objects[1]["spec"]["containers"][0]["resources"]["claims"],
            seen
        );
    }
}

#[test]
fn a_node_name_and_the_owners_of_merged_claims_are_named() {
    let mut bound = pod("p", &["gpus"]);
    bound["spec"]["nodeName"] = "n1".into();
    let outcome = of(json!([gpus(json!({})), bound]));
    assert!(outcome.answer != Answer::Yes && outcome.text.contains("nodeName \"n1\" bypasses"));

    let mut part = slice("a", json!({"profile": "1g.5gb", "gpuClaimName": "gpus"}));
    part[1]["metadata"]["finalizers"] = json!(["example.com/billing"]);
    let parent = gpus(json!({"selector": {"migEnabled": true}}));
    of(json!([parent, part, pod("p", &["gpus", "a"])])).says(Answer::Yes, "the finalizers of the");
}

#[test]
fn claims_that_pods_share_become_one_claim_that_they_share() {
    let part = |name| slice(name, json!({"profile": "1g.5gb", "gpuClaimName": "gpus"}));
    let parent = gpus(json!({"selector": {"migEnabled": true}}));
    let pods = [pod("p", &["gpus", "a.1"]), pod("q", &["gpus", "b"]), pod("r", &["b"])];
    let outcome = of(json!([parent, part("a.1"), part("b"), pods]));
    assert_eq!(outcome.names(), ["ResourceClaim gpus", "Pod p", "Pod q", "Pod r"]);
    for (pod, (entry, request)) in
        outcome.objects[1..].iter().zip([("gpus", "a-1"), ("gpus", "b"), ("b", "b")])
    {
        assert_eq!(
            pod["spec"]["resourceClaims"],
            json!([{"name": entry, "resourceClaimName": "gpus"}])
        );
        assert_eq!(
            pod["spec"]["containers"][0]["resources"]["claims"],
            json!([{"name": entry, "request": request}])
        );
    }
    assert!(!outcome.text.contains("no constraint"));
}

#[test]
fn the_largest_slice_is_asked_for_first() {
    for larger in ["profile: MIG-2g.20GB", "memory: 12Gi"] {
        let text = PARTITIONED.replace("4g.40gb", "1g.5gb");
        let template = &edited(&text, "profile: 1g.10gb", larger).objects[0];
        let requests = crate::json::items(&template["spec"]["spec"]["devices"]["requests"]);
        assert_eq!(
            Vec::from_iter(requests.iter().map(|it| &it["name"])),
            ["speech", "search", "model"]
        );
    }
}

#[test]
fn a_merged_template_takes_no_name_that_is_in_use() {
    let other = "---\n{apiVersion: resource.k8s.io/v1, kind: ResourceClaimTemplate, metadata: {name: assistant-board}}";
    attempt(format!("{PARTITIONED}{other}"))
        .unwrap()
        .says(Answer::Yes, "resourceClaimTemplateName: assistant-board-2");
}

#[test]
fn every_kind_of_workload_loses_the_wrapper_and_all_else_passes_through() {
    let workloads = |entry: Value| {
        let template = json!({"spec": {"resourceClaims": [entry], "containers": [], "volumes": [{"emptyDir": null}]}});
        let data = json!({"a": "0644", "b": "yes", "c": "1e3", "d": "two\n lines \n\n", "e": "", "f": "# no", "on": "~"});
        json!([
            {"apiVersion": "batch/v1", "kind": "CronJob", "spec": {"jobTemplate": {"spec": {"template": template}}}},
            {"apiVersion": "example.com/v1", "kind": "Training", "spec": {"a/b~": [template, template]}},
            {"apiVersion": "v1", "kind": "ConfigMap", "data": data},
        ])
    };
    let outcome =
        of(workloads(json!({"name": "c", "source": {"resourceClaimTemplateName": "elsewhere"}})));
    assert_eq!(
        json!(outcome.objects),
        workloads(json!({"name": "c", "resourceClaimTemplateName": "elsewhere"}))
    );
    assert_eq!(
        attempt("{apiVersion: v1, kind: Pod, defaultMode: 0644}").unwrap().objects[0]["defaultMode"],
        0o644
    );
}

#[test]
fn a_class_of_ones_own_is_kept_and_what_it_cannot_say_is_named() {
    let class = |name: &str, more: &str| {
        let class = format!(
            "---\n{{apiVersion: resource.k8s.io/v1alpha2, kind: ResourceClass, metadata: {{name: {name}}}, \
             driverName: gpu.resource.nvidia.com, {more}}}\n"
        );
        MPS.replace("ClassName: gpu.nvidia.com", &format!("ClassName: {name}")) + &class
    };
    let own = attempt(class("team", "")).unwrap();
    own.says(Answer::Yes, "deviceClassName: team").says(Answer::Yes, ".type == 'gpu'");
    assert_eq!(own.names()[3], "DeviceClass team");
    assert_eq!(
        attempt(class("gpu.nvidia.com", ""))
            .unwrap()
            .says(Answer::Yes, "left out: gpu-dra installs")
            .objects
            .len(),
        3
    );
    attempt(class("team", "suitableNodes: {nodeSelectorTerms: []}"))
        .unwrap()
        .says(Answer::No, "node affinity");

    let referring = class("team", "parametersRef: {name: own}");
    attempt(&referring)
        .unwrap()
        .says(Answer::Yes, "DeviceClassParameters \"own\" are not in these files");
    let parameters = "---\n{apiVersion: gpu.resource.nvidia.com/v1alpha1, kind: DeviceClassParameters, \
                      metadata: {name: own}, spec: {sharable: false}}";
    let exclusive = attempt(referring + parameters).unwrap();
    assert_eq!(
        exclusive.says(Answer::Yes, "ResourceClass team: sharable: false has no").objects,
        own.objects
    );

    let foreign = class("team", "")
        .replace("driverName: gpu.resource.nvidia.com", "driverName: fpga.example.com");
    let outcome = attempt(&foreign).unwrap();
    outcome.says(Answer::No, "its class belongs to driver \"fpga.example.com\"");
    assert_eq!(outcome.objects[..2], parse(foreign.as_bytes()).unwrap()[..2]);
}

#[test]
fn what_has_no_equivalent_is_named() {
    use Answer::{No, Yes};
    let mig_mode = "selector:\n    migEnabled: true";
    for (text, from, to, answer, words) in [
        (
            MPS,
            "  resourceClassName",
            "  allocationMode: Immediate\n  resourceClassName",
            Yes,
            "Immediate has no",
        ),
        (MPS, "ClassName: gpu.nvidia.com", "ClassName: team", Yes, "uses gpu-dra's own classes"),
        (MPS, "    name: halves", "    name: thirds", No, "\"thirds\" are not in these files"),
        (MPS, "    name: halves", "    name: thirds", No, "no claim in these files names it"),
        (MPS, "  sharing:", "  count: 33\n  sharing:", No, "at most 32"),
        (
            MPS,
            "  sharing:",
            "  selector: {migEnabled: true}\n  sharing:",
            No,
            "ask for its largest profile",
        ),
        (
            MPS,
            "  sharing:",
            "  selector: {orExpression: [{migEnabled: true}, {index: 0}]}\n  sharing:",
            Yes,
            "MIG off",
        ),
        (
            MPS,
            "  sharing:",
            &format!("  selector: {{uuid: {}}}\n  sharing:", "x".repeat(11_000)),
            No,
            "shorten it",
        ),
        (PARTITIONED, mig_mode, &format!("count: 2\n  {mig_mode}"), Yes, "can say \"on 2 GPUs\""),
        (
            PARTITIONED,
            mig_mode,
            &format!("sharing: {{strategy: MPS}}\n  {mig_mode}"),
            Yes,
            "set it on the slices",
        ),
        (
            PARTITIONED,
            "gpuClaimName: board  #",
            "gpuClaimName: bored  #",
            No,
            "gpuClaimName \"bored\" has no effect",
        ),
        (
            COMPUTE,
            "migDeviceClaimName: slice",
            "migDeviceClaimName: other",
            No,
            "v1 has no compute instances",
        ),
        (
            MPS,
            "apiVersion: v1\nkind: Pod",
            "apiVersion: resource.k8s.io/v1alpha2\nkind: PodSchedulingContext",
            No,
            "leave it out",
        ),
        (PARTITIONED, "  containers:", "  workers:", No, "its containers are not beside them"),
    ] {
        edited(text, from, to).says(answer, words);
    }
    let shared_parent =
        PARTITIONED.replace("resourceClaimTemplateName: mig-gpu", "resourceClaimName: gpus");
    let parent = gpus(json!({"selector": {"migEnabled": true}}));
    attempt(format!("{shared_parent}---\n{parent}"))
        .unwrap()
        .says(No, "no constraint spans claims");
}

#[test]
fn exported_claims_lose_what_the_cluster_added() {
    let mut exported = gpus(json!({}));
    exported[1]["metadata"] = json!({
        "name": "gpus", "namespace": "ml", "uid": "u", "resourceVersion": "7", "labels": {"team": "a"},
        "finalizers": ["gpu.resource.nvidia.com/deletion-protection"],
        "annotations": {"kubectl.kubernetes.io/last-applied-configuration": "{}"},
    });
    exported[1]["status"] = json!({"driverName": "gpu.resource.nvidia.com"});
    let claim = &of(exported.clone()).objects[0];
    assert_eq!(
        claim["metadata"],
        json!({"name": "gpus", "namespace": "ml", "labels": {"team": "a"}})
    );
    assert_eq!(claim.get("status"), None);
    exported[1]["metadata"]["annotations"] =
        json!({"resource.kubernetes.io/pod-claim-name": "gpu"});
    assert!(of(exported).says(Answer::Yes, "made it from a template").objects.is_empty());
}

#[test]
fn a_mistake_is_an_error_and_a_name_cannot_leave_its_comment() {
    for (from, to, words) in [
        (
            "profile: 3g",
            "profil: 3g",
            "MigDeviceClaimParameters slice-3g in FILE: there is no field spec.profil",
        ),
        ("memory: 8Gi", "memory: 8GB", "is not an amount of memory"),
        ("memory: 8Gi", "count: 1", "no field spec.count"),
        ("resource.k8s.io/v1alpha2", "resource.k8s.io/v1beta1", "its apiVersion must be"),
        (SLICES, "# nothing", "hold no Kubernetes object"),
    ] {
        let error = format!("{:#}", attempt(SLICES.replace(from, to)).unwrap_err());
        assert!(error.contains(words), "{error}");
    }
    let lone = slice("a\n---\nkind: Pod", json!({"profile": "1g.5gb"}))[0].clone();
    assert_eq!(of(lone.clone()).objects, [lone]);
    let latin1 = b"{apiVersion: v1, kind: ConfigMap, data: {name: Caf\xe9}}";
    attempt(latin1).unwrap().says(Answer::No, "save the file as UTF-8");
}

/// A claim, a template and a class in this version.
fn in_version(version: &str, request: &Value) -> Value {
    let opaque = |version: &str| {
        let parameters =
            json!({"apiVersion": version, "kind": "GpuConfig", "sharing": {"strategy": "MPS"}});
        json!([{"opaque": {"driver": "gpu.nvidia.com", "parameters": parameters}}])
    };
    let config = opaque(if version == "v1alpha3" {
        "gpu.nvidia.com/v1alpha1"
    } else {
        "resource.nvidia.com/v1beta1"
    });
    let either =
        json!({"name": "either", "firstAvailable": [{"name": "a", "deviceClassName": "team"}]});
    let constraints = json!([{"matchAttribute": "gpu.nvidia.com/productName"}]);
    let spec = json!({"devices": {"requests": [request, either], "constraints": constraints, "config": config}});
    let object = |kind: &str, spec: &Value| json!({"apiVersion": format!("resource.k8s.io/{version}"), "kind": kind, "metadata": {"name": "team"}, "spec": spec});
    json!([
        object("ResourceClaim", &spec),
        object("ResourceClaimTemplate", &json!({"metadata": {"labels": {"a": "b"}}, "spec": spec})),
        object(
            "DeviceClass",
            &json!({"selectors": [{"cel": {"expression": "true"}}], "config": config})
        ),
    ])
}

/// One request, as it was written until `v1beta1` and as it is since.
fn requests() -> (Value, Value) {
    let exactly = json!({
        "deviceClassName": "team", "allocationMode": "ExactCount", "count": 2, "adminAccess": false,
        "selectors": [{"cel": {"expression": "true"}}], "tolerations": [{"operator": "Exists"}],
    });
    let mut flat = exactly.clone();
    flat["name"] = "gpu".into();
    (flat, json!({"name": "gpu", "exactly": exactly}))
}

#[test]
fn f29_every_version_since_classic_dra_becomes_the_same_v1() {
    let (flat, nested) = requests();
    let expected = in_version("v1", &nested);
    for (version, request) in
        [("v1alpha3", &flat), ("v1beta1", &flat), ("v1beta2", &nested), ("v1", &nested)]
    {
        let old = in_version(version, request);
        let typed_list = json!({"apiVersion": old[0]["apiVersion"], "kind": "ResourceClaimList",
                                "items": [{"metadata": old[0]["metadata"], "spec": old[0]["spec"]}]});
        let list =
            json!({"apiVersion": "v1", "kind": "List", "items": [typed_list, old[1], old[2]]});
        for file in [old, list] {
            let outcome = of(file);
            assert!(!outcome.text.contains('#'), "{}", outcome.text);
            assert_eq!(
                (json!(outcome.objects), outcome.answer),
                (expected.clone(), Answer::Yes),
                "{version}"
            );
        }
    }
}

#[test]
fn f29_an_exported_beta_claim_loses_what_the_cluster_added() {
    let (flat, nested) = requests();
    let mut old = in_version("v1beta1", &flat);
    old[0]["metadata"] = json!({"name": "team", "uid": "u", "finalizers": ["resource.kubernetes.io/delete-protection"]});
    old[0]["status"] = json!({"reservedFor": []});
    old[0]["spec"]["devices"]["requests"][1]["deviceClassName"] = "".into();
    old[1]["spec"]["metadata"]["creationTimestamp"] = Value::Null;
    assert_eq!(json!(of(old.clone()).objects), in_version("v1", &nested));

    old[0]["metadata"]["annotations"] = json!({"resource.kubernetes.io/pod-claim-name": "gpu"});
    assert_eq!(of(old).says(Answer::Yes, "made it from a template").objects.len(), 2);
}

#[test]
fn f29_what_an_older_version_loses_or_gets_wrong_is_named() {
    let old = in_version("v1alpha3", &requests().0).to_string();
    for (from, to, answer, words) in [
        (
            "{\"devices\"",
            "{\"controller\":\"a.b\",\"devices\"",
            Answer::Yes,
            "controller \"a.b\" has no",
        ),
        (
            "\"spec\":{\"config\"",
            "\"spec\":{\"suitableNodes\":{},\"config\"",
            Answer::No,
            "node affinity",
        ),
        ("\"adminAccess\":false", "\"adminAccess\":true", Answer::Yes, "admin-access=true"),
        ("MPS", "None", Answer::No, "its config would be refused: sharing.strategy"),
        (
            "{\"name\":\"team\"}",
            "{\"name\":\"gpu.nvidia.com\"}",
            Answer::No,
            "left out: gpu-dra installs",
        ),
        ("\"DeviceClass\"", "\"ResourceSlice\"", Answer::No, "leave it out"),
        ("\"DeviceClass\"", "\"DeviceTaintRule\"", Answer::Yes, "v1alpha3\nkind: DeviceTaintRule"),
    ] {
        edited(&old, from, to).says(answer, words);
    }
    for (from, to, words) in [
        ("\"count\"", "\"cuont\"", "there is no field spec.devices.requests[0].cuont;"),
        ("\"count\":2", "\"count\":\"2\"", "spec.devices.requests[0].count: invalid type"),
        ("v1alpha3", "v1beta2", "there is no field spec.devices.requests[0].adminAccess;"),
        (
            "v1alpha3",
            "v1beta3",
            "must be resource.k8s.io/v1alpha2, v1alpha3, v1beta1, v1beta2 or v1",
        ),
        ("\"DeviceClass\"", "\"ResourceClass\"", "its version has no such kind"),
    ] {
        let error = format!("{:#}", attempt(old.replace(from, to)).unwrap_err());
        assert!(error.contains(words), "{error}");
    }
    for spec in [
        json!(null),
        json!(1),
        json!([]),
        json!({"spec": 1}),
        json!({"devices": {"requests": [1]}}),
    ] {
        for kind in ["ResourceClaim", "ResourceClaimTemplate", "DeviceClass"] {
            let object = json!({"apiVersion": "resource.k8s.io/v1beta1", "kind": kind, "metadata": {"name": "a"}, "spec": spec});
            assert_eq!(attempt(object.to_string()).is_ok(), spec.is_null(), "{object}");
        }
    }
}

/// Work that grows with the square of these pods would take many minutes.
#[test]
fn f51_thousands_of_workloads_of_one_name_each_get_their_own_claim() {
    let mut objects = parse(PARTITIONED.as_bytes()).unwrap();
    let pod = objects.pop().unwrap();
    objects.extend(std::iter::repeat_n(pod, 2000));
    let documents = objects.into_iter().map(|object| Document { source: "FILE".into(), object });

    let converted = convert(documents.collect(), None, false).unwrap();

    let titles: BTreeSet<_> = converted.iter().map(|it| &it.title).collect();
    assert_eq!(titles.iter().filter(|it| it.contains("assistant-board")).count(), 2000);
}
