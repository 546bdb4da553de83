//! mig-parted's format, version v1.

use std::collections::BTreeMap;

use gpu_dra_crds::AllocatableGpu;

use crate::device::{Device, Devices, PciId};
use crate::refusal::quoted;
use crate::yaml::{Field, Value, Yaml};
use crate::{FileError, RefusalCause};

/// The configs of one file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layouts {
    pub(crate) configs: BTreeMap<String, Vec<Entry>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    /// Empty for GPUs of any model.
    filter: Vec<PciId>,
    /// `None` for `all`.
    pub indexes: Option<Vec<u32>>,
    pub mig_enabled: bool,
    pub devices: Devices,
}

impl Layouts {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.configs.keys().map(String::as_str)
    }

    pub fn has(&self, config: &str) -> bool {
        self.configs.contains_key(config)
    }

    pub(crate) fn read(file: &Yaml) -> Result<Self, FileError> {
        let [version, configs] = file.only("the file", ["version", "mig-configs"])?;
        let version = required(file, version, "version: v1")?;
        if version.text() != Some("v1") {
            return Err(version.breaks("version must be v1"));
        }
        let configs = required(file, configs, "mig-configs")?;
        let named = configs.fields().filter(|fields| !fields.is_empty());
        let named = named.ok_or_else(|| configs.breaks("mig-configs must map names to configs"))?;
        Ok(Self { configs: named.iter().map(config).collect::<Result<_, _>>()? })
    }
}

fn config(field: &Field) -> Result<(String, Vec<Entry>), FileError> {
    let name = quoted(&field.key);
    let entries = match &field.value.value {
        Value::List(entries) if !entries.is_empty() => entries.iter().map(Entry::read).collect(),
        _ => Err(field.value.breaks("it must be a list of entries, each starting with a dash")),
    };
    let entries = entries.map_err(|error: FileError| FileError {
        message: format!("config {name}: {}", error.message),
        ..error
    })?;
    Ok((field.key.clone(), entries))
}

impl Entry {
    fn read(entry: &Yaml) -> Result<Self, FileError> {
        let [filter, indexes, enabled, devices] =
            entry.only("an entry", ["device-filter", "devices", "mig-enabled", "mig-devices"])?;
        let indexes = read_indexes(required(entry, indexes, "devices, such as devices: all")?)?;
        let mig_enabled = read_switch(required(entry, enabled, "mig-enabled: true or false")?)?;
        let listed = devices.filter(|devices| !matches!(devices.value, Value::Null));
        if mig_enabled {
            required(entry, listed, "mig-devices; for no instances write mig-devices: {}")?;
        }
        let devices = listed.map_or(Ok(Devices::new()), read_devices)?;
        if let Some(listed) = listed.filter(|_| !mig_enabled && !devices.is_empty()) {
            return Err(FileError::new(listed.line, "mig-devices needs mig-enabled: true"));
        }
        let filter = filter.map_or(Ok(Vec::new()), read_filter)?;
        Ok(Self { filter, indexes, mig_enabled, devices })
    }

    pub fn names(&self, gpu: &AllocatableGpu) -> Result<bool, RefusalCause> {
        if self.indexes.as_ref().is_some_and(|indexes| !indexes.contains(&gpu.index)) {
            return Ok(false);
        }
        let mut verdicts = self.filter.iter().map(|id| id.matches(gpu));
        verdicts.try_fold(self.filter.is_empty(), |any, matches| Ok(any || matches?))
    }
}

fn required<'a>(parent: &Yaml, value: Option<&'a Yaml>, what: &str) -> Result<&'a Yaml, FileError> {
    value.ok_or_else(|| FileError::new(parent.line, format!("missing {what}")))
}

fn scalar<T>(value: &Yaml, rule: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T, FileError> {
    value.text().and_then(|text| parse(text.trim())).ok_or_else(|| value.breaks(rule))
}

fn read_indexes(devices: &Yaml) -> Result<Option<Vec<u32>>, FileError> {
    let Value::List(items) = &devices.value else {
        let rule = "devices must be all, or a list such as [0, 1]";
        return scalar(devices, rule, |text| text.eq_ignore_ascii_case("all").then_some(None));
    };
    let index = |item| scalar(item, "each of devices must be a GPU's index", |it| it.parse().ok());
    items.iter().map(index).collect::<Result<_, _>>().map(Some)
}

fn read_switch(enabled: &Yaml) -> Result<bool, FileError> {
    scalar(enabled, "mig-enabled must be true or false", |text| text.to_lowercase().parse().ok())
}

fn read_filter(filter: &Yaml) -> Result<Vec<PciId>, FileError> {
    let ids = match &filter.value {
        Value::List(ids) => ids.as_slice(),
        Value::Null => &[],
        Value::Text(text) if text.is_empty() => &[],
        _ => std::slice::from_ref(filter),
    };
    let rule = "device-filter must hold PCI ids of device and vendor, such as \"0x20B010DE\"";
    ids.iter().map(|id| scalar(id, rule, PciId::parse)).collect()
}

fn read_devices(listed: &Yaml) -> Result<Devices, FileError> {
    let rule = || listed.breaks("mig-devices must map profiles to counts, such as 1g.5gb: 7");
    let mut devices = Devices::new();
    for Field { line, key, value } in listed.fields().ok_or_else(rule)? {
        let device = Device::parse(key).ok_or_else(|| {
            let examples = "1g.5gb, 1g.5gb+me or 1c.3g.20gb";
            FileError::new(*line, format!("{} is not a profile such as {examples}", quoted(key)))
        })?;
        let rule = format!("the count of {device} must be a whole number");
        let count = scalar(value, &rule, |text| text.parse().ok())?;
        if devices.insert(device.clone(), count).is_some() {
            return Err(FileError::new(*line, format!("{device} is listed twice; keep one")));
        }
    }
    devices.retain(|_, count| *count > 0);
    Ok(devices)
}
