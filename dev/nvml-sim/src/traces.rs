//! The state that the stand-in programs write: plain files, since they have only the standard library.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Under the driver root. The number is the version of the format.
pub const FOLDER: &str = ".nvml-sim-1";

/// The kernel picks it. It is unusual here so that a guess fails.
pub const UVM_MAJOR: u32 = 509;

/// An MPS control daemon, or a server that one started.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MpsProcess {
    /// In its own pid namespace.
    pub pid: u32,
    pub is_server: bool,
    /// Whether the daemon has one server for all users.
    pub is_multi_user: bool,
    /// The UUIDs in its `CUDA_VISIBLE_DEVICES`.
    pub devices: Vec<String>,
    pub thread_percentage: Option<u32>,
    /// By UUID.
    pub pinned_mebibytes: BTreeMap<String, u64>,
    file: PathBuf,
}

pub struct Traces(PathBuf);

impl Traces {
    pub fn of(root: &Path) -> Self {
        Self(root.join(FOLDER))
    }

    /// Those of the machine that the running program lies in.
    pub fn around_this_program() -> io::Result<Self> {
        let program = std::env::current_exe()?;
        let found = program.ancestors().map(Self::of).find(|traces| traces.0.is_dir());
        found.ok_or_else(|| io::Error::other("this stand-in must be run from its driver root"))
    }

    /// Whether the driver lies in a container's files, and so has its device nodes only there.
    pub fn is_in_container(&self) -> bool {
        self.0.with_file_name("usr/bin/sh").exists()
    }

    pub fn hardware(&self) -> io::Result<File> {
        File::open(self.0.join("hardware"))
    }

    /// The machine's `/proc/devices`.
    pub fn devices_file(&self) -> PathBuf {
        self.0.join("devices")
    }

    /// Loads `nvidia-uvm` with this major number, or unloads it.
    pub fn set_uvm(&self, major: Option<u32>) -> io::Result<()> {
        let old = fs::read_to_string(self.devices_file())?;
        let others = old.split_inclusive('\n').filter(|line| !line.ends_with(" nvidia-uvm\n"));
        let line = major.map(|major| format!("\n{major} nvidia-uvm")).unwrap_or_default();
        let new = others.collect::<String>().replacen("\n\n", &(line + "\n\n"), 1);
        // It is written in place and never emptied, because nodes have it mounted.
        let file = File::options().write(true).open(self.devices_file())?;
        file.write_all_at(new.as_bytes(), 0)?;
        file.set_len(new.len() as u64)
    }

    /// `None` for a GPU that has no such setting.
    pub fn time_slice(&self, uuid: &str) -> io::Result<Option<u32>> {
        match fs::read_to_string(self.0.join(format!("time-slice-{uuid}"))) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            text => text?.parse().map(Some).map_err(io::Error::other),
        }
    }

    pub fn set_time_slice(&self, uuid: &str, slice: u32) -> io::Result<()> {
        let unfinished = self.0.join(format!(".time-slice-{uuid}"));
        fs::write(&unfinished, slice.to_string())?;
        fs::rename(unfinished, self.0.join(format!("time-slice-{uuid}")))
    }

    /// Makes this process's file, for lines of a key and a value. The lock on it shows that the process
    /// lives, and the process ends when the file is removed.
    pub fn register(&self) -> io::Result<File> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let path = self.0.join(format!("mps-{}", now.as_nanos()));
        let file = File::create_new(&path)?;
        file.lock()?;
        std::thread::spawn(move || {
            while path.exists() {
                std::thread::sleep(Duration::from_millis(50));
            }
            std::process::exit(1);
        });
        Ok(file)
    }

    /// Oldest first.
    pub fn mps_processes(&self) -> io::Result<Vec<MpsProcess>> {
        let mut alive = Vec::new();
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().starts_with("mps-")
                && let Ok(file) = File::open(entry.path())
                && file.try_lock_shared().is_err()
            {
                alive.push(MpsProcess { file: entry.path(), ..parse(&io::read_to_string(file)?) });
            }
        }
        alive.sort_by(|a, b| a.file.cmp(&b.file));
        Ok(alive)
    }

    pub fn kill(&self, process: &MpsProcess) -> io::Result<()> {
        let file = File::open(&process.file)?;
        fs::remove_file(&process.file)?;
        file.lock_shared()
    }
}

fn parse(text: &str) -> MpsProcess {
    let mut process = MpsProcess::default();
    for line in text.lines() {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["pid", pid] => process.pid = pid.parse().unwrap_or_default(),
            ["multi-user"] => process.is_multi_user = true,
            ["server"] => process.is_server = true,
            ["device", uuid] => process.devices.push(uuid.into()),
            ["threads", percent] => process.thread_percentage = percent.parse().ok(),
            ["pinned", uuid, size] => {
                process.pinned_mebibytes.insert(uuid.into(), size.parse().unwrap_or_default());
            }
            _ => {}
        }
    }
    process
}
