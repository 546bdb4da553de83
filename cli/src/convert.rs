//! `kubectl gpu convert`: manifests of any older version as `resource.k8s.io/v1` ones. Only `run` does I/O.
//!
//! A classic claim becomes a claim with one request, which takes in its parameters. The slices that name one parent become
//! one claim with a request for each, because a constraint cannot reach from one claim to another.
//! Where the controller allocates, a claim can name its parameters instead, and then nothing is merged.

mod cel;
mod claims;
mod cluster;
mod families;
mod library;
mod pods;
mod rewrite;
#[cfg(test)]
mod tests;
mod versions;

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::Answer;
use crate::files::{self, Document};
use crate::json::{NamesFirst, text};
use crate::output::{self, complain, plain};
pub use cluster::for_cluster;
use families::Families;
use library::{Input, Library, Role, Source};
use pods::Pod;

const AS_IT_WAS: &str = "printed as it was: ";

/// Something that `resource.k8s.io/v1` cannot say.
#[derive(Clone, Debug, PartialEq)]
enum Gap {
    /// The containers get the same kind of devices, under a weaker promise.
    Weaker(String),
    /// They would get something else, or nothing.
    Missing(String),
}

/// What is printed for one object: nothing but its gaps, if it has gone into another.
struct Converted {
    /// The file, for messages.
    source: String,
    /// Such as `Pod ml/train`.
    title: String,
    object: Option<Value>,
    gaps: Vec<Gap>,
}

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    files: files::Options,
    /// Let claims go on naming their parameters, which keeps their meaning. That needs controller mode
    #[arg(long)]
    keep_parameters: bool,
}

pub fn run(namespace: Option<String>, options: &Options) -> Result<Answer> {
    let converted =
        convert(files::read(&options.files)?, namespace.as_deref(), options.keep_parameters)?;
    output::print(&yaml(&converted)?)?;
    for (severity, message) in converted.iter().flat_map(Converted::notes) {
        complain(severity, &message);
    }
    Ok(answer(&converted))
}

fn answer(converted: &[Converted]) -> Answer {
    converted.iter().flat_map(|it| &it.gaps).all(|gap| matches!(gap, Gap::Weaker(_))).into()
}

fn convert(
    documents: Vec<Document>,
    namespace: Option<&str>,
    keep_parameters: bool,
) -> Result<Vec<Converted>> {
    ensure!(!documents.is_empty(), "these files hold no Kubernetes object");
    let inputs = Input::all(documents, namespace)?;
    let mut library = Library::of(&inputs);
    library.keeps_parameters = keep_parameters;
    let pods = inputs.iter().enumerate().map(Pod::all_in).collect::<Result<Vec<_>>>()?;
    let pods: Vec<_> = pods.into_iter().flatten().collect();
    let families =
        if keep_parameters { Families::default() } else { Families::of(&pods, &library) };

    let mut converted: Vec<_> = inputs.iter().map(Converted::unchanged).collect();
    let (mut merged, mut alone) = (BTreeSet::new(), BTreeSet::new());
    for pod in &pods {
        let Converted { object, gaps, .. } = &mut converted[pod.document];
        let spec = object.as_mut().and_then(|object| object.pointer_mut(&pod.pointer));
        let kept =
            spec.map(|spec| pod.rewrite(spec, &families, &library, gaps)).unwrap_or_default();
        for (entry, source) in pod.sources() {
            if kept.contains(entry) { &mut alone } else { &mut merged }.insert(source);
        }
    }

    // Parameters go into their claims, unless one of those has to stay as it is.
    let (mut taken_in, mut still_needed) = (BTreeSet::new(), BTreeSet::new());
    for (input, output) in inputs.iter().zip(&mut converted) {
        let Role::Claim(source, _) = &input.role else { continue };
        let is_done = if merged.contains(source) && !alone.contains(source) {
            output.object = None;
            true
        } else {
            output.become_claim(input, source, &library)
        };
        if is_done { &mut taken_in } else { &mut still_needed }
            .extend(library.parameters_of(source));
    }
    let class_parameters = library.class_parameters();
    for (input, output) in inputs.iter().zip(&mut converted) {
        match &input.role {
            Role::Parameters(name, _) if keep_parameters || still_needed.contains(name) => {}
            Role::Parameters(name, _) if taken_in.contains(name) => output.object = None,
            Role::Parameters(..) => output.stays(
                "no claim in these files names it, and parameters are now part of their claims; convert it together \
                 with them",
            ),
            Role::Class(class) => match claims::class(&input.object, class, &library, &mut output.gaps) {
                Ok(class) => output.object = class,
                Err(why) => output.stays(why),
            },
            Role::ClassParameters(_) if class_parameters.contains(&*input.key.name) => output.object = None,
            Role::ClassParameters(sharable) => {
                output.object = None;
                output.gaps.extend((!sharable).then(|| Gap::Weaker(claims::ALWAYS_SHARABLE.into())));
            }
            Role::Upgraded(object, gaps) => {
                if !output.left_out_as_generated(input) {
                    output.object.clone_from(object);
                    output.gaps.extend_from_slice(gaps);
                }
            }
            Role::Obsolete => output.stays("nobody applies such an object with resource.k8s.io/v1; leave it out"),
            Role::Claim(..) | Role::Other => {}
        }
    }

    let (mut all, mut families) = (Vec::new(), families.all().iter().peekable());
    for (document, one) in converted.into_iter().enumerate() {
        while let Some(family) = families.next_if(|it| it.document == document) {
            let (source, title, mut gaps) = (one.source.clone(), family.source.title(), Vec::new());
            let object = Some(claims::merged(family, &library, &mut gaps));
            all.push(Converted { source, title, object, gaps });
        }
        all.push(one);
    }
    Ok(all)
}

