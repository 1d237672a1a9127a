//! Decides which reactor should serve which queue.
//!
//! [`plan`] is a pure function from loads to moves, and [`History`] turns measurements into its
//! input. Neither has a clock or a thread. A load is a fraction of one core's time, from 0 to 1.

#![forbid(unsafe_code)]

mod history;
mod plan;

pub use history::History;
pub use plan::plan;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Limits {
    /// Queues below this load are consolidated onto fewer cores.
    pub light: f64,
    /// No move raises the load of a core that already has work above this.
    pub full: f64,
    /// A core at or above this load has queues moved off it.
    pub busy: f64,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Core {
    /// Its NUMA node.
    pub node: usize,
    /// Work that belongs to none of the queues.
    pub fixed_load: f64,
    /// Its total load in the period before the last. A core must be busy in both for queues to
    /// move.
    pub earlier_load: f64,
}

/// Cores are identified by their index in the list that [`plan`] gets.
#[derive(Debug, Clone, Default)]
pub struct Queue {
    pub core: usize,
    /// The cores that may serve it.
    pub allowed: Vec<usize>,
    /// The allowed cores that are on its device's NUMA node. Empty if there is no preference.
    pub near: Vec<usize>,
    pub demand: Demand,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Demand {
    /// The load in the last period.
    pub load: f64,
    /// The highest recent load, which is at least `load`.
    pub peak: f64,
    /// Whether it was created or moved too recently to be moved now.
    pub is_resting: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Move {
    pub queue: usize,
    pub to: usize,
}
