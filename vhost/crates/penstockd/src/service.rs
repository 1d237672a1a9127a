//! The RPC service. An upgrade closes its gate, and calls that were waiting there go to the successor.

use crate::upgrade;
use control::{Client, Target, UPGRADE};
use serde_json::Value;
use signal_hook::iterator::Handle;
use std::error::Error;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, RwLock, RwLockWriteGuard};
use std::time::{Duration, Instant};

/// How long a process that was replaced stays for its clients.
const LINGER: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(1);

pub struct Service {
    pub target: Arc<Target>,
    pub listener: UnixListener,
    pub rpc_socket: PathBuf,
    /// Where this binary was at start, which is where a package puts the next one.
    pub program: PathBuf,
    /// Whether this process was replaced. Each call holds it for reading.
    gate: RwLock<bool>,
    /// Once it was, whether the successor was heard to be serving.
    pub outcome: OnceLock<bool>,
    /// Ends the main thread's wait.
    signals: Handle,
    /// Each client holds a copy.
    callers: Arc<()>,
}

struct Caller {
    service: Arc<Service>,
    client: Client,
    _counted: Arc<()>,
}

impl rpc::Handler for Caller {
    fn call(&mut self, method: &str, params: Value) -> Result<Value, rpc::Error> {
        match *self.service.gate.read().unwrap() {
            true => return rpc::call(&self.service.rpc_socket, method, params),
            false if method != UPGRADE => return self.client.call(method, params),
            false => {}
        }
        upgrade::hand_over(&self.service, params)
    }
}

impl Service {
    pub fn new(
        target: Arc<Target>,
        listener: UnixListener,
        rpc_socket: PathBuf,
        program: PathBuf,
        signals: Handle,
    ) -> Arc<Self> {
        let (gate, outcome, callers) = Default::default();
        Arc::new(Self { target, listener, rpc_socket, program, gate, outcome, signals, callers })
    }

    /// Accepts clients until this process is replaced.
    pub fn serve(self: Arc<Self>) {
        let admit = || Some(self.gate.read().unwrap()).filter(|is_replaced| !**is_replaced);
        rpc::serve(&self.listener, admit, || Caller {
            service: self.clone(),
            client: Client::new(self.target.clone()),
            _counted: self.callers.clone(),
        });
    }

    /// Waits for a moment with no call, without holding others up meanwhile.
    pub fn close_gate(
        &self,
        timeout: Duration,
    ) -> Result<RwLockWriteGuard<'_, bool>, Box<dyn Error>> {
        let start = Instant::now();
        while start.elapsed() < timeout {
            if let Ok(guard) = self.gate.try_write() {
                return Ok(guard);
            }
            std::thread::sleep(PAUSE);
        }
        Err("another call is still running; try again when it has returned".into())
    }

    /// Waits for an upgrade that is under way, and allows no other. Returns whether there was one.
    pub fn stop_upgrades(&self) -> bool {
        let is_replaced = self.gate.read().unwrap();
        self.target.begin_stopping();
        *is_replaced
    }

    pub fn retire(&self, is_served: bool) {
        let _ = self.outcome.set(is_served);
        self.signals.close();
    }

    /// Waits for the clients to leave.
    pub fn linger(&self) {
        let start = Instant::now();
        while Arc::strong_count(&self.callers) > 1 && start.elapsed() < LINGER {
            std::thread::sleep(PAUSE);
        }
    }
}
