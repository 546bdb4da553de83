//! The pods in a document, and the claims that they name.

use gpu_dra_model::Key;
use serde_json::Value;

use super::library::{Input, Source};
use crate::json::{items, text};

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
    pub fn all_in((document, input): (usize, &Input)) -> Vec<Self> {
        let (mut pods, mut unseen) = (Vec::new(), vec![(String::new(), &input.object)]);
        while let Some((pointer, value)) = unseen.pop() {
            let fields = value.as_object().into_iter().flatten();
            let fields =
                fields.map(|(name, value)| (name.replace('~', "~0").replace('/', "~1"), value));
            let elements =
                items(value).iter().enumerate().map(|(at, value)| (at.to_string(), value));
            unseen.extend(
                fields
                    .chain(elements)
                    .rev()
                    .map(|(step, value)| (format!("{pointer}/{step}"), value)),
            );

            let entries = items(&value["resourceClaims"]).iter();
            let entries: Vec<_> =
                entries.filter_map(|entry| read_entry(entry, &input.key.namespace)).collect();
            if !entries.is_empty() {
                pods.push(Self { document, pointer, key: input.key.clone(), entries });
            }
        }
        pods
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
