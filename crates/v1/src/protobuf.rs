//! Changes a claim in the API's protobuf format.
//!
//! The API server refuses any change to a spec or an allocation, and compares their opaque parameters
//! byte for byte. A patch, or a read as JSON, reformats them. Only protobuf brings them back as they were.

use k8s_openapi::api::resource::v1::AllocatedDeviceStatus;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use prost::encoding::{self, DecodeContext, WireType};
use prost::{DecodeError, Message};

use crate::names::DRIVER;

pub const MEDIA_TYPE: &str = "application/vnd.kubernetes.protobuf";
const MAGIC: &[u8] = b"k8s\0";

// The numbers of fields in Kubernetes' `generated.proto` files.
const ENVELOPE_OBJECT: u32 = 2;
const CLAIM_METADATA: u32 = 1;
const CLAIM_STATUS: u32 = 3;
const METADATA_UID: u32 = 5;
const METADATA_VERSION: u32 = 6;
const METADATA_ANNOTATIONS: u32 = 12;
const METADATA_FINALIZERS: u32 = 14;
const STATUS_DEVICES: u32 = 4;
const DEVICE_DRIVER: u32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum RewriteError {
    #[error("the API server's answer is not protobuf")]
    OtherFormat,
    #[error(transparent)]
    Malformed(#[from] DecodeError),
    #[error("the claim has been replaced by another of its name")]
    Replaced,
    #[error("the claim has changed")]
    Changed,
}

#[derive(Message)]
struct MapEntry {
    #[prost(string, tag = 1)]
    key: String,
    #[prost(string, tag = 2)]
    value: String,
}

#[derive(Message)]
struct Device {
    #[prost(string, tag = 1)]
    driver: String,
    #[prost(string, tag = 2)]
    pool: String,
    #[prost(string, tag = 3)]
    device: String,
    #[prost(message, repeated, tag = 4)]
    conditions: Vec<Condition>,
    #[prost(message, optional, tag = 5)]
    data: Option<RawExtension>,
}

#[derive(Message)]
struct Condition {
    #[prost(string, tag = 1)]
    r#type: String,
    #[prost(string, tag = 2)]
    status: String,
    #[prost(message, optional, tag = 4)]
    last_transition_time: Option<Time>,
    #[prost(string, tag = 5)]
    reason: String,
    #[prost(string, tag = 6)]
    message: String,
}

#[derive(Message)]
struct Time {
    #[prost(int64, tag = 1)]
    seconds: i64,
}

#[derive(Message)]
struct RawExtension {
    #[prost(bytes, tag = 1)]
    raw: Vec<u8>,
}

/// The claim with `devices` in place of this driver's entries of `status.devices`. All else stays
/// as it is, also the fields of later versions.
pub fn with_devices(
    answer: &[u8],
    uid: &str,
    devices: Vec<AllocatedDeviceStatus>,
) -> Result<Vec<u8>, RewriteError> {
    let (envelope, claim) = open(answer)?;
    if field(&field(&claim, CLAIM_METADATA)?, METADATA_UID)? != uid.as_bytes() {
        return Err(RewriteError::Replaced);
    }
    let (mut claim, status) = take(&claim, CLAIM_STATUS)?;
    let (mut status, earlier) = take(&status.concat(), STATUS_DEVICES)?;
    for entry in earlier {
        if field(&entry, DEVICE_DRIVER)? != DRIVER.as_bytes() {
            encoding::bytes::encode(STATUS_DEVICES, &entry, &mut status);
        }
    }
    for device in devices {
        encoding::message::encode(STATUS_DEVICES, &Device::from(device), &mut status);
    }
    encoding::bytes::encode(CLAIM_STATUS, &status, &mut claim);
    Ok(wrap(&envelope, &claim))
}

/// The claim with the finalizers and the further annotations of `patch`, if it still has that version.
pub fn with_metadata(answer: &[u8], patch: ObjectMeta) -> Result<Vec<u8>, RewriteError> {
    let (envelope, claim) = open(answer)?;
    let (mut claim, metadata) = take(&claim, CLAIM_METADATA)?;
    let mut metadata = metadata.concat();
    if field(&metadata, METADATA_VERSION)? != patch.resource_version.unwrap_or_default().as_bytes()
    {
        return Err(RewriteError::Changed);
    }
    if let Some(finalizers) = patch.finalizers {
        metadata = take(&metadata, METADATA_FINALIZERS)?.0;
        encoding::string::encode_repeated(METADATA_FINALIZERS, &finalizers, &mut metadata);
    }
    // Of a map's entries with one key, the last counts.
    for (key, value) in patch.annotations.into_iter().flatten() {
        encoding::message::encode(METADATA_ANNOTATIONS, &MapEntry { key, value }, &mut metadata);
    }
    encoding::bytes::encode(CLAIM_METADATA, &metadata, &mut claim);
    Ok(wrap(&envelope, &claim))
}

/// The envelope, and the object in it.
fn open(answer: &[u8]) -> Result<(Vec<u8>, Vec<u8>), RewriteError> {
    let (envelope, object) =
        take(answer.strip_prefix(MAGIC).ok_or(RewriteError::OtherFormat)?, ENVELOPE_OBJECT)?;
    Ok((envelope, object.concat()))
}

fn wrap(envelope: &[u8], object: &Vec<u8>) -> Vec<u8> {
    let mut request = [MAGIC, envelope].concat();
    encoding::bytes::encode(ENVELOPE_OBJECT, object, &mut request);
    request
}

fn field(message: &[u8], number: u32) -> Result<Vec<u8>, DecodeError> {
    Ok(take(message, number)?.1.concat())
}

/// The message without the field of this number, and the field's values.
fn take(mut message: &[u8], number: u32) -> Result<(Vec<u8>, Vec<Vec<u8>>), DecodeError> {
    let (mut rest, mut values) = (Vec::new(), Vec::new());
    while !message.is_empty() {
        let (start, context) = (message, DecodeContext::default());
        let (tag, form): (u32, WireType) = encoding::decode_key(&mut message)?;
        if tag == number {
            encoding::bytes::merge_repeated(form, &mut values, &mut message, context)?;
        } else {
            encoding::skip_field(form, tag, &mut message, context)?;
            rest.extend_from_slice(&start[..start.len() - message.len()]);
        }
    }
    Ok((rest, values))
}

impl From<AllocatedDeviceStatus> for Device {
    fn from(status: AllocatedDeviceStatus) -> Self {
        let AllocatedDeviceStatus { driver, pool, device, conditions, data, .. } = status;
        let conditions = conditions.into_iter().flatten().map(|it| Condition {
            r#type: it.type_,
            status: it.status,
            last_transition_time: Some(Time { seconds: it.last_transition_time.0.as_second() }),
            reason: it.reason,
            message: it.message,
        });
        let data = data.map(|it| RawExtension { raw: it.0.to_string().into() });
        Self { driver, pool, device, conditions: conditions.collect(), data }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(fields: &[(u32, &[u8])]) -> Vec<u8> {
        let mut bytes = Vec::new();
        fields.iter().for_each(|(tag, it)| encoding::bytes::encode(*tag, &it.to_vec(), &mut bytes));
        bytes
    }

    fn claim(devices: &[(&str, &str)]) -> Vec<u8> {
        let mut status = message(&[(1, br#"{ "b": 1, "a": "<" }"#), (9, b"of a later version")]);
        for (driver, name) in devices {
            status
                .extend(message(&[(4, &message(&[(1, driver.as_bytes()), (3, name.as_bytes())]))]));
        }
        let claim = message(&[(1, &message(&[(5, b"u")])), (2, b"spec"), (3, &status)]);
        [MAGIC, &message(&[(1, b"kind"), (2, &claim)])].concat()
    }

    #[test]
    fn f49_nothing_changes_but_our_own_entries() {
        let before = claim(&[(DRIVER, "old"), ("nic.example.com", "eth0")]);
        let new = AllocatedDeviceStatus {
            driver: DRIVER.into(),
            device: "new".into(),
            ..Default::default()
        };
        let after = with_devices(&before, "u", vec![new]).unwrap();
        assert_eq!(after, claim(&[("nic.example.com", "eth0"), (DRIVER, "new")]));

        assert!(matches!(with_devices(&before, "other", vec![]), Err(RewriteError::Replaced)));
        assert!((0..before.len()).all(|end| with_devices(&before[..end], "u", vec![]).is_err()));
    }
}
