//! Presents the namespaces of a remote subsystem as bdevs.

use super::Remote;
use crate::backend::{PRODUCT, describe, make};
use crate::{Namespace, RemoteError, State};
use bdev::{
    Backend, Bdev, Capabilities, DataLocation, DataPath, DriveId, Error, Op, PhysicalBlock, Route,
    SpaceWait, WriterLock,
};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

struct RemoteNamespaceBackend {
    drive: Arc<Bdev>,
    remote: Arc<Remote>,
    namespace: Namespace,
    /// A write that finds the target's pool full is held on this host, where its guest can cancel
    /// it.
    space_wait: SpaceWait,
}

impl RemoteNamespaceBackend {
    fn failure(&self, doing: &str, error: crate::Error) -> Error {
        let (errno, fix) = match error {
            crate::Error::Reserved(_) => (
                rustix::io::Errno::BUSY,
                "; stop its guest there, or if that host is dead, call \
                 penstock_bdev_break_writer_lock",
            ),
            crate::Error::Refused { .. } | crate::Error::Failed(_) => (rustix::io::Errno::IO, ""),
            _ => (rustix::io::Errno::HOSTUNREACH, ""),
        };
        let what = format!("cannot {doing} {}n{}: {error}", self.remote.name(), self.namespace.id);
        Error::Os { what, cause: io::Error::from(errno), fix }
    }
}

/// The parameters of one call that lists all paths, so that a restore succeeds if any of them is
/// up.
fn attach_params(remote: &Remote) -> Value {
    let (settings, namespaces) = (remote.settings(), &remote.identity().namespaces);
    let paths: Vec<_> = remote.paths().iter().map(|path| path.endpoint.params()).collect();
    let mut params = json!({
        "name": remote.name(),
        "subnqn": settings.subnqn,
        "hostnqn": settings.hostnqn,
        "ctrlr_loss_timeout_sec": settings.ctrlr_loss_timeout_sec,
        "reconnect_delay_sec": settings.reconnect_delay_sec,
        "fast_io_fail_timeout_sec": settings.fast_io_fail_timeout_sec,
        "fabrics_connect_timeout_us": settings.connect_timeout.as_micros() as u64,
        "shared": settings.shared,
        "penstock_write_back": settings.write_back,
        // The UUIDs keep other data under the same NQN from being taken for these namespaces.
        "penstock_namespaces": namespaces.iter().map(|it| (it.id, it.uuid)).collect::<BTreeMap<_, _>>(),
        "penstock_other_paths": paths[1..],
    });
    for (key, value) in json!(paths[0]).as_object().expect("it is one") {
        params[key] = value.clone();
    }
    params
}

impl Backend for RemoteNamespaceBackend {
    fn product_name(&self) -> &'static str {
        PRODUCT
    }

    fn open(&self) -> Result<Route, Error> {
        Ok(Route { offset_bytes: self.namespace.base_bytes, ..self.drive.route()? })
    }

    fn config(&self, _bdev: &Bdev) -> Option<(&'static str, Value)> {
        // One call attaches the whole subsystem, so only the first namespace returns it.
        (self.namespace.base_bytes == 0)
            .then(|| ("bdev_nvme_attach_controller", attach_params(&self.remote)))
    }

    fn describe(&self, _bdev: &Bdev) -> Value {
        let (subnqn, identity) = (&self.remote.settings().subnqn, self.remote.identity());
        let paths = self.remote.paths();
        let entries =
            paths.iter().map(|it| describe(it.endpoint.trid(subnqn), identity, &self.namespace));
        json!({"nvme": entries.collect::<Value>(), "mp_policy": "active_passive"})
    }

    fn drive(&self) -> Option<DriveId> {
        Some(self.drive.drive())
    }

    fn zeroes_are_cheap(&self) -> bool {
        self.namespace.zeroes_deallocate && !self.remote.refuses_write_zeroes()
    }

    fn writes_zeroes_as_data(&self, _op: Op) -> bool {
        !self.namespace.has_write_zeroes || self.remote.refuses_write_zeroes()
    }

    fn physical_block(&self) -> Option<PhysicalBlock> {
        Some(PhysicalBlock::aligned(self.namespace.write_unit_bytes))
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            location: DataLocation::Persistent,
            data_path: DataPath::Copied,
            is_shared: self.remote.settings().shared,
            unmap_granularity_bytes: 0,
        }
    }

    fn lock_writer(&self, range_bytes: Range<u64>) -> Result<Option<WriterLock>, Error> {
        // A remote that has failed never sends a request again, so it needs no lock.
        let has_failed = matches!(self.remote.state(), State::Failed(_));
        if self.namespace.read_only || has_failed {
            return Ok(None);
        }
        let lock = self.remote.lock_writer(&self.namespace, &range_bytes);
        Ok(Some(Box::new(lock.map_err(|error| self.failure("write to", error))?)))
    }

    fn fence_others(&self) -> Result<bool, Error> {
        let fenced = self.remote.fence_others(self.namespace.id);
        fenced.map_err(|error| self.failure("fence other hosts off", error))
    }

    fn admit_others(&self) -> Result<(), Error> {
        let admitted = self.remote.admit_others(self.namespace.id);
        admitted.map_err(|error| self.failure("release", error))
    }

    fn space_wait(&self) -> Option<&SpaceWait> {
        Some(&self.space_wait)
    }

    fn fault(&self) -> Option<String> {
        Some(format!("{}: {}", self.remote.name(), self.remote.fault(self.namespace.id)?))
    }

    fn cache_losses(&self) -> u64 {
        self.remote.cache_losses()
    }

    fn check_reopening(&self, _bdev: &Bdev) -> Result<(), Error> {
        let checked = if self.namespace.base_bytes == 0 { self.remote.check() } else { Ok(()) };
        checked.map_err(|error| error.on(self.remote.name()))?;
        // After an upgrade, the new process would not know that another host had taken the
        // namespace.
        self.remote.fault(self.namespace.id).map_or(Ok(()), |reason| {
            Err(crate::Error::from(RemoteError::NamespaceUnavailable { reason })
                .on(self.remote.name()))
        })
    }
}

/// Makes a bdev `<name>n<id>` for each namespace. The remote must have a queue pair for each
/// reactor.
pub fn bdevs(remote: &Arc<Remote>) -> Result<Vec<Arc<Bdev>>, Error> {
    let owner = remote.clone();
    let disk = |drive, namespace| RemoteNamespaceBackend {
        drive,
        remote: remote.clone(),
        namespace,
        space_wait: SpaceWait::default(),
    };
    make(remote.name(), remote.identity(), move || owner.queue_pair(), disk)
}
