//! The devices that the controller has set aside on a node, as it shows them to `kubectl gpu`.

use gpu_dra_crds::Allocation;
use serde::{Deserialize, Serialize};

use crate::key::{Uid, WorkloadId};

const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reservation {
    #[serde(flatten)]
    pub workload: WorkloadId,
    pub uid: Uid,
    pub devices: Vec<Allocation>,
}

#[derive(Serialize, Deserialize)]
struct Annotation {
    version: u32,
    items: Vec<Reservation>,
}

impl Reservation {
    /// The value of the annotation, which is absent while there are none.
    pub fn encode(items: Vec<Self>) -> Option<String> {
        let annotation = Some(Annotation { version: VERSION, items });
        serde_json::to_string(&annotation.filter(|it| !it.items.is_empty())?).ok()
    }

    /// They are only shown, so what cannot be read counts as none.
    pub fn decode(text: &str) -> Vec<Self> {
        let annotation = serde_json::from_str::<Annotation>(text).ok();
        annotation.filter(|it| it.version == VERSION).map(|it| it.items).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Key;

    #[test]
    fn version_1_is_written_and_read() {
        let stored = r#"{"version":1,"items":[{"pod":{"namespace":"ml","name":"train"},"uid":"u","devices":[{"gpu":{"devices":[{"uuid":"GPU-0"}]}}]}]}"#;
        let (workload, devices) =
            (WorkloadId::Pod(Key::new("ml", "train")), vec![Allocation::whole(["GPU-0"])]);
        let all = vec![Reservation { workload, uid: "u".into(), devices }];
        assert_eq!(Reservation::decode(stored), all);
        assert_eq!(Reservation::encode(all).unwrap(), stored);
        assert_eq!(Reservation::decode(&stored.replace(":1,", ":2,")), []);
    }
}
