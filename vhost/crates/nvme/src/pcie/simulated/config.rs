//! The simulated controller's settings, which are written in `traddr` like
//! `size_mib=64,block=4096`.

use crate::InvalidArgument;
use std::fmt;
use std::str::FromStr;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Config {
    /// The size of each namespace.
    pub size_mib: u64,
    pub block_bytes: u64,
    pub namespaces: u64,
    pub mdts_kib: u64,
    /// The most entries in a queue.
    pub entries: u64,
    pub sgl: bool,
    /// Whether it supports Write Zeroes and deallocation.
    pub erase: bool,
    /// Whether it stores data. If not, reads and writes complete without touching their buffers.
    pub data: bool,
    /// Whether it has a volatile cache, which a crash loses.
    pub cache: bool,
    /// The only core that it reports as local to its NUMA node.
    pub core: Option<usize>,
}

impl FromStr for Config {
    type Err = InvalidArgument;

    fn from_str(text: &str) -> Result<Self, InvalidArgument> {
        let mut config = Self {
            size_mib: 64,
            block_bytes: 512,
            namespaces: 1,
            mdts_kib: 128,
            entries: 1024,
            sgl: true,
            erase: true,
            data: true,
            cache: false,
            core: None,
        };
        for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let (key, value) = item.split_once('=').unwrap_or((item, ""));
            let within = |low: u64, high: u64| {
                let number = value.parse().ok().filter(|number| (low..=high).contains(number));
                number.ok_or(InvalidArgument::NotInRange { item: item.into(), low, high })
            };
            let power = |low, high| {
                let number = within(low, high).ok().filter(|number| number.is_power_of_two());
                number.ok_or(InvalidArgument::NotPowerOfTwo { item: item.into(), low, high })
            };
            let switch = || {
                ["off", "on"]
                    .iter()
                    .position(|word| *word == value)
                    .map(|at| at == 1)
                    .ok_or(InvalidArgument::NotOnOrOff(item.into()))
            };
            match key {
                "size_mib" => config.size_mib = within(1, 1 << 30)?,
                "block" => config.block_bytes = power(512, 4096)?,
                "namespaces" => config.namespaces = within(1, 16)?,
                "mdts_kib" => config.mdts_kib = power(8, 4096)?,
                "entries" => config.entries = within(32, 65536)?,
                "sgl" => config.sgl = switch()?,
                "erase" => config.erase = switch()?,
                "data" => config.data = switch()?,
                "cache" => config.cache = switch()?,
                "core" => config.core = Some(within(0, 1023)? as usize),
                _ => return Err(InvalidArgument::UnknownSetting(item.into())),
            }
        }
        Ok(config)
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { size_mib, block_bytes, namespaces, mdts_kib, entries, core, .. } = self;
        let [sgl, erase, data] =
            [self.sgl, self.erase, self.data].map(|on| if on { "on" } else { "off" });
        write!(
            f,
            "size_mib={size_mib},block={block_bytes},namespaces={namespaces},mdts_kib={mdts_kib},"
        )?;
        write!(f, "entries={entries},sgl={sgl},erase={erase},data={data}")?;
        if self.cache {
            write!(f, ",cache=on")?;
        }
        core.iter().try_for_each(|core| write!(f, ",core={core}"))
    }
}
