//! Sets of cores, in SPDK's two spellings: a hexadecimal mask or a bracketed list.

use crate::Error;
use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

const MAX_CORES: usize = rustix::thread::CpuSet::MAX_CPU;

/// Never empty.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CpuSet(BTreeSet<usize>);

impl CpuSet {
    pub fn single(core: usize) -> Self {
        Self([core].into())
    }

    /// The cores that the calling thread may run on.
    pub fn allowed() -> Self {
        let set = rustix::thread::sched_getaffinity(None).expect("a thread has an affinity");
        Self((0..MAX_CORES).filter(|&core| set.is_set(core)).collect())
    }

    /// The cores that a thread can be pinned to: all that are online and in the process's cpuset.
    /// Those that `isolcpus=` or `taskset` left out of [`allowed`](Self::allowed) are among them.
    pub fn usable() -> Self {
        // The kernel cuts the set down to those, and a thread of its own keeps ours as it is.
        let probe = || {
            let _ = Self((0..MAX_CORES).collect()).pin_current_thread();
            Self::allowed()
        };
        let probed = std::thread::Builder::new().spawn(probe).ok().and_then(|it| it.join().ok());
        probed.unwrap_or_else(Self::allowed)
    }

    /// Confines the calling thread, and the threads that it starts from now on, to these cores.
    pub fn pin_current_thread(&self) -> std::io::Result<()> {
        let mut set = rustix::thread::CpuSet::new();
        self.iter().for_each(|core| set.set(core));
        Ok(rustix::thread::sched_setaffinity(None, &set)?)
    }

    pub fn first(&self) -> usize {
        *self.0.first().expect("never empty")
    }

    pub fn contains(&self, core: usize) -> bool {
        self.0.contains(&core)
    }

    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.iter().copied()
    }

    /// The cores that are also in `preferred`, or all if there are none.
    pub fn preferring(&self, preferred: &Self) -> Self {
        let both = &self.0 & &preferred.0;
        Self(if both.is_empty() { self.0.clone() } else { both })
    }

    /// The cores that are not in `avoided`, or all if there are none.
    pub fn avoiding(&self, avoided: &Self) -> Self {
        let rest = &self.0 - &avoided.0;
        Self(if rest.is_empty() { self.0.clone() } else { rest })
    }

    /// Fails with the first core that is not in `allowed`.
    pub fn check_within(&self, allowed: &Self) -> Result<(), Error> {
        match self.0.difference(&allowed.0).next() {
            Some(&core) => Err(Error::NoSuchCore { core, allowed: allowed.to_string() }),
            None => Ok(()),
        }
    }

    /// The mask in hexadecimal, without a prefix.
    pub fn hex(&self) -> String {
        let digits = self.0.last().expect("never empty") / 4 + 1;
        let digit = |index: usize| {
            let bits = (0..4).filter(|bit| self.contains(index * 4 + bit)).map(|bit| 1 << bit);
            char::from_digit(bits.sum(), 16).expect("four bits")
        };
        (0..digits).rev().map(digit).collect()
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cores: Vec<String> = self.iter().map(|core| core.to_string()).collect();
        write!(f, "[{}]", cores.join(","))
    }
}

fn parse_list(list: &str) -> Option<BTreeSet<usize>> {
    let mut cores = BTreeSet::new();
    for item in list.split(',') {
        let (low, high) = item.split_once('-').unwrap_or((item, item));
        let (low, high): (usize, usize) = (low.trim().parse().ok()?, high.trim().parse().ok()?);
        if low > high || high >= MAX_CORES {
            return None;
        }
        cores.extend(low..=high);
    }
    Some(cores)
}

fn parse_mask(mask: &str) -> Option<BTreeSet<usize>> {
    let digits = mask.strip_prefix("0x").or_else(|| mask.strip_prefix("0X")).unwrap_or(mask);
    let mut cores = BTreeSet::new();
    for (index, digit) in digits.chars().rev().enumerate() {
        let bits = digit.to_digit(16)?;
        cores.extend((0..4).filter(|bit| bits >> bit & 1 == 1).map(|bit| index * 4 + bit));
    }
    cores.last().is_some_and(|&last| last < MAX_CORES).then_some(cores)
}

impl FromStr for CpuSet {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let cores = match text.trim().strip_prefix('[') {
            Some(list) => list.strip_suffix(']').and_then(parse_list),
            None => parse_mask(text.trim()),
        };
        cores.map(Self).ok_or_else(|| Error::BadCpuSet(text.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_and_lists_name_the_same_cores() {
        for text in ["0x10d", "10D", "[0,2-3,8]", " [8, 0, 2 - 3] "] {
            let set: CpuSet = text.parse().unwrap();
            assert_eq!((set.hex().as_str(), set.to_string().as_str()), ("10d", "[0,2,3,8]"));
        }
    }

    #[test]
    fn empty_and_malformed_sets_are_refused() {
        for text in ["", "0", "0x", "[]", "[1", "0,1", "[3-1]", "[99999999]", "zz"] {
            assert!(text.parse::<CpuSet>().is_err(), "{text}");
        }
    }
}
