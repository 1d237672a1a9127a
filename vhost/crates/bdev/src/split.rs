//! Cuts a bdev into equal parts. A part has no queue of its own: it is an offset on its base's.

use crate::{Access, Backend, Bdev, Claim, Error, Registry, Route, Spec};
use serde_json::{Value, json};
use std::sync::Arc;
use uuid::Uuid;

const MAX_PARTS: u32 = 4096;
const MIB: u64 = 1 << 20;

struct Split {
    claim: Claim,
    count: u32,
    size_mib: u64,
}

struct Part {
    split: Arc<Split>,
    offset_bytes: u64,
}

impl Backend for Part {
    fn product_name(&self) -> &'static str {
        "Split Disk"
    }

    fn open(&self) -> Result<Route, Error> {
        let mut route = self.split.claim.bdev().route()?;
        route.offset_bytes += self.offset_bytes;
        Ok(route)
    }

    fn config(&self, _bdev: &Bdev) -> Option<(&'static str, Value)> {
        let Split { claim, count, size_mib } = &*self.split;
        let base = claim.bdev().name();
        let params = json!({"base_bdev": base, "split_count": count, "split_size_mb": size_mib});
        // The first part speaks for all.
        (self.offset_bytes == 0).then_some(("bdev_split_create", params))
    }

    fn describe(&self, bdev: &Bdev) -> Value {
        let offset_blocks = self.offset_bytes / u64::from(bdev.block_bytes());
        let base = self.split.claim.bdev().name();
        json!({"split": {"base_bdev": base, "offset_blocks": offset_blocks}})
    }

    fn base(&self) -> Option<&Arc<Bdev>> {
        Some(self.split.claim.bdev())
    }
}

pub fn is_part(bdev: &Bdev) -> bool {
    bdev.backend_as::<Part>().is_some()
}

/// The parts' size, and how many fit. The layout is SPDK's, so that data stays where it was.
fn layout(base: &Bdev, count: u32, size_mib: u64) -> Result<(u64, u64), Error> {
    let name = base.name();
    if !(1..=MAX_PARTS).contains(&count) {
        return Err(Error::Invalid(format!(
            "{name} cannot be split in {count}; give a split_count from 1 to {MAX_PARTS}"
        )));
    }
    let part_blocks = match size_mib {
        0 => base.size_blocks() / u64::from(count),
        _ => size_mib.saturating_mul(MIB) / u64::from(base.block_bytes()),
    };
    match base.size_blocks().checked_div(part_blocks) {
        Some(fit @ 1..) => Ok((part_blocks, fit.min(count.into()))),
        _ => Err(Error::Invalid(format!(
            "{name} has {} bytes, too few for that split; ask for fewer or smaller parts",
            base.size_bytes()
        ))),
    }
}

/// Makes `<base>p0`, `<base>p1` and so on: `count` parts, or as many of `size_mib` as fit.
/// A `size_mib` of 0 shares out the whole base.
pub fn create(
    registry: &Registry,
    base: &str,
    count: u32,
    size_mib: u64,
) -> Result<Vec<Arc<Bdev>>, Error> {
    let base = registry.get(base)?;
    let (size_blocks, fit) = layout(&base, count, size_mib)?;
    let claim = base.claim(format!("the split of {}", base.name()), Access::Write)?;
    let split = Arc::new(Split { claim, count, size_mib });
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

/// Removes the parts of `base`, unless one is in use.
pub fn delete(registry: &Registry, base: &str) -> Result<(), Error> {
    let base = registry.get(base)?;
    let mut parts = registry.list();
    parts.retain(|bdev| {
        bdev.backend_as::<Part>().is_some_and(|part| Arc::ptr_eq(part.split.claim.bdev(), &base))
    });
    if parts.is_empty() {
        let name = base.name();
        return Err(Error::Invalid(format!("{name} is not split; name the parts' base bdev")));
    }
    registry.remove(&parts)
}
