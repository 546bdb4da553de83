//! Turns claim parameters into what the planner is asked.

pub mod sharing;

use gpu_dra_crds::{
    Compared, ComputeInstanceClaimParametersSpec, GpuClaimParametersSpec, GpuSelector,
    MigDeviceClaimParametersSpec, Operator, Quantity, Sharing,
};
use gpu_dra_planner::{Comparison, Selector, SliceSize, Want, parse_quantity};

use sharing::Shared;

use crate::compute::ComputeProfile;
use crate::reason::Cause;

/// The kinds of object that a claim's parameters can be, by their names in the API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
pub enum ParametersKind {
    #[strum(serialize = "GpuClaimParameters")]
    Gpu,
    #[strum(serialize = "MigDeviceClaimParameters")]
    Mig,
    #[strum(serialize = "ComputeInstanceClaimParameters")]
    Compute,
}

/// A claim's parameters, before the name of its parent is looked up.
#[derive(Clone, Debug, PartialEq)]
pub struct Parameters {
    /// For a compute instance, the slice that it needs to lie in.
    pub want: Want,
    pub part: Option<ComputeProfile>,
    pub parent_name: Option<String>,
    pub sharing: Option<Sharing>,
    pub uninitialized: bool,
}

impl Parameters {
    fn plain(want: Want) -> Self {
        Self { want, part: None, parent_name: None, sharing: None, uninitialized: false }
    }

    /// What a claim without parameters gets.
    pub fn one_gpu() -> Self {
        Self::plain(Want::Gpus { count: 1, selector: None })
    }

    pub fn gpus(spec: &GpuClaimParametersSpec) -> Result<Self, Cause> {
        let count = spec.count.unwrap_or(1);
        if count < 1 {
            return Err(Cause::invalid(format!(
                "count is {count}; make it 1 or more, or leave it out"
            )));
        }
        let count = u32::try_from(count).unwrap_or(u32::MAX);
        let selector = spec.selector.as_ref().map(selector).transpose()?;
        let sharing = sharing::checked(spec.sharing.as_ref(), Shared::Gpus(count))?;
        Ok(Self { sharing, ..Self::plain(Want::Gpus { count, selector }) })
    }

    pub fn slice(spec: &MigDeviceClaimParametersSpec) -> Result<Self, Cause> {
        let size = match (filled(&spec.profile), &spec.memory) {
            (Some(profile), None) => SliceSize::Profile(profile),
            (None, Some(memory)) => SliceSize::Memory(bytes(memory)?),
            _ => {
                return Err(Cause::invalid(
                    "give either profile (such as 1g.10gb) or memory (such as 8Gi)",
                ));
            }
        };
        let selector = spec.selector.as_ref().map(selector).transpose()?;
        let sharing = sharing::checked(spec.sharing.as_ref(), Shared::Slice)?;
        let uninitialized = spec.uninitialized == Some(true);
        if uninitialized && sharing.is_some() {
            return Err(Cause::invalid(
                "an uninitialized slice runs nothing itself; remove sharing",
            ));
        }
        let parent_name = filled(&spec.gpu_claim_name);
        Ok(Self {
            parent_name,
            sharing,
            uninitialized,
            ..Self::plain(Want::Slice { size, selector, parent: None })
        })
    }

    pub fn compute_instance(spec: &ComputeInstanceClaimParametersSpec) -> Result<Self, Cause> {
        let typed = spec.profile.as_deref().unwrap_or_default();
        let Some(profile) = ComputeProfile::parse(typed) else {
            return Err(Cause::invalid(format!(
                "{typed:?} is not the profile of a compute instance; write it like 1c.3g.40gb, \
                 which takes 1 of the 3 compute slices of a 3g.40gb"
            )));
        };
        let Some(parent_name) = filled(&spec.mig_device_claim_name) else {
            return Err(Cause::invalid(
                "give migDeviceClaimName: the pod's MIG claim whose slice is to hold it",
            ));
        };
        let want = Want::Slice {
            size: SliceSize::Profile(profile.slice.clone()),
            selector: None,
            parent: None,
        };
        Ok(Self { part: Some(profile), parent_name: Some(parent_name), ..Self::plain(want) })
    }
}

fn filled(text: &Option<String>) -> Option<String> {
    text.as_deref().map(str::trim).filter(|text| !text.is_empty()).map(String::from)
}

fn bytes(quantity: &Quantity) -> Result<u64, Cause> {
    let text = quantity.to_string();
    parse_quantity(&text).map_err(|_| {
        Cause::invalid(format!("memory {text:?} is not an amount of memory; write it like 8Gi"))
    })
}

