//! The pods in a document, and the claims that they name.

use anyhow::{Result, ensure};
use gpu_dra_model::Key;
use serde_json::Value;

use super::library::{Input, Source};
use crate::json::{items, text};

/// A pod's entries are compared with each other. No node has the devices for nearly so many.
const MAX_ENTRIES: usize = 1024;

/// A pod's spec, on its own or as the template of any kind of workload.
pub struct Pod {
    pub document: usize,
    /// Where the spec is in its document.
    pub pointer: String,
    /// The document's.
    pub key: Key,
    entries: Vec<(String, Source)>,
}

impl Pod {
    pub fn all_in((document, input): (usize, &Input)) -> Result<Vec<Self>> {
        let mut pods = Vec::new();
        visit(&input.object, &mut String::new(), &mut |pointer, value| {
            let entries = items(&value["resourceClaims"]).iter();
            let entries: Vec<_> =
                entries.filter_map(|entry| read_entry(entry, &input.key.namespace)).collect();
            if !entries.is_empty() {
                let (pointer, key) = (pointer.into(), input.key.clone());
                pods.push(Self { document, pointer, key, entries });
            }
        });
        ensure!(
            pods.iter().all(|pod| pod.entries.len() <= MAX_ENTRIES),
            "{} in {} has a pod with more than {MAX_ENTRIES} claims; split it",
            input.title,
            input.source
        );
        Ok(pods)
    }

    pub fn sources(&self) -> impl Iterator<Item = (&str, &Source)> {
        self.entries.iter().map(|(entry, source)| (entry.as_str(), source))
    }

    /// The entry that `gpuClaimName` or `migDeviceClaimName` means: by its own name, its claim's, or its template's.
    pub fn parent(&self, name: &str) -> Option<(&str, &Source)> {
        let prefixed = format!("{}-{name}", self.key.name);
        let is_the_claim =
            |it: &Source| !it.is_template && (it.key.name == name || it.key.name == prefixed);
        let mut by_template =
            self.sources().filter(|(_, it)| it.is_template && it.key.name == name);
        (self.sources().find(|(entry, _)| *entry == name))
            .or_else(|| self.sources().find(|(_, source)| is_the_claim(source)))
            .or_else(|| by_template.next().filter(|_| by_template.next().is_none()))
    }
}

/// With the wrapper `source` or without.
fn read_entry(entry: &Value, namespace: &str) -> Option<(String, Source)> {
    let fields = entry.get("source").unwrap_or(entry);
    [false, true].into_iter().find_map(|is_template| {
        let key = Key::new(namespace, fields[Source::field(is_template)].as_str()?);
        Some((text(entry, "/name").into(), Source { is_template, key }))
    })
}

/// Whether a pod in it names a claim in the way of classic DRA.
pub fn has_source(object: &Value) -> bool {
    let mut found = false;
    visit(object, &mut String::new(), &mut |_, value| {
        found |= items(&value["resourceClaims"]).iter().any(|entry| entry["source"].is_object());
    });
    found
}

/// Shows `look` each value with its JSON pointer, in the order in which they are printed.
fn visit(value: &Value, pointer: &mut String, look: &mut impl FnMut(&str, &Value)) {
    look(pointer, value);
    let fields = value.as_object().into_iter().flatten();
    let fields = fields.map(|(name, value)| (name.replace('~', "~0").replace('/', "~1"), value));
    let elements = items(value).iter().enumerate().map(|(at, value)| (at.to_string(), value));
    let length = pointer.len();
    for (step, value) in fields.chain(elements) {
        pointer.extend(["/", &step]);
        visit(value, pointer, look);
        pointer.truncate(length);
    }
}
