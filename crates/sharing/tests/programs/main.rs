//! The host operations against the stand-ins for NVIDIA's programs. `real` has those that NVIDIA's own
//! can take too. MPS mounts a tmpfs, so needs root.

mod real;

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use dev_cluster::{check_root, or_skip};
use gpu_dra_sharing::{Device, Error, Host, Programs, Settings};
use nvml_sim::{Machine, MpsProcess, Spec, models};
use serde_json::{Value, json};

/// A program cannot be run while another test's child still has it open for writing.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

const CONTROL: &str = "nvidia-cuda-mps-control";
const SERVER: &str = "nvidia-cuda-mps-server";

struct Node {
    machine: Machine,
    host: Host,
    programs: Programs,
    _folder: tempfile::TempDir,
    _turn: MutexGuard<'static, ()>,
}

impl Node {
    /// Two T4s, a P4, and an A30 in MIG mode.
    fn new() -> Self {
        Self::with(Spec::new())
    }

    fn with(driver: Spec) -> Self {
        let turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
        let spec = driver.gpus(2, models::T4).gpus(1, models::P4).mig_gpus(1, models::A30);
        let machine = Machine::create(folder.path().join("driver"), &spec).unwrap();
        let program = |name| (name, machine.driver_root().join("usr/bin").join(name));
        let programs = Programs {
            root: None,
            files: ["nvidia-smi", CONTROL, SERVER].map(program).into(),
            libraries: [("libnvidia-ml.so.1".into(), machine.library())].into(),
        };
        let host = Host { process: None, folder: folder.path().join("mps") };
        Self { machine, host, programs, _folder: folder, _turn: turn }
    }

    fn for_mps() -> Option<Self> {
        or_skip(check_root("MPS")).map(|()| Self::new())
    }

    fn uuid(&self, gpu: usize) -> String {
        self.machine.gpu(gpu).unwrap().uuid
    }

    fn apply(&self, claim: &str, sharing: &Value, uuids: &[&str]) -> Result<(), Error> {
        let devices: Vec<_> =
            uuids.iter().map(|uuid| Device { uuid, compute_capability: "7.5" }).collect();
        let sharing = serde_json::from_value(sharing.clone()).unwrap();
        self.host.apply(claim, &Settings::new(&sharing, &devices).unwrap(), &self.programs)
    }

    fn processes(&self) -> Vec<MpsProcess> {
        self.machine.mps_processes().unwrap()
    }

    /// What the claim's daemon answers a client in a container.
    fn ask(&self, claim: &str, line: &str) -> String {
        let mut client = Command::new(&self.programs.files[CONTROL]);
        client.env("CUDA_MPS_PIPE_DIRECTORY", &self.host.mps_edits(claim).unwrap().mounts[0].0);
        let mut client = client.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        writeln!(client.stdin.take().unwrap(), "{line}").unwrap();
        let output = client.wait_with_output().unwrap();
        assert!(output.status.success());
        String::from_utf8(output.stdout).unwrap()
    }

