//! The simulated controller's settings, which are written in `traddr` like
//! `profile=p4510,size_mib=64,block=4096`.

use super::MAX_QUEUES;
use super::profiles::{COMMON, PROFILES};
use crate::InvalidArgument;
use crate::pcie::function::PciId;
use std::fmt;
use std::str::FromStr;

/// What a drive says about an optional feature, and what it then does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Support {
    Off,
    On,
    /// It lists the feature, and fails each command that uses it.
    Refused,
}

/// What a deallocation does to its blocks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trim {
    Zeroes,
    Ones,
    Refused,
}

/// A revision of the specification, as the VS register has it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    V1_2 = 0x1_0200,
    /// It added DLFEAT.
    V1_3 = 0x1_0300,
    /// It added NPWG and NOWS.
    V1_4 = 0x1_0400,
    /// It added CRTO.
    V2_0 = 0x2_0000,
}

type Words<T> = &'static [(&'static str, T)];

const SWITCH: Words<bool> = &[("on", true), ("off", false)];
const SUPPORT: Words<Support> =
    &[("on", Support::On), ("off", Support::Off), ("refused", Support::Refused)];
const TRIM: Words<Trim> =
    &[("zeroes", Trim::Zeroes), ("ones", Trim::Ones), ("refused", Trim::Refused)];
const VERSION: Words<Version> = &[
    ("1.2", Version::V1_2),
    ("1.3", Version::V1_3),
    ("1.4", Version::V1_4),
    ("2.0", Version::V2_0),
];

/// How many of the first [`Config::settings`] are written out even if they have their defaults.
const ALWAYS_SHOWN: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Config {
    profile: Option<&'static str>,
    /// The size of each namespace.
    pub size_mib: u64,
    pub block_bytes: u64,
    pub namespaces: u64,
    pub mdts_kib: u64,
    /// The most entries in a queue.
    pub entries: u64,
    pub sgl: Support,
    /// Whether it has Write Zeroes and deallocation at all.
    pub erase: bool,
    /// Whether it stores data. If not, reads and writes complete without touching their buffers.
    pub data: bool,
    /// Whether it has a volatile cache, which a reset loses unless a shutdown came first.
    pub cache: bool,
    /// The only core that it reports as local to its NUMA node.
    pub core: Option<usize>,
    pub node: Option<u32>,
    /// How long each I/O command takes.
    pub latency_us: u64,
    /// How many commands the whole drive does in a second. 0 stands for no bound.
    pub iops: u64,
    pub version: Version,
    pub pci_id: PciId,
    /// The most I/O queue pairs that it grants.
    pub queues: u64,
    pub write_zeroes: Support,
    pub trim: Trim,
    /// The smallest write that needs no read within the drive, or 0 if it states none.
    pub write_unit_kib: u64,
    /// The largest write that a power cut cannot tear, or 0 for one block.
    pub atomic_kib: u64,
    /// How long it takes to become ready.
    pub ready_ms: u64,
    /// How many of its first starts end in a fatal error.
    pub failed_starts: u64,
    /// How many reads of a register return all ones after each reset.
    pub blink_reads: u64,
    /// It does not start if a register is read this soon after a reset of its PCI function.
    pub reset_wait_ms: u64,
    /// The same, after it was disabled.
    pub disable_wait_ms: u64,
    /// One write in this many succeeds and is not stored. 0 stands for none.
    pub drop_every: u64,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            profile: None,
            size_mib: 64,
            block_bytes: 512,
            namespaces: 1,
            mdts_kib: 128,
            entries: 1024,
            sgl: Support::On,
            erase: true,
            data: true,
            cache: false,
            core: None,
            node: None,
            latency_us: 0,
            iops: 0,
            version: Version::V1_4,
            pci_id: PciId::default(),
            queues: MAX_QUEUES as u64,
            write_zeroes: Support::On,
            trim: Trim::Zeroes,
            write_unit_kib: 0,
            atomic_kib: 0,
            ready_ms: 0,
            failed_starts: 0,
            blink_reads: 0,
            reset_wait_ms: 0,
            disable_wait_ms: 0,
            drop_every: 0,
        }
    }
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// The entry of `words` that the value of a `key=value` item names.
fn choose<T: Copy>(item: &str, words: Words<T>) -> Result<(&'static str, T), InvalidArgument> {
    let value = item.split_once('=').map(|(_, value)| value);
    words.iter().copied().find(|(word, _)| Some(*word) == value).ok_or_else(|| {
        let choices: Vec<_> = words.iter().map(|(word, _)| *word).collect();
        InvalidArgument::NotAChoice { item: item.into(), choices: choices.join(" or ") }
    })
}

fn word_for<T: PartialEq>(value: T, words: Words<T>) -> String {
    words.iter().find(|(_, it)| *it == value).expect("each value has a word").0.into()
}

impl Config {
    /// The settings of the profile that an item such as `profile=p4510` names.
    fn of_profile(item: &str) -> Result<Self, InvalidArgument> {
        let (name, settings) = choose(item, PROFILES)?;
        let mut config = Self { profile: Some(name), ..Self::default() };
        items(COMMON).chain(items(settings)).try_for_each(|item| config.set(item))?;
        Ok(config)
    }

