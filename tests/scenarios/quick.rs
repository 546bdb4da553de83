//! The scenarios that `cargo xtask test` runs without `--all`.

pub const NAMES: &[&str] = &[
    "examples::slices_are_cut_by_profile_and_by_size_from_one_gpu@1.30",
    "v1::manifests::the_examples_run@1.34",
];
