//! `gpu-dra-agent selftest` on the simulator.

use std::fs;
use std::process::{Child, Stdio};

use dev_cluster::tools::NvidiaDriver;
use dev_cluster::{check_root, or_skip};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use nvml_sim::{Calls, Code, Layout, Spec, models};
use serde_json::Value;

use crate::program::{Node, until};

const CHANGE_GPU_0: [&str; 3] = ["selftest", "--gpu=0", "--allow-changes"];

impl Node {
    /// Whether the test passed, and all that it printed.
    fn selftest(&self, arguments: &[&str]) -> (bool, String) {
        let output = self.command(arguments).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        (output.status.success(), self.anonymous(&text))
    }

    #[track_caller]
    fn assert_fails(&self, arguments: &[&str], expected: &str) {
        let (passed, text) = self.selftest(arguments);
        assert!(
            !passed && text.lines().any(|it| it.starts_with("Failed") && it.contains(expected)),
            "{text}"
        );
    }

    /// All that the test may change on a GPU, and what it may leave on the node.
    fn state(&self, gpu: usize) -> String {
        let (truth, machine) = (self.machine.gpu(gpu).unwrap(), &self.machine);
        let sharing = (
            truth.compute_mode,
            machine.time_slice(gpu).unwrap(),
            machine.mps_processes().unwrap(),
        );
        let left = ["mps/selftest", "kubelet/plugins/gpu.resource.nvidia.com/selftest.json"]
            .map(|it| self.path(it).exists());
        format!("{:?}", (truth.mig_enabled, truth.mig_pending, truth.instances, sharing, left))
    }

    /// Starts the test, and returns while it waits in the driver with a GPU instance made.
    fn start_and_hold(&self) -> Child {
        let fill = || Calls::to("nvmlGpuInstanceCreateComputeInstance");
        let before = self.machine.count(fill()).unwrap();
        self.machine.hang(fill()).unwrap();
        let test = self
            .command(&CHANGE_GPU_0)
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        until("an instance", || self.machine.count(fill()).unwrap() > before);
        assert_eq!(self.machine.instances().unwrap().len(), 1);
        test
    }
}

/// Its MPS is missing, so the test takes no time and needs no root.
fn without_mps(spec: Spec) -> Node {
    let node = Node::new(spec);
    fs::remove_file(node.path("driver/usr/bin/nvidia-cuda-mps-control")).unwrap();
    node
}

#[test]
fn by_default_it_prints_a_line_for_each_check_and_changes_nothing() {
    let node = Node::new(Spec::new().mig_gpus(1, models::A100_SXM4_40GB).gpus(1, models::T4));
    node.machine.cut(0, "3g.20gb", 4).unwrap();
    let devices = fs::read(node.path("driver/proc/devices")).unwrap();

    let (passed, text) = node.selftest(&["selftest"]);
    let json: Value =
        serde_json::from_str(&node.run(&["selftest", "-o", "json"]).unwrap()).unwrap();

    assert!(passed, "{text}");
    insta::assert_snapshot!(text);
    assert_eq!(json["findings"].as_array().unwrap().len(), text.lines().count());
    assert_eq!((&json["version"], &json["node"]["gpus"][1]["uuid"]), (&1.into(), &"GPU-1".into()));
    assert_eq!(node.machine.count(Calls::changes()).unwrap(), 0);
    assert_eq!(fs::read(node.path("driver/proc/devices")).unwrap(), devices);
    assert!(["kubelet", "cdi", "hook", "mps"].iter().all(|it| !node.path(it).exists()));
}

