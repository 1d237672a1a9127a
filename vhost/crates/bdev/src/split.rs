//! Cuts a bdev into equal parts. A part has no queue of its own: it is an offset on its base's.

use crate::{Access, Backend, Bdev, Capabilities, Claim, Error, Registry, Route, Spec};
use serde_json::{Value, json};
use std::ops::Range;
use std::sync::Arc;
use uuid::Uuid;

pub(crate) const MAX_PARTS: u32 = 4096;
const MIB: u64 = 1 << 20;

struct Split {
    claim: Claim,
    count: u64,
}

struct Part {
    split: Arc<Split>,
    offset_bytes: u64,
}

impl Backend for Part {
    fn product_name(&self) -> &'static str {
        "Split Disk"
    }

    fn capabilities(&self) -> Capabilities {
        // A part need not begin at a multiple of its base's granularity.
        Capabilities { unmap_granularity_bytes: 0, ..Capabilities::inherited(self.bases()) }
    }

    fn open(&self) -> Result<Route, Error> {
        let mut route = self.split.claim.bdev().route()?;
        route.offset_bytes += self.offset_bytes;
        Ok(route)
    }

    fn config(&self, bdev: &Bdev) -> Option<(&'static str, Value)> {
        let Split { claim, count } = &*self.split;
        let mut params = json!({"base_bdev": claim.bdev().name(), "split_count": count});
        // The size is always given, so that the parts stay where they are if the base grows.
        match bdev.size_bytes() {
            bytes if bytes.is_multiple_of(MIB) => params["split_size_mb"] = (bytes / MIB).into(),
            bytes => params["part_bytes"] = bytes.into(),
        }
        // One call makes all the parts, so only the first part gives it.
        (self.offset_bytes == 0).then_some(("bdev_split_create", params))
    }

    fn describe(&self, bdev: &Bdev) -> Value {
        let offset_blocks = self.offset_bytes / u64::from(bdev.block_bytes());
        let base = self.split.claim.bdev().name();
        json!({"split": {"base_bdev": base, "offset_blocks": offset_blocks}})
    }

    fn may_have_data(&self, offset_bytes: u64, len_bytes: u64) -> bool {
        self.split.claim.bdev().backend().may_have_data(self.offset_bytes + offset_bytes, len_bytes)
    }

    fn bases(&self) -> &[Arc<Bdev>] {
        std::slice::from_ref(self.split.claim.bdev())
    }

    fn range_on_base(&self, _base: usize, range_bytes: Range<u64>) -> Option<Range<u64>> {
        Some(self.offset_bytes + range_bytes.start..self.offset_bytes + range_bytes.end)
    }
}

pub fn is_part(bdev: &Bdev) -> bool {
    bdev.backend_as::<Part>().is_some()
}

/// The size of a part in blocks, and how many parts fit. The layout is SPDK's, so that data stays
/// where it was.
fn layout(base: &Bdev, count: u32, part_bytes: u64) -> Result<(u64, u64), Error> {
    let name = base.name();
    if !(1..=MAX_PARTS).contains(&count) {
        return Err(Error::BadSplitCount { bdev: name.into(), count });
    }
    let part_blocks = match part_bytes {
        0 => base.size_blocks() / u64::from(count),
        _ => part_bytes / u64::from(base.block_bytes()),
    };
    match base.size_blocks().checked_div(part_blocks) {
        Some(fit @ 1..) => Ok((part_blocks, fit.min(count.into()))),
        _ => Err(Error::TooSmallToSplit { bdev: name.into(), size_bytes: base.size_bytes() }),
    }
}

/// Makes `<base>p0`, `<base>p1` and so on: `count` parts, or as many of `part_bytes` as fit.
/// A `part_bytes` of 0 shares out the whole base.
pub fn create(
    registry: &Registry,
    base: &str,
    count: u32,
    part_bytes: u64,
) -> Result<Vec<Arc<Bdev>>, Error> {
    let base = registry.get(base)?;
    let (size_blocks, fit) = layout(&base, count, part_bytes)?;
    let claim = base.claim(format!("the split of {}", base.name()), Access::Write)?;
    let split = Arc::new(Split { claim, count: fit });
    let part = |index: u64| {
        let offset_bytes = index * size_blocks * u64::from(base.block_bytes());
        // Derived, so that a guest sees the same identifier after a restart.
        let place = format!("split {offset_bytes} {size_blocks}");
        let spec = Spec {
            name: format!("{}p{index}", base.name()),
            uuid: Some(Uuid::new_v5(&base.uuid(), place.as_bytes())),
            block_bytes: base.block_bytes(),
            size_blocks,
            read_only: base.read_only(),
        };
        Bdev::new(spec, Part { split: split.clone(), offset_bytes })
    };
    let parts = (0..fit).map(part).collect::<Result<Vec<_>, _>>()?;
    registry.add(&parts)?;
    Ok(parts)
}

/// The parts that `base` is split into.
pub fn parts(registry: &Registry, base: &Arc<Bdev>) -> Vec<Arc<Bdev>> {
    let is_of_base = |part: &Part| Arc::ptr_eq(part.split.claim.bdev(), base);
    registry.list().into_iter().filter(|bdev| bdev.backend_as().is_some_and(is_of_base)).collect()
}
