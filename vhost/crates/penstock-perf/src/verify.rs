//! The verify workload: write a burst of self-describing blocks, read them back, compare. Each slot
//! of each queue owns every n-th chunk of the device, so requests in flight never overlap.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::pattern::{Direction, Geometry, Random, Request, Share};

/// Chunks written before the first is read back. The gap gives stray writes time to land.
const BURST_CHUNKS: u64 = 16;
const MAGIC: u64 = u64::from_le_bytes(*b"PENSTOCK");
/// Fills a buffer before a read, so that its old contents cannot be mistaken for the device's data.
const POISON: u64 = 0xdbdb_dbdb_dbdb_dbdb;
const HEADER_WORDS: usize = 5;

#[derive(Debug, thiserror::Error)]
#[error("verify failed at block {lba}: expected generation {generation}, but {found}")]
pub struct Mismatch {
    lba: u64,
    generation: u64,
    found: Found,
}

/// What a block holds in place of the expected data.
#[derive(Debug, thiserror::Error)]
pub enum Found {
    #[error("the target did not fill the buffer")]
    Poison,
    #[error("it holds zeroes")]
    Zeroes,
    #[error("it differs from byte {first_bad_byte}")]
    Corruption { first_bad_byte: usize },
    #[error("it holds a block of another run")]
    OtherRun,
    #[error("it holds device {device}, block {lba}, generation {generation}")]
    OtherBlock { device: u64, lba: u64, generation: u64 },
}

/// Who wrote a block: which run of the program, and to which of its devices.
#[derive(Clone, Copy, PartialEq)]
pub struct Writer {
    pub run: u64,
    pub device: u64,
}

/// The header of a block. It determines every other byte.
#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    writer: Writer,
    lba: u64,
    generation: u64,
}

impl Stamp {
    fn words(self) -> impl Iterator<Item = u64> {
        let header: [u64; HEADER_WORDS] =
            [MAGIC, self.writer.run, self.writer.device, self.lba, self.generation];
        let mut random = Random(header.iter().fold(0, |seed, word| Random(seed ^ word).next()));
        header.into_iter().chain(std::iter::repeat_with(move || random.next()))
    }

    fn check(self, block: &[AtomicU64]) -> Result<(), Mismatch> {
        let difference = |(found, expected): (&AtomicU64, u64)| found.load(Relaxed) ^ expected;
        let mut differences = block.iter().zip(self.words()).map(difference).enumerate();
        let Some((word, bits)) = differences.find(|&(_, bits)| bits != 0) else { return Ok(()) };
        let found = self.diagnose(block, word * 8 + bits.trailing_zeros() as usize / 8);
        Err(Mismatch { lba: self.lba, generation: self.generation, found })
    }

    #[cold]
    fn diagnose(self, block: &[AtomicU64], first_bad_byte: usize) -> Found {
        let is_all = |value| block.iter().all(|word| word.load(Relaxed) == value);
        let [magic, run, device, lba, generation] =
            std::array::from_fn::<_, HEADER_WORDS, _>(|word| block[word].load(Relaxed));
        if is_all(POISON) {
            Found::Poison
        } else if is_all(0) {
            Found::Zeroes
        } else if magic != MAGIC || first_bad_byte >= HEADER_WORDS * 8 {
            Found::Corruption { first_bad_byte }
        } else if run != self.writer.run {
            Found::OtherRun
        } else {
            Found::OtherBlock { device, lba, generation }
        }
    }
}

/// The requests of one slot, which has one in flight at a time.
pub struct Verifier {
    writer: Writer,
    geometry: Geometry,
    slot: Share,
    owned_chunks: u64,
    /// Positions among the owned chunks: `read <= written <= burst_end <= owned_chunks`.
    read: u64,
    written: u64,
    burst_end: u64,
    /// Passes over the owned chunks so far, from 1.
    generation: u64,
}

impl Verifier {
    /// The device must have a chunk for every slot.
    pub fn new(writer: Writer, geometry: Geometry, slot: Share) -> Self {
        assert!(slot.count <= geometry.chunks);
        let owned_chunks = (geometry.chunks - slot.index).div_ceil(slot.count);
        Self {
            writer,
            geometry,
            slot,
            owned_chunks,
            read: 0,
            written: 0,
            burst_end: 0,
            generation: 1,
        }
    }

    /// Prepares `buffer` for the next request. While draining, only reads back what is unchecked.
    pub fn next(&mut self, buffer: &[AtomicU64], draining: bool) -> Option<Request> {
        if draining {
            self.burst_end = self.written;
        }
        if self.read == self.burst_end {
            if draining {
                return None;
            }
            self.start_burst();
        }
        if self.written < self.burst_end {
            let lba = self.lba(self.written);
            self.written += 1;
            for (stamp, block) in self.blocks(lba, buffer) {
                block.iter().zip(stamp.words()).for_each(|(to, word)| to.store(word, Relaxed));
            }
            Some(Request { direction: Direction::Write, lba })
        } else {
            let lba = self.lba(self.read);
            self.read += 1;
            buffer.iter().for_each(|word| word.store(POISON, Relaxed));
            Some(Request { direction: Direction::Read, lba })
        }
    }

