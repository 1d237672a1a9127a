//! Creates, opens and closes a store. Opening writes nothing, and only the store's owner may
//! change it.

use super::space::{area_pages, clusters_on};
use super::{SCRATCH_BYTES, Store, manage, random_uuid};
use crate::clusters::Clusters;
use crate::device::Device;
use crate::format::PAGE_BYTES;
use crate::format::log::Log;
use crate::format::owner::{Access, LOCK_AT, OWNER_AT};
use crate::format::superblock::{self, HEADER_BYTES, Label, Superblock, VERSION};
use crate::geometry::Geometry;
use crate::state::State;
use crate::{ClearMethod, Damage, Error, Host, InvalidRequest, Transfer};
use bdev::Status;
use dma::Buffer;
use std::collections::BTreeSet;
use std::ops::Range;

#[derive(Debug, Clone)]
pub struct Options {
    pub name: String,
    pub cluster_bytes: u64,
    /// The metadata areas' size, in percent of the usual.
    pub metadata_percent: u32,
    /// See [`Label::on_part`].
    pub on_part: bool,
    /// How to clear the device now, which also becomes the default for volumes. With `None` the
    /// device is not cleared, and the default is to unmap.
    pub clear_method: Option<ClearMethod>,
}

impl Default for Options {
    /// The name is empty, and must be set.
    fn default() -> Self {
        Self {
            name: String::new(),
            cluster_bytes: 1 << 20,
            metadata_percent: 100,
            on_part: false,
            clear_method: None,
        }
    }
}

fn empty_state(superblock: &Superblock) -> State {
    State::new(
        superblock.geometry(),
        Clusters::new(superblock.total_clusters, superblock.metadata_clusters()),
    )
}

impl<H: Host> Store<H> {
    /// Formats the device as a new store, unless another process has a store open on it.
    pub fn create(mut host: H, options: Options) -> Result<Self, Error> {
        let Options { name, cluster_bytes, metadata_percent, on_part, clear_method } = options;
        manage::check_name(&name)?;
        let block_bytes = host.block_bytes();
        if Geometry::new(block_bytes, cluster_bytes).is_none() {
            return Err(InvalidRequest::Geometry { cluster_bytes, block_bytes }.into());
        }
        let label = Label {
            uuid: random_uuid(&mut host),
            block_bytes,
            cluster_bytes,
            metadata_percent,
            on_part,
        };
        let total_clusters = clusters_on(&host, &label);
        let layout = Superblock {
            version: VERSION,
            label,
            sequence: 0,
            total_clusters,
            areas_at_bytes: HEADER_BYTES,
            area_pages: area_pages(&label, total_clusters),
            second_pair: true,
            nonce: 0,
            durable_pages: 0,
            segment_count: 0,
            clear_method: clear_method.unwrap_or_default(),
        };
        let needed_bytes = layout.areas_end_bytes().next_multiple_of(cluster_bytes) + cluster_bytes;
        let size_bytes = host.size_bytes();
        if size_bytes < needed_bytes {
            return Err(InvalidRequest::DeviceTooSmall { size_bytes, needed_bytes }.into());
        }
        let mut state = empty_state(&layout);
        state.name = name;
        let log = Log::new(layout, host.numa_node())?;
        let mut store = Self::new(Device::open(host)?, state, log)?;
        store.device.check_available()?;
        store.claim()?;
        // Erase all of the header except the records of ownership.
        store.wipe(0..OWNER_AT)?;
        store.wipe(LOCK_AT + PAGE_BYTES as u64..HEADER_BYTES)?;
        clear_method.map_or(Ok(()), |method| store.clear_device(method))?;
        store.repair_log()?;
        Ok(store)
    }

    /// Opens the store on a device, unless another process owns it, and publishes its volumes. It
    /// writes nothing. It also returns a warning for each damage that a second copy made up for.
    /// The first change repairs those, and upgrades an older format.
    pub fn open(host: H) -> Result<(Self, Vec<String>), Error> {
        let device = Device::open(host)?;
        device.check_available()?;
        Self::read(device, false)
    }

    /// Like [`open`](Self::open), but ignores the owner. It is for a device that is never written.
    pub fn open_ignoring_owner(host: H) -> Result<(Self, Vec<String>), Error> {
        Self::read(Device::open(host)?, false)
    }

    /// Whether its owner has replaced the log since this process began to read it. The old log may
    /// then have been overwritten during the reading, which would look like its end.
    pub fn is_log_replaced(&mut self) -> Result<bool, Error> {
        let now = superblock::probe(&mut self.device.host)?.superblock;
        Ok(now.nonce != self.log.superblock().nonce)
    }

