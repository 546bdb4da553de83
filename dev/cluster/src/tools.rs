//! Finds or fetches the programs that a cluster is made of.

mod cache;
mod debian;
mod nvidia;
mod releases;
#[cfg(test)]
mod tests;
mod version;

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

pub use self::nvidia::NvidiaDriver;
pub use self::releases::sha256;
pub use self::version::Version;
use crate::Unavailable;
use crate::process::output;

/// Where programs may come from, in order of preference.
#[derive(Clone, Debug)]
pub struct Sources {
    pub(crate) cache: PathBuf,
    /// Folders of Kubernetes programs that the user supplies, one for each version.
    supplied: Vec<PathBuf>,
    conda: Option<PathBuf>,
    releases: releases::Sites,
}

#[derive(Clone, Debug)]
pub struct Kubernetes {
    pub version: Version,
    /// Holds the three servers, the kubelet and kubectl.
    pub bin: PathBuf,
    pub etcd: PathBuf,
}

/// The folders that hold what runs containers.
#[derive(Clone, Debug)]
pub struct ContainerRuntime {
    pub containerd: PathBuf,
    pub runc: PathBuf,
    pub cni: PathBuf,
}

impl Sources {
    pub fn from_environment() -> Result<Self> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let cache = variable("XDG_CACHE_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".cache")));
        let cache = cache.context("there is no home folder for the cache; set XDG_CACHE_HOME")?;
        let supplied = variable("K8S_BIN")
            .map(|list| env::split_paths(&list).map(std::path::absolute).collect());
        let path = variable("PATH").unwrap_or_default();
        Ok(Self {
            cache: std::path::absolute(cache.join("gpu-dra"))?,
            supplied: supplied.unwrap_or(Ok(Vec::new())).context("K8S_BIN has an empty entry")?,
            conda: ["micromamba", "mamba", "conda"]
                .iter()
                .find_map(|name| find_program(name, &path)),
            releases: releases::Sites::default(),
        })
    }

    pub fn kubernetes(&self, version: Version) -> Result<Kubernetes> {
        let bin = if self.supplied.is_empty() {
            self.fetch_kubernetes(version)?
        } else {
            self.find_supplied(version)?
        };
        let etcd = if bin.join("etcd").is_file() { bin.clone() } else { self.fetch_etcd()? };
        Ok(Kubernetes { version, bin, etcd: etcd.join("etcd") })
    }

    pub fn container_runtime(&self) -> Result<ContainerRuntime> {
        // conda-forge has no containerd.
        let containerd =
            cache::provide(&self.cache, "containerd-1.7", |dir| match debian::mirror() {
                Some(mirror) => debian::programs(&mirror, &["containerd"], dir),
                None => self.releases.containerd(dir),
            })?;
        let runc = self.fetch("runc-1", &["runc"], |dir| self.releases.runc(dir))?;
        let cni = self
            .fetch("cni-plugins-1.3", &["cni-plugins=1.3"], |dir| self.releases.cni_plugins(dir))?;
        Ok(ContainerRuntime {
            containerd: containerd.join("bin"),
            runc: runc.join("bin"),
            cni: cni.join("lib/cni"),
        })
    }

    pub fn helm(&self) -> Result<PathBuf> {
        let dir = self.fetch("helm-3.19", &["kubernetes-helm=3.19"], |dir| self.releases.helm(dir));
        Ok(dir?.join("bin/helm"))
    }

    /// The folder that holds `prometheus` and `promtool`.
    pub fn prometheus(&self) -> Result<PathBuf> {
        // conda-forge has no promtool.
        let dir = cache::provide(&self.cache, "prometheus-2.53", |dir| match debian::mirror() {
            Some(mirror) => debian::programs(&mirror, &["prometheus", "promtool"], dir),
            None => self.releases.prometheus(dir),
        });
        Ok(dir?.join("bin"))
    }

    /// The folder `name` of the cache, which `build` fills once. A build takes minutes, so it has
    /// another lock than the downloads.
    pub fn built(&self, name: &str, build: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        cache::provide(&self.cache.join("built"), name, build)
    }

    fn find_supplied(&self, version: Version) -> Result<PathBuf> {
        for dir in &self.supplied {
            let printed = output(Command::new(dir.join("kube-apiserver")).arg("--version"))
                .context("K8S_BIN must list folders of Kubernetes programs, separated by colons")?;
            if printed.contains(&format!("v{version}.")) {
                return Ok(dir.clone());
            }
        }
        Err(Unavailable(format!(
            "K8S_BIN has no Kubernetes {version}; add its folder after a colon, or unset it"
        ))
        .into())
    }

    fn fetch_kubernetes(&self, version: Version) -> Result<PathBuf> {
        let (name, release) = (format!("kubernetes-{}", version.release()), version.release());
        let download = |dir: &Path| self.releases.kubernetes(release, dir);
        let packages =
            ["server", "node", "client"].map(|part| format!("kubernetes-{part}={release}"));
        let dir = if version.is_on_conda_forge() {
            self.fetch(&name, &packages.each_ref().map(String::as_str), download)?
        } else {
            cache::provide(&self.cache, &name, download)?
        };
        Ok(dir.join("bin"))
    }

    fn fetch_etcd(&self) -> Result<PathBuf> {
        Ok(self.fetch("etcd-3", &["etcd"], |dir| self.releases.etcd(dir))?.join("bin"))
    }

    /// Installs `packages` from conda-forge if there is a client for it, and otherwise calls
    /// `download`.
    fn fetch(
        &self,
        name: &str,
        packages: &[&str],
        download: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        cache::provide(&self.cache, name, |dir| {
            let Some(conda) = &self.conda else { return download(dir) };
            let options = [
                "create",
                "--yes",
                "--quiet",
                "--override-channels",
                "--channel=conda-forge",
                "--prefix",
            ];
            output(Command::new(conda).args(options).arg(dir).args(packages)).map(drop)
        })
    }
}

pub(crate) fn find_program(name: &str, path: &OsStr) -> Option<PathBuf> {
    env::split_paths(path).map(|dir| dir.join(name)).find(|candidate| candidate.is_file())
}

/// This machine's architecture, by its name in Go.
pub fn architecture() -> &'static str {
    match env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}
