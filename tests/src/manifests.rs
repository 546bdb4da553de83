//! Reading the repository's YAML.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("this package is a folder of the repository")
}

/// A file of the upstream test data, if that lies beside the checkout.
pub fn compat(file: &str) -> Option<PathBuf> {
    let dir = repository().join("../shared/compat");
    dir.is_dir().then(|| dir.join(file))
}

/// A file that shows a case from the field, if those lie beside the checkout.
pub fn field_input(file: &str) -> Option<PathBuf> {
    Some(repository().join("../shared/field-inputs").join(file)).filter(|it| it.is_file())
}

/// The objects of a YAML or JSON text.
pub fn parse(text: &str) -> Result<Vec<Value>> {
    let documents: Vec<Value> = serde_saphyr::from_multiple(text)?;
    Ok(documents.into_iter().filter(|document| !document.is_null()).collect())
}

/// The objects of a file, or of a folder's YAML files by name. A relative path starts at the
/// repository.
pub fn read(path: impl AsRef<Path>) -> Result<Vec<Value>> {
    let path = repository().join(path);
    let mut files = vec![path.clone()];
    if path.is_dir() {
        files = fs::read_dir(&path)?.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
        files.retain(|file| file.extension().is_some_and(|extension| extension == "yaml"));
        files.sort();
    }
    let objects = |file: &PathBuf| parse(&fs::read_to_string(file)?);
    let all = files
        .iter()
        .map(|file| objects(file).with_context(|| format!("cannot read {}", file.display())));
    Ok(all.collect::<Result<Vec<_>>>()?.concat())
}

/// An object's `metadata.name`.
pub fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

/// The elements of a JSON array; none for anything else.
pub fn items(array: &Value) -> &[Value] {
    array.as_array().map_or(&[], Vec::as_slice)
}
