//! A volume as a bdev. Its map and its metadata belong to its store.

use crate::catalog::{Catalog, MapSlot};
use crate::queue::VolumeQueue;
use crate::shared_store::SharedStore;
use crate::worker::Message;
use bdev::{Backend, Bdev, Capabilities, Error, Op, PhysicalBlock, Route, SpaceWait};
use lvol::{Place, VolumeId};
use reactor::Waker;
use serde_json::{Value, json};
use std::ops::Range;
use std::sync::{Arc, mpsc};
use uuid::Uuid;

#[derive(Clone)]
pub struct Volume {
    pub id: VolumeId,
    pub slot: Arc<MapSlot>,
    pub store_uuid: Uuid,
    pub store: mpsc::Sender<Message>,
    pub shared_store: Arc<SharedStore>,
    pub catalog: Arc<Catalog>,
    /// The store's device.
    pub device: Arc<Bdev>,
}

impl Backend for Volume {
    fn product_name(&self) -> &'static str {
        "Logical Volume"
    }

    fn open(&self) -> Result<Route, Error> {
        let waker = Waker::new();
        let queue = VolumeQueue::open(self, &waker)?;
        Ok(Route::to(bdev::polled(waker, queue)))
    }

    /// The store itself remembers its volumes.
    fn config(&self, _bdev: &Bdev) -> Option<(&'static str, Value)> {
        None
    }

    fn describe(&self, _bdev: &Bdev) -> Value {
        let Some(listing) = self.catalog.listing(self.id) else { return json!({}) };
        // As in SPDK, only a direct clone of an outside bdev is shown as one, and not its own
        // clones.
        let external = listing.info.external.filter(|_| listing.parent_name.is_none());
        let mut lvol = json!({
            "lvol_store_uuid": self.store_uuid,
            "base_bdev": self.device.name(),
            "thin_provision": listing.info.thin,
            "num_allocated_clusters": listing.allocated_clusters,
            "snapshot": listing.info.snapshot,
            "clone": listing.parent_name.is_some(),
            "base_snapshot": listing.parent_name,
            "clones": listing.info.snapshot.then_some(listing.clone_names),
            "esnap_clone": external.is_some(),
            "external_snapshot_name": external.map(|external| external.uuid),
        });
        lvol.as_object_mut().expect("it is one").retain(|_, value| !value.is_null());
        json!({"lvol": lvol})
    }

    fn capabilities(&self) -> Capabilities {
        let unmap_granularity_bytes = self.slot.map().cluster_bytes() as u32;
        Capabilities { unmap_granularity_bytes, ..Capabilities::inherited(self.bases()) }
    }

    fn bases(&self) -> &[Arc<Bdev>] {
        std::slice::from_ref(&self.device)
    }

    /// A volume's clusters move. It needs no writer's lock either, because its store has one owner.
    fn range_on_base(&self, _base: usize, _range_bytes: Range<u64>) -> Option<Range<u64>> {
        None
    }

    fn physical_block(&self) -> Option<PhysicalBlock> {
        PhysicalBlock::inherited(self).map(|it| it.at_most(self.slot.map().cluster_bytes()))
    }

    /// It changes its map, and writes zeroes only at the edges of a range.
    fn writes_zeroes_as_data(&self, _op: Op) -> bool {
        false
    }

    /// Its device's cache can be turned on at any time, which a store on a volume would not notice.
    fn has_volatile_cache(&self) -> bool {
        true
    }

    /// The store accounts for the free space of its device.
    fn room_bytes(&self) -> Option<u64> {
        None
    }

    fn space_wait(&self) -> Option<&SpaceWait> {
        Some(&self.catalog.space_wait)
    }

    fn may_have_data(&self, offset_bytes: u64, len_bytes: u64) -> bool {
        self.slot.map().extents(offset_bytes, len_bytes).any(|(place, ..)| place != Place::Zeroes)
    }
}
