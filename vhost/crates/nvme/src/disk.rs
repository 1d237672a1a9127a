//! Namespaces as bdevs. Like the parts of a split they are offsets on one queue, so all of a
//! drive's disks on a reactor share a queue pair and its doorbell.

use crate::{Address, Controller, Namespace, QueuePair};
use bdev::{Backend, Bdev, Engine, Error, Io, IoList, Route, Spec};
use reactor::{CpuSet, Poll, Poller, Signal, Ticks, Waker, Watch};
use serde_json::{Value, json};
use std::sync::Arc;

const PRODUCT: &str = "NVMe disk";

/// All of a controller's offsets. It is not registered: it is there for its one route on each reactor.
struct Drive(Arc<Controller>);

impl Backend for Drive {
    fn product_name(&self) -> &'static str {
        PRODUCT
    }

    fn open(&self) -> Result<Route, Error> {
        let open = || {
            let (waker, pair) = (Waker::new(), self.0.queue_pair()?);
            let _watch = waker.watch(pair.bell().clone())?;
            Ok::<_, crate::Error>(Route::to(bdev::polled(waker, Pump { pair, _watch })))
        };
        open().map_err(|error| Error::Invalid(format!("{}: {error}", self.0.name())))
    }

    fn config(&self, _bdev: &Bdev) -> Option<(&'static str, Value)> {
        None
    }
}

struct Pump {
    pair: QueuePair,
    _watch: Watch<Arc<Signal>>,
}

impl Engine for Pump {
    fn accept(&mut self, batch: IoList) -> bool {
        self.pair.submit(batch);
        true
    }
}

impl Poller for Pump {
    fn poll(&mut self, now: Ticks) -> Poll {
        self.pair.ring();
        Poll::busy_if(self.pair.reap(now, Io::complete))
    }

    fn sleep(&mut self) -> bool {
        !self.pair.needs_polling()
    }
}

struct Disk {
    drive: Arc<Bdev>,
    controller: Arc<Controller>,
    address: Address,
    namespace: Namespace,
    local_cores: Option<CpuSet>,
}

impl Backend for Disk {
    fn product_name(&self) -> &'static str {
        PRODUCT
    }

    fn open(&self) -> Result<Route, Error> {
        Ok(Route { offset_bytes: self.namespace.base_bytes, ..self.drive.route()? })
    }

    fn config(&self, _bdev: &Bdev) -> Option<(&'static str, Value)> {
        // With the serial number, another drive in this slot is never taken for this one.
        let params = json!({
            "name": self.controller.name(),
            "trtype": self.address.kind(),
            "traddr": self.address.to_string(),
            "serial": self.controller.identity().serial,
        });
        // The first namespace speaks for all.
        (self.namespace.base_bytes == 0).then_some(("bdev_nvme_attach_controller", params))
    }

    fn describe(&self, _bdev: &Bdev) -> Value {
        let (identity, address) = (self.controller.identity(), self.address.to_string());
        json!({"nvme": [{
            "pci_address": address,
            "trid": {"trtype": self.address.kind(), "traddr": address},
            "ctrlr_data": {
                "model_number": identity.model,
                "serial_number": identity.serial,
                "firmware_revision": identity.firmware,
            },
            "ns_data": {"id": self.namespace.id},
        }]})
    }

    fn zeroes_are_cheap(&self) -> bool {
        self.namespace.zeroes_deallocate
    }

    fn is_persistent(&self) -> bool {
        matches!(self.address, Address::Pci(_))
    }

    fn may_have_data(&self, _offset_bytes: u64, _len_bytes: u64) -> bool {
        !matches!(self.address, Address::Memory(shape) if !shape.data)
    }

    fn check_reopening(&self, _bdev: &Bdev) -> Result<(), Error> {
        self.controller
            .check()
            .map_err(|error| Error::Invalid(format!("{}: {error}", self.controller.name())))
    }

    fn wants_exposed_memory(&self) -> bool {
        true
    }

    fn local_cores(&self) -> Option<&CpuSet> {
        self.local_cores.as_ref()
    }
}

/// Makes `<name>n<id>` for each namespace. The controller needs a queue pair for each reactor.
pub fn bdevs(controller: &Arc<Controller>, address: &Address) -> Result<Vec<Arc<Bdev>>, Error> {
    let name = controller.name();
    let spec =
        Spec { name: name.into(), uuid: None, block_bytes: 512, size_blocks: 1, read_only: false };
    let drive = Bdev::new(spec, Drive(controller.clone()))?;
    let disk = |&namespace: &Namespace| {
        let spec = Spec {
            name: format!("{name}n{}", namespace.id),
            uuid: Some(namespace.uuid),
            block_bytes: namespace.block_bytes(),
            size_blocks: namespace.size_blocks,
            read_only: namespace.read_only,
        };
        let (drive, controller, local_cores) =
            (drive.clone(), controller.clone(), address.local_cores());
        Bdev::new(
            spec,
            Disk { drive, controller, address: address.clone(), namespace, local_cores },
        )
    };
    controller.identity().namespaces.iter().map(disk).collect()
}
