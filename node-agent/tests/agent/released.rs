//! The checkpoints that the release wrote, which `tests/released` keeps.

use std::fs;
use std::path::Path;

use gpu_dra_agent::Checkpoint;
use serde_json::Value;

#[test]
fn every_released_checkpoint_is_read_whole() {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/released/53efbe2");
    for folder in ["classic", "v1"] {
        for name in ["checkpoint-n1.json", "checkpoint-n2.json", "checkpoint-faults.json"] {
            let stored = fs::read(data.join(folder).join(name)).unwrap();
            let checkpoint = Checkpoint::decode(&stored).unwrap();

            let json = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap();
            assert_eq!(json(&checkpoint.encode()), json(&stored), "{folder}/{name}");
        }
    }
}
