//! Decides how much a connection receives at a time, and when it sends. Each system call and each
//! TCP segment costs the kernel as much as several commands do, so the aim is a few full ones.

use fabrics::tcp::{COMMAND_HEADER_BYTES, DATA_HEADER_BYTES};
use reactor::{Ticks, clock};
use std::time::Duration;

/// The size of the largest segment that the kernel passes through its stack as one, less room for
/// headers.
const SEGMENT_BYTES: usize = 65_000;
/// How many segments the replies to one receive should fill. More would push the data out of the
/// CPU's cache, or keep the other connections waiting.
const SEGMENTS_ALONE: usize = 4;
const SEGMENTS_AMONG_OTHERS: usize = 2;
/// A receive has room for at least this many read commands, however large the reads are.
const MIN_READS: usize = 8;
/// How long responses without data may wait for more, and how many may wait.
const HOLD: Duration = Duration::from_micros(40);
const MAX_HELD: usize = 32;

#[derive(Default)]
pub struct Batching {
    /// The length of the last read command, unless write data has been received since.
    read_bytes: Option<usize>,
    held_until: Option<Ticks>,
}

impl Batching {
    /// The most bytes that the next receive should take. It assumes that a host that has only been
    /// reading will go on doing so.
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

    /// Whether `count` responses without data should wait for more. A host that is still sending is
    /// not waiting for them, and each of our sends interrupts it.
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

    /// Whether responses are being held. No event announces the end of that, so the reactor must
    /// not sleep.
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
