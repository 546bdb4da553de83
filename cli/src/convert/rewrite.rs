//! Rewrites what pods and their containers say of claims.

use std::collections::{BTreeMap, BTreeSet};

use gpu_dra_planner::Want;
use serde_json::{Value, json};

use super::Gap;
use super::families::{Families, Family};
use super::library::{Library, Source};
use super::pods::Pod;
use crate::json::{items, text};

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

        if let Some(node) =
            spec["nodeName"].as_str().filter(|node| !node.is_empty() && !library.keeps_parameters)
        {
            gaps.push(Gap::Missing(format!(
                "nodeName {node:?} bypasses the scheduler, so in scheduler mode nobody allocates the pod's claims; \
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
        let ask = library.wish(source).ok().filter(|_| !library.keeps_parameters)?.ask;
        let (entry, slice) = self.parent(ask.parent_name.as_ref()?)?;
        let slice = library.wish(slice).ok()?.ask;
        (matches!(slice.want, Want::Slice { .. }) && slice.part.is_none())
            .then_some((ask.part?.name(), entry))
    }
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
        let (mut new, mut parents, mut seen) = (Vec::new(), Vec::new(), BTreeSet::new());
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
                _ if !seen.insert(reference.to_string()) => {}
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
