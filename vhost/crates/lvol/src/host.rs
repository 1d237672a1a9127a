//! All that a store needs from the world.

use crate::{Info, Map, VolumeId};
use bdev::Status;
use uuid::Uuid;

/// One request to a device. Offsets and lengths are whole blocks of the store's device.
pub enum Transfer<'a, P> {
    Read {
        offset: u64,
        into: &'a mut [u8],
    },
    /// From the outside bdev that a volume is a clone of.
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
    /// The range must read as zeroes afterwards.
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

    /// Whether [`Transfer::Zero`] changes only the device's own metadata.
    fn zeroes_are_cheap(&self) -> bool;

    /// Carries out all transfers, in any order, and waits for every one. A write that succeeded
    /// is read back as written, and survives power loss once a later flush has succeeded.
    fn run(&mut self, transfers: Vec<Transfer<'_, Self::Payload>>) -> Result<(), Status>;

    /// Makes this the volume's map for all I/O that starts from now on. `None` if it is deleted.
    fn publish(&mut self, id: VolumeId, volume: Option<(&Info, &Map)>);

    /// Waits for all I/O that was translated by a map which has since been replaced.
    fn quiesce(&mut self);

    fn random(&mut self) -> u64;
}
