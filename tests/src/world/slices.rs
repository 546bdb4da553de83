//! What nodes publish on `resource.k8s.io/v1`, and what the scheduler has picked from it.

use anyhow::{Context, Result, ensure};
use gpu_dra_crds::Handle;
use gpu_dra_v1::names::class_name;
use serde_json::{Value, json};

use super::World;
use crate::build::v1::DRIVER;
use crate::kind;
use crate::manifests::{items, name};

/// A device of a ResourceSlice.
#[derive(Clone, Debug, PartialEq)]
pub struct Published(pub Value);

impl Published {
    pub fn name(&self) -> &str {
        self.0["name"].as_str().unwrap_or_default()
    }

    /// The value of an attribute, whatever its type. Null if there is none.
    pub fn attribute(&self, name: &str) -> &Value {
        let typed = self.0["attributes"][name].as_object();
        typed.and_then(|typed| typed.values().next()).unwrap_or(&Value::Null)
    }

    pub fn is_tainted(&self) -> bool {
        !items(&self.0["taints"]).is_empty()
    }
}

impl World {
    /// The node's ResourceSlices of our driver as they are now, by name.
    pub async fn slices(&self, node: &str) -> Result<Vec<Value>> {
        let selector = format!("spec.nodeName%3D{node},spec.driver%3D{DRIVER}");
        let path = format!("{}?fieldSelector={selector}", self.path(kind::SLICE).await?);
        let list: Value = self.client().request(http::Request::get(path).body(Vec::new())?).await?;
        Ok(items(&list["items"]).to_vec())
    }

    /// Waits until the node's pool is complete and of one generation, and returns its devices.
    pub async fn published(&self, node: &str) -> Result<Vec<Published>> {
        self.until(&format!("the pool of {node}"), async || {
            let slices = self.slices(node).await?;
            let pool = &slices.first().context("it has no slice")?["spec"]["pool"];
            ensure!(
                pool["resourceSliceCount"] == slices.len(),
                "{pool} has {} slices",
                slices.len()
            );
            ensure!(slices.iter().all(|slice| slice["spec"]["pool"] == *pool), "it is changing");
            let devices = slices.iter().flat_map(|slice| items(&slice["spec"]["devices"]));
            Ok(devices.cloned().map(Published).collect())
        })
        .await
    }

    /// Waits until each profile that a node publishes has its class. The scheduler of 1.34 does not
    /// look at a plain request again when its class appears.
    pub async fn profile_classes(&self) -> Result<()> {
        let states = self.cluster().objects().list(kind::NODE_STATE).await?;
        for state in states.into_iter().filter(|_| self.site.scheduler_allocates()) {
            let devices = self.published(name(&state)).await?;
            for profile in devices.iter().filter_map(|it| it.attribute("profile").as_str()) {
                self.wait_for(kind::DEVICE_CLASS, &class_name(profile), |_| true).await?;
            }
        }
        Ok(())
    }

    /// Like [`Self::allocated`], for one request of the claim.
    pub async fn allocated_for(&self, claim: &str, request: &str) -> Result<Handle> {
        self.until(&format!("request {request} of claim {claim} to be allocated"), async || {
            let claim = self.get(kind::V1_CLAIM, claim).await?;
            self.v1_handle(&claim, Some(request)).await?.context("it is not")
        })
        .await
    }

    /// A claim's devices in the ledger's form. They are looked up in what is published, and not
    /// with the product's code, whose verdict would be its own.
    pub(super) async fn v1_handle(
        &self,
        claim: &Value,
        request: Option<&str>,
    ) -> Result<Option<Handle>> {
        let is_meant = |result: &&Value| {
            let parent = result["request"].as_str().and_then(|name| name.split('/').next());
            result["driver"] == DRIVER && request.is_none_or(|request| parent == Some(request))
        };
        let results = items(&claim["status"]["allocation"]["devices"]["results"]);
        let results: Vec<_> = results.iter().filter(is_meant).collect();
        let field = "/status/allocation/nodeSelector/nodeSelectorTerms/0/matchFields/0/values/0";
        let Some(node) = results.first().and(claim.pointer(field)).and_then(Value::as_str) else {
            return Ok(None);
        };
        let config = items(&claim["status"]["allocation"]["devices"]["config"]);
        if let Some(handle) =
            config.iter().find_map(|it| it["opaque"]["parameters"]["handle"].as_str())
        {
            return Ok(Some(Handle::decode(handle)?));
        }
        let published =
            match self.slices(node).await?.is_empty() && !self.site.scheduler_allocates() {
                true => self.by_their_names(node, &results).await?,
                false => self.published(node).await?,
            };
        let mut handle = json!({"node": node});
        for result in results {
            let name = &result["device"];
            let device = published.iter().find(|device| name == device.name());
            let device =
                device.with_context(|| format!("{name} is allocated but not published"))?;
            let (list, entry) = match device.attribute("profile").as_str() {
                None => ("gpu", json!({"uuid": device.attribute("uuid")})),
                Some(profile) => ("mig", self.slice_entry(node, device, profile).await?),
            };
            let devices = &mut handle[list]["devices"];
            *devices = items(devices).iter().cloned().chain([entry]).collect();
        }
        Ok(Some(serde_json::from_value(handle)?))
    }

    /// Where nothing is published: what names such as `gpu-0-mig-1g10gb-19-6` stand for.
    async fn by_their_names(&self, node: &str, results: &[&Value]) -> Result<Vec<Published>> {
        let status = self.node_state(node).await?.status;
        let read = |result: &&Value| {
            let name = result["device"].as_str()?;
            let (whole, cut) = name.split_once("-mig-").unwrap_or((name, ""));
            let gpu = status.gpus().find(|it| {
                it.device_name.clone().unwrap_or(format!("gpu-{}", it.index)) == whole
            })?;
            let written = cut.rsplitn(3, '-').nth(2);
            let mut profiles = status.profiles_of(&gpu.product_name).map(|it| &it.profile);
            let profile =
                profiles.find(|it| Some(&*it.replace('.', "").replace('+', "-")) == written);
            let text = |value: &str| json!({"string": value});
            let attributes = json!({
                "uuid": text(&gpu.uuid), "parentUUID": text(&gpu.uuid), "productName": text(&gpu.product_name),
                "profile": profile.map(|it| text(it)),
            });
            Some(Published(json!({"name": name, "attributes": attributes})))
        };
        Ok(results.iter().filter_map(read).collect())
    }

    async fn slice_entry(&self, node: &str, device: &Published, profile: &str) -> Result<Value> {
        let start: u32 = device.name().rsplit('-').next().unwrap_or_default().parse()?;
        let status = self.node_state(node).await?.status;
        let offered = status.allocatable_devices.iter().filter_map(|device| device.mig.as_ref());
        let placement = offered
            .filter(|it| {
                it.profile == profile && *device.attribute("productName") == it.parent_product_name
            })
            .flat_map(|it| &it.placements)
            .find(|placement| placement.start == start)
            .with_context(|| format!("{node} has no {profile} at {start}"))?;
        Ok(
            json!({"parentUUID": device.attribute("parentUUID"), "profile": profile, "placement": placement}),
        )
    }
}
