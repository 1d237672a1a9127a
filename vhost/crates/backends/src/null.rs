//! A bdev that completes every request at once and touches no data, for measuring all else.

use bdev::{
    Backend, Bdev, Capabilities, DataLocation, DataPath, Error, IoList, PhysicalBlock, Queue,
    Route, Spec,
};
use serde_json::Value;
use std::rc::Rc;
use std::sync::Arc;

pub struct Null {
    physical_block: Option<PhysicalBlock>,
}

pub fn create(spec: Spec) -> Result<Arc<Bdev>, Error> {
    create_with(spec, None)
}

pub fn create_with(spec: Spec, physical_block: Option<PhysicalBlock>) -> Result<Arc<Bdev>, Error> {
    Bdev::new(spec, Null { physical_block })
}

impl Backend for Null {
    fn product_name(&self) -> &'static str {
        "Null disk"
    }

    fn has_volatile_cache(&self) -> bool {
        false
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
        Ok(Route::to(Rc::new(NullQueue)))
    }

    fn zeroes_are_cheap(&self) -> bool {
        true
    }

    fn may_have_data(&self, _offset_bytes: u64, _len_bytes: u64) -> bool {
        false
    }

    fn physical_block(&self) -> Option<PhysicalBlock> {
        self.physical_block
    }

    fn config(&self, bdev: &Bdev) -> Option<(&'static str, Value)> {
        Some(("bdev_null_create", crate::sized_config(bdev)))
    }
}

struct NullQueue;

impl Queue for NullQueue {
    fn submit(&self, batch: IoList) {
        batch.complete_all();
    }
}
