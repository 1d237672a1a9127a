//! Remembers a queue's recent load and moves, so that it does not bounce between cores.

use crate::Demand;

/// The fraction of its peak load that a queue keeps from one period to the next.
const PEAK_DECAY: f64 = 0.9;
/// For how many periods a new or moved queue stays where it is. This doubles with each further
/// move.
const MIN_COOLDOWN: u32 = 2;
const MAX_COOLDOWN: u32 = 128;
/// The doubling is reset once a queue has been free to move for this many periods and has stayed.
const FORGET_AFTER: u32 = 64;

#[derive(Debug, Clone, Copy, Default)]
pub struct History {
    peak: f64,
    /// Periods since the queue was created or last moved.
    age: u32,
    /// How many moves, including failed ones, it has had in a row.
    moves: u32,
}

impl History {
    fn cooldown(&self) -> u32 {
        (MIN_COOLDOWN << self.moves.saturating_sub(1).min(MAX_COOLDOWN.ilog2())).min(MAX_COOLDOWN)
    }

    /// Records the load of the period that has just ended.
    pub fn observe(&mut self, load: f64) -> Demand {
        self.peak = load.max(self.peak * PEAK_DECAY);
        self.age = self.age.saturating_add(1);
        if self.age > self.cooldown() + FORGET_AFTER {
            self.moves = 0;
        }
        Demand { load, peak: self.peak, is_resting: self.age <= self.cooldown() }
    }

    /// Call it for each move, also one that fails, since that pauses the queue too.
    pub fn note_move(&mut self) {
        (self.age, self.moves) = (0, self.moves.saturating_add(1));
    }
}
