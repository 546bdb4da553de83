//! The file that holds NVIDIA's objects, and how far the takeover has come.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use atomic_write_file::AtomicWriteFile;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::cluster::Definition;
use crate::files;

/// It holds every NodeAllocationState of a cluster.
const MAX_MIB: u64 = 512;
const VERSION: u32 = 1;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Backup {
    version: u32,
    /// The uid of the cluster's `kube-system` namespace.
    pub cluster: String,
    /// Where gpu-dra runs.
    pub namespace: String,
    pub phase: TakeoverPhase,
    /// NVIDIA's CRDs and NodeAllocationStates, as the API server gave them.
    pub definitions: Vec<Definition>,
    pub node_states: Vec<Value>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all_fields = "camelCase")]
pub enum TakeoverPhase {
    /// From here on this file may be the only copy of the ledgers.
    Saved,
    /// The ledgers are in the cluster again, where gpu-dra may change them.
    Restored,
    TakenOver,
    Reverting {
        /// What NVIDIA's driver is to get.
        node_states: Vec<Value>,
        /// The uid of the CRD that they were read from, unless they are the saved ones.
        source: Option<String>,
    },
    Reverted,
}

impl Backup {
    pub fn new(
        cluster: String,
        namespace: String,
        definitions: Vec<Definition>,
        node_states: Vec<Value>,
    ) -> Self {
        Self {
            version: VERSION,
            cluster,
            namespace,
            phase: TakeoverPhase::Saved,
            definitions,
            node_states,
        }
    }

    pub fn load(path: &Path) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let bytes = match files::bytes_of(path, MAX_MIB) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.with_context(|| {
                format!("cannot read {path:?}; name another file with --backup")
            })?,
        };
        let foreign = || {
            format!(
                "{path:?} is not a takeover's backup, or is damaged; name another file with --backup"
            )
        };
        // It may have been through an editor on its way to another machine.
        let text = &files::decode(&bytes).with_context(foreign)?;
        let Header { version } = serde_json::from_str(text).with_context(foreign)?;
        ensure!(
            version == VERSION,
            "{path:?} has format {version} and this release reads {VERSION}; upgrade kubectl-gpu"
        );
        serde_json::from_str(text).with_context(foreign)
    }

    /// Returns once it is on the disk, whole.
    pub fn store(&self, path: &Path) -> Result<()> {
        let write = || {
            let mut file = AtomicWriteFile::open(path)?;
            file.write_all(&serde_json::to_vec_pretty(self)?)?;
            file.commit()
        };
        write().with_context(|| format!("cannot write {path:?}; make room for it, or name a file in a writable folder with --backup"))
    }

    pub fn enter(&mut self, phase: TakeoverPhase, path: &Path) -> Result<()> {
        self.phase = phase;
        self.store(path)
    }

    pub fn classic_uid(&self) -> Option<&str> {
        super::node_states_of(&self.definitions).ok().map(Definition::uid)
    }
}

/// Copies a backup to the first free one of `FILE.1`, `FILE.2` and so on.
pub fn set_aside(path: &Path) -> Result<PathBuf> {
    let mut names = (1..).map(|number: u32| path.with_added_extension(number.to_string()));
    let free = names.find(|name| !name.exists()).context("every name is taken")?;
    fs::copy(path, &free).with_context(|| format!("cannot keep the earlier backup as {free:?}"))?;
    Ok(free)
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED_V1: &str = r#"{"version":1,"cluster":"c","namespace":"gpu-dra",
        "phase":{"Reverting":{"nodeStates":[],"source":null}},"definitions":[],"nodeStates":[{"status":"NotReady"}]}"#;

    fn load(content: &str) -> Result<Option<Backup>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, content).unwrap();
        Backup::load(file.path())
    }

    #[test]
    fn version_one_is_read_even_after_a_windows_editor_saved_it() {
        let clean = load(STORED_V1).unwrap().unwrap();
        assert_eq!(clean.phase, TakeoverPhase::Reverting { node_states: Vec::new(), source: None });
        assert_eq!(
            load(&format!("\u{feff}{}", STORED_V1.replace('\n', "\r\n"))).unwrap(),
            Some(clean)
        );
    }

    #[test]
    fn a_file_that_cannot_be_understood_is_refused_rather_than_replaced() {
        for content in ["", "notes", "{}", &STORED_V1[..60]] {
            assert!(
                load(content).unwrap_err().to_string().contains("is not a takeover's backup"),
                "{content}"
            );
        }
        assert!(load(r#"{"version":2}"#).unwrap_err().to_string().contains("upgrade kubectl-gpu"));
    }

    #[test]
    fn no_earlier_backup_is_overwritten() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("saved.json");
        let kept = ["first", "second"].map(|content| {
            fs::write(&path, content).unwrap();
            set_aside(&path).unwrap()
        });
        assert_eq!(kept.map(|path| fs::read_to_string(path).unwrap()), ["first", "second"]);
    }
}
