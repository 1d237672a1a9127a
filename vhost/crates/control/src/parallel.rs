//! Runs slow steps at the same time, such as resetting several drives.
//!
//! The number of threads has no bound. Every controller on a stuck device waits out its drain
//! time-out while all guests are paused, and with a bound those time-outs would add up.

use std::sync::Mutex;
use std::thread::{Builder, ScopedJoinHandle};

/// Runs `work` on each item on a thread of its own, so that their waits do not add up.
pub fn all_at_once<T: Send, R: Send>(items: Vec<T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    on_threads(Builder::new, items, work)
}

/// An item whose thread cannot start runs on the caller's. A panic there would end a shutdown
/// before its flushes, or an upgrade with the guests paused.
fn on_threads<T: Send, R: Send>(
    builder: impl Fn() -> Builder,
    items: Vec<T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    let slots: Vec<_> = items.into_iter().map(|item| Mutex::new(Some(item))).collect();
    let run = |slot: &Mutex<Option<T>>| {
        let item = slot.lock().unwrap().take();
        work(item.expect("each item runs once"))
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            slots.iter().map(|slot| builder().spawn_scoped(scope, || run(slot))).collect();
        let finish = |(thread, slot): (std::io::Result<ScopedJoinHandle<'_, R>>, _)| match thread {
            Ok(thread) => thread.join().expect("a panic aborts"),
            Err(_) => run(slot),
        };
        threads.into_iter().zip(&slots).map(finish).collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_whose_threads_cannot_start_run_on_the_callers() {
        let unstartable = || Builder::new().stack_size(1 << 60);
        let caller = std::thread::current().id();
        let ran = on_threads(unstartable, vec![1, 2], |it| (it, std::thread::current().id()));
        assert_eq!(ran, [(1, caller), (2, caller)]);
    }
}
