//! What an operator asks for, and what a batch of requests costs.

use std::ops::{Index, IndexMut};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// Requests and their bytes, by [`Direction`].
#[derive(Debug, Clone, Copy, Default)]
pub struct Load {
    pub ios: [u64; 2],
    pub bytes: [u64; 2],
}

impl Load {
    #[inline]
    pub fn add(&mut self, direction: Direction, bytes: u64) {
        self.ios[direction as usize] += 1;
        self.bytes[direction as usize] = self.bytes[direction as usize].wrapping_add(bytes);
    }

    /// The load that was added since `earlier`.
    #[inline]
    pub fn since(&self, earlier: &Self) -> Self {
        let less = |now: [u64; 2], then: [u64; 2]| {
            [now[0].wrapping_sub(then[0]), now[1].wrapping_sub(then[1])]
        };
        Self { ios: less(self.ios, earlier.ios), bytes: less(self.bytes, earlier.bytes) }
    }
}

/// A quantity that can be limited per second.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rate {
    Ios,
    ReadIos,
    WriteIos,
    Bytes,
    ReadBytes,
    WriteBytes,
}

impl Rate {
    pub const ALL: [Self; 6] =
        [Self::Ios, Self::ReadIos, Self::WriteIos, Self::Bytes, Self::ReadBytes, Self::WriteBytes];

    /// Its parameter in RPC calls.
    pub fn key(self) -> &'static str {
        match self {
            Self::Ios => "rw_ios_per_sec",
            Self::ReadIos => "r_ios_per_sec",
            Self::WriteIos => "w_ios_per_sec",
            Self::Bytes => "rw_bytes_per_sec",
            Self::ReadBytes => "r_bytes_per_sec",
            Self::WriteBytes => "w_bytes_per_sec",
        }
    }

    /// How much of it a load uses.
    #[inline]
    pub fn cost(self, Load { ios, bytes }: &Load) -> u64 {
        match self {
            Self::Ios => ios[0] + ios[1],
            Self::ReadIos => ios[0],
            Self::WriteIos => ios[1],
            Self::Bytes => bytes[0] + bytes[1],
            Self::ReadBytes => bytes[0],
            Self::WriteBytes => bytes[1],
        }
    }
}

/// The limit on each [`Rate`]. Zero means unlimited.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Rates([u64; Rate::ALL.len()]);

impl Rates {
    /// The rates that are limited, with their limits.
    pub fn iter(self) -> impl Iterator<Item = (Rate, u64)> {
        Rate::ALL.into_iter().zip(self.0).filter(|&(_, per_second)| per_second > 0)
    }

    pub fn is_empty(self) -> bool {
        self == Self::default()
    }
}

impl Index<Rate> for Rates {
    type Output = u64;

    fn index(&self, rate: Rate) -> &u64 {
        &self.0[rate as usize]
    }
}

impl IndexMut<Rate> for Rates {
    fn index_mut(&mut self, rate: Rate) -> &mut u64 {
        &mut self.0[rate as usize]
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Spec {
    pub rates: Rates,
    /// For how long unused allowance accumulates.
    pub burst_ms: u32,
    /// The most requests in flight. Zero means unlimited.
    pub depth: u32,
}

/// An account's share of a limiter. Under contention it gets its minimum or its weighted part,
/// whichever is greater.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Share {
    /// From 1 to [`Self::MAX_WEIGHT`].
    pub weight: u32,
    pub min_ios_per_sec: u64,
}

impl Share {
    pub const MAX_WEIGHT: u32 = 10_000;
}

impl Default for Share {
    fn default() -> Self {
        Self { weight: 100, min_ios_per_sec: 0 }
    }
}
