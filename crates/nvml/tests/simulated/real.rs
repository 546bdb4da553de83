//! NVIDIA's real NVML, as far as it goes without a GPU.
#![expect(unsafe_code, reason = "looking a symbol up loads the library")]

use std::collections::BTreeSet;
use std::path::Path;

use dev_cluster::or_skip;
use dev_cluster::tools::NvidiaDriver;
use gpu_dra_nvml::{ErrorKind, LoadError, Nvml};
use nvml_sim::{KernelModule, Machine, Spec};

/// The functions that `ffi.rs` names and that this library lacks.
fn missing_from(library: &Path) -> BTreeSet<String> {
    let words =
        include_str!("../../src/ffi.rs").split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    let is_type_or_field =
        |word: &str| word == "nvmlReturn" || ["_t", "_st"].iter().any(|it| word.ends_with(it));
    let names = words
        .filter(|it| it.strip_prefix("nvml").is_some_and(|it| it.starts_with(char::is_uppercase)));
    let functions: BTreeSet<_> = names
        .filter(|word| !is_type_or_field(word))
        .flat_map(|name| {
            if name.ends_with("Processes") {
                vec![format!("{name}_v2"), format!("{name}_v3")]
            } else {
                vec![name.into()]
            }
        })
        .collect();
    assert!(functions.len() > 50, "only {functions:?} were found");
    // SAFETY: the library is NVIDIA's or the simulator, and no symbol is used.
    unsafe {
        let library = libloading::Library::new(library).unwrap();
        functions
            .into_iter()
            .filter(|name| library.get::<*const ()>(name.as_bytes()).is_err())
            .collect()
    }
}

#[test]
fn the_real_library_has_every_function_that_we_call_and_an_old_one_lacks_what_the_simulator_lacks()
{
    for branch in [470, 535, 550] {
        let Some(real) = or_skip(NvidiaDriver::fetch(branch)) else { return };
        let folder = tempfile::tempdir().unwrap();
        let simulated =
            Machine::create(&folder, &Spec::new().driver(&format!("{branch}.1"))).unwrap();

        let missing = missing_from(&real.libraries.join("libnvidia-ml.so.1"));

        assert_eq!(missing, missing_from(&simulated.library()), "{branch}");
        assert_eq!(missing.is_empty(), branch != 470, "{missing:?}");
    }
}

#[test]
fn without_the_kernel_module_the_real_library_and_the_simulator_both_say_just_that() {
    let folder = tempfile::tempdir().unwrap();
    let simulated = Machine::create(&folder, &Spec::new()).unwrap();
    simulated.set_kernel_module(KernelModule::NotLoaded).unwrap();
    let Some(real) = or_skip(
        [470, 535, 550]
            .into_iter()
            .map(NvidiaDriver::fetch_to_run_here)
            .collect::<Result<Vec<_>, _>>(),
    ) else {
        return;
    };

    for library in
        real.iter().map(|it| it.libraries.join("libnvidia-ml.so.1")).chain([simulated.library()])
    {
        let error = Nvml::load(&library).unwrap_err();
        assert!(
            matches!(error, LoadError::Init { cause, .. } if cause.kind == ErrorKind::DriverNotLoaded),
            "{error}"
        );
    }
}
