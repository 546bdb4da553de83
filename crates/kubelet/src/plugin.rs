//! The two sockets through which a kubelet finds and calls a driver.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use futures::TryStreamExt;
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::Server;

use crate::authority::Masked;
use crate::services::{Router, Services};
use crate::{Driver, wire};

const SOCKET_CHECK_PERIOD: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {}: {cause}", path.display())]
pub struct SocketError {
    path: PathBuf,
    cause: io::Error,
}

/// A DRA plugin's place under the kubelet's root folder.
#[derive(Clone, Debug)]
pub struct Plugin {
    kubelet_root: PathBuf,
    driver_name: String,
    versions: &'static [&'static str],
}

impl Plugin {
    /// For classic DRA. `kubelet_root` must have the same path here as for the kubelet.
    pub fn new(kubelet_root: &Path, driver_name: &str) -> Self {
        Self {
            kubelet_root: kubelet_root.into(),
            driver_name: driver_name.into(),
            versions: &["1.0.0"],
        }
    }

    /// For `resource.k8s.io/v1`. A kubelet may be older than its control plane, and know only the beta.
    pub fn v1(kubelet_root: &Path, driver_name: &str) -> Self {
        let versions = &[
            "v1.DRAPlugin",
            "v1beta1.DRAPlugin",
            "v1.DRAResourceHealth",
            "v1alpha1.DRAResourceHealth",
        ];
        Self { versions, ..Self::new(kubelet_root, driver_name) }
    }

    /// The plugin's own folder. It survives restarts and reboots.
    pub fn directory(&self) -> PathBuf {
        self.kubelet_root.join("plugins").join(&self.driver_name)
    }

    pub(crate) fn node_socket(&self) -> PathBuf {
        self.directory().join("plugin.sock")
    }

    pub(crate) fn registration_socket(&self) -> PathBuf {
        self.kubelet_root.join("plugins_registry").join(format!("{}.sock", self.driver_name))
    }

    /// Serves the kubelet until a socket cannot be made. Dropping the future deregisters.
    ///
    /// Sockets of an earlier process are replaced, so the caller must be the only one serving.
    /// A restarted kubelet finds the sockets by itself; if one is deleted, both are made again.
    pub async fn serve(&self, driver: impl Driver) -> SocketError {
        let info = wire::PluginInfo {
            kind: "DRAPlugin".into(),
            name: self.driver_name.clone(),
            endpoint: self.node_socket().to_string_lossy().into_owned(),
            supported_versions: self.versions.iter().map(|it| it.to_string()).collect(),
        };
        let router = Router(Arc::new(Services { driver, info }));
        loop {
            if let Err(error) = self.serve_while_sockets_last(&router).await {
                return error;
            }
            tracing::warn!("a plugin socket was removed; registering with the kubelet again");
        }
    }

    async fn serve_while_sockets_last<D: Driver>(
        &self,
        router: &Router<D>,
    ) -> Result<(), SocketError> {
        // The kubelet may call the node service as soon as it sees the registration socket.
        let (node_file, node) = SocketFile::bind(self.node_socket())?;
        let (registration_file, registration) = SocketFile::bind(self.registration_socket())?;
        let listeners = [node, registration].map(UnixListenerStream::new);
        let connections = futures::stream::select_all(listeners).map_ok(Masked::new);
        let removed = async {
            while node_file.is_in_place() && registration_file.is_in_place() {
                tokio::time::sleep(SOCKET_CHECK_PERIOD).await;
            }
        };
        tokio::select! {
            () = removed => Ok(()),
            ended = Server::builder().serve_with_incoming(router.clone(), connections) => {
                let cause = ended.map_or_else(io::Error::other, |()| io::ErrorKind::BrokenPipe.into());
                Err(SocketError { path: self.node_socket(), cause })
            }
        }
    }
}

/// A socket's file, removed on drop unless something else has taken its name.
struct SocketFile {
    path: PathBuf,
    inode: u64,
}

impl SocketFile {
    fn bind(path: PathBuf) -> Result<(Self, UnixListener), SocketError> {
        let bind = || {
            if let Some(folder) = path.parent() {
                fs::create_dir_all(folder)?;
            }
            // If an old socket cannot be removed, binding fails and says so.
            let _ = fs::remove_file(&path);
            let listener = UnixListener::bind(&path)?;
            fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
            Ok((fs::metadata(&path)?.ino(), listener))
        };
        match bind() {
            Ok((inode, listener)) => Ok((Self { path, inode }, listener)),
            Err(cause) => Err(SocketError { path, cause }),
        }
    }

    fn is_in_place(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode)
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.is_in_place() {
            let _ = fs::remove_file(&self.path);
        }
    }
}
