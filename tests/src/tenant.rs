//! Seeded objects that a tenant may write and that few would. They are bytes, since some are JSON
//! that only Go reads.

use rand::prelude::*;

/// Stands for a byte that is not UTF-8, until the object is made into bytes.
const BAD_BYTE: char = '\u{1}';

pub struct Tenant(SmallRng);

impl Tenant {
    pub fn new(seed: u64) -> Self {
        Self(SmallRng::seed_from_u64(seed))
    }

    /// A claim of `resource.k8s.io/v1` for one slice, with the request `r0`. With `pool` and
    /// `device` it comes allocated, as only the scheduler could post it.
    pub fn v1_claim(&mut self, name: &str, allocated: Option<(&str, &str)>) -> Vec<u8> {
        let mut opaque = Vec::new();
        if self.0.random_bool(0.7) {
            let sharing = self.sharing();
            let parameters = format!(
                r#"{{ "kind": "MigDeviceConfig", "sharing": {sharing}, "apiVersion": "resource.nvidia.com/v1beta1" }}"#
            );
            opaque.push(("gpu.nvidia.com", parameters));
        }
        if opaque.is_empty() || self.0.random_bool(0.6) {
            let driver =
                if self.0.random_bool(0.15) { "gpu.nvidia.com" } else { "other.example.com" };
            opaque.push((driver, format!(r#"{{"note" : {}, "a": "<"}}"#, self.json())));
        }
        let config = |source: &str| {
            let entry = |(driver, parameters): &(&str, String)| {
                format!(r#"{{{source}"opaque":{{"driver":"{driver}","parameters":{parameters}}}}}"#)
            };
            Vec::from_iter(opaque.iter().map(entry)).join(",")
        };
        let status = allocated.map_or(String::new(), |(pool, device)| {
            let result = format!(
                r#"{{"request":"r0","driver":"gpu.nvidia.com","pool":"{pool}","device":"{device}"}}"#
            );
            let config = config(r#""source":"FromClaim","#);
            format!(r#""allocation":{{"devices":{{"results":[{result}],"config":[{config}]}}}}"#)
        });
        let request = r#"{"name":"r0","exactly":{"deviceClassName":"mig.nvidia.com"}}"#;
        let spec = format!(r#"{{"devices":{{"requests":[{request}],"config":[{}]}}}}"#, config(""));
        self.object(
            "resource.k8s.io/v1",
            "ResourceClaim",
            name,
            &format!(r#""spec":{spec},"status":{{{status}}}"#),
        )
    }

    /// A classic claim for the MigDeviceClaimParameters of its name.
    pub fn classic_claim(&mut self, name: &str) -> Vec<u8> {
        let parameters = format!(
            r#"{{"apiGroup":"gpu.resource.nvidia.com","kind":"MigDeviceClaimParameters","name":"{name}"}}"#
        );
        let spec = format!(
            r#""spec":{{"resourceClassName":"gpu.nvidia.com","parametersRef":{parameters}}}"#
        );
        self.object("resource.k8s.io/v1alpha2", "ResourceClaim", name, &spec)
    }

    /// Some are valid only by an earlier schema, or by none.
    pub fn mig_parameters(&mut self, name: &str) -> Vec<u8> {
        let size = match self.0.random_range(0..8) {
            0 => format!(r#""profile":{}"#, self.text()),
            1 => format!(r#""memory":{}"#, self.quantity()),
            2 => format!(r#""profile":"1g.10gb","selector":{{"index":{}}}"#, self.number()),
            3 => format!(r#""profile":"1g.10gb","gpuClaimName":{}"#, self.text()),
            _ => r#""profile":"1g.10gb""#.into(),
        };
        let spec = format!(r#""spec":{{{size},"sharing":{}}}"#, self.sharing());
        self.object("gpu.resource.nvidia.com/v1alpha1", "MigDeviceClaimParameters", name, &spec)
    }

    fn object(&mut self, version: &str, kind: &str, name: &str, fields: &str) -> Vec<u8> {
        let time = self.one_of(&["2030-01-01T00:00:00Z", "9999-12-31T23:59:59Z"]);
        let manager = format!(
            r#"{{"manager":"m","operation":"Apply","apiVersion":"{version}","time":"{time}","fieldsType":"FieldsV1","fieldsV1":{{"f:unused":{{}}}}}}"#
        );
        let metadata = format!(r#"{{"name":"{name}","managedFields":[{manager}]}}"#);
        let text = format!(
            r#"{{"apiVersion":"{version}","kind":"{kind}","metadata":{metadata},{fields}}}"#
        );
        text.bytes().map(|it| if it == BAD_BYTE as u8 { 0xff } else { it }).collect()
    }

    fn sharing(&mut self) -> String {
        let mps = match self.0.random_range(0..7) {
            0 => format!(r#""defaultActiveThreadPercentage":{}"#, self.number()),
            1..=3 => format!(r#""defaultPinnedDeviceMemoryLimit":{}"#, self.quantity()),
            4 => {
                let key = if self.0.random() { self.text() } else { r#""0""#.into() };
                format!(r#""defaultPerDevicePinnedMemoryLimit":{{{key}:{}}}"#, self.quantity())
            }
            5 => {
                let limits =
                    (0..self.0.random_range(1..400)).map(|it| format!(r#""GPU-{it}":"1Gi""#));
                format!(
                    r#""defaultPerDevicePinnedMemoryLimit":{{{}}}"#,
                    Vec::from_iter(limits).join(",")
                )
            }
            _ => String::new(),
        };
        let strategy = if self.0.random_bool(0.1) { self.text() } else { r#""MPS""#.into() };
        format!(r#"{{"strategy": {strategy}, "mpsConfig": {{{mps}}}}}"#)
    }

    fn json(&mut self) -> String {
        match self.0.random_range(0..6) {
            0 => {
                let depth = self.0.random_range(50..1500);
                format!("{}1{}", "[".repeat(depth), "]".repeat(depth))
            }
            1 => format!("{{{}: 1}}", self.text()),
            2 => self.number(),
            _ => self.text(),
        }
    }

    fn text(&mut self) -> String {
        let text = match self.0.random_range(0..8) {
            0 => "\u{7f}".repeat(3000),
            1 => format!("GPU-{BAD_BYTE}"),
            2 => r"\ud83d".into(),
            _ => {
                self.one_of(&["", r"\udc00é", r"\u0000\n", "😀", "$serde_json::private::RawValue"])
            }
        };
        format!("\"{text}\"")
    }

    fn number(&mut self) -> String {
        let wide = ["4294967296", "9223372036854775807", "99999999999999999999", "1e308", "1e999"];
        let plain = ["0", "-1", "50", "101", "1.5", "50.0"];
        self.one_of(&[&wide[..], &plain].concat())
    }

    fn quantity(&mut self) -> String {
        let plain =
            ["1Gi", "2G", "+1e9", "8GB", "8gi", " 1Gi", r"1Gi\n", "-1Gi", "1e9999", "1", ""];
        match self.0.random_range(0..8) {
            0 => self.number(),
            1 => self.text(),
            2 => format!("\"{}1Gi\"", "0".repeat(3000)),
            _ => format!("\"{}\"", self.one_of(&plain)),
        }
    }

    fn one_of(&mut self, choices: &[&str]) -> String {
        choices[self.0.random_range(0..choices.len())].into()
    }
}
