//! Runs slow steps at the same time, such as resetting several drives.

/// Runs `work` on each item on a thread of its own, so that their waits do not add up.
pub fn all_at_once<T: Send, R: Send>(items: Vec<T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a panic aborts")).collect()
    })
}
