//! Claim parameters, which are the same on both APIs.

use gpu_dra_engine::{Engine, ParametersObject};
use gpu_dra_model::{Cause, Key, Parameters, ParametersKind, key};

use crate::protocol::{Kind, Object};

/// Tells the engine of an object, or with `None` of its deletion.
pub(crate) fn set(engine: &mut Engine, kind: Kind, key: &Key, object: Option<Object>) {
    use ParametersKind::{Compute, Gpu, Mig};
    let Some(kind) = [Gpu, Mig, Compute].into_iter().find(|it| kind == (*it).into()) else {
        return;
    };
    let parameters = object.and_then(|object| {
        let metadata = object.metadata();
        let (version, generation) = (key::version_of(metadata), metadata.generation.unwrap_or(0));
        let (spec, status) = match object {
            Object::GpuParameters(it) => (Parameters::gpus(&it.spec), Some(it.status)),
            Object::MigParameters(it) => (Parameters::slice(&it.spec), Some(it.status)),
            Object::ComputeParameters(it) => {
                (Parameters::compute_instance(&it.spec), Some(it.status))
            }
            Object::Malformed(.., error) => (Err(unreadable(key, error)), None),
            _ => return None,
        };
        Some(ParametersObject { version, generation, spec, status })
    });
    engine.set_parameters(kind, key, parameters);
}

pub(crate) fn unreadable(key: &Key, error: String) -> Cause {
    Cause::invalid(format!("{:?} cannot be read ({error}); correct it", key.name))
}
