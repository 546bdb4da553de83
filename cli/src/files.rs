//! Reads Kubernetes objects from files as people save them.

pub mod typed;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;

use crate::json::text;

/// Enough for the export of a large cluster.
pub const MAX_MIB: u64 = 64;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// A YAML or JSON file, a folder of them, or - for standard input. May be repeated
    #[arg(short, long = "filename", value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
}

pub struct Document {
    /// The file, for messages.
    pub source: String,
    pub object: Value,
}

pub fn read(options: &Options) -> Result<Vec<Document>> {
    let mut documents = Vec::new();
    for path in &options.files {
        for file in files_at(path).with_context(|| format!("cannot read {path:?}"))? {
            let source =
                if file == Path::new("-") { "standard input".into() } else { format!("{file:?}") };
            let objects = text_of(&file).and_then(|text| objects_in(&text));
            let objects = objects.with_context(|| format!("cannot read {source}"))?;
            documents.extend(
                objects.into_iter().map(|object| Document { source: source.clone(), object }),
            );
        }
    }
    Ok(documents)
}

/// As with kubectl, a folder stands for the manifests directly in it.
fn files_at(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files =
        fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| {
        file.extension().is_some_and(|it| {
            ["yaml", "yml", "json"].iter().any(|known| it.eq_ignore_ascii_case(known))
        })
    });
    files.sort();
    Ok(files)
}

/// The text of a file, or for `-` of standard input.
pub fn text_of(file: &Path) -> Result<String> {
    decode(&if file == Path::new("-") {
        at_most(MAX_MIB, io::stdin())?
    } else {
        bytes_of(file, MAX_MIB)?
    })
}

pub fn bytes_of(file: &Path, max_mib: u64) -> io::Result<Vec<u8>> {
    let file = fs::File::open(file)?;
    if file.metadata()?.len() > max_mib << 20 {
        return Err(too_large(max_mib));
    }
    at_most(max_mib, file)
}

/// A pipe or a device tells no size, and may have no end.
fn at_most(mib: u64, source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let length = source.take((mib << 20) + 1).read_to_end(&mut bytes)?;
    if length as u64 > mib << 20 { Err(too_large(mib)) } else { Ok(bytes) }
}

fn too_large(mib: u64) -> io::Error {
    let message =
        format!("it is larger than the limit of {mib} MiB; check that it is the right file");
    io::Error::new(io::ErrorKind::FileTooLarge, message)
}

#[cfg(test)]
pub fn parse(bytes: &[u8]) -> Result<Vec<Value>> {
    objects_in(&decode(bytes)?)
}

fn objects_in(text: &str) -> Result<Vec<Value>> {
    // Files that were joined with cat have a byte order mark in the middle too.
    let text = text.replace('\u{feff}', "");
    // `jq` prints objects one after another, which kubectl takes and YAML does not.
    let json: Result<Vec<Value>, _> =
        serde_json::Deserializer::from_str(&text).into_iter().collect();
    let documents = json.or_else(|_| yaml(&text))?;
    let mut objects = Vec::new();
    for (number, document) in (1..).zip(documents) {
        collect(document, &mut objects).with_context(|| format!("document {number}"))?;
    }
    Ok(objects)
}

fn yaml(text: &str) -> Result<Vec<Value>> {
    let budget =
        serde_saphyr::budget! { max_documents: 1 << 20, max_nodes: 1 << 24, max_events: 1 << 26 };
    // To kubectl, `defaultMode: 0644` is octal.
    let options = serde_saphyr::options! { legacy_octal_numbers: true, budget: budget };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        // Text from a web page has these, and nobody can see them.
        let pasted = text.lines().position(|line| line.contains('\u{a0}')).map(|at| {
            format!("; line {} has a no-break space, which YAML does not take for a space", at + 1)
        });
        anyhow!("{}{}", error.without_snippet(), pasted.unwrap_or_default())
    })
}

/// Windows PowerShell's `>` writes UTF-16 with a byte order mark. Other stray bytes can only be in
/// comments and free text.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    ensure!(
        !text.contains('\0'),
        "this is not text; save it as UTF-8, or as UTF-16 with a byte order mark"
    );
    Ok(text.into_owned())
}

fn collect(mut document: Value, objects: &mut Vec<Value>) -> Result<()> {
    if let Value::Array(items) = document {
        return items.into_iter().try_for_each(|item| collect(item, objects));
    }
    let [version, kind] = ["/apiVersion", "/kind"].map(|it| text(&document, it).to_owned());
    ensure!(
        !version.is_empty() && !kind.is_empty(),
        "this is not a Kubernetes object: it needs apiVersion and kind"
    );
    let Some(item_kind) = kind.strip_suffix("List").filter(|_| document.get("items").is_some())
    else {
        objects.push(document);
        return Ok(());
    };
    for mut item in document["items"].as_array_mut().map(std::mem::take).unwrap_or_default() {
        // The items of a PodList and the like leave these out.
        if let Some(fields) = item.as_object_mut().filter(|_| !item_kind.is_empty()) {
            fields.entry("apiVersion").or_insert_with(|| version.as_str().into());
            fields.entry("kind").or_insert_with(|| item_kind.into());
        }
        collect(item, objects)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_no_break_space_that_breaks_the_yaml_is_named() {
        let error = objects_in("# Pasted\napiVersion:\u{a0}v1\nkind: Pod").unwrap_err().to_string();
        assert!(error.contains("line 2 has a no-break space"), "{error}");
    }

    #[test]
    fn f51_a_file_past_the_limit_is_refused_without_being_read_to_its_end() {
        let sparse = tempfile::NamedTempFile::new().unwrap();
        sparse.as_file().set_len(1 << 40).unwrap();
        for file in [sparse.path(), Path::new("/dev/zero")] {
            let error = text_of(file).unwrap_err().to_string();
            assert!(error.contains("larger than the limit of 64 MiB"), "{error}");
        }

        let mut endless = io::repeat(b' ').take(u64::MAX);
        assert!(at_most(1, &mut endless).is_err());
        assert_eq!(u64::MAX - endless.limit(), (1 << 20) + 1);
        assert_eq!(at_most(1, io::repeat(b' ').take(1 << 20)).unwrap().len(), 1 << 20);
    }
}
