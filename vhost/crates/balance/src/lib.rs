//! Which reactor should serve which queue.
//!
//! [`plan`] is a pure function from loads to moves, and [`History`] turns readings into its input.
//! Neither has a clock or a thread. A load is a part of one core's time, from 0 to 1.

#![forbid(unsafe_code)]

mod history;
mod plan;

pub use history::History;
pub use plan::plan;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Limits {
    /// Queues under this load are gathered.
    pub light: f64,
    /// No move fills a core that has work beyond this.
    pub full: f64,
    /// A core at this load gives queues away.
    pub busy: f64,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Core {
    /// Its NUMA node.
    pub node: usize,
    /// Work that belongs to none of the queues.
    pub fixed_load: f64,
    /// Its whole load in the period before the last. One busy period alone moves nothing.
    pub earlier_load: f64,
}

/// Cores are named by their place in the list that [`plan`] gets.
#[derive(Debug, Clone, Default)]
pub struct Queue {
    pub core: usize,
    /// The cores that may serve it.
    pub allowed: Vec<usize>,
    /// Those of them on its device's node. Empty if none is better than another.
    pub near: Vec<usize>,
    pub demand: Demand,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Demand {
    /// In the last period.
    pub load: f64,
    /// The highest of late, which is at least `load`.
    pub peak: f64,
    /// Whether it has to stay where it is for now.
    pub is_resting: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Move {
    pub queue: usize,
    pub to: usize,
}
