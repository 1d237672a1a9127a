//! What some drives need beyond the specification, by PCI ID. The facts are those that Linux's and
//! SPDK's drivers have recorded.
//!
//! Both also know that Intel's drives below read zeroes after a deallocation. This driver does not
//! zero that way, because a drive may ignore any part of a deallocation.

use crate::pcie::PciId;
use std::time::Duration;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Quirks {
    /// How long no register may be touched after a reset of the PCI function.
    pub wait_after_reset: Duration,
    /// The same, after the controller was disabled.
    pub wait_after_disable: Duration,
    /// Whether a read or write is slow if it crosses a multiple of the transfer limit.
    pub has_stripes: bool,
}

const RESET_WAIT: Duration = Duration::from_millis(250);
const LONG_RESET_WAIT: Duration = Duration::from_secs(2);
const DISABLE_WAIT: Duration = Duration::from_millis(2500);

const INTEL: u16 = 0x8086;
const SAMSUNG: u16 = 0x144d;
const HGST: u16 = 0x1c58;
const MEMBLAZE: u16 = 0x1c5f;
const SEAGATE: u16 = 0x1bb1;
const SOLIDIGM: u16 = 0x025e;

impl Quirks {
    pub(crate) fn of(PciId(vendor, device): PciId) -> Self {
        let none = Self::default();
        match (vendor, device) {
            // The data centre drives from the P3500 to the P3700, and the P3520.
            (INTEL, 0x0953 | 0x0a53) => {
                Self { wait_after_reset: LONG_RESET_WAIT, has_stripes: true, ..none }
            }
            // Those from the P4500 to the P4610, and their successors.
            (INTEL, 0x0a54) => Self { wait_after_reset: RESET_WAIT, has_stripes: true, ..none },
            (INTEL, 0x0a55 | 0x0b60) => Self { has_stripes: true, ..none },
            (SOLIDIGM, 0xf1ac) => Self { wait_after_reset: RESET_WAIT, ..none },
            // The PM1725 and its successors, the SN100 and SN200, the PBlaze4 and a Nytro.
            (SAMSUNG, 0xa821 | 0xa822 | 0xa826)
            | (HGST, 0x0003 | 0x0023)
            | (MEMBLAZE, 0x0540)
            | (SEAGATE, 0x0100) => Self { wait_after_disable: DISABLE_WAIT, ..none },
            _ => none,
        }
    }

    /// What the driver does about each, in a few words.
    pub(crate) fn workarounds(self) -> impl Iterator<Item = &'static str> {
        let all = [
            (!self.wait_after_reset.is_zero(), "waits after a reset"),
            (!self.wait_after_disable.is_zero(), "waits after disabling"),
            (self.has_stripes, "splits requests at stripes"),
        ];
        all.into_iter().filter_map(|(applies, text)| applies.then_some(text))
    }
}