    /// Records this process as the owner now, without waiting for the first change. It fails if
    /// another process has claimed the store since it was opened. It does not upgrade the format.
    pub fn claim(&mut self) -> Result<(), Error> {
        self.device.claim(self.label().uuid).map_err(|error| match error {
            Error::TakenOver(owner) => Error::Owned(owner),
            error => error,
        })
    }

    /// Like [`claim`](Self::claim), but a failure is published as the store's fault, and
    /// [`watch`](Self::watch) tries again.
    pub fn claim_or_show_fault(&mut self) -> Result<(), Error> {
        self.claim().inspect_err(|error| {
            if error.status() != Status::NoSpace {
                self.is_claim_due = true;
                self.set_fault(Some(error.clone()));
            }
        })
    }

    pub(super) fn read(
        mut device: Device<H>,
        thorough: bool,
    ) -> Result<(Self, Vec<String>), Error> {
        let host = &mut device.host;
        let probe = superblock::probe(host)?;
        let (found, label) = (probe.superblock, probe.label());
        if host.block_bytes() > label.block_bytes {
            return Err(InvalidRequest::BlockSize(label.block_bytes).into());
        }
        if clusters_on(host, &label) < found.total_clusters {
            let (device_bytes, store_bytes) =
                (host.size_bytes(), found.geometry().start(found.total_clusters));
            return Err(Damage::DeviceShrunk { device_bytes, store_bytes }.into());
        }
        let mut state = empty_state(&found);
        let (log, mut notes) = Log::read(host, &probe, thorough, |commit| state.replay(commit))?;
        if probe.other_is_bad {
            notes.push(format!(
                "the superblock at byte {} is bad",
                superblock::COPIES[1 - probe.copy]
            ));
        }
        // No cluster is given out before the next checkpoint, which makes all of this durable.
        state.clusters.release();
        for &cluster in log.segments().as_flattened() {
            if !state.clusters.is_free(cluster) {
                return Err(Damage::LogClusterInUse(cluster).into());
            }
            state.clusters.set_metadata(cluster, true);
        }
        let mut store = Self::new(device, state, log)?;
        store.verify()?;
        // In a new epoch, the first write to a leaf makes all its entries writable in place.
        store.freeze_all();
        Ok((store, notes))
    }

    fn new(device: Device<H>, state: State, log: Log) -> Result<Self, Error> {
        let is_sparse = device.host.room_bytes().is_some();
        let is_short = state.clusters.counts().reserved < state.reserved;
        Ok(Self {
            segments: log.segments().into(),
            is_sparse,
            has_cache: device.host.has_volatile_cache(),
            allocated_pages: if is_sparse { 0 } else { u32::MAX },
            reserve_is_due: is_sparse && (is_short || log.superblock().version < VERSION),
            needs_checkpoint: true,
            has_written: false,
            is_claim_due: false,
            fault: None,
            unflushed: BTreeSet::new(),
            written: BTreeSet::new(),
            flush_failures: BTreeSet::new(),
            cache_losses: device.cache_losses(),
            ready: Default::default(),
            unfinished: Default::default(),
            scratch: Buffer::zeroed_on(SCRATCH_BYTES, device.host.numa_node())?,
            device,
            state,
            log,
        })
    }

    /// Makes everything durable and lets any process open the store. This object is then unusable.
    pub fn close(&mut self) -> Result<(), Error> {
        self.close_for(Access::Anyone)
    }

    /// Like [`close`](Self::close), but only a process on this host may open the store next.
    pub fn hand_over(&mut self) -> Result<(), Error> {
        self.close_for(Access::SameHost)
    }

    fn close_for(&mut self, access: Access) -> Result<(), Error> {
        if self.device.ended().is_some() {
            return Ok(());
        }
        let mark_end = |store: &mut Self| {
            store.begin()?;
            store.distrust_log_on_error(|store| Ok(store.log.mark_end(&mut store.device)?))
        };
        let finished = match self.has_written {
            // If a flush fails, the second attempt starts with a checkpoint.
            true => mark_end(self).or_else(|_| mark_end(self)),
            // Nothing has been acknowledged that the log lacks.
            false => self.device.flush().map_err(Error::from),
        };
        self.needs_checkpoint = true;
        self.freeze_all();
        finished.and(self.device.release(access))
    }

    /// Erases the header of a store that has no volumes. This object is then unusable.
    pub fn destroy(&mut self) -> Result<(), Error> {
        assert!(self.state.volumes.is_empty(), "the caller deletes the volumes first");
        self.begin()?;
        self.needs_checkpoint = true;
        self.wipe(0..HEADER_BYTES)?;
        self.device.end();
        Ok(())
    }

    fn wipe(&mut self, range: Range<u64>) -> Result<(), Error> {
        let from = &mut self.scratch[..(range.end - range.start) as usize];
        from.fill(0);
        self.device.run(vec![Transfer::Write { offset: range.start, from }])?;
        Ok(self.device.flush()?)
    }
}
