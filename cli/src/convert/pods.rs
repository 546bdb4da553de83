//! Rewrites what pods and their containers say of claims.

use std::collections::{BTreeMap, BTreeSet};

use gpu_dra_model::Key;
use gpu_dra_planner::Want;
use serde_json::{Value, json};

use super::Gap;
use super::families::{Families, Family};
use super::library::{Input, Library, Source};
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

/// What becomes of an entry of `resourceClaims` that does not stay.
enum Fate<'a> {
    Slice(&'a Family, &'a str),
    Parent(Vec<&'a Family>),
    /// A compute instance, with the entry of its slice.
    Part(&'a str),
}

struct Rewrite<'a> {
    fates: BTreeMap<&'a str, Fate<'a>>,
    /// The new entry of each family.
    entries: BTreeMap<&'a Source, &'a str>,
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

    /// Returns the entries that still name their own claim or template.
    pub fn rewrite(
        &self,
        spec: &mut Value,
        families: &Families,
        library: &Library,
        gaps: &mut Vec<Gap>,
    ) -> BTreeSet<&str> {
        let mut rewrite = Rewrite { fates: BTreeMap::new(), entries: BTreeMap::new() };
        for (entry, source) in self.sources() {
            let headed: Vec<_> = families.headed_by(self, entry, source).collect();
            if let Some((family, request)) = families.home(self, entry, source) {
                rewrite.fates.insert(entry, Fate::Slice(family, request));
            } else if let Some(first) = headed.first() {
                rewrite.entries.entry(&first.source).or_insert(entry);
                rewrite.fates.insert(entry, Fate::Parent(headed));
            } else if let Some((profile, slice)) = self.compute_instance(source, library) {
                gaps.push(Gap::Missing(format!(
                    "claim {entry:?} is a compute instance ({profile}), which v1 does not have; its containers share \
                     all of slice {slice:?} instead. To keep them apart, give each a smaller slice, or use MPS"
                )));
                rewrite.fates.insert(entry, Fate::Part(slice));
            }
        }
        for (entry, _) in self.sources() {
            if let Some(Fate::Slice(family, _)) = rewrite.fates.get(entry) {
                rewrite.entries.entry(&family.source).or_insert(entry);
            }
        }

        if let Some(node) = spec["nodeName"].as_str().filter(|node| !node.is_empty()) {
            gaps.push(Gap::Missing(format!(
                "nodeName {node:?} bypasses the scheduler, so on v1 nobody allocates the pod's claims; \
                 remove it, or use a nodeSelector on kubernetes.io/hostname"
            )));
        }
        if !rewrite.fates.is_empty() && !spec["containers"].is_array() {
            let what = "its claims have changed, and its containers are not beside them; check what those name";
            gaps.push(Gap::Missing(what.into()));
        }
        let entries =
            items(&spec["resourceClaims"]).iter().filter_map(|entry| rewrite.entry(entry));
        spec["resourceClaims"] = entries.collect();
        for list in ["initContainers", "containers", "ephemeralContainers"] {
            for container in spec.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten()
            {
                let name = text(container, "/name").to_owned();
                if let Some(Value::Array(claims)) = container.pointer_mut("/resources/claims") {
                    *claims = rewrite.references(&name, claims, gaps);
                }
            }
        }
        self.sources()
            .map(|(entry, _)| entry)
            .filter(|entry| !rewrite.fates.contains_key(entry))
            .collect()
    }

    /// Its profile, and the entry of its slice.
    fn compute_instance(&self, source: &Source, library: &Library) -> Option<(String, &str)> {
        let ask = library.wish(source).ok()?.ask;
        let (entry, slice) = self.parent(ask.parent_name.as_ref()?)?;
        let slice = library.wish(slice).ok()?.ask;
        (matches!(slice.want, Want::Slice { .. }) && slice.part.is_none())
            .then_some((ask.part?.name(), entry))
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

impl Rewrite<'_> {
    fn entry(&self, old: &Value) -> Option<Value> {
        let name = text(old, "/name");
        if self.fates.contains_key(name) {
            let (source, _) = self.entries.iter().find(|(_, entry)| **entry == name)?;
            return Some(json!({"name": name, Source::field(source.is_template): source.key.name}));
        }
        let mut new = old.clone();
        if let Some(fields) = new.as_object_mut()
            && let Some(Value::Object(source)) = fields.remove("source")
        {
            fields.extend(source.into_iter().filter(|(_, value)| !value.is_null()));
        }
        Some(new)
    }

    /// A container's `resources.claims`.
    fn references(&self, container: &str, old: &[Value], gaps: &mut Vec<Gap>) -> Vec<Value> {
        let (mut new, mut parents) = (Vec::new(), Vec::new());
        let mut requests = BTreeMap::<&Source, (&Family, BTreeSet<&str>)>::new();
        for reference in old {
            let reference = match self.fates.get(text(reference, "/name")) {
                Some(Fate::Part(slice)) => json!({"name": slice}),
                _ => reference.clone(),
            };
            match self.fates.get_key_value(text(&reference, "/name")) {
                Some((_, Fate::Slice(family, request))) => {
                    requests
                        .entry(&family.source)
                        .or_insert((family, BTreeSet::new()))
                        .1
                        .insert(request);
                }
                Some((entry, Fate::Parent(families))) => parents.push((entry, families)),
                _ if new.contains(&reference) => {}
                _ => new.push(reference),
            }
        }
        // A container that names both a parent and a slice of it sees only the slice.
        for (entry, families) in parents {
            if families.iter().all(|family| !requests.contains_key(&family.source)) {
                gaps.push(Gap::Weaker(format!(
                    "container {container:?} had all of GPU {entry:?}, and now sees the slices that are cut from it"
                )));
                let named = families.iter().filter_map(|family| self.entries.get(&family.source));
                new.extend(named.map(|entry| json!({"name": entry})));
            }
        }
        for (source, (family, requests)) in requests {
            let Some(entry) = self.entries.get(source) else { continue };
            if requests.len() == family.slices.len() {
                new.push(json!({"name": entry}));
                continue;
            }
            if requests.len() > 1 {
                gaps.push(Gap::Weaker(format!(
                    "container {container:?} names claim {entry:?} once for each of its slices, which \
                     `kubectl apply --server-side` refuses; apply it without that flag"
                )));
            }
            new.extend(requests.iter().map(|request| json!({"name": entry, "request": request})));
        }
        new
    }
}
