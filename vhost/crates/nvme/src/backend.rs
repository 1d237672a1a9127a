//! Presents a drive's namespaces as bdevs, and runs its queue pairs on the reactors.
//!
//! A namespace is only an offset into the controller's range, like a part of a split. All of a
//! drive's disks on one reactor therefore share one queue pair and one doorbell.

use crate::{Address, Controller, Identity, Namespace, QueuePair, State, TransportQueue};
use bdev::{Backend, Bdev, Capabilities, DataLocation, DataPath, Engine, Error, Io, IoList};
use bdev::{DriveId, Op, PhysicalBlock, Route, Spec};
use reactor::{CpuSet, EventFd, Poll, Poller, Ticks, Waker, Watch};
use serde_json::{Value, json};
use std::os::fd::OwnedFd;
use std::sync::Arc;

pub(crate) const PRODUCT: &str = "NVMe disk";

/// The backend of a hidden bdev that spans the whole controller. It exists so that each reactor
/// opens one route to the drive, which the namespaces share. It holds the controller's name and a
/// function that makes a queue pair.
struct ControllerBackend<F>(String, F);

impl<Q: TransportQueue, F> Backend for ControllerBackend<F>
where
    F: Fn() -> Result<QueuePair<Q>, crate::Error> + Send + Sync + 'static,
{
    fn product_name(&self) -> &'static str {
        PRODUCT
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            location: DataLocation::Nowhere,
            data_path: DataPath::ZeroCopy,
            is_shared: false,
            unmap_granularity_bytes: 0,
        }
    }

    fn open(&self) -> Result<Route, Error> {
        let open = || {
            let (waker, pair) = (Waker::new(), self.1()?);
            let _state_watch = waker.watch(pair.state_signal().clone())?;
            let poller = QueuePairPoller {
                pair,
                waker: waker.clone(),
                completion_watch: None,
                _state_watch,
            };
            Ok::<_, crate::Error>(Route::to(bdev::polled(waker, poller)))
        };
        open().map_err(|error| error.on(&self.0))
    }

    fn config(&self, _bdev: &Bdev) -> Option<(&'static str, Value)> {
        None
    }
}

/// Connects a queue pair to its reactor. Channels hand it requests through `accept`, and each poll
/// rings the doorbell once for all of them and then reaps completions.
struct QueuePairPoller<Q: TransportQueue> {
    pair: QueuePair<Q>,
    waker: Waker,
    completion_watch: Option<Watch<Arc<OwnedFd>>>,
    _state_watch: Watch<Arc<EventFd>>,
}

impl<Q: TransportQueue> Engine for QueuePairPoller<Q> {
    fn accept(&mut self, batch: IoList) -> bool {
        self.pair.submit(batch);
        true
    }
}

impl<Q: TransportQueue> Poller for QueuePairPoller<Q> {
    fn poll(&mut self, now: Ticks) -> Poll {
        self.pair.ring_doorbell();
        let worked = self.pair.reap(now, Io::complete);
        // Drop the watch on a replaced queue at once, because it keeps the old connection open.
        let signal = self.pair.signal();
        self.completion_watch
            .take_if(|watch| !signal.is_some_and(|it| Arc::ptr_eq(it, watch.fd())));
        Poll::busy_if(worked)
    }

    fn sleep(&mut self) -> bool {
        if let (None, Some(signal)) = (&self.completion_watch, self.pair.signal()) {
            self.completion_watch = self.waker.watch_read_write(signal.clone()).ok();
            if self.completion_watch.is_none() {
                self.pair.request_reset();
            }
        }
        let may_sleep = self.pair.may_sleep();
        if let (true, Some(deadline)) = (may_sleep, self.pair.deadline()) {
            self.waker.wake_at(deadline);
        }
        may_sleep
    }
}

/// Makes a bdev `<name>n<id>` for each namespace. `backend` is given the hidden bdev whose route
/// they share.
pub(crate) fn make<Q: TransportQueue, B: Backend>(
    name: &str,
    identity: &Identity,
    queue_pair: impl Fn() -> Result<QueuePair<Q>, crate::Error> + Send + Sync + 'static,
    backend: impl Fn(Arc<Bdev>, Namespace) -> B,
) -> Result<Vec<Arc<Bdev>>, Error> {
    let spec =
        Spec { name: name.into(), uuid: None, block_bytes: 512, size_blocks: 1, read_only: false };
    let drive = Bdev::new(spec, ControllerBackend(name.into(), queue_pair))?;
    let backend_of = |&namespace: &Namespace| {
        let spec = Spec {
            name: format!("{name}n{}", namespace.id),
            uuid: Some(namespace.uuid),
            block_bytes: namespace.block_bytes(),
            size_blocks: namespace.size_blocks,
            read_only: namespace.read_only,
        };
        Bdev::new(spec, backend(drive.clone(), namespace))
    };
    identity.namespaces.iter().map(backend_of).collect()
}

