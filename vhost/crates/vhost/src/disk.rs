//! A disk is a bdev as a guest sees it: claimed for one controller, with a serial number, and
//! perhaps read-only.

use crate::Error;
use crate::unit::Nexus;
use bdev::{Access, Bdev, Claim};
use reactor::CpuSet;
use std::sync::Arc;

/// The room that virtio-blk has for a serial number.
pub const MAX_SERIAL_BYTES: usize = 20;

/// Fails unless a guest can be shown this serial number.
pub fn check_serial(serial: &str) -> Result<(), Error> {
    let is_valid =
        (1..=MAX_SERIAL_BYTES).contains(&serial.len()) && serial.chars().all(is_printable);
    if is_valid { Ok(()) } else { Err(Error::BadSerial { serial: serial.into() }) }
}

const CLAIM_PREFIX: &str = "vhost controller ";

/// The name of the controller that this holder of a claim stands for, unless it needed escaping.
pub fn controller_of_claim(holder: &str) -> Option<&str> {
    let name = holder.strip_prefix(CLAIM_PREFIX)?.strip_prefix('"')?.strip_suffix('"')?;
    (!name.contains('\\')).then_some(name)
}

/// Holds its claim for as long as a controller or a running queue has it.
pub struct Disk {
    /// `None` for virtio-blk.
    nexus: Option<Nexus>,
    claim: Arc<Claim>,
    read_only: bool,
    serial: Option<String>,
    label: Option<String>,
}

impl Disk {
    /// A disk for virtio-blk. [`Units`](crate::Units) makes those for virtio-scsi.
    pub fn claim(
        bdev: &Arc<Bdev>,
        controller: &str,
        read_only: bool,
        serial: Option<String>,
        label: Option<String>,
    ) -> Result<Arc<Self>, Error> {
        Self::new(
            Self::sole_claim(bdev, controller, read_only)?.into(),
            read_only,
            serial,
            label,
            None,
        )
    }

    pub(crate) fn sole_claim(
        bdev: &Arc<Bdev>,
        controller: &str,
        read_only: bool,
    ) -> Result<Claim, Error> {
        let access = if read_only { Access::Read } else { Access::Write };
        Ok(bdev.claim(format!("{CLAIM_PREFIX}{controller:?}"), access)?)
    }

    pub(crate) fn new(
        claim: Arc<Claim>,
        read_only: bool,
        serial: Option<String>,
        label: Option<String>,
        nexus: Option<Nexus>,
    ) -> Result<Arc<Self>, Error> {
        serial.as_deref().map(check_serial).transpose()?;
        Ok(Arc::new(Self {
            nexus,
            read_only: read_only || claim.read_only(),
            claim,
            serial,
            label,
        }))
    }

    pub(crate) fn nexus(&self) -> &Nexus {
        self.nexus.as_ref().expect("a scsi target has a unit")
    }

    /// Whether other scsi controllers may serve its bdev too.
    pub fn is_shared(&self) -> bool {
        self.nexus.as_ref().is_some_and(Nexus::is_shared)
    }

    pub fn bdev(&self) -> &Arc<Bdev> {
        self.claim.bdev()
    }

    pub fn read_only(&self) -> bool {
        self.read_only
    }

    /// How the guest is told to align its writes. A unit of more than a page is given only as the
    /// least size of an efficient write, because Windows and several databases refuse physical
    /// blocks that large.
    pub(crate) fn topology(&self) -> scsi::Topology {
        const PAGE_BYTES: u32 = 4096;
        const MAX_GRANULARITY_BLOCKS: u64 = 1 << 15;
        let block_bytes = self.bdev().block_bytes();
        let unit =
            self.bdev().physical_block().at_most(MAX_GRANULARITY_BLOCKS * u64::from(block_bytes));
        let physical = unit.at_most(block_bytes.max(PAGE_BYTES).into());
        // There is one offset for both, so a unit that begins elsewhere cannot be described.
        let unit = if unit.offset_bytes() == physical.offset_bytes() { unit } else { physical };
        let unit_blocks = (unit.size_bytes() / block_bytes) as u16;
        scsi::Topology {
            physical_exponent: (physical.size_bytes() / block_bytes).ilog2() as u8,
            lowest_aligned_lba: (physical.offset_bytes() / block_bytes) as u8,
            granularity_blocks: if unit_blocks > 1 { unit_blocks } else { 0 },
        }
    }

    /// A name for the operator's tools, which the guest does not see.
    pub fn label(&self) -> Option<&str> {
        self.label.as_deref()
    }

    /// The serial number that was asked for, if any.
    pub fn given_serial(&self) -> Option<&str> {
        self.serial.as_deref()
    }

    /// What the guest sees: the given serial number, or else the bdev's name. A long name
    /// keeps its end, which is where the parts of a split differ.
    pub fn serial(&self) -> String {
        let text = self.given_serial().unwrap_or(self.bdev().name());
        let tail = text.chars().skip(text.chars().count().saturating_sub(MAX_SERIAL_BYTES));
        tail.map(|c| if is_printable(c) { c } else { '_' }).collect()
    }
}

fn is_printable(c: char) -> bool {
    matches!(c, ' '..='~')
}

/// What a controller serves.
#[derive(Clone)]
pub enum Disks {
    Blk(Arc<Disk>),
    /// By target number.
    Scsi([Option<Arc<Disk>>; crate::MAX_TARGETS]),
}

impl Disks {
    /// The scsi target with this number.
    pub(crate) fn target(&self, number: usize) -> Option<&Disk> {
        let Self::Scsi(targets) = self else { return None };
        targets.get(number)?.as_deref()
    }

    pub(crate) fn want_exposed_memory(&self) -> bool {
        self.iter().any(|disk| disk.bdev().capabilities().wants_exposed_memory())
    }

    /// The cores of the NUMA node of the first disk that has one.
    pub(crate) fn local_cores(&self) -> Option<&CpuSet> {
        self.iter().find_map(|disk| disk.bdev().backend().local_cores())
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Arc<Disk>> {
        let (one, many) = match self {
            Self::Blk(disk) => (Some(disk), &[][..]),
            Self::Scsi(targets) => (None, &targets[..]),
        };
        one.into_iter().chain(many.iter().flatten())
    }
}
