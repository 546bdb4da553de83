//! What the real program puts in every CDI spec: the driver's files, its nodes, and a hook.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use nvml_sim::{Layout, Spec, models};
use serde_json::{Value, json};

use crate::program::{Node, each, host_path_of, until};

const QUICK_RESCAN: &str = "--rescan-interval=1";

async fn spec(node: &mut Node, arguments: &[&str]) -> Value {
    node.spec(&node.slice("1g.5gb", 0, 1), arguments).await
}

/// The arguments of each hook, after the program's name.
fn hooks(spec: &Value) -> Vec<String> {
    let hooks = spec["containerEdits"]["hooks"].as_array().unwrap().iter();
    let line = |hook: &Value| {
        assert_eq!(
            hook["env"].as_array().map(Vec::len),
            Some(1),
            "it would inherit the container's"
        );
        let words = hook["args"].as_array().unwrap()[1..].iter().map(|it| it.as_str().unwrap());
        words.collect::<Vec<_>>().join(" ")
    };
    hooks.map(line).collect()
}

fn uvm_major(spec: &Value) -> Value {
    let mut nodes = spec["containerEdits"]["deviceNodes"].as_array().unwrap().iter();
    nodes.find(|node| node["path"] == "/dev/nvidia-uvm").unwrap()["major"].clone()
}

#[tokio::test]
async fn d7_nvidias_hook_is_given_every_command_that_its_version_knows_and_no_other() {
    let mut node = Node::a100();
    let commands = hooks(&spec(&mut node, &[]).await);
    let names: Vec<_> = commands.iter().map(|it| it.split(' ').next().unwrap()).collect();
    assert_eq!(
        names,
        [
            "create-symlinks",
            "enable-cuda-compat",
            "update-ldcache",
            "disable-device-node-modification"
        ]
    );
    assert!(
        commands[0].contains("--link libcuda.so.580.65.06::/usr/lib64/libcuda.so "),
        "{commands:?}"
    );
    assert_eq!(commands[1], "enable-cuda-compat --host-driver-version=580.65.06");

    let mut node = Node::a100();
    let old = node.path("nvidia-ctk");
    fs::write(
        &old,
        "#!/bin/sh\n[ \"$*\" = 'hook --help' ] && echo update-ldcache create-symlinks\n",
    )
    .unwrap();
    fs::set_permissions(&old, fs::Permissions::from_mode(0o755)).unwrap();
    let spec = spec(&mut node, &["--cdi-hook", old.to_str().unwrap()]).await;
    assert_eq!(each(&spec["containerEdits"]["hooks"], "path"), ["/node/nvidia-ctk"; 2]);
    assert_eq!(hooks(&spec)[1], "hook update-ldcache --folder /usr/lib64");
}

#[tokio::test]
async fn d7_containers_get_the_files_that_the_toolkit_gives_and_none_of_another_version() {
    let mut node = Node::a100();
    let wanted = [
        ("usr/lib64/vdpau/libvdpau_nvidia.so.580.65.06", None),
        ("usr/lib64/libnvidia-egl-gbm.so.1.1.2", None),
        ("usr/lib64/libGLX_nvidia.so.580.65.06", None),
        ("usr/lib64/libnvidia-allocator.so.580.65.06", None),
        ("usr/lib64/xorg/modules/drivers/nvidia_drv.so", None),
        ("usr/lib64/libnvidia-nvvm70.so.4", None),
        ("usr/bin/nvidia-imex", None),
        ("usr/share/glvnd/egl_vendor.d/10_nvidia.json", None),
        ("usr/share/vulkan/icd.d/nvidia_icd.json", Some("etc/vulkan/icd.d/nvidia_icd.json")),
        ("lib/firmware/updates/nvidia/580.65.06/gsp_tu10x.bin", None),
    ];
    let unwanted =
        ["usr/lib64/libcuda.so.535.1.2", "usr/lib64/libc.so.6", "usr/bin/nvidia-modprobe"];
    for file in wanted.iter().map(|it| it.0).chain(unwanted[..2].iter().copied()) {
        let file = node.path("driver").join(file);
        fs::create_dir_all(file.with_file_name("")).unwrap();
        fs::write(file, "").unwrap();
    }
    symlink(
        "libnvidia-allocator.so.580.65.06",
        node.path("driver/usr/lib64/libnvidia-allocator.so.1"),
    )
    .unwrap();

    let spec = spec(&mut node, &[]).await;

    for (file, elsewhere) in wanted {
        let on_host = host_path_of(&spec, &format!("/{}", elsewhere.unwrap_or(file)));
        assert_eq!(on_host, Some(&*format!("/node/driver/{file}")));
    }
    assert!(unwanted.iter().all(|it| host_path_of(&spec, &format!("/{it}")).is_none()));
    for link in [
        " libGLX_nvidia.so.580.65.06::/usr/lib64/libGLX_indirect.so.0",
        " ../libnvidia-allocator.so.580.65.06::/usr/lib64/gbm/nvidia-drm_gbm.so",
    ] {
        assert!(hooks(&spec)[0].contains(link), "{link}");
    }
}

