//! The kubelet's side of the protocol, for tests that repeat or race calls as no kubelet will on
//! demand.

use std::collections::BTreeMap;
use std::path::Path;

use http::uri::PathAndQuery;
use prost::Message;
use tonic::Status;
use tonic::transport::{Channel, Endpoint};
use tonic_prost::ProstCodec;

use crate::{Claim, Plugin, wire};

/// Each claim's outcome, by UID.
pub type Outcomes<T> = BTreeMap<String, Result<T, Refused>>;

/// The error that a driver gave for one claim.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Refused(pub String);

#[derive(Clone)]
pub struct Client(pub(crate) Channel);

impl Client {
    /// Asks the registration socket where the node service is, and connects to that.
    pub async fn connect(plugin: &Plugin) -> Result<Self, Status> {
        let registration = Self::dial(&plugin.registration_socket()).await?;
        let info: wire::PluginInfo = registration.call(wire::GET_INFO, ()).await?;
        Self::dial(info.endpoint.as_ref()).await
    }

    pub async fn prepare(&self, claims: &[Claim]) -> Result<Outcomes<Vec<String>>, Status> {
        self.batch(wire::PREPARE_BATCH, claims, |r: wire::Prepared| (r.cdi_ids, r.error)).await
    }

    pub async fn unprepare(&self, claims: &[Claim]) -> Result<Outcomes<()>, Status> {
        self.batch(wire::UNPREPARE_BATCH, claims, |r: wire::Unprepared| ((), r.error)).await
    }

    pub(crate) async fn dial(socket: &Path) -> Result<Self, Status> {
        let connect = async {
            Endpoint::from_shared(format!("unix://{}", socket.display()))?.connect().await
        };
        connect.await.map(Self).map_err(|error| Status::unavailable(format!("{error:?}")))
    }

    pub(crate) async fn call<In: Message + 'static, Out: Message + Default + 'static>(
        &self,
        method: &'static str,
        request: In,
    ) -> Result<Out, Status> {
        let mut grpc = tonic::client::Grpc::new(self.0.clone());
        grpc.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
        let path = PathAndQuery::from_static(method);
        let response = grpc.unary(tonic::Request::new(request), path, ProstCodec::default());
        Ok(response.await?.into_inner())
    }

    pub(crate) async fn batch<R: Message + Default, T>(
        &self,
        method: &'static str,
        claims: &[Claim],
        split: impl Fn(R) -> (T, String),
    ) -> Result<Outcomes<T>, Status> {
        let claims = claims.iter().cloned().map(wire::Claim::from).collect();
        let results: wire::Results = self.call(method, wire::Batch { claims }).await?;
        let outcome = |entry: wire::Entry| {
            let result = entry.result.and_then(|bytes| R::decode(&bytes[..]).ok());
            let (value, error) = split(result.ok_or_else(|| Status::internal("no result"))?);
            Ok((entry.uid, if error.is_empty() { Ok(value) } else { Err(Refused(error)) }))
        };
        results.entries.into_iter().map(outcome).collect()
    }
}

impl From<Claim> for wire::Claim {
    fn from(Claim { namespace, name, uid, handle }: Claim) -> Self {
        Self { namespace, uid, name, handle }
    }
}
