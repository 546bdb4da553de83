//! Reads whatever the API server holds, so that one object cannot fail a list or a watch.
//!
//! The server keeps a claim's opaque parameters byte for byte, and Go's parser takes more than
//! ours. So make clients with [`connect`], and list and watch objects as [`Guarded`].

mod guarded;
mod mend;
mod text;

use kube::api::{ListParams, ObjectList};
use kube::client::ClientBuilder;
use kube::core::Request;
use kube::{Api, Client, Config, Resource};
use serde::de::DeserializeOwned;
use tower::util::MapResponseLayer;

pub use guarded::{Flaw, Guarded, Named};

/// A client whose JSON answers can always be split into their items.
pub fn connect(config: Config) -> kube::Result<Client> {
    Ok(ClientBuilder::try_from(config)?.with_layer(&MapResponseLayer::new(text::mend)).build())
}

/// Reads one object from the bytes that the API server sent.
pub fn read<K: DeserializeOwned>(json: &[u8]) -> serde_json::Result<Guarded<K>> {
    serde_json::from_slice(&text::Text::default().next(json.to_vec().into()))
}

/// Visits objects a page at a time, so that neither side holds a large cluster's whole list.
/// `complain` hears of each that has a flaw.
pub async fn pages<K: Resource + Clone + DeserializeOwned>(
    api: &Api<K>,
    choice: ListParams,
    mut complain: impl FnMut(&str),
    mut visit: impl FnMut(Guarded<K>),
) -> kube::Result<()> {
    let (path, client) = (api.resource_url(), api.clone().into_client());
    let (plural, mut page) = (path.rsplit('/').next().unwrap_or(path), choice.limit(500));
    loop {
        let request = Request::new(path).list(&page).map_err(kube::Error::BuildRequest)?;
        let list: ObjectList<Guarded<K>> = client.request(request).await?;
        for item in list.items {
            item.complaint(plural).inspect(|it| complain(it));
            visit(item);
        }
        match list.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => page = page.continue_token(&token),
            None => return Ok(()),
        }
    }
}
