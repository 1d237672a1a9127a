//! Where a drive is, as `trtype` and `traddr` say it.

use super::memory::Shape;
use crate::Error;
use reactor::CpuSet;
use std::fmt;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Address {
    /// As the kernel spells it.
    Pci(String),
    Memory(Shape),
}

/// Takes `0000:5e:00.0`, `5e:00.0` and `0000.5e.00.0`.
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
            "pcie" => parse_pci(traddr).map(Self::Pci).ok_or_else(|| {
                format!("{traddr:?} is not a PCI address; write it as 0000:5e:00.0")
            }),
            "memory" => traddr.parse().map(Self::Memory),
            _ => Err(format!("trtype {trtype:?} is not supported; use PCIe, TCP or RDMA")),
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

    /// The cores of the drive's NUMA node.
    pub fn local_cores(&self) -> Option<CpuSet> {
        match self {
            Self::Pci(pci) => {
                let list =
                    std::fs::read_to_string(dma::vfio::sysfs(pci).join("local_cpulist")).ok()?;
                format!("[{}]", list.trim()).parse().ok()
            }
            Self::Memory(shape) => shape.core.map(CpuSet::single),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pci(pci) => pci.fmt(f),
            Self::Memory(shape) => shape.fmt(f),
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
