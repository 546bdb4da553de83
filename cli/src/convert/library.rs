//! The classic objects of the files, and what each claim among them asks for.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, bail, ensure};
use gpu_dra_crds::classic::{AllocationMode, ResourceClaim, ResourceClaimSpec, ResourceClass};
use gpu_dra_crds::names::{CLASS, DRIVER, NODE_STATE_GROUP};
use gpu_dra_crds::{
    ComputeInstanceClaimParameters, DeviceClassParameters, GpuClaimParameters,
    MigDeviceClaimParameters,
};
use gpu_dra_model::{Cause, Key, Parameters};
use serde_json::{Value, json};

use super::{Gap, versions};
use crate::files::Document;
use crate::files::typed::{ResourceClaimTemplate, strictly};
use crate::json::text;

pub struct Input {
    /// The file, for messages.
    pub source: String,
    pub title: String,
    pub key: Key,
    pub object: Value,
    pub role: Role,
}

pub enum Role {
    Claim(Source, ResourceClaimSpec),
    Parameters(ParametersName, Parameters),
    Class(ResourceClass),
    /// With their `sharable`.
    ClassParameters(bool),
    /// Of a version between classic DRA and `v1`: what it becomes, and what is lost.
    Upgraded(Option<Value>, Vec<Gap>),
    /// Something that only its own version has, or that drivers write.
    Obsolete,
    Other,
}

/// A claim or a template, as a pod names it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source {
    pub is_template: bool,
    pub key: Key,
}

/// Their kind, and where they are.
pub type ParametersName = (String, Key);

/// What a classic claim asks of gpu-dra.
pub struct Wish<'a> {
    pub ask: Parameters,
    pub class: &'a str,
    pub is_immediate: bool,
    pub object: &'a Value,
}

/// As in a cluster, the last object of a name counts.
#[derive(Default)]
pub struct Library<'a> {
    claims: BTreeMap<&'a Source, (&'a ResourceClaimSpec, &'a Value)>,
    parameters: BTreeMap<&'a ParametersName, &'a Parameters>,
    pub classes: BTreeMap<&'a str, &'a ResourceClass>,
    pub sharable: BTreeMap<&'a str, bool>,
    /// The claims and templates that are there, classic or not.
    pub names: BTreeSet<Source>,
    /// Whether claims are to name their parameters, rather than take them in.
    pub keeps_parameters: bool,
}

impl Input {
    /// Objects without a namespace are in the one that is given, or else in the only one that the others name.
    pub fn all(documents: Vec<Document>, namespace: Option<&str>) -> Result<Vec<Self>> {
        let named = documents.iter().map(|it| text(&it.object, "/metadata/namespace"));
        let named: BTreeSet<_> = named.filter(|it| !it.is_empty()).collect();
        let only = named.first().copied().filter(|_| named.len() == 1);
        let default = namespace.or(only).unwrap_or("default").to_owned();
        documents.into_iter().map(|document| Self::of(document, &default)).collect()
    }

    fn of(Document { source, object }: Document, default_namespace: &str) -> Result<Self> {
        let field = |pointer| Some(text(&object, pointer)).filter(|it| !it.is_empty());
        let (kind, namespace) = (text(&object, "/kind"), field("/metadata/namespace"));
        let name = field("/metadata/name").or(field("/metadata/generateName")).unwrap_or_default();
        let key = Key::new(namespace.unwrap_or(default_namespace), name);
        let title = format!("{kind} {}", namespace.map_or(name.into(), |_| key.to_string()));
        let role = Role::of(&object, &key).with_context(|| format!("{title} in {source}"))?;
        ensure!(
            matches!(role, Role::Other) || !name.is_empty(),
            "{source} has a {kind} without metadata.name"
        );
        Ok(Self { source, title, key, object, role })
    }
}