impl Converted {
    fn unchanged(input: &Input) -> Self {
        let damaged = input.object.to_string().contains(char::REPLACEMENT_CHARACTER).then(|| {
            Gap::Missing(
                "it has text that is neither UTF-8 nor UTF-16; save the file as UTF-8".into(),
            )
        });
        Self {
            source: input.source.clone(),
            title: input.title.clone(),
            object: Some(input.object.clone()),
            gaps: Vec::from_iter(damaged),
        }
    }

    fn stays(&mut self, why: impl std::fmt::Display) {
        self.gaps.push(Gap::Missing(format!("{AS_IT_WAS}{why}")));
    }

    /// Leaves out a claim that a pod got from a template, and says whether it was one.
    fn left_out_as_generated(&mut self, input: &Input) -> bool {
        let entry =
            text(&input.object, "/metadata/annotations/resource.kubernetes.io~1pod-claim-name");
        if !entry.is_empty() {
            self.object = None;
            self.gaps.push(Gap::Weaker(
                "left out: Kubernetes made it from a template, and will again".into(),
            ));
        }
        !entry.is_empty()
    }

    /// Whether it could.
    fn become_claim(&mut self, input: &Input, source: &Source, library: &Library) -> bool {
        if self.left_out_as_generated(input) {
            return true;
        }
        let claim = claims::single(&input.object, source, library, &mut self.gaps);
        claim.map(|claim| self.object = Some(claim)).inspect_err(|why| self.stays(why)).is_ok()
    }

    fn notes(&self) -> impl Iterator<Item = (&'static str, String)> {
        self.gaps.iter().map(|gap| match gap {
            Gap::Weaker(what) => ("warning", format!("{}: {what}", self.title)),
            Gap::Missing(what) => ("not converted", format!("{}: {what}", self.title)),
        })
    }
}

/// Each gap is also a comment, so that it stays with the saved file.
fn yaml(converted: &[Converted]) -> Result<String> {
    let (mut documents, mut comments) = (Vec::new(), String::new());
    for one in converted {
        comments.extend(
            one.notes().map(|(severity, note)| format!("# {severity}: {}\n", plain(&note))),
        );
        if let Some(object) = &one.object {
            documents.push(
                std::mem::take(&mut comments) + &serde_saphyr::to_string(&NamesFirst(object))?,
            );
        }
    }
    Ok(documents.join("---\n") + &comments)
}
