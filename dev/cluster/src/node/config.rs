//! How a node's containerd and kubelet are configured and started.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, statfs};
use serde_json::json;

use super::Node;
use crate::endpoint::write_json;
use crate::images::PAUSE_IMAGE;
use crate::network::{NODES, PODS, SERVICES, node_address, pod_subnet};
use crate::process::SYSTEM_PATH;

/// In the node's own `/run`, so it can be no other runtime's.
pub(super) const SOCKET: &str = "/run/containerd/containerd.sock";

impl Node {
    pub(super) fn write_configuration(&self) -> Result<()> {
        fs::write(self.dir.join("containerd.toml"), self.containerd_configuration())?;
        let network = json!({
            "cniVersion": "1.0.0",
            "name": "pods",
            "plugins": [{
                "type": "bridge",
                "bridge": "cni0",
                "isGateway": true,
                "ipam": {
                    "type": "host-local",
                    "subnet": pod_subnet(self.number),
                    "routes": [{"dst": SERVICES}, {"dst": PODS}, {"dst": NODES}],
                },
            }],
        });
        write_json(&self.dir.join("cni/pods.conflist"), &network)?;
        let kubelet = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": format!("unix://{SOCKET}"),
            // Logs and exec without client certificates. Only the closed network reaches this port.
            "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
            "authorization": {"mode": "AlwaysAllow"},
            "cgroupDriver": "cgroupfs",
            "failSwapOn": false,
            // Lowering it needs CAP_SYS_RESOURCE.
            "oomScoreAdj": 0,
            "makeIPTablesUtilChains": false,
            "resolvConf": "",
            "volumePluginDir": self.dir.join("volume-plugins"),
            // A collected image could not be pulled again, and the disk is the machine's.
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "1Mi"},
            // A failed prepare is tried again at the next sync; the default is a minute.
            "syncFrequency": "5s",
        });
        write_json(&self.dir.join("kubelet.json"), &kubelet)
    }

    fn containerd_configuration(&self) -> String {
        let (plugins, networks) = (json!(self.shared.runtime.cni), json!(self.dir.join("cni")));
        format!(
            r#"version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE_IMAGE}"
enable_cdi = true
cdi_spec_dirs = ["/var/run/cdi"]
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "{snapshotter}"
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = {plugins}
conf_dir = {networks}
"#,
            snapshotter = self.snapshotter(),
        )
    }

    /// An overlay cannot keep its upper layer on another overlay.
    fn snapshotter(&self) -> &'static str {
        let on_overlay =
            statfs(&self.dir).is_ok_and(|disk| disk.filesystem_type() == OVERLAYFS_SUPER_MAGIC);
        if on_overlay { "native" } else { "overlayfs" }
    }

    pub(super) fn containerd_command(&self) -> Command {
        let runtime = &self.shared.runtime;
        let mut command = Command::new(runtime.containerd.join("containerd"));
        command.arg("--config").arg(self.dir.join("containerd.toml"));
        command.env(
            "PATH",
            format!("{}:{}:{SYSTEM_PATH}", runtime.containerd.display(), runtime.runc.display()),
        );
        command
    }

    pub(super) fn import_command(&self, archive: &Path) -> Command {
        let mut command = Command::new(self.shared.runtime.containerd.join("ctr"));
        command.args([
            "--address",
            SOCKET,
            "--connect-timeout=60s",
            "--namespace=k8s.io",
            "images",
            "import",
        ]);
        command.args(["--snapshotter", self.snapshotter()]).arg(archive);
        command
    }

    pub(super) fn kubelet_command(&self) -> Command {
        let mut command = Command::new(self.shared.programs.bin.join("kubelet"));
        command.arg("--config").arg(self.dir.join("kubelet.json"));
        command.arg("--kubeconfig").arg(self.dir.join("kubeconfig")).args([
            format!("--hostname-override={}", self.name),
            format!("--node-ip={}", node_address(self.number)),
            self.shared.gates.clone(),
            // Nothing reads container statistics here.
            "--housekeeping-interval=5m".to_owned(),
        ]);
        command
    }
}
