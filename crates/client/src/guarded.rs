//! An object that is read as far as it can be.

use std::borrow::Cow;
use std::collections::BTreeSet;

use kube::api::ObjectMeta;
use kube::runtime::watcher::Event;
use kube::{Resource, ResourceExt};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use serde_path_to_error::{Path, Segment};

use crate::mend::mended;

/// After this many, nothing is kept but what tells the object from others.
const MOST_LOSSES: usize = 16;
const LONGEST_CAUSE: usize = 300;

/// Reading it does not fail, so it cannot take the other items of its list or watch with it.
#[derive(Clone, Debug)]
pub struct Guarded<K> {
    pub object: K,
    pub flaw: Option<Flaw>,
}

#[derive(Clone, Debug)]
pub struct Flaw {
    /// Such as `it holds text that is not Unicode`.
    pub cause: String,
    /// The fields that were left out, such as `spec.count`. There are none if stand-ins would do.
    pub lost: Vec<String>,
}

impl Flaw {
    /// Whether this field was left out, or one inside it or around it.
    pub fn affects(&self, field: &str) -> bool {
        self.lost.iter().any(|lost| lost.starts_with(field) || field.starts_with(lost))
    }

    /// For a ResourceClaim of either API: whether it may hold devices that it does not show.
    pub fn hides_allocation(&self) -> bool {
        let fields = ["metadata", "status.allocation", "status.driverName", "status.reservedFor"];
        fields.iter().any(|field| self.affects(field))
    }
}

impl<K: Resource> Guarded<K> {
    /// Names the object and its flaw, if it has one.
    pub fn complaint(&self, plural: &str) -> Option<String> {
        let Flaw { cause, lost } = self.flaw.as_ref()?;
        let place = self.namespace().map(|it| format!(" in namespace {it}")).unwrap_or_default();
        let aside = if lost.is_empty() { "That part" } else { "What cannot be read" };
        Some(format!(
            "cannot read all of {plural}/{}{place}: {cause}. {aside} is set aside, and no other \
             object is affected; correct or delete this one",
            self.name_any()
        ))
    }
}

/// The objects of a watch that have been complained of, by uid.
#[derive(Default)]
pub struct Named(BTreeSet<Option<String>>);

impl Named {
    /// The complaint, unless it has been made since the watch last listed.
    pub fn news<K: Resource>(&mut self, plural: &str, event: &Event<Guarded<K>>) -> Option<String> {
        match event {
            Event::Apply(it) | Event::InitApply(it) if it.flaw.is_some() => {
                return it.complaint(plural).filter(|_| self.0.insert(it.uid()));
            }
            Event::Apply(it) | Event::Delete(it) => _ = self.0.remove(&it.meta().uid),
            Event::Init => self.0.clear(),
            Event::InitApply(_) | Event::InitDone => {}
        }
        None
    }
}

impl<'de, K: DeserializeOwned> Deserialize<'de> for Guarded<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        match serde_json::from_str(raw.get()) {
            Ok(object) => Ok(Self { object, flaw: None }),
            Err(error) => salvage(raw.get(), &error).map_err(D::Error::custom),
        }
    }
}

impl<K: Serialize> Serialize for Guarded<K> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.object.serialize(serializer)
    }
}

fn salvage<K: DeserializeOwned>(
    json: &str,
    first: &serde_json::Error,
) -> serde_json::Result<Guarded<K>> {
    let (json, found) = mended(json);
    let mut value: Value = serde_json::from_str(&json)?;
    let found = Vec::from_iter(found).join(" and ");
    let mut cause = if found.is_empty() { first.to_string() } else { format!("it holds {found}") };
    let mut lost = Vec::new();
    let object = loop {
        let error = match serde_path_to_error::deserialize(&value) {
            Ok(object) => break object,
            Err(error) => error,
        };
        if lost.is_empty() {
            cause = error.to_string();
        }
        lost.push(error.path().to_string());
        if lost.len() > MOST_LOSSES || remove(&mut value, error.path()).is_none() {
            lost.push(String::new());
            break serde_json::from_value(identity(&value))?;
        }
    };
    // It may quote the object, and goes into logs and Events.
    let cause = cause.chars().filter(|it| !it.is_control()).take(LONGEST_CAUSE).collect();
    Ok(Guarded { object, flaw: Some(Flaw { cause, lost }) })
}

