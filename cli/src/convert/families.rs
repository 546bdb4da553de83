//! Finds the slices that name one parent in `gpuClaimName`, and gives them one claim.

use std::collections::{BTreeMap, BTreeSet};

use gpu_dra_model::Key;
use gpu_dra_planner::Want;

use super::library::{Library, Source};
use super::pods::Pod;

/// The longest name of a request, and short enough for any object.
const MAX_NAME: usize = 63;

pub struct Family {
    /// The claim or template that takes their place.
    pub source: Source,
    /// The first that uses it.
    pub document: usize,
    pub parent: Source,
    /// What the first pod calls the parent.
    pub parent_entry: String,
    /// By the name of their requests.
    pub slices: Vec<(String, Source)>,
    /// Whether other slices of the same GPUs are in another claim.
    pub is_split: bool,
}

/// One classic claim: a pod's own, by where the pod is and the entry's name, or one that pods share.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    Own(usize, String, String),
    Shared(Key),
}

#[derive(Default)]
pub struct Families {
    all: Vec<Family>,
    /// By the parent, and by where the pod is if the slices are its own.
    by_parent: BTreeMap<(Claim, Option<(usize, String)>), usize>,
    /// Each slice's family and request.
    homes: BTreeMap<Claim, (usize, String)>,
    /// Of the new claims, by whether they are templates and by namespace.
    names: BTreeMap<(bool, String), Labels>,
    /// By family.
    requests: BTreeMap<usize, Labels>,
}

/// DNS labels that differ from each other.
#[derive(Default)]
struct Labels {
    given: BTreeSet<String>,
    /// By how a label begins: the last number that was put after one.
    numbers: BTreeMap<String, usize>,
}

impl Claim {
    fn of(pod: &Pod, entry: &str, source: &Source) -> Self {
        if source.is_template {
            Self::Own(pod.document, pod.pointer.clone(), entry.into())
        } else {
            Self::Shared(source.key.clone())
        }
    }
}

impl Families {
    pub fn of(pods: &[Pod], library: &Library) -> Self {
        let mut families = Self::default();
        for pod in pods {
            for (entry, source) in pod.sources() {
                families.adopt(pod, entry, source, library);
            }
        }
        let mut headed = BTreeMap::<_, usize>::new();
        families.by_parent.keys().for_each(|(parent, _)| *headed.entry(parent).or_default() += 1);
        for ((parent, _), &number) in &families.by_parent {
            let family = &mut families.all[number];
            // Each replica gets its own claim from a template, and they all had one GPU.
            family.is_split =
                headed[parent] > 1 || (family.source.is_template && !family.parent.is_template);
        }
        families
    }

    /// In the order of their documents.
    pub fn all(&self) -> &[Family] {
        &self.all
    }

    /// The family that a pod's entry is a slice of, and its request there.
    pub fn home(&self, pod: &Pod, entry: &str, source: &Source) -> Option<(&Family, &str)> {
        let (family, request) = self.homes.get(&Claim::of(pod, entry, source))?;
        Some((&self.all[*family], request))
    }

    /// The families that a pod's entry is the parent of.
    pub fn headed_by(
        &self,
        pod: &Pod,
        entry: &str,
        source: &Source,
    ) -> impl Iterator<Item = &Family> {
        let parent = Claim::of(pod, entry, source);
        let keys = [(parent.clone(), Some((pod.document, pod.pointer.clone()))), (parent, None)];
        keys.into_iter().filter_map(|key| Some(&self.all[*self.by_parent.get(&key)?]))
    }

    fn adopt(&mut self, pod: &Pod, entry: &str, source: &Source, library: &Library) -> Option<()> {
        let slice = Claim::of(pod, entry, source);
        let ask = library.wish(source).ok().filter(|_| !self.homes.contains_key(&slice))?.ask;
        let (parent_entry, parent) =
            pod.parent(ask.parent_name.as_ref().filter(|_| ask.part.is_none())?)?;
        library.wish(parent).ok().filter(|wish| matches!(wish.ask.want, Want::Gpus { .. }))?;

        let owner = source.is_template.then(|| (pod.document, pod.pointer.clone()));
        let key = (Claim::of(pod, parent_entry, parent), owner);
        let number = *self.by_parent.entry(key).or_insert(self.all.len());
        if number == self.all.len() {
            let named = |name: &str| Source {
                is_template: source.is_template,
                key: Key::new(&pod.key.namespace, name),
            };
            let is_taken = |name: &str| library.names.contains(&named(name));
            let source = if source.is_template || parent.is_template {
                let names = self.names.entry((source.is_template, pod.key.namespace.clone()));
                named(&names.or_default().add(
                    &format!("{}-{parent_entry}", pod.key.name.trim_end_matches('-')),
                    is_taken,
                ))
            } else {
                parent.clone()
            };
            let (parent, parent_entry) = (parent.clone(), parent_entry.into());
            let document = pod.document;
            self.all.push(Family {
                source,
                document,
                parent,
                parent_entry,
                slices: Vec::new(),
                is_split: false,
            });
        }
        let slices = &mut self.all[number].slices;
        let name = if source.is_template { entry } else { &source.key.name };
        let request = self.requests.entry(number).or_default().add(name, |_| false);
        slices.push((request.clone(), source.clone()));
        self.homes.insert(slice, (number, request));
        Some(())
    }
}

impl Labels {
    /// A new one, as near to `wanted` as can be.
    fn add(&mut self, wanted: &str, is_taken: impl Fn(&str) -> bool) -> String {
        let wanted = wanted.to_lowercase().replace(|it: char| !it.is_ascii_alphanumeric(), "-");
        let cut = |room: usize| wanted[..wanted.len().min(MAX_NAME - room)].trim_matches('-');
        let number = self.numbers.entry(cut(8).into()).or_insert(1);
        let mut label = cut(0).to_owned();
        while self.given.contains(&label) || is_taken(&label) {
            *number += 1;
            let suffix = format!("-{number}");
            label = format!("{}{suffix}", cut(suffix.len()));
        }
        self.given.insert(label.clone());
        label
    }
}