    fn set(&mut self, item: &str) -> Result<(), InvalidArgument> {
        let (key, value) = item.split_once('=').unwrap_or((item, ""));
        let within = |low: u64, high: u64| {
            let number = value.parse().ok().filter(|number| (low..=high).contains(number));
            number.ok_or(InvalidArgument::NotInRange { item: item.into(), low, high })
        };
        let power = |low, high| {
            let number = within(low, high).ok().filter(|number| number.is_power_of_two());
            number.ok_or(InvalidArgument::NotPowerOfTwo { item: item.into(), low, high })
        };
        match key {
            "size_mib" => self.size_mib = within(1, 1 << 30)?,
            "block" => self.block_bytes = power(512, 4096)?,
            "namespaces" => self.namespaces = within(1, 16)?,
            "mdts_kib" => self.mdts_kib = power(8, 4096)?,
            "entries" => self.entries = within(32, 65536)?,
            "sgl" => self.sgl = choose(item, SUPPORT)?.1,
            "erase" => self.erase = choose(item, SWITCH)?.1,
            "data" => self.data = choose(item, SWITCH)?.1,
            "cache" => self.cache = choose(item, SWITCH)?.1,
            "core" => self.core = Some(within(0, 1023)? as usize),
            "node" => self.node = Some(within(0, 1023)? as u32),
            "latency_us" => self.latency_us = within(0, 1_000_000)?,
            "iops" => self.iops = within(0, 10_000_000)?,
            "version" => self.version = choose(item, VERSION)?.1,
            "pci_id" => {
                let id = value.split_once(':').and_then(|(it, device)| PciId::parse(it, device));
                self.pci_id = id.ok_or_else(|| InvalidArgument::PciId(item.into()))?;
            }
            "queues" => self.queues = within(1, MAX_QUEUES as u64)?,
            "write_zeroes" => self.write_zeroes = choose(item, SUPPORT)?.1,
            "trim" => self.trim = choose(item, TRIM)?.1,
            "write_unit_kib" => self.write_unit_kib = power(4, 1024)?,
            "atomic_kib" => self.atomic_kib = power(4, 1024)?,
            "ready_ms" => self.ready_ms = within(0, 60_000)?,
            "failed_starts" => self.failed_starts = within(0, 1000)?,
            "blink_reads" => self.blink_reads = within(0, 1000)?,
            "reset_wait_ms" => self.reset_wait_ms = within(0, 60_000)?,
            "disable_wait_ms" => self.disable_wait_ms = within(0, 60_000)?,
            "drop_every" => self.drop_every = within(0, 1 << 30)?,
            _ => {
                let keys: Vec<_> = self.settings().into_iter().map(|(key, _)| key).collect();
                let keys = keys.join(", ");
                return Err(InvalidArgument::UnknownSetting { item: item.into(), keys });
            }
        }
        Ok(())
    }

    /// Each key and its value, as `set` takes them.
    fn settings(&self) -> Vec<(&'static str, String)> {
        vec![
            ("size_mib", self.size_mib.to_string()),
            ("block", self.block_bytes.to_string()),
            ("namespaces", self.namespaces.to_string()),
            ("mdts_kib", self.mdts_kib.to_string()),
            ("entries", self.entries.to_string()),
            ("sgl", word_for(self.sgl, SUPPORT)),
            ("erase", word_for(self.erase, SWITCH)),
            ("data", word_for(self.data, SWITCH)),
            ("cache", word_for(self.cache, SWITCH)),
            ("core", self.core.map(|it| it.to_string()).unwrap_or_default()),
            ("node", self.node.map(|it| it.to_string()).unwrap_or_default()),
            ("latency_us", self.latency_us.to_string()),
            ("iops", self.iops.to_string()),
            ("version", word_for(self.version, VERSION)),
            ("pci_id", self.pci_id.to_string()),
            ("queues", self.queues.to_string()),
            ("write_zeroes", word_for(self.write_zeroes, SUPPORT)),
            ("trim", word_for(self.trim, TRIM)),
            ("write_unit_kib", self.write_unit_kib.to_string()),
            ("atomic_kib", self.atomic_kib.to_string()),
            ("ready_ms", self.ready_ms.to_string()),
            ("failed_starts", self.failed_starts.to_string()),
            ("blink_reads", self.blink_reads.to_string()),
            ("reset_wait_ms", self.reset_wait_ms.to_string()),
            ("disable_wait_ms", self.disable_wait_ms.to_string()),
            ("drop_every", self.drop_every.to_string()),
        ]
    }
}

impl FromStr for Config {
    type Err = InvalidArgument;

    /// The other settings override those of a profile, wherever in the text it is named.
    fn from_str(text: &str) -> Result<Self, InvalidArgument> {
        let (profiles, others): (Vec<_>, Vec<_>) =
            items(text).partition(|item| item.split('=').next() == Some("profile"));
        let mut config = profiles.last().map_or(Ok(Self::default()), |it| Self::of_profile(it))?;
        others.into_iter().try_for_each(|item| config.set(item))?;
        Ok(config)
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut items = Vec::from_iter(self.profile.map(|name| format!("profile={name}")));
        let defaults: Self = items.concat().parse().expect("the profile exists");
        let pairs = self.settings().into_iter().zip(defaults.settings());
        for (index, ((key, value), (_, default))) in pairs.enumerate() {
            if index < ALWAYS_SHOWN || value != default {
                items.push(format!("{key}={value}"));
            }
        }
        f.write_str(&items.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn saved_address_of_each_profile_gives_the_same_drive_with_its_overrides() {
        for (name, _) in PROFILES {
            let text = format!("cache=off,latency_us=0,node=1,queues=3,profile={name}");
            let config: Config = text.parse().unwrap();
            assert_eq!((config.cache, config.latency_us, config.queues), (false, 0, 3));
            assert_eq!(config.to_string().parse::<Config>().unwrap(), config);
        }
    }
}
