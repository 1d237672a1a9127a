//! The options of `bdev_nvme_set_options`, under the names of its parameters.

use serde::{Deserialize, Serialize};
use std::sync::{Arc, Mutex};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnTimeout {
    /// Count the time-out and keep waiting.
    None,
    Reset,
    /// This resets the drive too, because a drive may ignore an Abort command.
    Abort,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    /// Zero means no time-out.
    pub timeout_us: u64,
    pub action_on_timeout: OnTimeout,
    /// How often a request is retried after an error or a time-out. -1 means no limit.
    pub bdev_retry_count: i32,
    /// Takes effect at a controller's next attach or reset.
    #[serde(rename = "penstock_use_sgl")]
    pub use_sgl: bool,
    /// Applies to remote drives, from their next connection on.
    pub keep_alive_timeout_ms: u32,
    /// This and the next two are the defaults for a remote drive's settings.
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