impl Role {
    fn of(object: &Value, key: &Key) -> Result<Self> {
        let (version, kind) = (text(object, "/apiVersion"), text(object, "/kind"));
        let parameters = |ask: Result<Parameters, Cause>| {
            Ok(Self::Parameters(
                (kind.into(), key.clone()),
                ask.map_err(|cause| anyhow!(cause.message))?,
            ))
        };
        let claim =
            |is_template, spec| Ok(Self::Claim(Source { is_template, key: key.clone() }, spec));
        let bare = json!({"name": key.name});
        match (version.split('/').next().unwrap_or_default(), kind) {
            _ if version == "resource.k8s.io/v1" => {
                versions::check_not_classic(object).map(|()| Self::Other)
            }
            // Kubernetes 1.34 still serves it in `v1alpha3` only.
            ("resource.k8s.io", "DeviceTaintRule") => Ok(Self::Other),
            (_, "ResourceSlice" | "PodSchedulingContext") if versions::is_between(version) => {
                Ok(Self::Obsolete)
            }
            _ if versions::is_between(version) => {
                versions::upgrade(object).map(|(new, gaps)| Self::Upgraded(new, gaps))
            }
            ("resource.k8s.io", _) if !version.ends_with("/v1alpha2") => bail!(
                "its apiVersion must be resource.k8s.io/v1alpha2, v1alpha3, v1beta1, v1beta2 or v1"
            ),
            (DRIVER, "GpuClaimParameters") => {
                parameters(Parameters::gpus(&strictly::<GpuClaimParameters>(object, bare)?.spec))
            }
            (DRIVER, "MigDeviceClaimParameters") => parameters(Parameters::slice(
                &strictly::<MigDeviceClaimParameters>(object, bare)?.spec,
            )),
            (DRIVER, "ComputeInstanceClaimParameters") => parameters(Parameters::compute_instance(
                &strictly::<ComputeInstanceClaimParameters>(object, bare)?.spec,
            )),
            (DRIVER, "DeviceClassParameters") => {
                let sharable = strictly::<DeviceClassParameters>(object, bare)?.spec.sharable;
                Ok(Self::ClassParameters(sharable.unwrap_or(true)))
            }
            (DRIVER, _) => bail!("gpu-dra knows no such kind in {version}"),
            ("resource.k8s.io", "ResourceClass") => Ok(Self::Class(strictly(object, bare)?)),
            ("resource.k8s.io", "ResourceClaim") => {
                claim(false, strictly::<ResourceClaim>(object, bare)?.spec)
            }
            ("resource.k8s.io", "ResourceClaimTemplate") => {
                claim(true, strictly::<ResourceClaimTemplate>(object, bare)?.spec.spec)
            }
            (NODE_STATE_GROUP, _) => Ok(Self::Obsolete),
            ("resource.k8s.io", _) => Ok(Self::Obsolete),
            _ => Ok(Self::Other),
        }
    }
}

impl Source {
    pub fn kind(&self) -> &'static str {
        if self.is_template { "ResourceClaimTemplate" } else { "ResourceClaim" }
    }

    /// The field of a pod's entry that names it.
    pub fn field(is_template: bool) -> &'static str {
        if is_template { "resourceClaimTemplateName" } else { "resourceClaimName" }
    }

    pub fn title(&self) -> String {
        format!("{} {}", self.kind(), self.key.name)
    }
}

impl<'a> Library<'a> {
    pub fn of(inputs: &'a [Input]) -> Self {
        let mut library = Self::default();
        for Input { key, object, role, .. } in inputs {
            match role {
                Role::Claim(source, spec) => _ = library.claims.insert(source, (spec, object)),
                Role::Parameters(name, ask) => _ = library.parameters.insert(name, ask),
                Role::Class(class) => _ = library.classes.insert(&key.name, class),
                Role::ClassParameters(sharable) => {
                    _ = library.sharable.insert(&key.name, *sharable)
                }
                Role::Upgraded(..) | Role::Obsolete | Role::Other => {}
            }
            let sources = [false, true].map(|is_template| Source { is_template, key: key.clone() });
            library
                .names
                .extend(sources.into_iter().filter(|source| object["kind"] == source.kind()));
        }
        library
    }

    pub fn parameters_of(&self, source: &Source) -> Option<ParametersName> {
        let reference = self.claims.get(source)?.0.parameters_ref.as_ref()?;
        Some((reference.kind.clone(), Key::new(&source.key.namespace, &reference.name)))
    }

    /// The names of the parameters that the classes refer to.
    pub fn class_parameters(&self) -> BTreeSet<&str> {
        self.classes
            .values()
            .filter_map(|class| Some(&*class.parameters_ref.as_ref()?.name))
            .collect()
    }

    /// Or why that cannot be told.
    pub fn wish(&self, source: &Source) -> Result<Wish<'a>> {
        let (spec, object) = *self.claims.get(source).context("it is not in these files")?;
        let (class, reference) = (spec.resource_class_name.as_str(), spec.parameters_ref.as_ref());
        let has_our_parameters = reference.is_some_and(|it| it.api_group == DRIVER);
        match self.classes.get(class) {
            Some(known) if known.driver_name != DRIVER => {
                bail!(
                    "its class belongs to driver {:?}; see that driver's manual",
                    known.driver_name
                );
            }
            None if class != CLASS && !has_our_parameters => {
                bail!("its ResourceClass {class:?} is not in these files; add it with another -f");
            }
            _ if reference.is_some() && !has_our_parameters => {
                bail!("its parametersRef needs apiGroup {DRIVER}");
            }
            _ => {}
        }
        let ask = match self.parameters_of(source) {
            None => Parameters::one_gpu(),
            Some(name) => self.parameters.get(&name).copied().cloned().with_context(|| {
                format!(
                    "its {} {:?} are not in these files; add them with another -f",
                    name.0, name.1.name
                )
            })?,
        };
        Ok(Wish {
            ask,
            class,
            is_immediate: spec.allocation_mode == AllocationMode::Immediate,
            object,
        })
    }
}
