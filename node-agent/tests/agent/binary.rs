//! The real program's start, `inspect`, and its calls from the kubelet.

use std::fs;
use std::os::unix::fs::symlink;

use dev_cluster::or_skip;
use dev_cluster::tools::NvidiaDriver;
use gpu_dra_crds::Allocation;
use gpu_dra_kubelet::Claim;
use gpu_dra_nvml::Nvml;
use nvml_sim::{Calls, Code, KernelModule, Spec, models};
use serde_json::{Value, json};

use crate::program::{Node, each, host_path_of};

#[test]
fn inspect_shows_gpus_profiles_and_instances_and_changes_nothing() {
    let node = Node::new(Spec::new().mig_gpus(1, models::A100_SXM4_40GB).gpus(1, models::T4));
    node.machine.cut(0, "3g.20gb", 4).unwrap();
    node.machine.cut_divided(0, "1g.5gb", 0, &[]).unwrap();

    insta::assert_snapshot!(node.run(&["inspect"]).unwrap());
    let json: Value = serde_json::from_str(&node.run(&["inspect", "-o", "json"]).unwrap()).unwrap();

    assert_eq!(each(&json["gpus"], "uuid"), ["GPU-0", "GPU-1"]);
    assert_eq!(each(&json["gpus"][0]["instances"], "state"), ["Withheld", "Offered"]);
    assert_eq!(
        (&json["gpus"][0]["numaNode"], &json["gpus"][1]["numaNode"]),
        (&json!(0), &json!(1))
    );
    assert!(each(&json["profiles"], "profile").contains(&"7g.40gb"));
    assert_eq!(node.machine.count(Calls::changes()).unwrap(), 0);
    assert!(!node.path("kubelet").exists() && !node.path("cdi").exists());
}

#[test]
fn gpus_that_share_nvlink_are_in_one_group() {
    let node = Node::new(Spec::new().gpus(1, models::T4).gpus(2, models::A100_SXM4_40GB));

    let json: Value = serde_json::from_str(&node.run(&["inspect", "-o=json"]).unwrap()).unwrap();

    let groups = [0, 1, 2].map(|gpu| json["gpus"][gpu]["nvlinkGroup"].as_u64());
    assert_eq!(groups, [None, Some(1), Some(1)]);
}

#[test]
fn inspect_shows_the_other_gpus_when_one_is_lost_and_one_hangs() {
    let node = Node::new(Spec::new().gpus(3, models::T4));
    node.machine.lose(0).unwrap();
    node.machine.hang(Calls::all().on_gpu(1)).unwrap();

    let text = node.run(&["inspect", "--nvml-timeout", "3"]).unwrap();

    assert!(text.contains("GPU 2: Tesla T4") && text.contains("fallen off the bus"), "{text}");
    assert!(text.contains("GPU 1 (UUID unknown): the scan failed: timed out"), "{text}");
}

#[test]
fn each_way_of_failing_to_start_names_its_remedy() {
    let (node, empty) = (Node::a100(), Node::new(Spec::new()));
    let error = |arguments: &[&str]| node.run(arguments).unwrap_err();
    let [absent, not_nvml] = ["absent.so", "driver/proc/devices"].map(|name| node.path(name));

    let mut errors = empty.run(&["inspect"]).unwrap_err() + &error(&[]);
    errors += &error(&["inspect", "--nvml-library", absent.to_str().unwrap()]);
    errors += &error(&["inspect", "--nvml-library", not_nvml.to_str().unwrap()]);
    for module in [KernelModule::NotLoaded, KernelModule::Mismatched] {
        node.machine.set_kernel_module(module).unwrap();
        errors += &error(&["inspect"]);
    }
    node.machine.fail(Calls::all(), Code::NO_PERMISSION).unwrap();
    errors += &error(&["inspect"]);

    insta::assert_snapshot!(errors);
    assert!(error(&["--node-name", "n1"]).contains("set KUBECONFIG"));
    assert!(node.run(&["--version"]).unwrap().contains(env!("CARGO_PKG_VERSION")));
}

#[test]
fn with_nvidias_real_libraries_and_no_gpu_the_cause_is_the_module_and_the_missing_device() {
    let Some(real) = or_skip(NvidiaDriver::fetch_to_run_here(550)) else { return };
    let node = Node::new(Spec::new());
    let library = real.libraries.join("libnvidia-ml.so.1");

    let error = node.run(&["inspect", "--nvml-library", library.to_str().unwrap()]).unwrap_err();

    assert!(error.contains("the NVIDIA kernel module is not loaded"), "{error}");
    assert!(error.contains("PCI bus has no NVIDIA device"), "{error}");
}

#[tokio::test]
async fn a_slices_cdi_spec_has_its_capabilities_the_drivers_files_and_the_hooks() {
    let mut node = Node::a100();
    fs::create_dir_all(node.path("driver/run/nvidia-persistenced")).unwrap();
    fs::write(node.path("driver/run/nvidia-persistenced/socket"), "").unwrap();
    // The host's path to the root does not exist, so none of the driver's programs runs.
    node.machine.set_uvm(Some(509)).unwrap();
    let mounted_at = node.path("driver");
    let roots = [
        "--driver-root",
        "/run/nvidia/absent-driver",
        "--container-driver-root",
        mounted_at.to_str().unwrap(),
    ];

    let mut spec = node.spec(&node.slice("3g.20gb", 4, 4), &roots).await;

    spec.sort_all_objects();
    insta::assert_snapshot!(format!("{spec:#}"));
}

