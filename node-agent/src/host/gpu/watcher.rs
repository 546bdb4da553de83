//! Waits for one GPU's faults.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use gpu_dra_nvml::{Error, EventKind, Gpu, Result};
use parking_lot::Mutex;

/// How soon a watcher notices that it is to stop.
const EVENT_WAIT: Duration = Duration::from_secs(1);

/// Is told of each fault, with the GPU's UUID.
pub type Report = Arc<dyn Fn(&str, EventKind) + Send + Sync>;

/// A thread that reports one GPU's faults until this is dropped.
pub struct Watcher {
    thread: Option<JoinHandle<()>>,
    shared: Arc<Watch>,
}

#[derive(Default)]
struct Watch {
    is_stopped: AtomicBool,
    /// Why the last wait failed.
    failure: Mutex<Option<Error>>,
}

impl Watcher {
    /// `None` for a GPU that reports no faults.
    pub fn start(gpu: &Gpu, report: Report) -> Result<Option<Self>> {
        let Some(mut events) = gpu.events()? else { return Ok(None) };
        let (uuid, shared) = (gpu.info().uuid.clone(), Arc::<Watch>::default());
        let watch = shared.clone();
        let thread = std::thread::spawn(move || {
            while !watch.is_stopped.load(SeqCst) {
                let event = events.wait(EVENT_WAIT);
                *watch.failure.lock() = event.err();
                match event {
                    Ok(Some(event)) => report(&uuid, event.kind),
                    Ok(None) => {}
                    Err(_) => std::thread::sleep(EVENT_WAIT),
                }
            }
        });
        Ok(Some(Self { thread: Some(thread), shared }))
    }

    /// Returns once the event set is closed.
    pub fn stop(mut self) {
        self.shared.is_stopped.store(true, SeqCst);
        // A thread that has panicked has closed it too.
        let _ = self.thread.take().map(JoinHandle::join);
    }

    pub fn failure(&self) -> Option<Error> {
        *self.shared.failure.lock()
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.shared.is_stopped.store(true, SeqCst);
    }
}
