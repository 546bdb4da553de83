//! Makes the files of a release, without a container engine.
//!
//! No clock, owner or path of the machine goes into them, so the same programs and C library give
//! the same bytes.

mod archive;
mod chart;
mod image;

use std::fmt::Write;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use dev_cluster::tools::{architecture, sha256};

use archive::Archive;
pub use chart::{CLASSIC, SCHEDULER_MODE, V1, helm, render};
pub use image::Repository;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// A name that no registry answers to, so that nobody else's image can be pulled in its place.
pub const DEFAULT_REPOSITORY: &str = "localhost/gpu-dra";

/// The checkout that this was built from.
pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("this package is dev/dist")
}

pub struct Release {
    /// An OCI image layout in a tar file.
    pub image: PathBuf,
    pub chart: PathBuf,
    pub install_yaml: PathBuf,
    /// For scheduler mode, which is what this file has always installed.
    pub install_v1_yaml: PathBuf,
    pub install_v1_controller_yaml: PathBuf,
    pub plugin: PathBuf,
    /// Of the others, for `sha256sum --check`.
    pub checksums: PathBuf,
}

impl Release {
    /// Packages the three binaries in the folder `programs`.
    pub fn write(programs: &Path, repository: &Repository, output: &Path) -> Result<Self> {
        fs::create_dir_all(output)
            .with_context(|| format!("cannot create {}", output.display()))?;
        let platform = format!("linux-{}", architecture());
        let release = Self {
            image: output.join(format!("gpu-dra-image-{VERSION}-{platform}.tar")),
            chart: output.join(format!("gpu-dra-{VERSION}.tgz")),
            install_yaml: output.join("install.yaml"),
            install_v1_yaml: output.join("install-v1.yaml"),
            install_v1_controller_yaml: output.join("install-v1-controller.yaml"),
            plugin: output.join(format!("kubectl-gpu-{VERSION}-{platform}.tar.gz")),
            checksums: output.join("SHA256SUMS"),
        };
        image::build(programs, repository)?.write(&release.image)?;
        chart::package(repository)?.write_gzipped(&release.chart)?;
        for (file, cluster, versions) in [
            (&release.install_yaml, &CLASSIC[..], "1.27 to 1.30"),
            (
                &release.install_v1_yaml,
                &[V1[0], V1[1], SCHEDULER_MODE],
                "1.34 and later in scheduler mode",
            ),
            (&release.install_v1_controller_yaml, &V1, "1.34 and later in controller mode"),
        ] {
            fs::write(file, chart::install_yaml(&release.chart, cluster, versions)?)?;
        }

        let mut plugin = Archive::default();
        plugin.add_program("kubectl-gpu", &programs.join("kubectl-gpu"))?;
        plugin.add_file("LICENSE", &checkout().join("LICENSE"))?;
        plugin.write_gzipped(&release.plugin)?;

        let mut checksums = String::new();
        for file in release.files() {
            let name = file.file_name().unwrap_or_default().display();
            writeln!(checksums, "{}  {name}", sha256(File::open(file)?)?)?;
        }
        fs::write(&release.checksums, checksums)?;
        Ok(release)
    }

    pub fn files(&self) -> [&PathBuf; 6] {
        [
            &self.image,
            &self.chart,
            &self.install_yaml,
            &self.install_v1_yaml,
            &self.install_v1_controller_yaml,
            &self.plugin,
        ]
    }
}
