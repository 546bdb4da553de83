//! A watch as a stream of whole lists.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use jiff::Timestamp;
use kube::runtime::watcher::{Config, Error, Event, watcher};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use crate::connect::explain;

const PAUSE: Duration = Duration::from_secs(2);

pub type Mirror<T> = BoxStream<'static, Result<Vec<Arc<T>>, Loss>>;

/// Why something is no longer renewed.
#[derive(Clone, Debug, PartialEq)]
pub struct Loss {
    /// When it was last known to be true.
    pub since: Timestamp,
    pub cause: String,
}

/// What `keep` makes of the objects, after each change. It never ends. A watch does not tell when
/// it has caught up, so each failure leads to a new list, and only a failed list is a loss.
pub fn mirror<K, T>(api: Api<K>, config: Config, keep: fn(K) -> Option<T>) -> Mirror<T>
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
    T: Send + Sync + 'static,
{
    let attempt = move |number| {
        let mut events = watcher(api.clone(), config.clone()).boxed();
        let pause = if number == 0 { Duration::ZERO } else { PAUSE };
        let mut has_failed = false;
        let until_failure = stream::poll_fn(move |context| {
            if has_failed {
                return None.into();
            }
            events.poll_next_unpin(context).map(|it| it.inspect(|it| has_failed = it.is_err()))
        });
        stream::once(async move {
            tokio::time::sleep(pause).await;
            until_failure
        })
        .flatten()
    };
    let key = |object: &K| (object.namespace(), object.name_any());
    let (mut kept, mut is_listed, mut broke_at) = (BTreeMap::new(), false, None);
    let mut step = move |event| {
        match event {
            Ok(Event::Init) => (kept, is_listed) = (BTreeMap::new(), false),
            Ok(Event::InitApply(it) | Event::Apply(it)) => {
                kept.insert(key(&it), keep(it).map(Arc::new));
            }
            Ok(Event::Delete(it)) => drop(kept.remove(&key(&it))),
            Ok(Event::InitDone) => (is_listed, broke_at) = (true, None),
            Err(error) => {
                let since = *broke_at.get_or_insert_with(Timestamp::now);
                let is_loss = matches!(error, Error::InitialListFailed(_));
                return is_loss.then(|| Err(Loss { since, cause: explain(&error) }));
            }
        }
        is_listed.then(|| Ok(kept.values().flatten().cloned().collect()))
    };
    let events = stream::iter(0_u64..).flat_map(attempt);
    events.filter_map(move |event| std::future::ready(step(event))).boxed()
}
