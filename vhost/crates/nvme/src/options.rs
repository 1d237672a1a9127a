//! What `bdev_nvme_set_options` sets, under its names.

use serde::{Deserialize, Serialize};
use std::sync::{Arc, Mutex};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnTimeout {
    /// Count it and go on waiting.
    None,
    Reset,
    /// A drive may ignore an abort, so this resets too.
    Abort,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    /// Zero waits for ever.
    pub timeout_us: u64,
    pub action_on_timeout: OnTimeout,
    /// How often a request is tried again after an error or a time-out. -1 has no limit.
    pub bdev_retry_count: i32,
    /// Takes effect at a controller's next attach or reset.
    #[serde(rename = "penstock_use_sgl")]
    pub use_sgl: bool,
    /// For remote drives, from their next connection on.
    pub keep_alive_timeout_ms: u32,
    /// For remote drives that are attached without their own.
    pub ctrlr_loss_timeout_sec: i32,
    pub reconnect_delay_sec: u32,
    pub fast_io_fail_timeout_sec: u32,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            timeout_us: 30_000_000,
            action_on_timeout: OnTimeout::Reset,
            bdev_retry_count: 3,
            use_sgl: true,
            keep_alive_timeout_ms: 5000,
            ctrlr_loss_timeout_sec: 600,
            reconnect_delay_sec: 1,
            fast_io_fail_timeout_sec: 0,
        }
    }
}

/// Options that running controllers follow.
#[derive(Debug, Clone, Default)]
pub struct SharedOptions(Arc<Mutex<Options>>);

impl SharedOptions {
    pub fn get(&self) -> Options {
        *self.0.lock().unwrap()
    }

    pub fn set(&self, options: Options) {
        *self.0.lock().unwrap() = options;
    }
}
