//! A bdev as a guest is to see it.

use crate::Error;
use bdev::{Access, Bdev, Claim};
use std::sync::Arc;

/// The room that virtio-blk has for one.
pub(crate) const MAX_SERIAL_BYTES: usize = 20;

/// Holds its claim for as long as a controller or a running queue has it.
pub struct Disk {
    claim: Claim,
    serial: Option<String>,
    label: Option<String>,
}

impl Disk {
    pub fn claim(
        bdev: &Arc<Bdev>,
        controller: &str,
        read_only: bool,
        serial: Option<String>,
        label: Option<String>,
    ) -> Result<Arc<Self>, Error> {
        if let Some(serial) = &serial
            && !((1..=MAX_SERIAL_BYTES).contains(&serial.len()) && serial.chars().all(is_printable))
        {
            return Err(Error::Invalid(format!(
                "{serial:?} cannot be a serial number; use 1 to {MAX_SERIAL_BYTES} printable ASCII \
                 characters"
            )));
        }
        let access = if read_only { Access::Read } else { Access::Write };
        let claim = bdev.claim(format!("vhost controller {controller:?}"), access)?;
        Ok(Arc::new(Self { claim, serial, label }))
    }

    pub fn bdev(&self) -> &Arc<Bdev> {
        self.claim.bdev()
    }

    pub fn read_only(&self) -> bool {
        self.claim.read_only()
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
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Arc<Disk>> {
        let (one, many) = match self {
            Self::Blk(disk) => (Some(disk), &[][..]),
            Self::Scsi(targets) => (None, &targets[..]),
        };
        one.into_iter().chain(many.iter().flatten())
    }
}
