use std::time::Duration;

use http::uri::PathAndQuery;
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::{Barrier, watch};
use tokio::task::JoinHandle;
use tonic::{Code, Status};
use tonic_prost::ProstCodec;

use crate::authority::Frames;
use crate::client::{Client, Outcomes, Refused};
use crate::{Claim, Device, DeviceHealth, Driver, Plugin, SocketError, wire};

const DEADLINE: Duration = Duration::from_secs(60);
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// Fails claims named `bad` with their handle as the message; those named `pair` wait for each other.
struct Echo(Barrier, watch::Sender<Vec<DeviceHealth>>);

impl Driver for Echo {
    async fn prepare(&self, claim: Claim) -> anyhow::Result<Vec<Device>> {
        self.unprepare(claim.clone()).await?;
        let cdi_id = format!("{}/{}={}", claim.namespace, claim.name, claim.handle);
        Ok(vec![Device { cdi_id, request: "r".into(), pool: "p".into(), name: "d".into() }])
    }

    async fn unprepare(&self, claim: Claim) -> anyhow::Result<()> {
        if claim.name == "pair" {
            self.0.wait().await;
        }
        if claim.name == "bad" { Err(anyhow::anyhow!(claim.handle)) } else { Ok(()) }
    }

    fn health(&self) -> watch::Receiver<Vec<DeviceHealth>> {
        self.1.subscribe()
    }
}

impl Client {
    /// As a kubelet of 1.34 calls it.
    async fn prepare_v1(&self, claims: &[Claim]) -> Result<Outcomes<Vec<Device>>, Status> {
        let device =
            |wire::Device { request, pool, name, cdi_id }| Device { cdi_id, request, pool, name };
        let split =
            |it: wire::PreparedDevices| (it.devices.into_iter().map(device).collect(), it.error);
        self.batch(wire::PREPARE_V1, claims, split).await
    }

    async fn watch(
        &self,
        method: &'static str,
    ) -> Result<tonic::Streaming<wire::HealthReport>, Status> {
        let mut grpc = tonic::client::Grpc::new(self.0.clone());
        grpc.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
        let path = PathAndQuery::from_static(method);
        let response = grpc.server_streaming(tonic::Request::new(()), path, ProstCodec::default());
        Ok(response.await?.into_inner())
    }
}

struct Served {
    plugin: Plugin,
    client: Client,
    task: JoinHandle<SocketError>,
    health: watch::Sender<Vec<DeviceHealth>>,
    _root: tempfile::TempDir,
}

async fn serve() -> Served {
    let root = tempfile::tempdir().unwrap();
    let plugin = Plugin::new(root.path(), "gpu.example.com");
    // What a killed predecessor leaves behind.
    std::fs::create_dir_all(plugin.directory()).unwrap();
    drop(std::os::unix::net::UnixListener::bind(plugin.node_socket()).unwrap());
    let served = plugin.clone();
    let health = watch::Sender::default();
    let driver = Echo(Barrier::new(2), health.clone());
    let task = tokio::spawn(async move { served.serve(driver).await });
    Served { client: connect(&plugin).await, plugin, task, health, _root: root }
}

