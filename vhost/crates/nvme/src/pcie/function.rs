//! Access to a controller's registers, for a real PCI function and for the simulated one alike.

use dma::vfio;
use std::any::Any;
use std::{fmt, io};

/// The vendor and device IDs of a PCI function.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct PciId(pub u16, pub u16);

impl PciId {
    /// Takes hexadecimal numbers, which may be written as sysfs has them.
    pub fn parse(vendor: &str, device: &str) -> Option<Self> {
        let hex = |text: &str| u16::from_str_radix(text.trim().trim_start_matches("0x"), 16).ok();
        Some(Self(hex(vendor)?, hex(device)?))
    }
}

impl fmt::Display for PciId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:04x}", self.0, self.1)
    }
}

/// Where [`Rings`](super::rings::Rings) write their doorbells.
pub trait RegisterWrite: Send + Sync {
    fn write(&self, offset: usize, value: u32);

    /// Whether it is software that works only while a doorbell is written. Each poll that finds no
    /// completion then writes the head doorbell.
    fn needs_polling(&self) -> bool {
        false
    }
}

/// A register that does not exist, or whose drive was removed, reads as all ones.
pub trait PciFunction: RegisterWrite + Any {
    fn read(&self, offset: usize) -> u32;
    fn set_bus_master(&self, on: bool) -> io::Result<()>;
    /// Resets the whole PCI function, for a controller that ignores its registers.
    fn reset(&self) -> io::Result<()>;
}

/// The address of a register. The drive chooses its doorbell stride, so the offset must be checked.
fn locate(device: &vfio::Device, offset: usize) -> Option<*mut u32> {
    let registers = device.registers();
    (offset.is_multiple_of(4) && offset + 4 <= registers.len_bytes())
        .then(|| registers.as_ptr().wrapping_add(offset).cast())
}

impl RegisterWrite for vfio::Device {
    fn write(&self, offset: usize, value: u32) {
        if let Some(place) = locate(self, offset) {
            // SAFETY: `locate` returns only aligned addresses within the mapping.
            unsafe { place.write_volatile(value.to_le()) }
        }
    }
}

impl PciFunction for vfio::Device {
    fn read(&self, offset: usize) -> u32 {
        // SAFETY: `locate` returns only aligned addresses within the mapping.
        let value = locate(self, offset).map(|place| unsafe { place.read_volatile() });
        value.filter(|_| !self.registers().has_faulted()).map_or(u32::MAX, u32::from_le)
    }

    fn set_bus_master(&self, on: bool) -> io::Result<()> {
        Self::set_bus_master(self, on)
    }

    fn reset(&self) -> io::Result<()> {
        Self::reset(self)
    }
}
