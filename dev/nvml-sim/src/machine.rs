//! The test's side of the simulator: build a node, disturb it, and read the truth back.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::driver::Driver;
use crate::faults::{Effect, Fault};
use crate::hardware::{DOUBLE_BIT_ECC_EVENT, SINGLE_BIT_ECC_EVENT, XID_EVENT};
use crate::state::{Node, State};
use crate::traces::{MpsProcess, Traces};
use crate::{Calls, Code, Gpu, Instance, KernelModule, Process, Spec, abi, driver_root};

/// A node's hardware and driver, kept in one folder. GPUs are named by index, instances by their id.
#[derive(Clone, Debug)]
pub struct Machine {
    root: PathBuf,
    libraries: PathBuf,
    state: Arc<State>,
}

/// Building and reading.
impl Machine {
    /// Makes `folder` the driver root of a new machine.
    pub fn create(folder: impl AsRef<Path>, spec: &Spec) -> Result<Self> {
        let root = std::path::absolute(folder)?;
        let driver = Driver::parse(&spec.driver_version).with_context(|| {
            format!(
                "{:?} is not a driver version from 470 on, such as 535.104.05",
                spec.driver_version
            )
        })?;
        let gpus = spec.build_gpus(&root)?;
        let node = Node {
            driver,
            kernel_module: KernelModule::Loaded,
            gpu_count: gpus.len(),
            library_dir: spec.library_dir.clone(),
            faults: Vec::new(),
        };
        let state = State::create(&root, &node, &gpus)
            .with_context(|| format!("cannot create a machine in {}", root.display()))?;
        let (libraries, programs) = (root.join(&spec.library_dir), root.join(&spec.program_dir));
        driver_root::install(
            &root,
            &libraries,
            &programs,
            &node.driver,
            &state.hardware_file(),
            &gpus,
        )?;
        driver_root::install_nvml(&libraries, &node.driver)?;
        spec.layout.map_or(Ok(()), |layout| layout.arrange(&root))?;
        let machine = Self { root, libraries, state: Arc::new(state) };
        (0..gpus.len()).try_for_each(|gpu| machine.reset_time_slice(gpu))?;
        Ok(machine)
    }

    /// Opens a machine that this or another process created.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let root = std::path::absolute(folder)?;
        let state =
            State::open(&root).with_context(|| format!("no machine in {}", root.display()))?;
        Ok(Self { libraries: root.join(&state.node()?.library_dir), root, state: Arc::new(state) })
    }

    pub fn driver_root(&self) -> &Path {
        &self.root
    }

    /// The path of `libnvidia-ml.so.1`.
    pub fn library(&self) -> PathBuf {
        self.libraries.join("libnvidia-ml.so.1")
    }

    /// Stands for `/proc`: it holds `devices` and `driver/nvidia-caps/mig-minors`.
    pub fn proc_root(&self) -> PathBuf {
        self.root.join("proc")
    }

    pub fn gpu(&self, gpu: usize) -> Result<Gpu> {
        Ok(Gpu::clone(&*self.state.gpu(gpu)?))
    }

    pub fn gpus(&self) -> Result<Vec<Gpu>> {
        (0..self.state.node()?.gpu_count).map(|gpu| self.gpu(gpu)).collect()
    }

    /// The instances of all GPUs.
    pub fn instances(&self) -> Result<Vec<Instance>> {
        Ok(self.gpus()?.into_iter().flat_map(|gpu| gpu.instances).collect())
    }

    /// The C functions that the library exports.
    pub fn functions() -> impl Iterator<Item = &'static str> {
        abi::functions()
    }

    /// How many such calls have begun since the machine was created, in any process.
    pub fn count(&self, calls: Calls) -> Result<usize> {
        let functions: Vec<_> = abi::functions().collect();
        check_names(&calls)?;
        Ok(self.state.count_calls(|function, gpu| calls.include(functions[function], gpu))?)
    }

    fn change<T>(&self, gpu: usize, change: impl FnOnce(&mut Gpu) -> Result<T>) -> Result<T> {
        self.state.change_gpu(gpu, change).with_context(|| format!("simulated GPU {gpu}"))
    }

    fn set(&self, gpu: usize, change: impl FnOnce(&mut Gpu)) -> Result<()> {
        self.change(gpu, |gpu| {
            change(gpu);
            Ok(())
        })
    }
}

