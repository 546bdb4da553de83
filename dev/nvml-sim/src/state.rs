//! A machine's state on disk, shared by every process that uses it.
//!
//! Record 0 is the node, and each GPU has the next. A record is two texts that the stand-in nvidia-smi
//! reads and then JSON, with a NUL between them. Only writers lock, one record at a time, and never while they are slow.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::driver::Driver;
use crate::faults::Fault;
use crate::hardware::Gpu;
use crate::records::{Records, Version};
pub use crate::traces::FOLDER;

pub const MAX_GPUS: usize = 16;

/// What `nvmlInit` finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum KernelModule {
    Loaded,
    NotLoaded,
    /// Of another version than the library, as after an upgrade without a reboot.
    Mismatched,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Node {
    pub driver: Driver,
    pub kernel_module: KernelModule,
    pub gpu_count: usize,
    pub library_dir: PathBuf,
    pub faults: Vec<Fault>,
}

/// Parsing a record for every call would take most of a test's time.
type Cache<T> = Mutex<Option<(Version, Arc<T>)>>;

#[derive(Debug)]
pub struct State {
    folder: PathBuf,
    records: Records,
    /// Two bytes a call: its function and its GPU.
    calls: File,
    node: Cache<Node>,
    gpus: [Cache<Gpu>; MAX_GPUS],
}

impl State {
    pub fn create(root: &Path, node: &Node, gpus: &[Gpu]) -> io::Result<Self> {
        let folder = root.join(FOLDER);
        fs::create_dir_all(&folder)?;
        File::create_new(folder.join("hardware"))?;
        File::create_new(folder.join("calls"))?;
        let state = Self::open(root)?;
        for gpu in gpus {
            state.write_gpu(gpu, &node.driver)?;
        }
        state.write(0, String::new(), node)?;
        Ok(state)
    }

    pub fn open(root: &Path) -> io::Result<Self> {
        let folder = root.join(FOLDER);
        Ok(Self {
            records: Records(File::options().read(true).write(true).open(folder.join("hardware"))?),
            calls: File::options().append(true).open(folder.join("calls"))?,
            folder,
            node: Cache::default(),
            gpus: Default::default(),
        })
    }

    pub fn hardware_file(&self) -> PathBuf {
        self.folder.join("hardware")
    }

    pub fn node(&self) -> io::Result<Arc<Node>> {
        self.read(0, &self.node)
    }

    pub fn gpu(&self, index: usize) -> io::Result<Arc<Gpu>> {
        self.read(index + 1, self.gpus.get(index).ok_or_else(no_such_gpu)?)
    }

    pub fn change_node<T>(&self, change: impl FnOnce(&mut Node) -> T) -> io::Result<T> {
        let _lock = self.lock(0)?;
        let mut node = Node::clone(&*self.node()?);
        let outcome = change(&mut node);
        self.write(0, String::new(), &node)?;
        Ok(outcome)
    }

    /// Keeps the change only if it succeeds.
    pub fn change_gpu<T, E: From<io::Error>>(
        &self,
        index: usize,
        change: impl FnOnce(&mut Gpu) -> Result<T, E>,
    ) -> Result<T, E> {
        let _lock = self.lock(index + 1)?;
        let mut gpu = Gpu::clone(&*self.gpu(index)?);
        let outcome = change(&mut gpu)?;
        self.write_gpu(&gpu, &self.node()?.driver)?;
        Ok(outcome)
    }

    pub fn log_call(&self, function: usize, gpu: Option<usize>) -> io::Result<()> {
        (&self.calls).write_all(&[function as u8, gpu.map_or(u8::MAX, |gpu| gpu as u8)])
    }

    pub fn count_calls(&self, wanted: impl Fn(usize, Option<usize>) -> bool) -> io::Result<usize> {
        let log = fs::read(self.folder.join("calls"))?;
        Ok(log
            .chunks_exact(2)
            .filter(|call| wanted(call[0].into(), (call[1] != u8::MAX).then_some(call[1].into())))
            .count())
    }

    /// Opened anew each time, so that it keeps threads apart as well as processes.
    fn lock(&self, record: usize) -> io::Result<File> {
        let file = File::create(self.folder.join(format!("lock-{record}")))?;
        file.lock()?;
        Ok(file)
    }

    fn read<T: DeserializeOwned>(&self, record: usize, cache: &Cache<T>) -> io::Result<Arc<T>> {
        let mut cache = cache.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((version, value)) = &*cache
            && self.records.version(record)? == Some(*version)
        {
            return Ok(Arc::clone(value));
        }
        let (version, bytes) = self.records.read(record)?.ok_or_else(no_such_gpu)?;
        let json = bytes.rsplit(|&byte| byte == 0).next().unwrap_or_default();
        let value = Arc::new(serde_json::from_slice(json)?);
        *cache = Some((version, Arc::clone(&value)));
        Ok(value)
    }

    fn write_gpu(&self, gpu: &Gpu, driver: &Driver) -> io::Result<()> {
        self.write(gpu.index + 1, gpu.listing() + "\0" + &gpu.details(driver), gpu)
    }

    fn write(&self, record: usize, listing: String, value: &impl Serialize) -> io::Result<()> {
        self.records.write(record, (listing + "\0" + &serde_json::to_string(value)?).as_bytes())
    }
}

fn no_such_gpu() -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, "the machine has no such GPU")
}
