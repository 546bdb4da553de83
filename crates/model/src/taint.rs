//! Taints and tolerations, which mean the same on nodes and on devices.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Toleration {
    pub key: String,
    pub operator: String,
    pub value: String,
    pub effect: String,
}

impl Taint {
    pub fn is_tolerated_by(&self, tolerations: &[Toleration]) -> bool {
        let covers = |field: &str, value: &str| field.is_empty() || field == value;
        tolerations.iter().any(|it| {
            covers(&it.key, &self.key)
                && covers(&it.effect, &self.effect)
                && (it.operator == "Exists" || it.value == self.value)
        })
    }
}

/// As `kubectl taint` takes it.
impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let equals = if self.value.is_empty() { "" } else { "=" };
        write!(f, "{}{equals}{}:{}", self.key, self.value, self.effect)
    }
}
