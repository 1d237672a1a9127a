//! The backend of a bdev on a file, which aio and uring share. Only their queues differ.

use super::BackingFile;
use crate::aio::Aio;
use crate::offload::Offload;
use crate::uring::Uring;
use bdev::{
    Backend, Bdev, Capabilities, DataLocation, DataPath, DriveId, Error, PhysicalBlock, Route,
    WriterLock,
};
use serde_json::Value;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

/// What differs between libaio and io_uring. The methods are those of [`Backend`].
pub(crate) trait IoEngine: Send + Sync + 'static {
    const PRODUCT_NAME: &str;

    fn open(&self, offload: &Offload) -> Result<Route, Error>;

    fn config(&self, file: &BackingFile, bdev: &Bdev) -> (&'static str, Value);

    fn describe(&self, file: &BackingFile) -> Value;

    fn wants_exposed_memory(&self) -> bool {
        false
    }
}

pub struct FileBackend<E> {
    /// Dropped first, since it may use the file.
    engine: E,
    offload: Offload,
}

impl<E> FileBackend<E> {
    pub(crate) fn new(file: BackingFile, engine: E) -> Self {
        Self { engine, offload: Offload::new(file) }
    }

    fn file(&self) -> &Arc<BackingFile> {
        self.offload.file()
    }
}

/// The open file of an aio or uring bdev, for an upgrade to pass on with its locks.
pub fn descriptor_of(bdev: &Bdev) -> Option<BorrowedFd<'_>> {
    let file = bdev.backend_as().map(Aio::file).or_else(|| bdev.backend_as().map(Uring::file));
    file.map(|file| file.fd.as_fd())
}

impl<E: IoEngine> Backend for FileBackend<E> {
    fn product_name(&self) -> &'static str {
        E::PRODUCT_NAME
    }

    fn open(&self) -> Result<Route, Error> {
        self.engine.open(&self.offload)
    }

    fn config(&self, bdev: &Bdev) -> Option<(&'static str, Value)> {
        Some(self.engine.config(self.file(), bdev))
    }

    fn describe(&self, _bdev: &Bdev) -> Value {
        self.engine.describe(self.file())
    }

    fn capabilities(&self) -> Capabilities {
        // The kernel can also use memory that is not registered, so nothing is ever copied for
        // that.
        let registers = self.engine.wants_exposed_memory();
        Capabilities {
            location: DataLocation::Persistent,
            data_path: if registers { DataPath::FasterIfExposed } else { DataPath::ZeroCopy },
            is_shared: self.file().shared,
            unmap_granularity_bytes: 0,
        }
    }

    fn physical_block(&self) -> Option<PhysicalBlock> {
        self.file().physical_block
    }

    fn drive(&self) -> Option<DriveId> {
        self.file().drive.disk_number.map(DriveId::Kernel)
    }

    fn numa_node(&self) -> Option<u32> {
        self.file().numa_node
    }

    fn resized(&self, size_bytes: u64) {
        self.file().set_served_bytes(size_bytes);
    }

    fn zeroes_are_cheap(&self) -> bool {
        self.file().zeroes_are_cheap()
    }

    fn may_have_data(&self, offset_bytes: u64, len_bytes: u64) -> bool {
        self.file().may_have_data(offset_bytes, len_bytes)
    }

    fn lock_writer(&self, range_bytes: Range<u64>) -> Result<Option<WriterLock>, Error> {
        self.file().lock_writer(range_bytes)
    }

    fn exclude_others(&self) -> Result<(), Error> {
        self.file().exclude_others()
    }

    fn retake_reservation(&self) -> Result<(), Error> {
        self.file().fence_others().map(drop)
    }

    fn admit_others(&self) -> Result<(), Error> {
        self.file().admit_others();
        Ok(())
    }

    fn fence_others(&self) -> Result<bool, Error> {
        self.file().fence_others()
    }

    fn fault(&self) -> Option<String> {
        self.file().fault()
    }

    fn has_volatile_cache(&self) -> bool {
        self.file().has_volatile_cache()
    }

    fn cache_losses(&self) -> u64 {
        self.file().failed_syncs()
    }

    fn room_bytes(&self) -> Option<u64> {
        self.file().room_bytes()
    }

    fn reserve(&self, range_bytes: Range<u64>) -> Result<(), Error> {
        self.file().reserve(range_bytes)
    }

    fn check_reopening(&self, bdev: &Bdev) -> Result<(), Error> {
        self.file().check_reopening(bdev)
    }

    fn measure(&self) -> Option<std::io::Result<u64>> {
        Some(self.file().size_bytes())
    }
}
