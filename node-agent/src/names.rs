//! How messages name claims and slices, and which names are safe to use in a path or a URL.

use gpu_dra_crds::{ClaimInfo, Placement};

pub(crate) fn named(claim: &ClaimInfo) -> String {
    match claim.name.as_str() {
        "" => claim.uid.clone(),
        name => format!("{}/{name} ({})", claim.namespace, claim.uid),
    }
}

pub(crate) fn qualified_name(claim: &ClaimInfo) -> Option<String> {
    (!claim.name.is_empty()).then(|| format!("{}/{}", claim.namespace, claim.name))
}

pub(crate) fn slices(at: Placement) -> String {
    match at.size {
        0 | 1 => format!("slice {}", at.start),
        size => format!("slices {} to {}", at.start, at.start.saturating_add(size - 1)),
    }
}

/// Whether a uid is fit to be part of a file's name and of a CDI id.
pub fn is_plain_uid(uid: &str) -> bool {
    uid.len() <= 64 && is_plain(uid, b"-")
}

fn is_plain(text: &str, punctuation: &[u8]) -> bool {
    let bytes = text.as_bytes();
    [bytes.first(), bytes.last()].iter().all(|end| end.is_some_and(u8::is_ascii_alphanumeric))
        && bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || punctuation.contains(byte))
}

/// Whether a claim's names are fit to be part of a URL.
pub(crate) fn is_readable(claim: &ClaimInfo) -> bool {
    is_plain_uid(&claim.uid) && is_plain(&claim.namespace, b"-") && is_plain(&claim.name, b"-.")
}

pub(crate) fn on_or_off(enabled: bool) -> &'static str {
    if enabled { "on" } else { "off" }
}
