//! The trait that each kind of bdev implements. Four methods are required. The others have
//! defaults that ask the bdev's bases, and that claim nothing if it has none.

use crate::{Bdev, Capabilities, Error, Op, PhysicalBlock, Route, SpaceWait};
use reactor::CpuSet;
use serde_json::Value;
use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

/// The right to write to shared storage. Dropping it gives the right back.
pub type WriterLock = Box<dyn Any + Send + Sync>;

/// Tells which bdevs compete for the same hardware.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DriveId {
    /// What the bdev with this id stands for.
    Bdev(u64),
    /// The kernel's disk, or file system without a disk, that has this device number.
    Kernel(u64),
}

pub trait Backend: Any + Send + Sync {
    /// SPDK's name for the kind.
    fn product_name(&self) -> &'static str;

    /// Where its data lives and how it gets there. It must answer without waiting for I/O.
    fn capabilities(&self) -> Capabilities;

    /// Opens the calling reactor's queue to the device. All channels on that reactor share it.
    fn open(&self) -> Result<Route, Error>;

    /// The RPC method and parameters that make this bdev again, or `None` if another call does.
    fn config(&self, bdev: &Bdev) -> Option<(&'static str, Value)>;

    /// The `driver_specific` part of `bdev_get_bdevs`.
    fn describe(&self, _bdev: &Bdev) -> Value {
        Value::Object(Default::default())
    }

    // What it is built on.

    /// The bdevs that hold this one's data, if its location is [`Bases`](crate::DataLocation).
    fn bases(&self) -> &[Arc<Bdev>] {
        &[]
    }

    /// The range of base number `base` that holds a range of this bdev. `None` if there is no fixed
    /// one, and then locks and reservations of ranges do not reach that base.
    fn range_on_base(&self, _base: usize, range_bytes: Range<u64>) -> Option<Range<u64>> {
        Some(range_bytes)
    }

    /// The drive that it is on, if other bdevs may be on it too.
    fn drive(&self) -> Option<DriveId> {
        self.bases().first().map(|base| base.drive())
    }

    /// The cores of the device's NUMA node.
    fn local_cores(&self) -> Option<&CpuSet> {
        self.bases().iter().find_map(|base| base.backend().local_cores())
    }

    /// The device's NUMA node, on which the memory for its I/O is best allocated.
    fn numa_node(&self) -> Option<u32> {
        self.bases().iter().find_map(|base| base.backend().numa_node())
    }

    /// The unit that the device writes without first reading. `None` stands for the logical block.
    /// A layer that moves data in smaller units must [reduce](PhysicalBlock::at_most) it to those.
    fn physical_block(&self) -> Option<PhysicalBlock> {
        PhysicalBlock::inherited(self)
    }

    // Space.

    /// False only if the range is known to read as zeroes. The bases are not asked, because a
    /// layer may turn their zeroes into something else.
    fn may_have_data(&self, _offset_bytes: u64, _len_bytes: u64) -> bool {
        true
    }

    /// Whether [`Op::UnmapZeroes`](crate::Op) changes only the device's own metadata. It may probe
    /// the device, so it is not for a reactor.
    fn zeroes_are_cheap(&self) -> bool {
        let bases = self.bases();
        !bases.is_empty() && bases.iter().all(|base| base.backend().zeroes_are_cheap())
    }

    /// Whether `op`, which is [`Op::WriteZeroes`] or [`Op::UnmapZeroes`], is done by sending zeroes
    /// to the device as data. Its bytes then count against limits. It must answer without waiting.
    fn writes_zeroes_as_data(&self, op: Op) -> bool {
        self.bases().iter().any(|base| base.backend().writes_zeroes_as_data(op))
    }

    /// The bytes that can still be allocated beneath a sparse device. `None` if it is not sparse.
    fn room_bytes(&self) -> Option<u64> {
        self.bases().iter().filter_map(|base| base.backend().room_bytes()).min()
    }

    /// Allocates a range of a sparse device, so that writes to it cannot run out of space until
    /// it is unmapped. The data stays as it is. It may block, so it is not for a reactor.
    fn reserve(&self, range_bytes: Range<u64>) -> Result<(), Error> {
        base_ranges(self, range_bytes).try_for_each(|(base, range)| base.reserve(range))
    }

    /// How long a guest's write waits for free space, if the bdev is in a pool.
    fn space_wait(&self) -> Option<&SpaceWait> {
        self.bases().iter().find_map(|base| base.backend().space_wait())
    }

    /// The size of what holds the data, if that can change behind the bdev.
    fn measure(&self) -> Option<std::io::Result<u64>> {
        None
    }

    /// Called when the bdev's size has been changed.
    fn resized(&self, _size_bytes: u64) {}

    // Other hosts.

    /// Shuts other targets out until the bdev is deleted, where opening it has not done so.
    fn exclude_others(&self) -> Result<(), Error> {
        self.bases().iter().try_for_each(|base| base.backend().exclude_others())
    }

    /// Makes sure that no other host's write can land any more. Returns false if the storage has
    /// no way to do that.
    fn fence_others(&self) -> Result<bool, Error> {
        let mut all_are_fenced = !self.bases().is_empty();
        for base in self.bases() {
            all_are_fenced &= base.backend().fence_others()?;
        }
        Ok(all_are_fenced)
    }

    /// Gives up the reservation that `exclude_others` or `fence_others` made on a drive or a remote
    /// namespace, which would outlive the process. It is not passed on to the bases, since other
    /// parts of them may still need it.
    fn admit_others(&self) -> Result<(), Error> {
        Ok(())
    }

    /// Takes a drive's reservation from whoever has it. The caller knows that the reservation is
    /// this host's own from before a reboot, after which the drive may see the host as a stranger.
    /// That is never known of a part of a drive, so the call is not passed on to the bases.
    fn retake_reservation(&self) -> Result<(), Error> {
        Ok(())
    }

    /// Takes the right to write a range of shared storage, which one guest on one target has at a
    /// time. The error names who has it. Storage that is not shared needs no lock.
    fn lock_writer(&self, range_bytes: Range<u64>) -> Result<Option<WriterLock>, Error> {
        let locks: Vec<WriterLock> = base_ranges(self, range_bytes)
            .filter_map(|(base, range)| base.lock_writer(range).transpose())
            .collect::<Result<_, _>>()?;
        Ok((!locks.is_empty()).then(|| Box::new(locks) as WriterLock))
    }

    // Health, and the end of the process.

    /// Why it cannot serve I/O now, if that is known. It must answer without waiting for I/O.
    fn fault(&self) -> Option<String> {
        self.bases().iter().find_map(|base| base.backend().fault())
    }

    /// Whether a completed write needs a flush to survive power loss. It may ask the kernel, so it
    /// is not for a reactor.
    fn has_volatile_cache(&self) -> bool {
        let bases = self.bases();
        bases.is_empty() || bases.iter().any(|base| base.backend().has_volatile_cache())
    }

    /// How often the device may have lost completed writes that were not flushed, as in a reset.
    fn cache_losses(&self) -> u64 {
        self.bases().iter().map(|base| base.backend().cache_losses()).sum()
    }

    /// Fails if it is known that, once closed, the bdev could not be made again with its data.
    fn check_reopening(&self, _bdev: &Bdev) -> Result<(), Error> {
        Ok(())
    }

    /// Fails the requests that it holds back on purpose, so that a stop or an upgrade can drain.
    fn release_held_requests(&self) {}

    /// Gives up what would outlive the process, such as a lock in a cluster. It is called once the
    /// last request has ended, when the process is about to exit. It may block.
    fn shut_down(&self) {}
}

/// Each base that holds part of a range, and where.
fn base_ranges<B: Backend + ?Sized>(
    backend: &B,
    range_bytes: Range<u64>,
) -> impl Iterator<Item = (&dyn Backend, Range<u64>)> {
    backend.bases().iter().enumerate().filter_map(move |(index, base)| {
        Some((base.backend(), backend.range_on_base(index, range_bytes.clone())?))
    })
}