fn remove(mut value: &mut Value, path: &Path) -> Option<Value> {
    let mut steps = path.iter();
    let last = steps.next_back()?;
    for step in steps {
        value = match step {
            Segment::Map { key } => value.get_mut(key)?,
            Segment::Seq { index } => value.get_mut(index)?,
            _ => return None,
        };
    }
    match (last, value) {
        (Segment::Map { key }, Value::Object(fields)) => fields.remove(key),
        (Segment::Seq { index }, Value::Array(items)) if *index < items.len() => {
            Some(items.remove(*index))
        }
        _ => None,
    }
}

fn identity(object: &Value) -> Value {
    let text = |field: &str| object["metadata"][field].as_str();
    let fields = ["name", "namespace", "uid", "resourceVersion"].map(|it| (it, text(it)));
    json!({"metadata": Value::from_iter(fields)})
}

impl<K: Resource> Resource for Guarded<K> {
    type DynamicType = K::DynamicType;
    type Scope = K::Scope;

    fn kind(dynamic: &K::DynamicType) -> Cow<'_, str> {
        K::kind(dynamic)
    }

    fn group(dynamic: &K::DynamicType) -> Cow<'_, str> {
        K::group(dynamic)
    }

    fn version(dynamic: &K::DynamicType) -> Cow<'_, str> {
        K::version(dynamic)
    }

    fn plural(dynamic: &K::DynamicType) -> Cow<'_, str> {
        K::plural(dynamic)
    }

    fn meta(&self) -> &ObjectMeta {
        self.object.meta()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.object.meta_mut()
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::resource::v1::ResourceClaim;

    use super::*;

    fn claim(spec: &str, status: &str) -> Guarded<ResourceClaim> {
        let metadata = r#"{"name": "c", "namespace": "ml", "uid": "u"}"#;
        serde_json::from_str(&format!(
            r#"{{"metadata":{metadata},"spec":{spec},"status":{status}}}"#
        ))
        .unwrap()
    }

    #[test]
    fn a_field_of_the_wrong_type_is_all_that_is_lost() {
        let spec = r#"{"devices": {"requests": [{"name": "r", "exactly": {"count": "two"}}]}}"#;
        let Guarded { object, flaw } = claim(spec, r#"{"allocation": {}, "devices": 1}"#);
        let flaw = flaw.unwrap();
        assert_eq!(flaw.lost, ["spec.devices.requests[0].exactly.count", "status.devices"]);
        assert!(flaw.affects("spec") && !flaw.hides_allocation());
        assert!(object.status.unwrap().allocation.is_some());
        assert_eq!(object.spec.devices.unwrap().requests.unwrap()[0].name, "r");
        assert!(claim("{}", "1").flaw.unwrap().hides_allocation());
    }

    #[test]
    fn an_object_that_is_wrong_throughout_keeps_its_name() {
        let spec = format!(r#"{{"devices": {{"requests": {:?}}}}}"#, [1; 1000]);
        let wrong = claim(&spec, r#"{"allocation": {}}"#);
        assert_eq!(wrong.uid().unwrap(), "u");
        assert!(wrong.flaw.unwrap().hides_allocation());
    }

    #[test]
    fn a_watch_names_an_object_once() {
        let odd = r#"{"devices": {"config": [{"opaque": {"parameters": {"note": "\ud83d"}}}]}}"#;
        let (mut named, event) = (Named::default(), Event::Apply(claim(odd, "{}")));
        let said = named.news("resourceclaims", &event).unwrap();
        assert!(
            said.contains("resourceclaims/c in namespace ml: it holds text that is not"),
            "{said}"
        );
        assert_eq!(named.news("resourceclaims", &event), None);
    }
}