#[tokio::test]
async fn d4_debians_programs_are_found_in_sbin_and_through_its_alternatives() {
    let mut node =
        Node::new(Spec::new().layout(Layout::Debian).mig_gpus(1, models::A100_SXM4_40GB));

    let spec = spec(&mut node, &[]).await;

    let found = ["nvidia-cuda-mps-server", "nvidia-smi"]
        .map(|it| host_path_of(&spec, &format!("/usr/bin/{it}")));
    let expected = [
        "/node/driver/usr/sbin/nvidia-cuda-mps-server",
        "/node/driver/usr/lib/nvidia/current/nvidia-smi",
    ];
    assert_eq!(found, expected.map(Some));
}

#[tokio::test]
async fn d5_a_hook_that_does_not_run_or_has_gone_gives_way_to_our_own() {
    let mut node = Node::a100();
    let program = |spec: Value| spec["containerEdits"]["hooks"][0]["path"].clone();
    let first = spec(&mut node, &["--cdi-hook=/absent/nvidia-ctk", QUICK_RESCAN]).await;
    assert_eq!(program(first), "/node/driver/usr/bin/nvidia-cdi-hook");

    fs::remove_file(node.path("driver/usr/bin/nvidia-cdi-hook")).unwrap();

    until("the spec to name our hook", || program(node.written_spec()) == "/node/hook/ld.so");
}

#[tokio::test]
async fn without_any_hook_libraries_lie_where_every_loader_looks() {
    let mut node = Node::a100();
    fs::remove_file(node.path("driver/usr/bin/nvidia-cdi-hook")).unwrap();
    fs::write(node.path("hook"), "not a folder").unwrap();

    let spec = spec(&mut node, &[]).await;

    assert_eq!(spec["containerEdits"]["hooks"], json!([]));
    for folder in ["/usr/lib64", "/usr/lib/ARCH-linux-gnu"] {
        for name in ["libcuda.so", "libcuda.so.1", "libcuda.so.580.65.06"] {
            let on_host = host_path_of(&spec, &format!("{folder}/{name}"));
            assert_eq!(on_host, Some("/node/driver/usr/lib64/libcuda.so.580.65.06"));
        }
    }
}

#[tokio::test]
async fn d6_nvidia_uvm_is_loaded_after_a_boot_and_specs_follow_its_number_and_the_sockets() {
    let mut node = Node::a100();
    assert_eq!(uvm_major(&spec(&mut node, &[QUICK_RESCAN]).await), 509);

    node.machine.set_uvm(Some(234)).unwrap();
    until("the new number", || uvm_major(&node.written_spec()) == 234);

    let socket = node.path("driver/run/nvidia-persistenced/socket");
    let is_mounted =
        || host_path_of(&node.written_spec(), "/run/nvidia-persistenced/socket").is_some();
    fs::create_dir_all(socket.with_file_name("")).unwrap();
    fs::write(&socket, "").unwrap();
    until("the socket to be mounted", is_mounted);
    // A runtime starts no container whose mount has no source.
    fs::remove_file(socket).unwrap();
    until("the mount to go", || !is_mounted());
}
