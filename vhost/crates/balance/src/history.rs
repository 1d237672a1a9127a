//! What is remembered of a queue from period to period, so that nothing flaps.

use crate::Demand;

/// The part of its peak that a queue keeps in each period.
const PEAK_DECAY: f64 = 0.9;
/// The periods for which a new or moved queue stays. It doubles with each further move.
const MIN_REST: u32 = 2;
const MAX_REST: u32 = 128;
/// A queue that has been free to move for this many periods, and has not, starts afresh.
const FORGET_AFTER: u32 = 64;

#[derive(Debug, Clone, Copy, Default)]
pub struct History {
    peak: f64,
    /// Periods since it came or was last moved.
    age: u32,
    /// How many moves, or tries, it has had in a row.
    moves: u32,
}

impl History {
    fn rest(&self) -> u32 {
        (MIN_REST << self.moves.saturating_sub(1).min(MAX_REST.ilog2())).min(MAX_REST)
    }

    /// Takes the load of a period that has just ended.
    pub fn observe(&mut self, load: f64) -> Demand {
        self.peak = load.max(self.peak * PEAK_DECAY);
        self.age = self.age.saturating_add(1);
        if self.age > self.rest() + FORGET_AFTER {
            self.moves = 0;
        }
        Demand { load, peak: self.peak, is_resting: self.age <= self.rest() }
    }

    /// Call it for each move, also one that fails, since that pauses the queue too.
    pub fn note_move(&mut self) {
        (self.age, self.moves) = (0, self.moves.saturating_add(1));
    }
}
