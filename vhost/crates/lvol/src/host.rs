//! Everything that a store needs from its environment: the device, the reactors, a clock and
//! randomness. The daemon implements it with a bdev, and the simulation with a model.

use crate::{Error, Info, Map, Process, VolumeId};
use bdev::Status;
use std::ops::Range;
use uuid::Uuid;

/// One request to a device. Offsets and lengths are whole blocks of the store's device.
pub enum Transfer<'a, P> {
    Read {
        offset: u64,
        into: &'a mut [u8],
    },
    /// A read from the external bdev that a volume is a clone of.
    ReadExternal {
        source: Uuid,
        offset: u64,
        into: &'a mut [u8],
    },
    Write {
        offset: u64,
        from: &'a [u8],
    },
    /// `len` bytes of a request's data, from `skip` on.
    WritePayload {
        offset: u64,
        payload: &'a P,
        skip: u64,
        len: u64,
    },
    /// The range must read as zeroes afterwards, and keeps its space.
    WriteZeroes {
        offset: u64,
        len: u64,
    },
    /// The range must read as zeroes afterwards, and may lose its space.
    Zero {
        offset: u64,
        len: u64,
    },
    /// The range may read as anything afterwards.
    Discard {
        offset: u64,
        len: u64,
    },
    Flush,
}

pub trait Host {
    /// The data of a guest's write.
    type Payload;

    fn size_bytes(&self) -> u64;

    fn block_bytes(&self) -> u32;

    fn is_read_only(&self) -> bool;

    /// The device's NUMA node, on which the store keeps the buffers of its own I/O.
    fn numa_node(&self) -> Option<u32> {
        None
    }

    /// Whether another process could reach the device without going through this one.
    fn is_reachable_by_others(&self) -> bool;

    /// Whether [`Transfer::Zero`] is fast because it changes only the device's own metadata.
    fn zeroes_are_cheap(&self) -> bool;

    /// If not, a write survives power loss as soon as it has succeeded.
    fn has_volatile_cache(&self) -> bool;

    /// Carries out all transfers, in any order, and waits for every one. A write that succeeded
    /// is read back as written, and survives power loss once a later flush has succeeded, unless
    /// [`cache_losses`](Self::cache_losses) has grown in between.
    fn run(&mut self, transfers: Vec<Transfer<'_, Self::Payload>>) -> Result<(), Status>;

    /// Makes this the volume's map for all I/O that starts from now on. `None` if it is deleted.
    fn publish(&mut self, id: VolumeId, volume: Option<(&Info, &Map)>);

    /// Publishes the map that `change` returns. If the host drops its copies of the old map first,
    /// `change` can alter that in place. It is called on a reactor, so it must not wait.
    fn update_map(&mut self, id: VolumeId, change: impl FnOnce() -> Map);

    /// Waits for all I/O that was translated by a map which has since been replaced. I/O to a
    /// volume whose map has not been published again may go on.
    fn quiesce(&mut self);

    /// Says why the store cannot serve all requests, or with `None`, that it can again.
    fn publish_fault(&mut self, fault: Option<&Error>);

    /// How often the device may have lost writes that were not flushed.
    fn cache_losses(&self) -> u64;

    /// The bytes that can still be allocated beneath a sparse device. `None` if it is not sparse.
    fn room_bytes(&self) -> Option<u64>;

    /// Allocates a range, so that writes to it cannot run out of space. Its data stays.
    fn reserve(&mut self, range_bytes: Range<u64>) -> Result<(), Status>;

    /// The process that runs the store.
    fn process(&self) -> Process;

    /// True only if it is certain that the process has ended.
    fn has_ended(&self, process: &Process) -> bool;

    /// A value for this store that only this host can compute. A guest that writes a fake store to
    /// its disk cannot forge it.
    fn proof(&self, store: Uuid) -> Uuid;

    /// A monotonic clock that keeps running while the process is stopped.
    fn now_ms(&self) -> u64;

    fn sleep_ms(&mut self, duration_ms: u64);

    fn random(&mut self) -> u64;
}
