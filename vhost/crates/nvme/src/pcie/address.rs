//! The address of a local drive, parsed from `trtype` and `traddr`.

use super::function::PciId;
use super::simulated::Config;
use crate::{Error, InvalidArgument};
use reactor::CpuSet;
use std::fmt;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Address {
    /// A PCI address, in the form that the kernel uses.
    Pci(String),
    Memory(Config),
}

/// Accepts `0000:5e:00.0`, `5e:00.0` and `0000.5e.00.0`.
fn parse_pci(text: &str) -> Option<String> {
    let hex = |part: &str| u32::from_str_radix(part, 16).ok().filter(|_| !part.starts_with('+'));
    let (domain, bus, slot, function) =
        match text.trim().split([':', '.']).map(hex).collect::<Option<Vec<_>>>()?[..] {
            [bus, slot, function] => (0, bus, slot, function),
            [domain, bus, slot, function] => (domain, bus, slot, function),
            _ => return None,
        };
    (bus < 256 && slot < 32 && function < 8)
        .then(|| format!("{domain:04x}:{bus:02x}:{slot:02x}.{function}"))
}

impl Address {
    pub fn parse(trtype: &str, traddr: &str) -> Result<Self, Error> {
        match trtype.to_ascii_lowercase().as_str() {
            "pcie" => parse_pci(traddr)
                .map(Self::Pci)
                .ok_or_else(|| InvalidArgument::PciAddress(traddr.into())),
            "memory" => traddr.parse().map(Self::Memory),
            _ => Err(InvalidArgument::TransportType(trtype.into())),
        }
        .map_err(Error::Invalid)
    }

    /// The `trtype`.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Pci(_) => "PCIe",
            Self::Memory(_) => "memory",
        }
    }

    /// One of the attributes that the kernel shows for a PCI function.
    fn attribute(pci: &str, name: &str) -> Option<String> {
        Some(std::fs::read_to_string(dma::vfio::sysfs(pci).join(name)).ok()?.trim().into())
    }

    pub(super) fn pci_id(&self) -> Option<PciId> {
        match self {
            Self::Pci(pci) => {
                PciId::parse(&Self::attribute(pci, "vendor")?, &Self::attribute(pci, "device")?)
            }
            Self::Memory(config) => Some(config.pci_id),
        }
    }

    /// `None` if the firmware does not say, for which the kernel shows -1.
    pub fn numa_node(&self) -> Option<u32> {
        match self {
            Self::Pci(pci) => Self::attribute(pci, "numa_node")?.parse().ok(),
            Self::Memory(config) => config.node,
        }
    }

    /// The cores of the drive's NUMA node.
    pub fn local_cores(&self) -> Option<CpuSet> {
        match self {
            Self::Pci(pci) => format!("[{}]", Self::attribute(pci, "local_cpulist")?).parse().ok(),
            Self::Memory(config) => config.core.map(CpuSet::single),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pci(pci) => pci.fmt(f),
            Self::Memory(config) => config.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pci_addresses_are_spelt_as_the_kernel_does_and_cannot_name_another_path() {
        for text in ["0000:5e:00.0", "5E:00.0", " 0000.5e.0.0 "] {
            assert_eq!(parse_pci(text).as_deref(), Some("0000:5e:00.0"));
        }
        for text in ["", "../../x", "5e:00", "5e:20.0", "5e:00.8", "100:00.0", "/dev/nvme0n1"] {
            assert_eq!(parse_pci(text), None, "{text}");
        }
    }
}
