//! Reads Kubernetes objects from files as people save them.

pub mod typed;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;

use crate::json::{items, text};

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
            let objects = bytes_of(&file).map_err(Into::into).and_then(|bytes| parse(&bytes));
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

pub fn bytes_of(file: &Path) -> io::Result<Vec<u8>> {
    if file != Path::new("-") {
        return fs::read(file);
    }
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes).map(|_| bytes)
}

pub fn parse(bytes: &[u8]) -> Result<Vec<Value>> {
    // Files that were joined with cat have a byte order mark in the middle too.
    let text = decode(bytes).replace('\u{feff}', "");
    ensure!(
        !text.contains('\0'),
        "this is not text; save it as UTF-8, or as UTF-16 with a byte order mark"
    );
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
    // Enough for the export of a large cluster.
    let budget =
        serde_saphyr::budget! { max_documents: 1 << 20, max_nodes: 1 << 24, max_events: 1 << 26 };
    // To kubectl, `defaultMode: 0644` is octal.
    let options = serde_saphyr::options! { legacy_octal_numbers: true, budget: budget };
    serde_saphyr::from_multiple_with_options(text, options)
        .map_err(|error| anyhow!("{}", error.without_snippet()))
}

/// Windows PowerShell's `>` writes UTF-16 with a byte order mark. Other stray bytes can only be in
/// comments and free text.
pub fn decode(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.into_owned()
}

fn collect(document: Value, objects: &mut Vec<Value>) -> Result<()> {
    if document.is_array() {
        return items(&document).iter().try_for_each(|item| collect(item.clone(), objects));
    }
    let (version, kind) = (text(&document, "/apiVersion"), text(&document, "/kind"));
    ensure!(
        !version.is_empty() && !kind.is_empty(),
        "this is not a Kubernetes object: it needs apiVersion and kind"
    );
    let Some(item_kind) = kind.strip_suffix("List").filter(|_| document.get("items").is_some())
    else {
        objects.push(document);
        return Ok(());
    };
    for mut item in items(&document["items"]).iter().cloned() {
        // The items of a PodList and the like leave these out.
        if let Some(fields) = item.as_object_mut().filter(|_| !item_kind.is_empty()) {
            fields.entry("apiVersion").or_insert(version.into());
            fields.entry("kind").or_insert(item_kind.into());
        }
        collect(item, objects)?;
    }
    Ok(())
}
