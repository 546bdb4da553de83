//! Changes to files that a crash leaves either done or not done.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use atomic_write_file::AtomicWriteFile;

pub fn write(path: &Path, content: &[u8]) -> anyhow::Result<()> {
    // What is already right needs no space, so a full disk does not disturb a restart.
    if fs::read(path).is_ok_and(|old| old == content) {
        return Ok(());
    }
    let write = || {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut file = AtomicWriteFile::open(path)?;
        file.write_all(content)?;
        file.commit()
    };
    write().map_err(|error| explain("write", path, &error))
}

pub fn remove(path: &Path) -> anyhow::Result<()> {
    let remove = || {
        fs::remove_file(path)?;
        path.parent().map_or(Ok(()), |folder| fs::File::open(folder)?.sync_all())
    };
    match remove() {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(explain("remove", path, &error)),
        _ => Ok(()),
    }
}

/// The names in a folder. One that does not exist has none.
pub fn names(folder: &Path) -> anyhow::Result<Vec<String>> {
    let list = || -> io::Result<_> {
        fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
    };
    match list() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        names => names.map_err(|error| explain("list", folder, &error)),
    }
}

/// Removes what a crash in [`write`] left of the files whose path begins with `prefix`.
pub fn sweep(prefix: &Path) {
    let (Some(folder), Some(name)) = (prefix.parent(), prefix.file_name()) else { return };
    let temporary = format!(".{}", name.display());
    for name in names(folder).unwrap_or_default().iter().filter(|it| it.starts_with(&temporary)) {
        // It does no harm where it is.
        let _ = fs::remove_file(folder.join(name));
    }
}

fn explain(verb: &str, path: &Path, error: &io::Error) -> anyhow::Error {
    let remedy = match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "free some space there",
        _ => "mount that folder into the agent's pod, writable",
    };
    anyhow::anyhow!("cannot {verb} {}: {error}; {remedy}", path.display())
}