/// What people and programs on the node do.
impl Machine {
    /// Cuts an instance with its compute instance, as `nvidia-smi mig -cgi PROFILE:START -C` does.
    pub fn cut(&self, gpu: usize, profile: &str, start: u32) -> Result<Instance> {
        let slices = self.gpu(gpu)?.model().profile(profile).map_or(0, |profile| profile.slices());
        self.cut_divided(gpu, profile, start, &[slices])
    }

    /// Cuts an instance with a compute instance of each of these slice counts. With none it stays bare.
    pub fn cut_divided(
        &self,
        gpu: usize,
        profile: &str,
        start: u32,
        parts: &[u32],
    ) -> Result<Instance> {
        self.change(gpu, |gpu| {
            let model = gpu.model();
            let profile = model
                .profile(profile)
                .with_context(|| format!("the {} has no {profile}", model.product_name))?;
            let instance = gpu.create_instance(profile, start, profile.size)?;
            instance.by_hand = true;
            let id = instance.id;
            for &slices in parts {
                let mut choices = model
                    .compute_profiles(profile)
                    .into_iter()
                    .filter(|part| part.slices == slices);
                // The last of a size has the most multiprocessors, but leaves less for its neighbours.
                let part = if parts.len() == 1 { choices.next_back() } else { choices.next() };
                gpu.create_compute_instance(id, part.ok_or(Code::NOT_SUPPORTED)?, None)?;
            }
            Ok(gpu.instance_mut(id)?.clone())
        })
    }

    /// Destroys an instance and its compute instances. Like nvidia-smi, it fails on one in use.
    pub fn destroy(&self, gpu: usize, instance: u32) -> Result<()> {
        self.change(gpu, |gpu| {
            for compute in gpu.instance_mut(instance)?.compute_instances.clone() {
                gpu.destroy_compute_instance(instance, compute.id)?;
            }
            Ok(gpu.destroy_instance(instance)?)
        })
    }

    /// As `nvidia-smi -mig` does. When it fails on an Ampere GPU, the change stays pending.
    pub fn set_mig_mode(&self, gpu: usize, enabled: bool) -> Result<()> {
        Ok(self.change(gpu, |gpu| Ok(gpu.set_mig_mode(enabled, false)?))??)
    }

    /// Starts a process on an instance, or on a GPU with MIG off, and returns its pid.
    pub fn start_process(&self, gpu: usize, instance: Option<u32>) -> Result<u32> {
        self.change(gpu, |gpu| {
            ensure!(
                instance.is_some() == gpu.mig_enabled,
                "CUDA runs inside an instance exactly when MIG is on"
            );
            ensure!(
                gpu.compute_mode == 0 || (gpu.compute_mode == 3 && gpu.processes.is_empty()),
                "its compute mode admits no further process"
            );
            let place = |id| Some((id, gpu.instance(id)?.compute_instances.first()?.id));
            let instance = instance
                .map(|id| place(id).context("no such instance, or a bare one"))
                .transpose()?;
            let pid = 10_000 + gpu.next_serial();
            gpu.processes.push(Process { pid, instance });
            Ok(pid)
        })
    }

    pub fn stop_process(&self, gpu: usize, pid: u32) -> Result<()> {
        self.set(gpu, |gpu| gpu.processes.retain(|process| process.pid != pid))
    }

    /// While `held`, destroying the instance fails as in use though no process is listed.
    pub fn hold(&self, gpu: usize, instance: u32, held: bool) -> Result<()> {
        self.change(gpu, |gpu| {
            gpu.instance_mut(instance)?.held = held;
            Ok(())
        })
    }

    /// Starts or stops a daemon like DCGM's, which keeps the GPU from a reset and its instances from
    /// being destroyed.
    pub fn monitor(&self, gpu: usize, is_running: bool) -> Result<()> {
        crate::proc::show_monitor(&self.proc_root(), &self.gpu(gpu)?, is_running)?;
        self.set(gpu, |gpu| gpu.monitored = is_running)
    }

    /// Loads `nvidia-uvm` with this major number, or unloads it. No boot loads it.
    pub fn set_uvm(&self, major: Option<u32>) -> Result<()> {
        Ok(self.traces().set_uvm(major)?)
    }

    /// Ends all processes, instances and faults of the GPUs. MIG mode stays only where the model stores it.
    pub fn reboot(&self) -> Result<()> {
        self.mps_processes()?.iter().try_for_each(|process| self.kill_mps(process))?;
        self.set_uvm(None)?;
        (0..self.state.node()?.gpu_count).try_for_each(|gpu| {
            self.reset_time_slice(gpu)?;
            self.set(gpu, Gpu::reboot)
        })
    }

