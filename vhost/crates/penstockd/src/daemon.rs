//! What the main thread, the RPC service and an upgrade share about the running process.

use control::Target;
use signal_hook::iterator::Handle;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

pub struct Daemon {
    pub target: Arc<Target>,
    /// The RPC socket, and its path.
    pub listener: UnixListener,
    pub rpc_socket: PathBuf,
    /// Where this binary was at start-up, which is where a package puts the next one.
    pub program: PathBuf,
    /// Closing it ends the main thread's wait for a signal.
    pub signals: Handle,
    /// Set when an upgrade has replaced this process: whether the new one said that it is serving.
    pub is_successor_serving: OnceLock<bool>,
}

impl Daemon {
    pub fn is_replaced(&self) -> bool {
        self.is_successor_serving.get().is_some()
    }
}