    /// Checks the outcome of the request that [`Self::next`] returned last.
    pub fn check(&self, request: Request, buffer: &[AtomicU64]) -> Result<(), Mismatch> {
        if request.direction == Direction::Write {
            return Ok(());
        }
        self.blocks(request.lba, buffer).try_for_each(|(stamp, block)| stamp.check(block))
    }

    fn start_burst(&mut self) {
        if self.written == self.owned_chunks {
            (self.read, self.written) = (0, 0);
            self.generation += 1;
        }
        self.burst_end = self.owned_chunks.min(self.written + BURST_CHUNKS);
    }

    fn lba(&self, position: u64) -> u64 {
        (position * self.slot.count + self.slot.index) * u64::from(self.geometry.chunk_blocks)
    }

    fn blocks<'a>(
        &self,
        first_lba: u64,
        buffer: &'a [AtomicU64],
    ) -> impl Iterator<Item = (Stamp, &'a [AtomicU64])> {
        let (writer, generation) = (self.writer, self.generation);
        let stamps = (first_lba..).map(move |lba| Stamp { writer, lba, generation });
        stamps.zip(buffer.chunks(self.geometry.block_bytes as usize / 8))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeSet, HashMap};

    use super::*;

    const WRITER: Writer = Writer { run: 7, device: 3 };
    const GEOMETRY: Geometry = Geometry { block_bytes: 512, chunk_blocks: 2, chunks: 41 };
    const ONLY_SLOT: Share = Share { index: 0, count: 1 };

    type Disk = HashMap<u64, Vec<u64>>;

    fn buffer() -> Vec<AtomicU64> {
        (0..128).map(|_| AtomicU64::new(0)).collect()
    }

    /// Runs three passes against a model disk whose writes go through `store`.
    fn run(store: impl Fn(&mut Disk, u64, Vec<u64>)) -> Result<(), Mismatch> {
        let (mut disk, buffer) = (Disk::new(), buffer());
        let mut verifier = Verifier::new(WRITER, GEOMETRY, ONLY_SLOT);
        for _ in 0..6 * GEOMETRY.chunks {
            let request = verifier.next(&buffer, false).unwrap();
            if request.direction == Direction::Write {
                store(&mut disk, request.lba, buffer.iter().map(|w| w.load(Relaxed)).collect());
            } else if let Some(data) = disk.get(&request.lba) {
                buffer.iter().zip(data).for_each(|(to, word)| to.store(*word, Relaxed));
            }
            verifier.check(request, &buffer)?;
        }
        Ok(())
    }

    #[test]
    fn faithful_disk_passes() {
        run(|disk, lba, data| drop(disk.insert(lba, data))).unwrap();
    }

    #[test]
    fn one_flipped_bit_is_located() {
        let error = run(|disk, lba, mut data| {
            data[127] ^= u64::from(lba == 10) << 63;
            disk.insert(lba, data);
        });
        let expected = "block 11: expected generation 1, but it differs from byte 511";
        assert!(error.unwrap_err().to_string().ends_with(expected));
    }

    #[test]
    fn lost_overwrite_shows_the_old_generation() {
        let error = run(|disk, lba, data| _ = disk.entry(lba).or_insert(data));
        assert!(
            error
                .unwrap_err()
                .to_string()
                .ends_with("2, but it holds device 3, block 0, generation 1")
        );
    }

    #[test]
    fn misdirected_write_shows_where_it_belonged() {
        let error = run(|disk, lba, data| drop(disk.insert(if lba == 6 { 2 } else { lba }, data)));
        assert!(error.unwrap_err().to_string().ends_with("holds device 3, block 6, generation 1"));
    }

    #[test]
    fn read_that_moves_no_data_is_caught() {
        assert!(run(|_, _, _| ()).unwrap_err().to_string().ends_with("did not fill the buffer"));
    }

    #[test]
    fn slots_cover_the_device_without_sharing_a_chunk() {
        let (mut all, buffer) = (Vec::new(), buffer());
        for index in 0..6 {
            let mut verifier = Verifier::new(WRITER, GEOMETRY, Share { index, count: 6 });
            let lbas = (0..100).map(|_| verifier.next(&buffer, false).unwrap().lba);
            all.extend(lbas.collect::<BTreeSet<_>>());
        }
        all.sort_unstable();
        assert_eq!(all, (0..GEOMETRY.chunks).map(|chunk| chunk * 2).collect::<Vec<_>>());
    }

    #[test]
    fn draining_reads_back_every_unchecked_write() {
        let buffer = buffer();
        let mut verifier = Verifier::new(WRITER, GEOMETRY, ONLY_SLOT);
        let writes = [(); 3].map(|()| verifier.next(&buffer, false).unwrap());
        let rest: Vec<_> = std::iter::from_fn(|| verifier.next(&buffer, true)).collect();
        assert_eq!(rest, writes.map(|write| Request { direction: Direction::Read, ..write }));
    }
}