    pub fn set_kernel_module(&self, module: KernelModule) -> Result<()> {
        Ok(self.state.change_node(|node| node.kernel_module = module)?)
    }

    /// Takes `libnvidia-ml.so.1` out of the driver root.
    pub fn remove_library(&self) -> Result<()> {
        driver_root::remove_nvml(&self.libraries, &self.state.node()?.driver)
    }

    /// Undoes [`Self::remove_library`].
    pub fn install_library(&self) -> Result<()> {
        driver_root::install_nvml(&self.libraries, &self.state.node()?.driver)
    }
}

/// What the stand-ins for NVIDIA's programs were told.
impl Machine {
    /// As `nvidia-smi compute-policy` numbers it: 0 is the default, and 1 to 3 are short to long.
    pub fn time_slice(&self, gpu: usize) -> Result<u32> {
        Ok(self.traces().time_slice(&self.gpu(gpu)?.uuid)?.unwrap_or(0))
    }

    /// The MPS control daemons and servers that are alive.
    pub fn mps_processes(&self) -> Result<Vec<MpsProcess>> {
        Ok(self.traces().mps_processes()?)
    }

    /// Ends one as a crash would, in whichever namespaces it runs, and waits until it is gone.
    pub fn kill_mps(&self, process: &MpsProcess) -> Result<()> {
        Ok(self.traces().kill(process)?)
    }

    fn reset_time_slice(&self, gpu: usize) -> Result<()> {
        let gpu = self.gpu(gpu)?;
        if gpu.model().has_time_slices() {
            self.traces().set_time_slice(&gpu.uuid, 0)?;
        }
        Ok(())
    }

    fn traces(&self) -> Traces {
        Traces::of(&self.root)
    }
}

/// Hardware faults.
impl Machine {
    /// Raises an XID. Unless it is an application's error, it leaves marks that only a repair clears.
    pub fn raise_xid(&self, gpu: usize, xid: u64, instance: Option<u32>) -> Result<()> {
        self.set(gpu, |gpu| gpu.raise(XID_EVENT, xid, instance))
    }

    /// Raises a single-bit error if `corrected`, else a double-bit one.
    pub fn raise_ecc_error(&self, gpu: usize, corrected: bool) -> Result<()> {
        self.set(gpu, |gpu| {
            gpu.raise(if corrected { SINGLE_BIT_ECC_EVENT } else { DOUBLE_BIT_ECC_EVENT }, 0, None)
        })
    }

    /// Drops the GPU off the bus, with XID 79.
    pub fn lose(&self, gpu: usize) -> Result<()> {
        self.set(gpu, |gpu| {
            gpu.raise(XID_EVENT, 79, None);
            gpu.lost = true;
        })
    }

    /// Resets the GPU: it is back and healthy, its instances and processes are gone, and old handles are stale.
    pub fn repair(&self, gpu: usize) -> Result<()> {
        self.reset_time_slice(gpu)?;
        self.set(gpu, Gpu::reset)
    }
}

/// Faults of single calls. They last until [`Self::clear_faults`].
impl Machine {
    pub fn slow(&self, calls: Calls, delay: Duration) -> Result<()> {
        self.inject(calls, Effect::Delay(delay))
    }

    /// The calls block, and go on when the faults are cleared.
    pub fn hang(&self, calls: Calls) -> Result<()> {
        self.inject(calls, Effect::Hang)
    }

    pub fn fail(&self, calls: Calls, code: Code) -> Result<()> {
        self.inject(calls, Effect::Fail(code))
    }

    /// Fails only the `n`-th such call from now. The next one is 1.
    pub fn fail_nth(&self, calls: Calls, n: u32, code: Code) -> Result<()> {
        ensure!(n > 0, "calls are counted from 1");
        self.inject(calls, Effect::FailOnce { countdown: n, code })
    }

    pub fn clear_faults(&self) -> Result<()> {
        Ok(self.state.change_node(|node| node.faults.clear())?)
    }

    fn inject(&self, calls: Calls, effect: Effect) -> Result<()> {
        check_names(&calls)?;
        Ok(self.state.change_node(|node| node.faults.push(Fault { calls, effect }))?)
    }
}

/// A misspelt name would match nothing, and its test would pass without testing.
fn check_names(calls: &Calls) -> Result<()> {
    for name in &calls.functions {
        ensure!(
            abi::functions().any(|known| known == name),
            "the simulator has no function {name}"
        );
    }
    Ok(())
}
