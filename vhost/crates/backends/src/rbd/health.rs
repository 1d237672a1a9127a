//! Tracks whether Ceph still answers an image's requests. It takes a lock, so reactors never use
//! it.

use std::sync::Mutex;
use std::time::{Duration, Instant};

#[derive(Default)]
struct State {
    /// How many calls librbd has yet to answer.
    in_flight: usize,
    /// When it last answered, or was called while it had nothing to do.
    last_progress: Option<Instant>,
    /// Why no request can succeed again.
    failure: Option<&'static str>,
}

#[derive(Default)]
pub struct Health(Mutex<State>);

impl Health {
    pub fn note_submission(&self) {
        let mut state = self.0.lock().unwrap();
        state.in_flight += 1;
        if state.in_flight == 1 {
            state.last_progress = Some(Instant::now());
        }
    }

    /// `result` is a byte count or a negated errno.
    pub fn note_completion(&self, result: isize) {
        const BLOCKLISTED: isize = -libc::ESHUTDOWN as isize;
        let mut state = self.0.lock().unwrap();
        (state.in_flight, state.last_progress) = (state.in_flight - 1, Some(Instant::now()));
        if result == BLOCKLISTED {
            state.failure = Some(
                "Ceph has blocklisted this client, as when another host takes the image; stop \
                 its guest, and restart or upgrade penstockd",
            );
        }
    }

    pub fn is_idle(&self) -> bool {
        self.0.lock().unwrap().in_flight == 0
    }

    pub fn fault(&self, timeout: Duration) -> Option<String> {
        let state = self.0.lock().unwrap();
        let is_silent =
            state.in_flight > 0 && state.last_progress.is_some_and(|it| it.elapsed() > timeout);
        let silence = || format!("Ceph has not answered for {timeout:?}; check `ceph status`");
        state.failure.map(Into::into).or_else(|| is_silent.then(silence))
    }
}
