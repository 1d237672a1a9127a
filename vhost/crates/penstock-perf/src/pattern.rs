//! Chooses the direction and place of each request of the read and write workloads.
//! Requests are aligned to their own size, stay inside the device and cost no division.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    Read,
    Write,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Request {
    pub direction: Direction,
    /// The first block, in the device's logical blocks.
    pub lba: u64,
}

impl fmt::Display for Request {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.direction {
            Direction::Read => write!(formatter, "read at block {}", self.lba),
            Direction::Write => write!(formatter, "write at block {}", self.lba),
        }
    }
}

/// A device cut into chunks, each the size of one request.
#[derive(Clone, Copy)]
pub struct Geometry {
    pub block_bytes: u32,
    pub chunk_blocks: u32,
    pub chunks: u64,
}

impl Geometry {
    pub fn chunk_bytes(&self) -> u32 {
        self.chunk_blocks * self.block_bytes
    }
}

/// One of the `count` queues or slots that share a device.
#[derive(Clone, Copy)]
pub struct Share {
    pub index: u64,
    pub count: u64,
}

/// The wyrand generator: one addition and one multiplication for 64 bits.
pub struct Random(pub u64);

impl Random {
    #[inline]
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0xa076_1d64_78bd_642f);
        let product = u128::from(self.0) * u128::from(self.0 ^ 0xe703_7ed1_a0b4_28db);
        (product >> 64) as u64 ^ product as u64
    }

    #[inline]
    fn below(&mut self, bound: u64) -> u64 {
        ((u128::from(self.next()) * u128::from(bound)) >> 64) as u64
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last as u64 + 1) as usize);
        }
    }
}

/// The endless stream of requests of one queue.
pub struct Pattern {
    geometry: Geometry,
    read_percent: u8,
    /// The next chunk of a sequential stream; `None` in a random one.
    cursor: Option<u64>,
    random: Random,
}

impl Pattern {
    pub fn random(geometry: Geometry, read_percent: u8, seed: u64) -> Self {
        Self { geometry, read_percent, cursor: None, random: Random(seed) }
    }

    /// The queues of one device start evenly spaced, so that they do not access the same blocks.
    pub fn sequential(geometry: Geometry, read_percent: u8, seed: u64, queue: Share) -> Self {
        let cursor = Some(geometry.chunks / queue.count * queue.index);
        Self { cursor, ..Self::random(geometry, read_percent, seed) }
    }

    #[inline]
    pub fn next(&mut self) -> Request {
        let chunk = match self.cursor {
            None => self.random.below(self.geometry.chunks),
            Some(chunk) => {
                self.cursor = Some(if chunk + 1 == self.geometry.chunks { 0 } else { chunk + 1 });
                chunk
            }
        };
        let reads = match self.read_percent {
            100 => true,
            0 => false,
            percent => self.random.below(100) < percent.into(),
        };
        let direction = if reads { Direction::Read } else { Direction::Write };
        Request { direction, lba: chunk * u64::from(self.geometry.chunk_blocks) }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const GEOMETRY: Geometry = Geometry { block_bytes: 512, chunk_blocks: 8, chunks: 5 };

    #[test]
    fn sequential_stream_starts_at_its_share_and_wraps() {
        let mut pattern = Pattern::sequential(GEOMETRY, 100, 1, Share { index: 1, count: 2 });
        assert_eq!([(); 6].map(|()| pattern.next().lba), [16, 24, 32, 0, 8, 16]);
    }

    #[test]
    fn random_stream_reaches_every_chunk_and_nothing_else() {
        let mut pattern = Pattern::random(GEOMETRY, 100, 1);
        let seen: BTreeSet<u64> = (0..1000).map(|_| pattern.next().lba).collect();
        assert_eq!(seen, BTreeSet::from([0, 8, 16, 24, 32]));
    }

    #[test]
    fn mix_follows_the_read_percentage() {
        let mut pattern = Pattern::random(GEOMETRY, 70, 1);
        let reads = (0..100_000).filter(|_| pattern.next().direction == Direction::Read).count();
        assert!((69_000..71_000).contains(&reads), "{reads}");
    }
}
