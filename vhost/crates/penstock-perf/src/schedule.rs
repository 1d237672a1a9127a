//! When a run's phases end, and which thread carries each queue.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crate::clock::{Clock, now_ticks};
use crate::flags::Load;

/// How often to look for signals, stalls and closed sockets.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// What the workers of a run share.
pub struct Schedule<'a> {
    pub clock: Clock,
    pub ramp_end_ticks: u64,
    pub measure_ticks: u64,
    pub timeout_ticks: u64,
    interrupted: &'a AtomicBool,
    /// Set by a worker that fails, so that the others stop.
    pub failed: &'a AtomicBool,
}

impl<'a> Schedule<'a> {
    pub fn starting_now(
        load: &Load,
        clock: Clock,
        interrupted: &'a AtomicBool,
        failed: &'a AtomicBool,
    ) -> Self {
        Self {
            clock,
            ramp_end_ticks: now_ticks() + clock.ticks(load.ramp),
            measure_ticks: clock.ticks(load.time),
            timeout_ticks: clock.ticks(load.timeout),
            interrupted,
            failed,
        }
    }

    pub fn is_cut_short(&self) -> bool {
        self.interrupted.load(Relaxed) || self.failed.load(Relaxed)
    }
}

/// Distributes the queues over one thread for each core of `-m`, and returns the threads' results.
pub fn on_threads<Q: Send, T: Send>(
    load: &Load,
    queues: Vec<Q>,
    work: impl Fn(Option<usize>, Vec<Q>) -> T + Sync,
) -> Vec<T> {
    let cores = match &load.cpumask {
        Some(mask) => mask.cores().iter().copied().map(Some).take(queues.len()).collect(),
        None => vec![None],
    };
    let mut assignments: Vec<Vec<Q>> = cores.iter().map(|_| Vec::new()).collect();
    for (index, queue) in queues.into_iter().enumerate() {
        assignments[index % cores.len()].push(queue);
    }
    std::thread::scope(|scope| {
        let work = &work;
        let spawn = |(core, assigned)| scope.spawn(move || work(core, assigned));
        let threads: Vec<_> = cores.into_iter().zip(assignments).map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().expect("a worker panicked")).collect()
    })
}
