//! Follows the cluster, and notices when it no longer can.

use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use gpu_dra_kube::Change;
use gpu_dra_kube::watch::{served_api, watch_all};
use jiff::Timestamp;
use kube::Client;
use tokio::sync::watch::Sender;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::overview::{Cluster, Loss, Overview};
use crate::connect::explain;

/// Changes are gathered for this long, so that a busy cluster is not summed up after each.
const GATHERING: Duration = Duration::from_millis(500);
const PAUSE: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Feed {
    client: Client,
    changes: BoxStream<'static, Result<Change>>,
    cluster: Cluster,
}

impl Feed {
    /// Starts the watches and waits for their lists.
    pub async fn open(client: &Client) -> Result<Self> {
        probe(client).await?;
        let api = served_api(client).await?;
        let watches = watch_all(client, api, None);
        let silence = stream::once(silence(client.clone())).map(Err);
        let changes = stream::select(watches, silence).boxed();
        let mut feed = Self { client: client.clone(), changes, cluster: Cluster::new(api) };
        while !feed.cluster.is_listed() {
            feed.take_change().await?;
        }
        Ok(feed)
    }

    pub fn first_snapshot(&self) -> Overview {
        self.cluster.overview(&Overview::default())
    }

    /// Never ends. While the cluster is out of reach, the last overview stays and says so.
    pub async fn publish(mut self, overviews: Sender<Overview>) {
        loop {
            if let Err(error) = self.gather().await {
                // A watch does not tell when it has caught up, but a new list does.
                self.changes = stream::empty().boxed();
                self = reopen(&self.client, error, &overviews).await;
            }
            overviews.send_modify(|last| *last = self.cluster.overview(last));
        }
    }

    async fn gather(&mut self) -> Result<()> {
        self.take_change().await?;
        let deadline = Instant::now() + GATHERING;
        while Instant::now() < deadline {
            timeout_at(deadline, self.take_change()).await.unwrap_or(Ok(()))?;
        }
        Ok(())
    }

    async fn take_change(&mut self) -> Result<()> {
        self.cluster.observe(self.changes.next().await.context("the watches have ended")??);
        Ok(())
    }
}

async fn reopen(client: &Client, mut error: Error, overviews: &Sender<Overview>) -> Feed {
    let since = Timestamp::now();
    loop {
        overviews.send_modify(|last| last.loss = Some(Loss { since, cause: explain(&*error) }));
        sleep(PAUSE).await;
        match Feed::open(client).await {
            Ok(feed) => return feed,
            Err(another) => error = another,
        }
    }
}

/// Ends when the API server no longer answers. To a watch, a dead link looks like a quiet cluster.
async fn silence(client: Client) -> Error {
    loop {
        sleep(PAUSE).await;
        if let Err(error) = probe(&client).await {
            return error;
        }
    }
}

async fn probe(client: &Client) -> Result<()> {
    let silent = |_| anyhow!("the API server has not answered for {} s", PATIENCE.as_secs());
    let answer = timeout(PATIENCE, client.apiserver_version()).await.map_err(silent)?;
    answer.map(drop).context("cannot reach the API server")
}
