//! How much a connection takes at a time, and when it answers. Each system call and each segment
//! costs the kernel as much as several commands, so the aim is few of them, and full.

use fabrics::tcp::{COMMAND_HEADER_BYTES, DATA_HEADER_BYTES};
use reactor::{Ticks, clock};
use std::time::Duration;

/// What the kernel carries through its stack as one, less room for headers.
const SEGMENT_BYTES: usize = 65_000;
/// The replies to one receive should fill so many. A longer turn would push its data out of the
/// cache, or keep the other connections waiting.
const SEGMENTS_ALONE: usize = 4;
const SEGMENTS_AMONG_OTHERS: usize = 2;
/// However large the reads are, a receive takes this many.
const MIN_READS: usize = 8;
/// The longest that bare responses wait for others, and the most that do.
const HOLD: Duration = Duration::from_micros(40);
const MAX_HELD: usize = 32;

#[derive(Default)]
pub struct Batching {
    /// The length of the last read, unless the last receive had data in it.
    read_bytes: Option<usize>,
    held_until: Option<Ticks>,
}

impl Batching {
    /// The most for the next receive to take. A host that only reads is expected to go on so.
    #[inline]
    pub fn room_bytes(&self, is_alone: bool) -> usize {
        let segments = if is_alone { SEGMENTS_ALONE } else { SEGMENTS_AMONG_OTHERS };
        self.read_bytes.map_or(usize::MAX, |each| {
            (segments * SEGMENT_BYTES / (DATA_HEADER_BYTES + each)).max(MIN_READS)
                * COMMAND_HEADER_BYTES
        })
    }

    #[inline]
    pub fn note_read(&mut self, len_bytes: usize) {
        self.read_bytes = Some(len_bytes);
    }

    #[inline]
    pub fn note_data(&mut self) {
        self.read_bytes = None;
    }

    /// Whether `count` responses without data should wait for more. A host that is in the middle
    /// of sending is not waiting for them, and each send of ours interrupts it.
    #[inline]
    pub fn holds(&mut self, count: usize, host_is_sending: bool, now: Ticks) -> bool {
        let holds = host_is_sending
            && (1..MAX_HELD).contains(&count)
            && now < *self.held_until.get_or_insert_with(|| now + clock::ticks(HOLD));
        if !holds {
            self.held_until = None;
        }
        holds
    }

    /// No event will announce the end of it.
    pub fn is_holding(&self) -> bool {
        self.held_until.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn receive_takes_the_reads_that_fill_whole_segments() {
        let mut batching = Batching::default();
        batching.note_read(4096);
        assert_eq!(
            [true, false].map(|it| batching.room_bytes(it) / COMMAND_HEADER_BYTES),
            [63, 31]
        );
        batching.note_read(1 << 20);
        assert_eq!(batching.room_bytes(false), MIN_READS * COMMAND_HEADER_BYTES);
        batching.note_data();
        assert_eq!(batching.room_bytes(false), usize::MAX);
    }

    #[test]
    fn hold_runs_from_the_first_response_and_ends_with_the_transfer() {
        let (mut batching, span) = (Batching::default(), clock::ticks(HOLD));
        assert!(
            batching.holds(1, true, 0)
                && batching.holds(2, true, span - 1)
                && batching.is_holding()
        );
        assert!(!batching.holds(3, true, span) && !batching.is_holding());
        assert!(!batching.holds(1, false, span) && !batching.holds(MAX_HELD, true, span));
    }
}