#[tokio::test]
async fn a_whole_gpu_has_its_graphics_nodes_and_a_parent_only_its_own_node() {
    let plain = ["/dev/nvidia1", "/dev/dri/renderD128", "/dev/dri/by-path/pci-0000:1a:00.0-render"];
    let cases = [
        (Node::new(Spec::new().gpus(1, models::T4)), &plain[..]),
        (Node::a100(), &["/dev/nvidia1"]),
    ];
    for (mut node, expected) in cases {
        let gpu = node.machine.gpu(0).unwrap();
        let opened = Nvml::load(&node.machine.library()).unwrap().gpu(0).unwrap();
        let bus_id = opened.info().pci_bus_id[4..].to_lowercase();
        let link = format!("driver/dev/dri/by-path/pci-{bus_id}-render");
        fs::create_dir_all(node.path("driver/dev/dri/by-path")).unwrap();
        fs::write(node.path("driver/dev/dri/renderD128"), "").unwrap();
        symlink("../renderD128", node.path(&link)).unwrap();

        let spec = node.spec(&Allocation::whole([gpu.uuid]), &[]).await;

        assert_eq!(each(&spec["devices"][0]["containerEdits"]["deviceNodes"], "path"), expected);
    }
}

#[tokio::test]
async fn f22_a_folder_with_the_librarys_name_is_skipped_and_the_file_used_is_logged() {
    let folder = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
    let mut node =
        Node::new(Spec::new().mig_gpus(1, models::A100_SXM4_40GB).folders(&folder, "bin"));
    fs::create_dir_all(node.path("driver/usr/lib64/libnvidia-ml.so.1")).unwrap();

    node.spec(&node.slice("1g.5gb", 0, 1), &[]).await;

    let used = "/node/driver/lib/ARCH-linux-gnu/libnvidia-ml.so.580.65.06";
    assert!(node.log().contains(used), "{}", node.log());
}

#[tokio::test]
async fn f23_a_wrong_root_is_explained_and_a_search_path_finds_a_minimal_hosts_driver() {
    let spec = Spec::new().mig_gpus(1, models::A100_SXM4_40GB);
    let mut node = Node::new(spec.folders("/usr/local/glibc/usr/lib", "/usr/local/bin"));

    let error = node.run(&["inspect", "--driver-root", node.path("wrong").to_str().unwrap()]);
    insta::assert_snapshot!(error.unwrap_err());
    let search = ["--driver-search-path", " /usr/local/glibc/usr/lib/ :"];
    let spec = node.spec(&node.slice("1g.5gb", 0, 1), &search).await;

    let cuda = "/usr/local/glibc/usr/lib/libcuda.so.580.65.06";
    assert_eq!(host_path_of(&spec, cuda), Some(&*format!("/node/driver{cuda}")));
    let smi = host_path_of(&spec, "/usr/bin/nvidia-smi");
    assert_eq!(smi, Some("/node/driver/usr/local/bin/nvidia-smi"));
}

#[test]
fn absolute_links_are_followed_inside_the_driver_root_and_loops_end() {
    let node = Node::new(Spec::new().gpus(1, models::T4).folders("/opt/current", "/bin"));
    fs::create_dir_all(node.path("driver/usr/lib64")).unwrap();
    symlink("/loop", node.path("driver/loop")).unwrap();
    symlink("/opt/current/libnvidia-ml.so.1", node.path("driver/usr/lib64/libnvidia-ml.so.1"))
        .unwrap();

    let text = node.run(&["inspect", "--driver-search-path=/loop"]).unwrap();

    assert!(text.contains("from /node/driver/opt/current/libnvidia-ml.so.580"), "{text}");
}

#[tokio::test]
async fn the_spec_of_nvidias_driver_is_replaced_and_other_files_are_left_alone() {
    let mut node = Node::a100();
    let [theirs, other, torn] = [
        "cdi/k8s.gpu.resource.nvidia.com-claim_c1.yaml",
        "cdi/vendor.json",
        "cdi/.k8s.gpu.resource.nvidia.com-claim_c1.json.Ab12Cd",
    ]
    .map(|name| node.path(name));
    fs::create_dir(node.path("cdi")).unwrap();
    [&theirs, &other, &torn].iter().for_each(|file| fs::write(file, "").unwrap());

    node.spec(&node.slice("1g.5gb", 0, 1), &[]).await;

    assert_eq!([theirs.exists(), other.exists(), torn.exists()], [false, true, false]);
}

#[tokio::test]
async fn bad_claims_are_refused_beside_a_good_one_and_reach_no_path_or_log_line() {
    let mut node = Node::a100();
    let (kubelet, good) = node.boot(&node.slice("1g.5gb", 0, 1), &[]).await;
    let with = |uid: &str, handle: String| Claim { uid: uid.into(), handle, ..good.clone() };
    let bad = [
        (with("../../escape", good.handle.clone()), "not valid"),
        (Claim { name: "x\nFORGED line".into(), ..with("c2", good.handle.clone()) }, "not valid"),
        (with("c3", good.handle.replace("n1", "n2")), "does not have these devices on node n1"),
        (with("c4", "{\"version\":1,\nFORGED".into()), "handle is damaged"),
        (with("c5", r#"{"version":2}"#.into()), "upgrade gpu-dra"),
    ];

    let claims: Vec<_> = bad.iter().map(|(claim, _)| claim).chain([&good]).cloned().collect();
    let outcomes = kubelet.prepare(&claims).await.unwrap();

    assert!(outcomes["c1"].is_ok());
    for (claim, expected) in bad {
        let error = outcomes[&claim.uid].as_ref().unwrap_err();
        assert!(error.0.contains(expected), "{error}");
    }
    assert_eq!(node.machine.instances().unwrap().len(), 1);
    let log = node.log();
    assert!(log.contains("FORGED") && !log.lines().any(|line| line.starts_with("FORGED")), "{log}");
}
