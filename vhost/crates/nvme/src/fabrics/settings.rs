//! The settings that all paths to a subsystem share.

use crate::{Error, InvalidArgument, Options};
use fabrics::nqn;
use fabrics::vendor::HOLDS_WRITES_MARK;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;
use uuid::Uuid;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Settings {
    pub subnqn: String,
    pub hostnqn: String,
    /// Part of the input to the host ID. A target may end an association when the same ID connects
    /// again. That is right after a restart of the daemon, but wrong for a tool that runs beside
    /// it.
    pub instance: String,
    /// How long requests wait for a path before the remote fails for good. -1 means no limit.
    pub ctrlr_loss_timeout_sec: i32,
    pub reconnect_delay_sec: u32,
    /// How long requests wait before they start to fail, while reconnecting continues. Zero means
    /// no limit.
    pub fast_io_fail_timeout_sec: u32,
    /// The time-out for each step of making a connection.
    pub connect_timeout: Duration,
    /// Whether writes may stay in the target's volatile cache.
    pub write_back: bool,
    /// Whether other hosts write to the namespaces too.
    pub shared: bool,
    /// The IDs and UUIDs of the namespaces that the subsystem must have.
    pub namespaces: BTreeMap<u32, Uuid>,
    /// The folder in which a remote records that it may have writes in flight, for the next attach
    /// to find.
    pub record_folder: Option<PathBuf>,
}

impl Settings {
    pub fn new(subnqn: String, options: &Options) -> Self {
        Self {
            subnqn,
            hostnqn: default_host_nqn(),
            instance: Uuid::new_v4().to_string(),
            ctrlr_loss_timeout_sec: options.ctrlr_loss_timeout_sec,
            reconnect_delay_sec: options.reconnect_delay_sec,
            fast_io_fail_timeout_sec: options.fast_io_fail_timeout_sec,
            connect_timeout: Duration::from_secs(5),
            write_back: false,
            shared: false,
            namespaces: BTreeMap::new(),
            record_folder: None,
        }
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        let invalid = |error| Err(Error::Invalid(error));
        for (key, name) in [("subnqn", &self.subnqn), ("hostnqn", &self.hostnqn)] {
            nqn::check(name).map_err(|cause| InvalidArgument::Nqn { key, cause })?;
        }
        if self.subnqn == nqn::DISCOVERY {
            return invalid(InvalidArgument::DiscoverySubsystem);
        }
        if self.ctrlr_loss_timeout_sec < -1 {
            return invalid(InvalidArgument::LossTimeout(self.ctrlr_loss_timeout_sec));
        }
        if self.fast_fail().zip(self.loss()).is_some_and(|(fast, loss)| fast > loss) {
            return invalid(InvalidArgument::FastFailTimeout(self.fast_io_fail_timeout_sec));
        }
        if !(1..=600_000).contains(&self.connect_timeout.as_millis()) {
            return invalid(InvalidArgument::ConnectTimeout(self.connect_timeout));
        }
        Ok(())
    }

    pub(super) fn loss(&self) -> Option<Duration> {
        self.ctrlr_loss_timeout_sec.try_into().ok().map(Duration::from_secs)
    }

    pub(super) fn fast_fail(&self) -> Option<Duration> {
        Some(Duration::from_secs(self.fast_io_fail_timeout_sec.into())).filter(|it| !it.is_zero())
    }

    pub(super) fn reconnect_delay(&self) -> Duration {
        Duration::from_secs(self.reconnect_delay_sec.max(1).into())
    }

    pub(super) fn host_id(&self) -> Uuid {
        let name = format!("{} {}", self.hostnqn, self.instance);
        let mut id = Uuid::new_v5(&Uuid::NAMESPACE_OID, name.as_bytes()).into_bytes();
        id[16 - HOLDS_WRITES_MARK.len()..].copy_from_slice(&HOLDS_WRITES_MARK);
        Uuid::from_bytes(id)
    }
}

/// The NQN that nvme-cli uses on this host, or else one derived from the host's identity.
pub fn default_host_nqn() -> String {
    let read = |path| {
        let text = std::fs::read_to_string(path).ok()?;
        Some(text.trim().to_owned()).filter(|text| !text.is_empty())
    };
    read("/etc/nvme/hostnqn").filter(|text| nqn::check(text).is_ok()).unwrap_or_else(|| {
        // The machine ID is hashed because it should not be exposed on the network.
        let seed = read("/etc/machine-id").or_else(|| read("/proc/sys/kernel/hostname"));
        let seed = format!("penstock host {}", seed.unwrap_or_default());
        let uuid = Uuid::new_v5(&Uuid::NAMESPACE_OID, seed.as_bytes());
        format!("{}{uuid}", nqn::UUID_PREFIX)
    })
}