/// A namespace's entry in `driver_specific`, for one path to it.
pub(crate) fn describe(trid: Value, identity: &Identity, namespace: &Namespace) -> Value {
    json!({
        "trid": trid,
        "ctrlr_data": {
            "model_number": identity.model,
            "serial_number": identity.serial,
            "firmware_revision": identity.firmware,
        },
        "ns_data": {"id": namespace.id},
    })
}

/// One namespace of a local drive.
struct NamespaceBackend {
    drive: Arc<Bdev>,
    controller: Arc<Controller>,
    address: Address,
    namespace: Namespace,
    local_cores: Option<CpuSet>,
    numa_node: Option<u32>,
}

impl Backend for NamespaceBackend {
    fn product_name(&self) -> &'static str {
        PRODUCT
    }

    fn open(&self) -> Result<Route, Error> {
        Ok(Route { offset_bytes: self.namespace.base_bytes, ..self.drive.route()? })
    }

    fn config(&self, _bdev: &Bdev) -> Option<(&'static str, Value)> {
        // Saving the serial number keeps another drive in this slot from being taken for this one.
        let params = json!({
            "name": self.controller.name(),
            "trtype": self.address.kind(),
            "traddr": self.address.to_string(),
            "serial": self.controller.identity().serial,
        });
        // One call attaches the whole controller, so only the first namespace returns it.
        (self.namespace.base_bytes == 0).then_some(("bdev_nvme_attach_controller", params))
    }

    fn describe(&self, _bdev: &Bdev) -> Value {
        let trid = json!({"trtype": self.address.kind(), "traddr": self.address.to_string()});
        let mut entry = describe(trid, self.controller.identity(), &self.namespace);
        entry["pci_address"] = self.address.to_string().into();
        json!({"nvme": [entry]})
    }

    fn drive(&self) -> Option<DriveId> {
        Some(self.drive.drive())
    }

    fn zeroes_are_cheap(&self) -> bool {
        self.namespace.zeroes_deallocate && !self.controller.refuses_write_zeroes()
    }

    fn writes_zeroes_as_data(&self, _op: Op) -> bool {
        !self.namespace.has_write_zeroes || self.controller.refuses_write_zeroes()
    }

    fn physical_block(&self) -> Option<PhysicalBlock> {
        Some(PhysicalBlock::aligned(self.namespace.write_unit_bytes))
    }

    fn numa_node(&self) -> Option<u32> {
        self.numa_node
    }

    fn capabilities(&self) -> Capabilities {
        let location = match self.address {
            Address::Pci(_) => DataLocation::Persistent,
            Address::Memory(shape) if shape.data => DataLocation::Memory,
            Address::Memory(_) => DataLocation::Nowhere,
        };
        let data_path = DataPath::CopiedUnlessExposed;
        Capabilities { location, data_path, is_shared: false, unmap_granularity_bytes: 0 }
    }

    fn may_have_data(&self, _offset_bytes: u64, _len_bytes: u64) -> bool {
        !matches!(self.address, Address::Memory(shape) if !shape.data)
    }

    fn check_reopening(&self, _bdev: &Bdev) -> Result<(), Error> {
        self.controller.check().map_err(|error| error.on(self.controller.name()))
    }

    fn fault(&self) -> Option<String> {
        let State::Failed(reason) = self.controller.state() else { return None };
        Some(format!("{}: {}", self.controller.name(), crate::Error::Failed(reason)))
    }

    fn has_volatile_cache(&self) -> bool {
        self.controller.identity().has_cache
    }

    fn cache_losses(&self) -> u64 {
        self.controller.cache_losses()
    }

    fn local_cores(&self) -> Option<&CpuSet> {
        self.local_cores.as_ref()
    }
}

/// Makes a bdev `<name>n<id>` for each namespace. The controller must have a queue pair for each
/// reactor.
pub fn bdevs(controller: &Arc<Controller>, address: &Address) -> Result<Vec<Arc<Bdev>>, Error> {
    bdevs_for(controller, address, &CpuSet::allowed())
}

/// Like [`bdevs`]. If the drive has fewer queue pairs than there are `reactors`, its bdevs prefer
/// only that many of them, so that no two have to share one.
pub fn bdevs_for(
    controller: &Arc<Controller>,
    address: &Address,
    reactors: &CpuSet,
) -> Result<Vec<Arc<Bdev>>, Error> {
    let (owner, mut local_cores) = (controller.clone(), address.local_cores());
    if let Some(count) = controller.scarce_queues() {
        let near = reactors.preferring(local_cores.as_ref().unwrap_or(reactors));
        let cores: Vec<_> = near.iter().take(count.into()).map(|core| core.to_string()).collect();
        local_cores = format!("[{}]", cores.join(",")).parse().ok();
    }
    let backend_of = |drive, namespace| NamespaceBackend {
        drive,
        controller: controller.clone(),
        address: address.clone(),
        namespace,
        local_cores: local_cores.clone(),
        numa_node: address.numa_node(),
    };
    make(controller.name(), controller.identity(), move || owner.queue_pair(), backend_of)
}
