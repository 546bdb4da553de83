//! The checkpoint on disk.
//!
//! A spare copy lies beside the CDI specs. That folder is in memory, so it lasts just as long as the
//! instances do, and it does not fail with the disk. Without it a lost checkpoint would leave our
//! instances on the GPUs for good, since nothing else can prove them ours.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::Context;
use gpu_dra_agent::{Checkpoint, StepResult, Stored};

use super::files;

#[derive(Clone)]
pub struct Store {
    folder: PathBuf,
    file: PathBuf,
    spare: PathBuf,
}

impl Store {
    pub fn new(folder: &Path, cdi_root: &Path) -> Self {
        // Runtimes read only the .json and .yaml files of their CDI folder.
        let spare = cdi_root.join("gpu-dra.checkpoint");
        Self { folder: folder.into(), file: folder.join("checkpoint.json"), spare }
    }

    /// Becomes the node's only agent until the file is closed. `None` while another one is.
    pub fn try_lock(&self) -> anyhow::Result<Option<File>> {
        let context = || {
            let folder = self.folder.display();
            format!("cannot use {folder}; check --kubelet-root, and that it is mounted writable")
        };
        // The folder itself is the lock, which takes no space and leaves nothing behind.
        let folder = fs::create_dir_all(&self.folder).and_then(|()| File::open(&self.folder));
        let folder = folder.with_context(context)?;
        match folder.try_lock() {
            Ok(()) => Ok(Some(folder)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).with_context(context),
        }
    }

    /// A file beside the checkpoint, which only the holder of the lock may write.
    pub fn beside(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// Reads the checkpoint and changes nothing.
    pub fn peek(&self) -> Option<Checkpoint> {
        [&self.file, &self.spare].into_iter().find_map(|path| read(path).ok()?)
    }

    /// Reads the checkpoint for the agent that holds the lock. One that it cannot read is set aside.
    pub fn recover(&self) -> anyhow::Result<Stored> {
        files::sweep(&self.file);
        files::sweep(&self.spare);
        let checkpoint = self.peek();
        let cause = match read(&self.file) {
            Err(cause) => cause,
            Ok(found) => {
                if found.is_none() && checkpoint.is_some() {
                    tracing::warn!("{} is missing; using its spare copy", self.file.display());
                }
                return Ok(Stored { checkpoint, damage: None });
            }
        };
        let mut names = (1..).map(|n| self.folder.join(format!("checkpoint.unreadable-{n}.json")));
        let aside = names.find(|path| !path.exists()).unwrap_or_default();
        let (file, kept) = (self.file.display(), aside.display());
        fs::rename(&self.file, &aside).with_context(|| {
            format!("cannot read {file} ({cause}) or set it aside; move it away by hand")
        })?;
        let outcome = if checkpoint.is_some() {
            "Its spare copy was used, and nothing is lost"
        } else {
            "The instances that it listed now count as not made by gpu-dra: destroy them with \
             nvidia-smi once they are idle, or set --existing-mig reclaim"
        };
        let damage = format!("cannot use {file}: {cause}. It is kept as {kept}. {outcome}");
        tracing::error!("{damage}");
        Ok(Stored { checkpoint, damage: Some(damage) })
    }

    pub fn save(&self, checkpoint: &Checkpoint) -> StepResult {
        let content = checkpoint.encode();
        // The spare goes first and is never left behind: an old one could claim too much.
        if !checkpoint.has_devices() || files::write(&self.spare, &content).is_err() {
            let _ = files::remove(&self.spare);
        }
        if checkpoint.is_empty() {
            return Ok(files::remove(&self.file)?);
        }
        Ok(files::write(&self.file, &content)?)
    }
}

fn read(path: &Path) -> anyhow::Result<Option<Checkpoint>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        bytes => Checkpoint::decode(&bytes?).map(Some).map_err(|error| anyhow::anyhow!("{error}")),
    }
}
