//! Core masks in SPDK's two notations, `0x3` and `[0,2-3]`, and pinning a thread to a core.

use std::collections::BTreeSet;
use std::str::FromStr;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// At least one core, in rising order.
#[derive(Clone, Debug, PartialEq)]
pub struct CpuMask(Vec<usize>);

impl CpuMask {
    pub fn cores(&self) -> &[usize] {
        &self.0
    }

    /// The first core of the mask that this process may not run on.
    pub fn first_unavailable(&self) -> Option<usize> {
        let allowed = sched_getaffinity(None).ok()?;
        self.0.iter().copied().find(|&core| !allowed.is_set(core))
    }
}

impl FromStr for CpuMask {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let cores = match text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            Some(list) => parse_list(list),
            None => parse_hex(text),
        };
        cores
            .filter(|cores| cores.last().is_some_and(|&highest| highest < CpuSet::MAX_CPU))
            .map(|cores| Self(cores.into_iter().collect()))
            .ok_or("expected at least one core, as a mask (0x3) or a list ([0,2-3])")
    }
}

fn parse_list(list: &str) -> Option<BTreeSet<usize>> {
    let core = |text: &str| text.trim().parse::<u16>().ok().map(usize::from);
    let mut cores = BTreeSet::new();
    for item in list.split(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let range = core(first)?..=core(last)?;
        if range.is_empty() {
            return None;
        }
        cores.extend(range);
    }
    Some(cores)
}

fn parse_hex(text: &str) -> Option<BTreeSet<usize>> {
    let mut cores = BTreeSet::new();
    for (position, digit) in text.strip_prefix("0x").unwrap_or(text).chars().rev().enumerate() {
        let bits = digit.to_digit(16)?;
        cores.extend((0..4).filter(|bit| bits >> bit & 1 == 1).map(|bit| position * 4 + bit));
    }
    Some(cores)
}

pub fn pin_this_thread(core: usize) -> std::io::Result<()> {
    let mut set = CpuSet::new();
    set.set(core);
    Ok(sched_setaffinity(None, &set)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_notations_name_the_same_cores() {
        for text in ["0x1d", "1d", "[0,2-4]", "[4, 3, 2, 0, 0]"] {
            assert_eq!(text.parse(), Ok(CpuMask(vec![0, 2, 3, 4])), "{text}");
        }
    }

    #[test]
    fn empty_and_malformed_masks_are_refused() {
        for text in ["", "0x0", "[]", "[0,3-1]", "[1", "0xg", "[60000]"] {
            assert!(text.parse::<CpuMask>().is_err(), "{text}");
        }
    }
}