async fn connect(plugin: &Plugin) -> Client {
    let retry = async {
        loop {
            match Client::connect(plugin).await {
                Ok(client) => return client,
                Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    };
    tokio::time::timeout(DEADLINE, retry).await.unwrap()
}

fn claim(uid: &str, name: &str, handle: &str) -> Claim {
    Claim { namespace: "ml".into(), name: name.into(), uid: uid.into(), handle: handle.into() }
}

#[tokio::test]
async fn registration_names_the_driver_its_socket_and_the_classic_version() {
    let Served { plugin, _root, .. } = serve().await;
    let registration = Client::dial(&plugin.registration_socket()).await.unwrap();

    let info: wire::PluginInfo = registration.call(wire::GET_INFO, ()).await.unwrap();
    let status = wire::RegistrationStatus { registered: true, error: String::new() };
    registration.call::<_, ()>(wire::NOTIFY_REGISTRATION, status).await.unwrap();

    assert_eq!((&*info.kind, &*info.name), ("DRAPlugin", "gpu.example.com"));
    assert_eq!(info.endpoint, plugin.node_socket().to_str().unwrap());
    assert_eq!(info.supported_versions, ["1.0.0"]);
}

#[tokio::test]
async fn one_claims_failure_does_not_fail_the_others_in_its_batch() {
    let served = serve().await;
    let claims = [claim("a", "good", "h"), claim("b", "bad", "no such GPU"), claim("c", "bad", "")];

    let prepared = served.client.prepare(&claims).await.unwrap();
    let unprepared = served.client.unprepare(&claims).await.unwrap();

    assert_eq!(prepared["a"], Ok(vec!["ml/good=h".into()]));
    assert_eq!(prepared["b"], Err(Refused("no such GPU".into())));
    assert_eq!(
        (&unprepared["a"], &unprepared["b"]),
        (&Ok(()), &Err(Refused("no such GPU".into())))
    );
    assert!(prepared["c"].is_err() && unprepared["c"].is_err(), "an empty error means success");
}

#[tokio::test]
async fn each_advertised_health_service_tells_the_present_health_and_then_each_change() {
    let served = serve().await;
    let plugin = Plugin::v1(&served._root.path().join("v1"), "gpu.example.com");
    let (serving, driver) = (plugin.clone(), Echo(Barrier::new(2), served.health.clone()));
    tokio::spawn(async move { serving.serve(driver).await });
    let client = connect(&plugin).await;
    let registration = Client::dial(&plugin.registration_socket()).await.unwrap();
    let info: wire::PluginInfo = registration.call(wire::GET_INFO, ()).await.unwrap();

    for method in [wire::WATCH_HEALTH_V1, wire::WATCH_HEALTH_ALPHA] {
        assert!(info.supported_versions.iter().any(|it| method.starts_with(&format!("/{it}/"))));
        served.health.send_replace(Vec::new());
        let mut reports = client.watch(method).await.unwrap();
        assert!(reports.message().await.unwrap().unwrap().devices.is_empty());
        for (is_healthy, code) in [(Some(true), 1), (Some(false), 2), (None, 0)] {
            let [pool, name, message] = ["p", "d", "why"].map(String::from);
            served.health.send_replace(vec![DeviceHealth { pool, name, is_healthy, message }]);
            let told = reports.message().await.unwrap().unwrap().devices.remove(0);
            let id = told.device.unwrap();
            assert_eq!(
                (&*id.pool, &*id.name, told.health, &*told.message),
                ("p", "d", code, "why")
            );
        }
    }
}

#[tokio::test]
async fn current_kubelets_hear_which_request_each_device_serves() {
    let served = serve().await;
    let claims = [claim("a", "good", ""), claim("b", "bad", "no such GPU")];

    let prepared = served.client.prepare_v1(&claims).await.unwrap();
    let batch = wire::Batch { claims: vec![claims[0].clone().into()] };
    let beta: wire::Results = served.client.call(wire::PREPARE_BETA, batch).await.unwrap();

    assert_eq!(prepared["a"].as_ref().unwrap()[0].request, "r");
    assert_eq!(prepared["b"], Err(Refused("no such GPU".into())));
    let on_the_wire = b"\x0a\x13\x0a\x01r\x12\x01p\x1a\x01d\x22\x08ml/good=";
    assert_eq!(beta.entries[0].result.as_deref(), Some(&on_the_wire[..]));
}

#[tokio::test]
async fn the_claims_of_a_batch_run_at_once() {
    let served = serve().await;
    let claims = [claim("a", "pair", ""), claim("b", "pair", "")];

    let prepared = tokio::time::timeout(DEADLINE, served.client.prepare(&claims)).await;

    assert_eq!(prepared.unwrap().unwrap().len(), 2);
}

#[tokio::test]
async fn a_successful_unprepare_has_one_entry_with_its_empty_value_on_the_wire() {
    let served = serve().await;
    let claims = vec![claim("a", "good", "").into(), claim("a", "good", "").into()];

    let results: wire::Results =
        served.client.call(wire::UNPREPARE_BATCH, wire::Batch { claims }).await.unwrap();

    assert_eq!(results.encode_to_vec(), [0x0a, 5, 0x0a, 1, b'a', 0x12, 0]);
}

#[tokio::test]
async fn a_kubelet_of_1_27_gets_one_claim_a_call_and_grpc_errors() {
    let served = serve().await;
    let [good, bad] = ["good", "bad"].map(|name| wire::Claim::from(claim("a", name, "h")));

    let prepared: wire::Prepared =
        served.client.call(wire::PREPARE_ONE, good.clone()).await.unwrap();
    served.client.call::<_, ()>(wire::UNPREPARE_ONE, good).await.unwrap();

    assert_eq!(prepared.cdi_ids, ["ml/good=h"]);
    for method in [wire::PREPARE_ONE, wire::UNPREPARE_ONE] {
        let error = served.client.call::<_, ()>(method, bad.clone()).await.unwrap_err();
        assert_eq!((error.code(), error.message()), (Code::Unknown, "h"));
    }
}

#[tokio::test]
async fn the_resource_stream_of_1_30_is_unimplemented_so_that_the_kubelet_stops_asking() {
    let served = serve().await;

    let answer = served.client.call::<_, ()>("/v1alpha3.Node/NodeListAndWatchResources", ()).await;

    assert_eq!(answer.unwrap_err().code(), Code::Unimplemented);
}

#[tokio::test]
async fn deleted_sockets_come_back_and_stopping_removes_them() {
    let Served { plugin, task, _root, .. } = serve().await;

    std::fs::remove_dir_all(plugin.registration_socket().parent().unwrap()).unwrap();
    let prepared = connect(&plugin).await.prepare(&[claim("a", "good", "")]).await.unwrap();
    assert!(prepared["a"].is_ok());

    task.abort();
    task.await.unwrap_err();
    assert!(!plugin.registration_socket().exists() && !plugin.node_socket().exists());
}

#[tokio::test]
async fn a_socket_that_cannot_be_made_is_named() {
    let root = tempfile::NamedTempFile::new().unwrap();

    let error = Plugin::new(root.path(), "d")
        .serve(Echo(Barrier::new(2), watch::Sender::default()))
        .await
        .to_string();

    assert!(error.contains("plugins/d/plugin.sock: Not a directory"), "{error}");
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// An HPACK literal that joins the dynamic table, with a name from the static one.
fn literal(name: u8, value: &[u8]) -> Vec<u8> {
    let length = match value.len() as u8 {
        short @ ..127 => vec![short],
        long => vec![127, long - 127],
    };
    [&[0x40 | name], &length[..], value].concat()
}

/// Sends GetInfo twice as gRPC-go does: with literal headers, then with indexes to them.
async fn answers_twice(plugin: &Plugin, authority: &[u8]) -> bool {
    let (post_http, path) = ([0x83, 0x86], literal(4, wire::GET_INFO.as_bytes()));
    let first = [&post_http, &path[..], authority, &literal(31, b"application/grpc")].concat();
    let second = [0x83, 0x86, 0xc0, 0xbf, 0xbe];
    let mut stream = UnixStream::connect(plugin.registration_socket()).await.unwrap();
    stream.write_all(&[PREFACE, &frame(4, 0, 0, &[])].concat()).await.unwrap();
    for (id, block) in [(1, &first[..]), (3, &second)] {
        stream
            .write_all(&[frame(1, 4, id, block), frame(0, 1, id, &[0; 5])].concat())
            .await
            .unwrap();
        loop {
            let mut header = [0; 9];
            stream.read_exact(&mut header).await.unwrap();
            let mut payload = vec![0; usize::from(u16::from_be_bytes([header[1], header[2]]))];
            stream.read_exact(&mut payload).await.unwrap();
            match header[3] {
                0 if payload.windows(9).any(|text| text == b"DRAPlugin") => break,
                3 | 7 => return false, // RST_STREAM, GOAWAY
                _ => {}
            }
        }
    }
    true
}

#[tokio::test]
async fn a_socket_path_is_accepted_as_the_authority_in_every_form_that_kubelets_send() {
    let served = serve().await;
    let long = "%2Fplugins".repeat(14);
    let authorities = [
        literal(1, b"/var/lib/kubelet/plugins_registry/gpu.sock"),
        literal(1, b"%2Fvar%2Flib%2Fkubelet%2Fplugins_registry%2Fgpu.sock"),
        literal(1, b"%2Fvar%2Flib%2Fkubelet%2Fplugins_registry%2Fdra@gpu.sock"),
        literal(1, long.as_bytes()),
        // "/a/a" in Huffman code
        vec![0x41, 0x83, 0x60, 0x6c, 0x0f],
    ];

    for authority in authorities {
        assert!(answers_twice(&served.plugin, &authority).await, "{}", authority.escape_ascii());
    }
}

#[test]
fn only_the_authority_is_masked_however_frames_and_reads_are_cut() {
    let connection = |authority: &[u8]| {
        let lookalike = literal(1, b"/kept");
        let named = [&[0x00, 1, b'n', lookalike.len() as u8], &lookalike[..]].concat();
        let table_size = [0x3f, 0xe1, 0x1f];
        let block = [&table_size, &named[..], &literal(1, authority), &literal(4, b"/p")].concat();
        let (head, tail) = block.split_at(block.len() - 7);
        let padded = [&[lookalike.len() as u8], &[0x41; 5][..], head, &lookalike].concat();
        [PREFACE, &frame(0, 0, 1, &lookalike), &frame(1, 0x28, 3, &padded), &frame(9, 4, 3, tail)]
            .concat()
    };

    for read_size in 1..100 {
        let (mut bytes, mut frames) = (connection(b"/a/b.sock"), Frames::new());
        bytes.chunks_mut(read_size).for_each(|read| frames.mask(read));
        assert_eq!(bytes, connection(b"xxxxxxxxx"), "reads of {read_size} bytes");
    }
}
