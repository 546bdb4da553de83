//! Relaying a watch so that it can be delayed or ended between two events.

use bytes::{Bytes, BytesMut};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use serde_json::json;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;

use super::{Body, failure};

#[derive(Clone, Default)]
pub(super) struct Control {
    /// Raised to end all open watches.
    pub generation: u64,
    /// Whether they end with 410 Gone, or silently.
    pub expired: bool,
    /// The resources whose events are held back.
    pub paused: Vec<String>,
}

pub(super) fn relay(
    mut upstream: kube::client::Body,
    resource: String,
    mut control: watch::Receiver<Control>,
    generation: u64,
) -> Body {
    let (sender, receiver) = mpsc::channel(16);
    tokio::spawn(async move {
        let mut pending = BytesMut::new();
        loop {
            let now = control.borrow_and_update().clone();
            if now.generation != generation {
                let gone = json!({"type": "ERROR", "object": failure(410, "Expired")});
                if now.expired {
                    let _ = sender.send(Ok(Frame::data(Bytes::from(format!("{gone}\n"))))).await;
                }
                return;
            }
            let flowing = !now.paused.contains(&resource);
            if let Some(end) = pending.iter().rposition(|byte| *byte == b'\n').filter(|_| flowing) {
                let _ = sender.send(Ok(Frame::data(pending.split_to(end + 1).freeze()))).await;
            }
            tokio::select! {
                frame = upstream.frame(), if flowing => match frame {
                    Some(Ok(frame)) => pending.extend_from_slice(frame.data_ref().map_or(&[], |data| data)),
                    _ => return,
                },
                Ok(()) = control.changed() => {}
                () = sender.closed() => return,
            }
        }
    });
    StreamBody::new(ReceiverStream::new(receiver)).boxed_unsync()
}