#[test]
fn each_fault_of_the_node_fails_its_check() {
    type Fault = (fn(&Node), &'static str);
    let faults: [Fault; 7] = [
        (|it| it.machine.remove_library().unwrap(), "libnvidia-ml.so.1 is not under"),
        (|it| it.machine.lose(1).unwrap(), "fallen off the bus"),
        (
            |it| fs::remove_file(it.path("driver/usr/lib64/libcuda.so.580.65.06")).unwrap(),
            "so CUDA cannot run",
        ),
        (
            |it| fs::remove_file(it.path("driver/usr/bin/nvidia-modprobe")).unwrap(),
            "does not list nvidia-uvm",
        ),
        (
            |it| fs::write(it.path("driver/proc/driver/nvidia-caps/mig-minors"), "").unwrap(),
            "does not list gpu1/gi",
        ),
        (
            |it| it.machine.fail(Calls::to("nvmlDeviceGetName"), Code::UNKNOWN).unwrap(),
            "of the GPUs, only it lists",
        ),
        (
            |it| {
                it.machine
                    .fail_nth(
                        Calls::to("nvmlDeviceGetGpuInstanceProfileInfo").on_gpu(0),
                        2,
                        Code::NOT_SUPPORTED,
                    )
                    .unwrap()
            },
            "only it lists [\"2g.12gb with id",
        ),
    ];
    for (fault, expected) in faults {
        let node = Node::new(Spec::new().mig_gpus(2, models::A30));
        node.machine.cut(0, "1g.6gb", 0).unwrap();
        fault(&node);
        node.assert_fails(&["selftest"], expected);
    }
}

#[test]
fn a_device_node_whose_numbers_are_not_the_kernels_is_found() {
    let Some(()) = or_skip(check_root("making device nodes")) else { return };
    let node = Node::a100();
    node.machine.set_uvm(Some(234)).unwrap();
    node.assert_fails(&["selftest"], "/dev/nvidia-uvm is not device 234:0");
}

#[test]
fn the_real_nvidia_smi_gets_the_drivers_library_and_knows_each_property_that_we_ask_for() {
    let Some(real) = or_skip(NvidiaDriver::fetch_to_run_here(550)) else { return };
    let (node, smi) = (Node::a100(), real.root.join("usr/lib/nvidia/current/nvidia-smi"));
    let root = node.path("real");
    fs::create_dir_all(root.join("usr/bin")).unwrap();
    fs::create_dir_all(root.join("usr/lib64")).unwrap();
    fs::copy(&smi, root.join("usr/bin/nvidia-smi")).unwrap();
    fs::copy(
        real.libraries.join("libnvidia-ml.so.1"),
        root.join("usr/lib64/libnvidia-ml.so.580.65.06"),
    )
    .unwrap();
    let flags = [
        format!("--driver-root={}", root.display()),
        format!("--nvml-library={}", node.machine.library().display()),
    ];

    // Without the library it would say that it cannot find one.
    node.assert_fails(
        &["selftest", &flags[0], &flags[1]],
        "couldn't communicate with the NVIDIA driver",
    );

    // It stops before it reads its arguments, but its file has the names that it takes.
    let program = String::from_utf8_lossy(&fs::read(smi).unwrap()).into_owned();
    let asked = include_str!("../../src/selftest/smi.rs").split_once("--query-gpu=").unwrap().1;
    for property in asked.split('"').next().unwrap().split(',') {
        assert!(program.contains(&format!("{property}\0")), "{property}");
    }
}

#[test]
fn with_leave_it_tries_sharing_and_every_profile_everywhere_and_puts_the_gpu_back() {
    let Some(()) = or_skip(check_root("MPS")) else { return };
    let node =
        Node::new(Spec::new().layout(Layout::GpuOperator).gpus(1, models::T4).gpus(1, models::A30));
    let (uuid, before) = (node.machine.gpu(1).unwrap().uuid, node.state(1));

    let (passed, text) = node.selftest(&[
        "selftest",
        "--gpu",
        &format!(" {}", uuid.to_lowercase()),
        "--allow-changes",
    ]);

    assert!(passed, "{text}");
    let changes = text.lines().skip_while(|line| !line.contains("time slice"));
    let without_uuid = |line: &str| {
        line.split(' ')
            .map(|it| if it.starts_with("MIG-") { "MIG-x" } else { it })
            .collect::<Vec<_>>()
            .join(" ")
    };
    insta::assert_snapshot!(changes.map(without_uuid).collect::<Vec<_>>().join("\n"));
    assert_eq!(node.state(1), before);
    let positions: usize = models::A30.profiles.iter().map(|it| it.starts().count()).sum();
    let created =
        node.machine.count(Calls::to("nvmlDeviceCreateGpuInstanceWithPlacement").on_gpu(1));
    assert_eq!(created.unwrap(), positions + 2);
    assert_eq!(node.machine.count(Calls::changes().on_gpu(0)).unwrap(), 0);
}

#[test]
fn settings_that_are_not_the_defaults_are_put_back_too() {
    let Some(()) = or_skip(check_root("MPS")) else { return };
    let node = Node::new(Spec::new().gpus(1, models::A30));
    let mut smi = std::process::Command::new(node.path("driver/usr/bin/nvidia-smi"));
    dev_cluster::output(smi.args([
        "compute-policy",
        "-i",
        &node.machine.gpu(0).unwrap().uuid,
        "--set-timeslice=2",
    ]))
    .unwrap();
    let nvml = gpu_dra_nvml::Nvml::load(&node.machine.library()).unwrap();
    nvml.gpu(0).unwrap().set_compute_mode(gpu_dra_nvml::ComputeMode::ExclusiveProcess).unwrap();
    let before = node.state(0);

    let (passed, text) = node.selftest(&CHANGE_GPU_0);

    assert!(passed, "{text}");
    assert_eq!(node.state(0), before);
}

#[test]
fn it_changes_nothing_without_both_flags_or_on_a_gpu_that_is_in_use() {
    type Use = (fn(&Node), &'static str);
    let uses: [Use; 4] = [
        (|it| _ = it.machine.start_process(0, None).unwrap(), "runs on it"),
        (
            |it| {
                drop(
                    it.machine
                        .set_mig_mode(0, true)
                        .and_then(|()| it.machine.cut(0, "1g.18gb", 0))
                        .unwrap(),
                )
            },
            "has a 1g.18gb instance",
        ),
        (
            |it| fs::create_dir_all(it.path("driver/proc/77/root/dev/nvidia1")).unwrap(),
            "a container has it",
        ),
        (
            |it| {
                it.remember_claim(&gpu_dra_crds::Allocation::whole([it
                    .machine
                    .gpu(0)
                    .unwrap()
                    .uuid]))
            },
            "claim c1 has it",
        ),
    ];
    for (arrange, expected) in uses {
        let node = Node::new(Spec::new().gpus(1, models::H200));
        arrange(&node);
        let before = node.state(0);
        node.assert_fails(&CHANGE_GPU_0, expected);
        assert_eq!((node.machine.count(Calls::changes()).unwrap(), node.state(0)), (0, before));
    }

    let node = Node::a100();
    node.assert_fails(&["selftest", "--gpu=gpu-0", "--allow-changes"], "give a UUID or an index");
    assert!(node.run(&CHANGE_GPU_0[..2]).unwrap_err().contains("--allow-changes"));
    assert!(node.run(&["selftest", "--allow-changes"]).unwrap_err().contains("--gpu"));
    let agents_lock = fs::File::open(node.plugin().directory()).unwrap();
    agents_lock.lock().unwrap();
    node.assert_fails(&CHANGE_GPU_0, "an agent or another test runs on this node");
    assert_eq!(node.machine.count(Calls::changes()).unwrap(), 0);
}

#[test]
fn a_step_that_fails_is_named_and_the_gpu_is_put_back() {
    let node = without_mps(Spec::new().gpus(1, models::A30));
    let before = node.state(0);
    node.machine
        .fail_nth(Calls::to("nvmlGpuInstanceCreateComputeInstance"), 2, Code::UNKNOWN)
        .unwrap();
    node.assert_fails(&CHANGE_GPU_0, "1g.6gb at 1: nvmlGpuInstanceCreateComputeInstance failed");
    assert_eq!(node.state(0), before);

    node.machine.monitor(0, true).unwrap();
    node.assert_fails(&CHANGE_GPU_0, "the GPU is open in nv-hostengine, pid 4000");
    assert_eq!(node.state(0), before);
}

#[test]
fn after_any_signal_or_the_loss_of_its_reader_the_gpu_is_put_back() {
    let node = without_mps(Spec::new().gpus(1, models::A30));
    let before = node.state(0);
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        let mut test = node.start_and_hold();
        drop(test.stdout.take());

        kill(Pid::from_raw(test.id().cast_signed()), signal).unwrap();
        node.machine.clear_faults().unwrap();

        assert_eq!(test.wait().unwrap().code(), Some(1), "{signal}");
        assert_eq!(node.state(0), before, "{signal}");
    }
}

#[test]
fn after_kill_9_the_next_run_says_what_is_left_and_puts_it_back() {
    let node = without_mps(Spec::new().gpus(2, models::H200));
    let before = node.state(0);
    let mut test = node.start_and_hold();
    test.kill().unwrap();
    test.wait().unwrap();
    node.machine.clear_faults().unwrap();

    for arguments in [&["selftest"][..], &["selftest", "--gpu=1", "--allow-changes"]] {
        node.assert_fails(arguments, "run `selftest --gpu GPU-0 --allow-changes`");
    }
    let (passed, text) = node.selftest(&CHANGE_GPU_0);

    assert!(passed, "{text}");
    assert_eq!(node.state(0), before);
}
