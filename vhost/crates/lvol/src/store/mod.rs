//! An open store. One call runs at a time, and each runs to its end.
//!
//! `lifecycle` creates, opens and closes it. `serve` handles guests' requests, `manage` and
//! `unshare` change volumes, and `background` does the work that can wait. All of them build on the
//! steps in `commit`. Between such calls, `first_writes` plans writes for reactors to carry out.

mod allocate;
mod background;
mod check;
mod clear;
mod commit;
mod first_writes;
mod lifecycle;
mod manage;
mod metadata;
mod plan;
mod serve;
mod space;
mod unshare;

pub use check::Report;
pub use first_writes::{Admission, Batch, DataSource, DataWrite, FirstWriteScope};
pub use lifecycle::Options;
pub use serve::{Outcome, Request};
pub use space::Space;
pub use unshare::Unshare;

use crate::device::Device;
use crate::format::layout::Segment;
use crate::format::log::Log;
use crate::format::superblock::Label;
use crate::geometry::{Cluster, Geometry};
use crate::state::{State, Volume};
use crate::{ClearMethod, Error, Host, VolumeId};
use dma::Buffer;
use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use uuid::Uuid;

/// The size of the buffer through which copy-on-write copies data.
const SCRATCH_BYTES: usize = 2 << 20;

pub struct Store<H> {
    device: Device<H>,
    state: State,
    log: Log,
    /// The clusters that the metadata has grown into. The log on the device uses the first ones.
    segments: Vec<Segment>,
    is_sparse: bool,
    /// Whether a write needs a flush to be durable.
    has_cache: bool,
    /// How many pages of each area are known to be allocated.
    allocated_pages: u32,
    /// Whether thick volumes may lack some of their space on a sparse device.
    reserve_is_due: bool,
    /// Whether the log on the device may differ from the state, as it may after opening and after
    /// an error. All maps are then read-only, and the next change starts with a checkpoint.
    needs_checkpoint: bool,
    /// Whether a checkpoint has been written since the store was opened.
    has_written: bool,
    /// Whether `watch` must try again to record the owner.
    is_claim_due: bool,
    fault: Option<Error>,
    /// The volumes whose maps have changes that are not flushed.
    unflushed: BTreeSet<VolumeId>,
    /// The volumes that guests may have changed since the store was opened.
    written: BTreeSet<VolumeId>,
    /// The volumes that may have lost writes with the device's cache. Each one's next flush fails.
    flush_failures: BTreeSet<VolumeId>,
    /// The device's count of cache losses when `flush_failures` was last brought up to date.
    cache_losses: u64,
    /// Clusters that are taken ahead of need: free ones first, then reserved ones. If zeroing is
    /// cheap on the device, they are durably zeroed.
    ready: [VecDeque<Cluster>; 2],
    unfinished: first_writes::Unfinished,
    scratch: Buffer,
}

/// Joins clusters into ranges of the device.
fn ranges(geometry: Geometry, ascending: &[Cluster]) -> impl Iterator<Item = Range<u64>> {
    let runs = ascending.chunk_by(|cluster, next| cluster + 1 == *next);
    runs.map(move |run| geometry.start(run[0])..geometry.start(run[0] + run.len() as u32))
}

fn random_uuid(host: &mut impl Host) -> Uuid {
    let bits = u128::from(host.random()) << 64 | u128::from(host.random());
    uuid::Builder::from_random_bytes(bits.to_le_bytes()).into_uuid()
}

impl<H: Host> Store<H> {
    pub fn host(&mut self) -> &mut H {
        &mut self.device.host
    }

    pub fn name(&self) -> &str {
        &self.state.name
    }

    pub fn label(&self) -> Label {
        self.log.superblock().label
    }

    pub fn geometry(&self) -> Geometry {
        self.state.geometry
    }

    /// The default clear method for new volumes.
    pub fn clear_method(&self) -> ClearMethod {
        self.log.superblock().clear_method
    }

    fn volume(&self, id: VolumeId) -> Result<&Volume, Error> {
        Ok(self.state.volumes.get(&id).ok_or(Error::NoVolume)?)
    }
}
