//! Container images, made of this machine's own programs because nodes can pull none.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::json;
use tar::{Builder, EntryType, Header};

use crate::process::output;
use crate::tools::{architecture, sha256};

pub(crate) const PAUSE_IMAGE: &str = "localhost/pause:1";
/// Not Ubuntu, but enough of it for manifests that name this image to run a shell script.
pub const WORKLOAD_IMAGE: &str = "ubuntu:22.04";
/// Where NVIDIA's sample images keep their program.
const SAMPLE: &str = "/tmp/sample";
const SAMPLE_SCRIPT: &str = "#!/bin/bash\ntrap exit TERM; nvidia-smi -L; sleep infinity & wait\n";
const PROGRAMS: [&str; 7] = ["bash", "cat", "env", "ls", "sh", "sleep", "true"];

/// A tag, and whether the command is the image's `Cmd` or its `Entrypoint`.
type Image<'a> = (&'a str, &'a str, &'a [&'a str]);

/// Writes the images that every node has to one archive in `dir`.
pub(crate) fn build(dir: &Path) -> Result<PathBuf> {
    let images: [Image; 2] =
        [(PAUSE_IMAGE, "Cmd", &["sleep", "infinity"]), (WORKLOAD_IMAGE, "Cmd", &["bash"])];
    write(dir.join("images.tar"), &images)
}

/// Writes a stand-in for a CUDA sample with this tag. Whatever its arguments, it lists its devices
/// and stays.
pub fn build_sample_image(dir: &Path, tag: &str) -> Result<PathBuf> {
    write(dir.join("sample.tar"), &[(tag, "Entrypoint", &[SAMPLE])])
}

/// In the format of `docker save`.
fn write(path: PathBuf, images: &[Image]) -> Result<PathBuf> {
    let layer = layer()?;
    let digest = format!("sha256:{}", sha256(&layer[..])?);
    let mut archive = Builder::new(Vec::new());
    append(&mut archive, "layer.tar", &layer)?;
    let mut manifest = Vec::new();
    for (number, &(tag, key, command)) in images.iter().enumerate() {
        let file = &format!("{number}.json");
        let config = json!({
            "architecture": architecture(),
            "os": "linux",
            "config": {key: command, "Env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [digest]},
        });
        append(&mut archive, file, &serde_json::to_vec(&config)?)?;
        manifest.push(json!({"Config": file, "RepoTags": [tag], "Layers": ["layer.tar"]}));
    }
    append(&mut archive, "manifest.json", &serde_json::to_vec(&manifest)?)?;
    fs::write(&path, archive.into_inner()?)?;
    Ok(path)
}

fn layer() -> Result<Vec<u8>> {
    let mut files: BTreeMap<PathBuf, PathBuf> = PROGRAMS
        .iter()
        .map(|name| (Path::new("bin").join(name), Path::new("/bin").join(name)))
        .collect();
    // What this program links is what the stand-in nvidia-smi needs, too.
    let this_program = PathBuf::from(format!("/proc/{}/exe", std::process::id()));
    let libraries = output(
        Command::new("ldd").env_remove("LD_LIBRARY_PATH").args(files.values()).arg(this_program),
    )?;
    for library in
        libraries.split_whitespace().filter(|word| word.starts_with('/') && !word.ends_with(':'))
    {
        files.insert(library[1..].into(), library.into());
    }
    // NVIDIA's real programs link these too.
    let libc = files.values().find(|it| it.ends_with("libc.so.6")).context("no glibc")?.clone();
    for library in ["libdl.so.2", "libpthread.so.0", "librt.so.1"].map(|it| libc.with_file_name(it))
    {
        files.insert(library.strip_prefix("/")?.into(), library);
    }
    // Ubuntu's ldconfig is a script around the real one.
    let ldconfig =
        ["/sbin/ldconfig.real", "/sbin/ldconfig"].into_iter().find(|it| Path::new(it).exists());
    files.insert("sbin/ldconfig".into(), ldconfig.context("no ldconfig")?.into());
    let mut layer = Builder::new(Vec::new());
    for (path, source) in files {
        append(
            &mut layer,
            path,
            &fs::read(&source).with_context(|| format!("cannot read {}", source.display()))?,
        )?;
    }
    let mut tmp = Header::new_gnu();
    tmp.set_entry_type(EntryType::Directory);
    tmp.set_mode(0o1777);
    tmp.set_size(0);
    layer.append_data(&mut tmp, "tmp", &[][..])?;
    append(&mut layer, &SAMPLE[1..], SAMPLE_SCRIPT.as_bytes())?;
    Ok(layer.into_inner()?)
}

fn append(archive: &mut Builder<Vec<u8>>, path: impl AsRef<Path>, content: &[u8]) -> Result<()> {
    let mut header = Header::new_gnu();
    header.set_mode(0o755);
    header.set_size(content.len() as u64);
    Ok(archive.append_data(&mut header, path, content)?)
}