fn selector(term: &GpuSelector) -> Result<Selector, Cause> {
    let list = |terms: &Option<Vec<GpuSelector>>| {
        terms.as_ref().map(|terms| terms.iter().map(selector).collect()).transpose()
    };
    let version = |compared: &Option<Compared<String>>,
                   build: fn(Comparison, String) -> Selector| {
        complete(compared).map(|(comparison, value)| build(comparison, value.clone()))
    };
    let memory = complete(&term.memory)
        .map(|(comparison, value)| bytes(value).map(|bytes| Selector::Memory(comparison, bytes)))
        .transpose()?;
    let fields = [
        list(&term.and_expression)?.map(Selector::All),
        list(&term.or_expression)?.map(Selector::Any),
        term.index.map(Selector::Index),
        term.uuid.clone().map(Selector::Uuid),
        term.mig_enabled.map(Selector::MigEnabled),
        term.product_name.clone().map(Selector::ProductName),
        term.brand.clone().map(Selector::Brand),
        term.architecture.clone().map(Selector::Architecture),
        memory,
        version(&term.cuda_compute_capability, Selector::CudaComputeCapability),
        version(&term.driver_version, Selector::DriverVersion),
        version(&term.cuda_driver_version, Selector::CudaDriverVersion),
    ];
    let mut present = fields.into_iter().flatten();
    match (present.next(), present.next()) {
        (Some(only), None) => Ok(only),
        (None, _) => Ok(Selector::Any(Vec::new())),
        _ => {
            Err(Cause::invalid("a selector term has several fields; put each in an andExpression"))
        }
    }
}

fn complete<T>(compared: &Option<Compared<T>>) -> Option<(Comparison, &T)> {
    let compared = compared.as_ref()?;
    let comparison = match compared.operator? {
        Operator::Equals => Comparison::Equals,
        Operator::LessThan => Comparison::LessThan,
        Operator::LessThanOrEqualTo => Comparison::LessThanOrEqualTo,
        Operator::GreaterThan => Comparison::GreaterThan,
        Operator::GreaterThanOrEqualTo => Comparison::GreaterThanOrEqualTo,
    };
    Some((comparison, compared.value.as_ref()?))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn gpus(spec: Value) -> Result<Want, &'static str> {
        Parameters::gpus(&from_value(spec).unwrap())
            .map(|parameters| parameters.want)
            .map_err(|cause| cause.reason.name())
    }

    #[test]
    fn every_selector_field_reaches_the_planner() {
        let compare = |operator, value: Value| json!({"operator": operator, "value": value});
        let terms = json!([
            {"index": 2}, {"uuid": "GPU-a"}, {"productName": "a100"}, {"brand": "tesla"},
            {"architecture": "hopper"},
            {"orExpression": [{"migEnabled": true}, {}, {"memory": {"value": "1Gi"}}]},
            {"memory": compare("GreaterThan", json!("1Ki"))},
            {"memory": compare("LessThanOrEqualTo", json!(4096))},
            {"cudaComputeCapability": compare("Equals", json!("8.0"))},
            {"driverVersion": compare("LessThan", json!("550"))},
            {"cudaDriverVersion": compare("GreaterThanOrEqualTo", json!("12"))},
        ]);
        let nothing = || Selector::Any(vec![]);
        let expected = Selector::All(vec![
            Selector::Index(2),
            Selector::Uuid("GPU-a".into()),
            Selector::ProductName("a100".into()),
            Selector::Brand("tesla".into()),
            Selector::Architecture("hopper".into()),
            Selector::Any(vec![Selector::MigEnabled(true), nothing(), nothing()]),
            Selector::Memory(Comparison::GreaterThan, 1024),
            Selector::Memory(Comparison::LessThanOrEqualTo, 4096),
            Selector::CudaComputeCapability(Comparison::Equals, "8.0".into()),
            Selector::DriverVersion(Comparison::LessThan, "550".into()),
            Selector::CudaDriverVersion(Comparison::GreaterThanOrEqualTo, "12".into()),
        ]);
        assert_eq!(
            gpus(json!({"count": 2, "selector": {"andExpression": terms}})),
            Ok(Want::Gpus { count: 2, selector: Some(expected) })
        );
    }

    #[test]
    fn what_an_older_schema_let_through_is_refused() {
        for spec in [
            json!({"count": 0}),
            json!({"count": -3}),
            json!({"selector": {"index": 0, "brand": "tesla"}}),
            json!({"selector": {"memory": {"operator": "Equals", "value": "lots"}}}),
        ] {
            assert_eq!(gpus(spec.clone()), Err("InvalidParameters"), "{spec}");
        }
    }

    #[test]
    fn sharing_is_carried_unless_it_is_the_default_or_impossible() {
        let carried = |sharing: Value| {
            let parameters =
                Parameters::gpus(&from_value(json!({"count": 2, "sharing": sharing})).unwrap());
            parameters
                .map(|parameters| parameters.sharing.is_some())
                .map_err(|cause| cause.reason.name())
        };
        let slicing = |slice| json!({"timeSlicingConfig": {"timeSlice": slice}});
        let mps = |config: Value| json!({"strategy": "MPS", "mpsConfig": config});
        let limits = |limits: Value| mps(json!({"defaultPerDevicePinnedMemoryLimit": limits}));
        assert_eq!(carried(slicing("Default")), Ok(false));
        for good in [
            slicing("Long"),
            json!({"strategy": "MPS"}),
            limits(json!({"1": "1Mi", "GPU-a": "2Gi"})),
        ] {
            assert_eq!(carried(good.clone()), Ok(true), "{good}");
        }
        for bad in [
            json!({"mpsConfig": {}}),
            json!({"strategy": "MPS", "timeSlicingConfig": {}}),
            mps(json!({"defaultActiveThreadPercentage": 101})),
            mps(json!({"defaultPinnedDeviceMemoryLimit": "1023Ki"})),
            limits(json!({"2": "1Gi"})),
            limits(json!({"0": "much"})),
        ] {
            assert_eq!(carried(bad.clone()), Err("InvalidParameters"), "{bad}");
        }
    }
}
