//! The RPC service. Calls wait at the target's gate during an upgrade. If that goes through, they
//! are forwarded to the new process, so that no client notices it.

use crate::daemon::Daemon;
use crate::upgrade;
use control::{Client, UPGRADE};
use serde_json::Value;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long a process that was replaced stays to forward its clients' calls.
const LINGER: Duration = Duration::from_secs(2);
const POLL_PERIOD: Duration = Duration::from_millis(1);

pub struct Service {
    pub daemon: Daemon,
    /// Each connection holds a reference, so that they can be counted.
    connections: Arc<()>,
}

struct Connection {
    service: Arc<Service>,
    client: Client,
    _counted: Arc<()>,
}

impl rpc::Handler for Connection {
    fn call(&mut self, method: &str, params: Value) -> Result<Value, rpc::Error> {
        let daemon = &self.service.daemon;
        match daemon.target.gate.enter() {
            Ok(admission) if method == UPGRADE => {
                // An upgrade waits until no call runs, so it must not count as one.
                drop(admission);
                upgrade::hand_over(daemon, params)
            }
            Ok(admission) => self.client.call_admitted(&admission, method, params),
            Err(_) if daemon.is_replaced() => rpc::call(&daemon.rpc_socket, method, params),
            Err(stopping) => Err(stopping.into()),
        }
    }
}

impl Service {
    pub fn new(daemon: Daemon) -> Arc<Self> {
        Arc::new(Self { daemon, connections: Arc::default() })
    }

    /// Accepts clients until this process is replaced. During a shutdown it still accepts them, to
    /// tell them so.
    pub fn serve(self: Arc<Self>) {
        let daemon = &self.daemon;
        let admit = || Some(daemon.target.gate.enter()).filter(|_| !daemon.is_replaced());
        rpc::serve(&daemon.listener, admit, || Connection {
            service: self.clone(),
            client: Client::new(daemon.target.clone()),
            _counted: self.connections.clone(),
        });
    }

    /// Waits a little for the clients to leave.
    pub fn linger(&self) {
        let start = Instant::now();
        while Arc::strong_count(&self.connections) > 1 && start.elapsed() < LINGER {
            std::thread::sleep(POLL_PERIOD);
        }
    }
}
