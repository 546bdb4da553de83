//! How a client reaches the API server.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};

/// A name in the API server's certificate, whatever its address.
const SERVER_NAME: &str = "kubernetes";

#[derive(Clone, Debug)]
pub struct Endpoint {
    pub(crate) address: SocketAddr,
    pub(crate) certificate: PathBuf,
}

impl Endpoint {
    /// A client that sends each request once and waits as long as it takes.
    pub fn client(&self, token: &str) -> Result<kube::Client> {
        let mut config = kube::Config::new(format!("https://{}", self.address).parse()?);
        config.root_cert_file = Some(self.certificate.clone());
        // Otherwise each new client also parses the machine's own roots, and fails without them.
        config.root_cert = Some(Vec::new());
        config.tls_server_name = Some(SERVER_NAME.to_owned());
        config.auth_info.token = Some(token.to_owned().into());
        config.read_timeout = None;
        config.default_retry = false;
        Ok(config.try_into()?)
    }

    pub fn write_kubeconfig(&self, path: &Path, token: &str) -> Result<()> {
        let cluster = json!({
            "server": format!("https://{}", self.address),
            "certificate-authority": self.certificate,
            "tls-server-name": SERVER_NAME,
        });
        write_kubeconfig(path, cluster, json!({"token": token}))
    }
}

/// Writes a kubeconfig with one cluster and one user.
pub fn write_kubeconfig(path: &Path, cluster: Value, user: Value) -> Result<()> {
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "dev", "cluster": cluster}],
        "users": [{"name": "dev", "user": user}],
        "contexts": [{"name": "dev", "context": {"cluster": "dev", "user": "dev"}}],
        "current-context": "dev",
    });
    write_json(path, &config)
}

pub(crate) fn write_json(path: &Path, value: &Value) -> Result<()> {
    fs::write(path, format!("{value:#}"))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// 32 random hexadecimal digits and four dashes.
pub(crate) fn random_uuid() -> Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/uuid")?.trim().to_owned())
}