    /// As a container's first use of CUDA does.
    fn start_server(&self, claim: &str) {
        let before = self.processes().len();
        self.ask(claim, "start_server -uid 0");
        let deadline = Instant::now() + Duration::from_secs(60);
        while self.processes().len() == before {
            assert!(Instant::now() < deadline, "no server started");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    fn claims_with_a_folder(&self) -> Vec<String> {
        let folders = fs::read_dir(&self.host.folder).into_iter().flatten().flatten();
        let folders = folders.filter(|it| it.path().is_dir());
        let mut names: Vec<_> = folders.flat_map(|it| it.file_name().into_string()).collect();
        names.retain(|name| !name.starts_with('.'));
        names.sort();
        names
    }

    #[track_caller]
    fn assert_nothing_is_left(&self) {
        assert_eq!(self.processes(), []);
        assert_eq!(self.claims_with_a_folder().len(), 0);
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
        assert!(!mounts.contains(self.host.folder.to_str().unwrap()), "{mounts}");
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        for claim in self.claims_with_a_folder() {
            let _ = self.host.stop_mps(&claim);
        }
    }
}

fn time_slice(name: &str) -> Value {
    json!({"timeSlicingConfig": {"timeSlice": name}})
}

fn mps(percent: u32) -> Value {
    json!({"strategy": "MPS", "mpsConfig": {
        "defaultActiveThreadPercentage": percent,
        "defaultPinnedDeviceMemoryLimit": "2Gi",
        "defaultPerDevicePinnedMemoryLimit": {"0": "512Mi"},
    }})
}

#[test]
fn each_time_slice_is_set_on_the_claims_gpu_alone_and_put_back() {
    let node = Node::new();
    let slices = || [0, 1].map(|gpu| node.machine.time_slice(gpu).unwrap());
    for (number, name) in (0..).zip(["Default", "Short", "Medium", "Long"]) {
        node.apply("a", &time_slice(name), &[&node.uuid(1)]).unwrap();
        assert_eq!(slices(), [0, number]);
        assert_eq!(
            format!("{:?}", node.host.time_slice(1, &node.programs).unwrap().unwrap()),
            name
        );
        node.host.reset_time_slice(&node.uuid(1), &node.programs).unwrap();
        assert_eq!(slices(), [0, 0]);
    }
}

#[test]
fn f17_a_gpu_without_time_slices_is_told_apart_from_a_failure() {
    let node = Node::new();
    let (t4, p4) = (node.uuid(0), node.uuid(2));
    node.apply("a", &time_slice("Default"), &[&p4]).unwrap();
    let refusal = node.apply("a", &time_slice("Short"), &[&p4]).unwrap_err();
    assert!(refusal.unsupported && refusal.message.contains("does not support"), "{refusal}");
    node.host.reset_time_slice(&p4, &node.programs).unwrap();

    node.machine.lose(0).unwrap();
    let failure = node.apply("a", &time_slice("Short"), &[&t4]).unwrap_err();
    assert!(!failure.unsupported && failure.message.contains("No devices were found"), "{failure}");
    assert_eq!(node.host.reset_time_slice(&t4, &node.programs), Err(failure));
}

#[test]
fn each_claim_gets_one_daemon_with_its_limits_and_a_stop_leaves_nothing() {
    let Some(node) = Node::for_mps() else { return };
    let (first, second) = (node.uuid(1), node.uuid(0));
    let slice = node.machine.cut(3, "1g.6gb", 0).unwrap();
    for _ in 0..2 {
        node.apply("whole", &mps(50), &[&first, &second]).unwrap();
        node.apply("slice", &mps(25), &[slice.uuid().unwrap()]).unwrap();
    }
    let [whole, sliced] = &node.processes()[..] else { panic!("not two daemons") };
    assert_eq!(whole.devices, [&*first, &*second]);
    assert_eq!(whole.pinned_mebibytes, [(first.clone(), 512), (second.clone(), 2048)].into());
    assert_eq!((whole.thread_percentage, sliced.thread_percentage), (Some(50), Some(25)));
    assert_eq!(sliced.devices, [slice.uuid().unwrap()]);
    assert_eq!(node.claims_with_a_folder(), ["slice", "whole"]);
    let shm = &node.host.mps_edits("whole").unwrap().mounts[1].0;
    assert!(shm.join("cuda.shm.stand-in").exists());

    node.apply("slice", &mps(25), &[slice.uuid().unwrap()]).unwrap();
    node.start_server("whole");
    node.host.stop_mps("whole").unwrap();
    assert_eq!(node.processes(), std::slice::from_ref(sliced));
    for _ in 0..2 {
        node.host.stop_mps("slice").unwrap();
    }
    node.assert_nothing_is_left();
}

#[test]
fn a_dead_daemon_is_replaced_behind_the_same_folders_and_its_server_is_ended() {
    let Some(node) = Node::for_mps() else { return };
    node.apply("a", &mps(50), &[&node.uuid(0)]).unwrap();
    node.start_server("a");
    let dead = node.processes().remove(0);
    // A container holds the folder, not its path.
    let pipes = fs::File::open(&node.host.mps_edits("a").unwrap().mounts[0].0).unwrap();
    assert!(node.host.mps_is_running("a").unwrap());

    node.machine.kill_mps(&dead).unwrap();
    while node.host.mps_is_running("a").unwrap() {
        std::thread::yield_now();
    }
    node.apply("a", &mps(50), &[&node.uuid(0)]).unwrap();

    let [new] = &node.processes()[..] else { panic!("not one process") };
    assert!(new.pid != dead.pid && !new.is_server);
    assert_eq!((new.thread_percentage, &new.pinned_mebibytes), (Some(50), &dead.pinned_mebibytes));
    let held = format!("/proc/self/fd/{}/control", std::os::fd::AsRawFd::as_raw_fd(&pipes));
    assert!(fs::exists(held).unwrap());
}

#[test]
fn a_daemon_that_a_crash_left_unrecorded_or_that_has_other_devices_is_not_kept() {
    let Some(node) = Node::for_mps() else { return };
    let forget = || fs::remove_file(node.host.folder.join("a/ready-1")).unwrap();
    node.apply("a", &mps(50), &[&node.uuid(0)]).unwrap();
    node.apply("a", &mps(50), &[&node.uuid(1)]).unwrap();
    forget();
    assert!(!node.host.mps_is_running("a").unwrap());
    node.apply("a", &mps(50), &[&node.uuid(1)]).unwrap();
    assert!(node.processes().iter().map(|it| &it.devices).eq([&[node.uuid(1)]]));

    forget();
    node.host.stop_mps("a").unwrap();
    node.assert_nothing_is_left();
}

#[test]
fn a_daemon_that_cannot_start_says_why() {
    let Some(mut node) = Node::for_mps() else { return };
    let error = node.apply("a", &mps(50), &["GPU-gone"]).unwrap_err();
    assert!(!error.unsupported && error.message.contains("GPU-gone is detected"), "{error}");
    let error = node.apply("../a", &mps(50), &[&node.uuid(0)]).unwrap_err();
    assert_eq!(error.message, "\"../a\" is not a claim's uid");
    for program in [SERVER, CONTROL] {
        node.programs.files.remove(program);
        let error = node.apply("a", &mps(50), &[&node.uuid(0)]).unwrap_err();
        assert!(error.message.starts_with(program), "{error}");
        assert!(error.unsupported && error.message.contains("--driver-search-path"), "{error}");
    }

    node.host.stop_mps("a").unwrap();
    node.assert_nothing_is_left();
}

#[test]
fn a_server_that_runs_as_its_clients_user_gets_at_what_it_needs_and_no_more() {
    let Some(node) = Node::for_mps() else { return };
    node.apply("a", &mps(50), &[&node.uuid(0)]).unwrap();
    for (access, path, expected) in [
        ("-x", "lib/nvidia-cuda-mps-server", true),
        ("-r", "lib/libnvidia-ml.so.1", true),
        ("-w", "log", true),
        ("-w", "shared/pipe/control", true),
        ("-w", "shared/shm", true),
        ("-w", "lib", false),
        ("-w", "ready-1", false),
    ] {
        let mut test = Command::new("test");
        test.uid(65534).gid(65534).arg(access).arg(node.host.folder.join("a").join(path));
        assert_eq!(test.status().unwrap().success(), expected, "{access} {path}");
    }
}
