//! The control thread's side of a request queue: starting its worker on a reactor, and stopping it.

use super::StartError;
use super::blk::Blk;
use super::scsi::Scsi;
use super::status::{Drain, Order, QueueStatus};
use super::worker::Worker;
use crate::Disks;
use bdev::WaitTimes;
use dma::Mapping;
use reactor::{EventFd, Handle, Placement, TaskId};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use virtio_bindings::virtio_config::VIRTIO_F_RING_PACKED;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtqueue::{Format, GuestMemory, Inflight, Layout, Ring, RingConfig};

/// A queue's configuration, as the front end gave it.
pub struct Setup {
    pub memory: Arc<GuestMemory>,
    pub layout: Layout,
    pub size: u16,
    pub base: u16,
    pub features: u64,
    pub inflight: Option<Inflight>,
    /// The dirty log, during a migration.
    pub log: Option<Arc<Mapping>>,
    /// The eventfd that the guest signals when it adds requests. Without one, the ring is always
    /// polled.
    pub kick: Option<OwnedFd>,
    /// The eventfd that interrupts the guest.
    pub call: Option<OwnedFd>,
    /// When each write that waits for space began to wait, from the queue's last [`Outcome`].
    pub wait_times: WaitTimes,
}

impl Setup {
    pub fn format(features: u64) -> Format {
        if features & 1 << VIRTIO_F_RING_PACKED == 0 { Format::Split } else { Format::Packed }
    }

    pub fn start_ring(&self) -> Result<Ring, virtqueue::Error> {
        let event_idx = self.features & 1 << VIRTIO_RING_F_EVENT_IDX != 0;
        let Self { layout, size, base, .. } = *self;
        let config =
            RingConfig { format: Self::format(self.features), layout, size, base, event_idx };
        let mut ring = Ring::new(self.memory.clone(), config, self.inflight.clone())?;
        self.log.iter().try_for_each(|log| ring.log_to(log.clone()))?;
        Ok(ring)
    }
}

/// How a queue ended. None of its requests is in flight.
pub struct Outcome {
    pub base: u16,
    pub fault: Option<virtqueue::Error>,
    /// When each write that went back into the ring began to wait for space.
    pub wait_times: WaitTimes,
}

/// How a worker reports to its control thread.
pub(super) struct ControlLink {
    pub status: Arc<QueueStatus>,
    /// Signalled when the ring turns out to be broken.
    pub on_fault: Arc<EventFd>,
    pub outcome: mpsc::Sender<Option<Outcome>>,
}

/// A queue whose worker runs on a reactor.
pub struct Running {
    place: Placement,
    task: TaskId,
    status: Arc<QueueStatus>,
    outcome: mpsc::Receiver<Option<Outcome>>,
}

impl Running {
    pub fn start(
        place: Placement,
        setup: Setup,
        disks: Disks,
        status: Arc<QueueStatus>,
        on_fault: Arc<EventFd>,
    ) -> Result<Self, StartError> {
        let (sender, outcome) = mpsc::channel();
        let link = ControlLink { status: status.clone(), on_fault, outcome: sender };
        let (reactor, features) = (place.reactor.clone(), setup.features);
        let task = place.reactor.call(move || match &disks {
            Disks::Blk(disk) => {
                let blk = Blk::new(disk, features);
                Worker::spawn(|_| blk, disks.iter(), setup, link)
            }
            Disks::Scsi(targets) => Worker::spawn(
                |task| Scsi::new(targets, features, reactor, task),
                disks.iter(),
                setup,
                link,
            ),
        })?;
        status.core_and_task.get_or_init(|| (place.reactor.core(), task));
        Ok(Self { place, task, status, outcome })
    }

    pub fn reactor(&self) -> &Handle {
        &self.place.reactor
    }

    pub fn has_failed(&self) -> bool {
        self.status.failed.load(Ordering::Acquire)
    }

    pub fn ask_to_stop(&self, drain: Drain) {
        self.send(match drain {
            Drain::InFlight => Order::StopAfterInFlight,
            Drain::Available => Order::StopAfterAvailable,
        });
    }

    fn send(&self, order: Order) {
        self.status.set_order(order);
        self.place.reactor.wake(self.task);
    }

    /// Stops the queue if its requests complete within `timeout`. Otherwise it keeps running.
    pub fn stop_within(&self, timeout: Duration) -> Option<Outcome> {
        self.send(Order::Pause);
        self.outcome.recv_timeout(timeout).unwrap_or_else(|_| {
            // The worker sends exactly one answer. It is still an outcome if the worker finishes
            // before it sees this order.
            self.send(Order::Resume);
            self.outcome.recv().expect("a worker reports before it ends")
        })
    }

    /// Waits for a queue that was asked to stop, however long the device takes.
    pub fn wait(self) -> Outcome {
        self.outcome.recv().ok().flatten().expect("a worker reports before it ends")
    }
}
