//! Decides whether a VM's memory is pinned for drives to use directly, or its data is copied.
//!
//! A drive goes on using pinned pages after the VM has given them back to the host, and data is
//! then silently wrong. So memory is pinned only for a peer that is known to keep its pages. Only
//! the controllers that pin share a mapping, so one's choice does not affect any other.

mod peer;
mod regions;

pub(crate) use regions::{PinError, fault_signal, pin};

use std::os::unix::net::UnixStream;
use std::sync::Mutex;

/// When a controller pins the memory of its VM.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum PinningMode {
    Never,
    /// Only where nothing can take pages from the VM, as judged at each connection.
    #[default]
    Auto,
    Always,
}

impl PinningMode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Never => "never",
            Self::Auto => "auto",
            Self::Always => "always",
        }
    }
}

impl std::str::FromStr for PinningMode {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let found =
            [Self::Never, Self::Auto, Self::Always].into_iter().find(|it| it.name() == text);
        found.ok_or_else(|| crate::Error::BadPinningMode { mode: text.into() })
    }
}

/// Whether a VM's memory is pinned, and why.
#[derive(Debug, Clone)]
pub(crate) struct Decision {
    pub is_pinned: bool,
    pub reason: String,
}

#[derive(Default)]
struct State {
    mode: PinningMode,
    /// What was decided for the latest memory table.
    last: Option<Decision>,
    /// Whether any memory has been pinned since the mode was last made stricter.
    has_pinned: bool,
}

/// One controller's mode, and the decision for its current VM.
#[derive(Default)]
pub struct Pinning(Mutex<State>);

impl Pinning {
    pub(crate) fn mode(&self) -> PinningMode {
        self.0.lock().unwrap().mode
    }

    /// Returns false, and changes nothing, if the mode is stricter and a connected VM's memory may
    /// be pinned already. Memory stays pinned until its VM disconnects, even if its drive is
    /// removed.
    pub(crate) fn set_mode(
        &self,
        mode: PinningMode,
        has_drive: bool,
        is_connected: impl FnOnce() -> bool,
    ) -> bool {
        let mut state = self.0.lock().unwrap();
        if mode < state.mode {
            if (has_drive || state.has_pinned) && is_connected() {
                return false;
            }
            state.has_pinned = false;
        }
        state.mode = mode;
        true
    }

    /// What holds for the VM that is being served, or else for any VM that may connect. `None`
    /// means that it depends on the VM.
    pub(crate) fn decision(&self, is_serving: bool) -> Option<Decision> {
        let state = self.0.lock().unwrap();
        state.last.clone().filter(|_| is_serving).or_else(|| fixed_decision(state.mode))
    }

    pub(crate) fn has_pinned(&self) -> bool {
        self.0.lock().unwrap().has_pinned
    }

    /// Notes that the VM's memory is left unpinned for the length of an upgrade.
    pub(crate) fn note_upgrade(&self) {
        let reason = "the VM's memory is not pinned during an upgrade".into();
        self.0.lock().unwrap().last = Some(Decision { is_pinned: false, reason });
    }

    /// Calls `pin` if the memory of the VM behind `peer` may be pinned.
    pub(crate) fn pin_if_safe<T>(
        &self,
        peer: &UnixStream,
        pin: impl FnOnce() -> Result<T, PinError>,
    ) -> Result<Option<T>, PinError> {
        // Reading another process's command line can wait for that process, so no lock is held.
        let judged = peer::judge(peer);
        let mut state = self.0.lock().unwrap();
        let mut decision = fixed_decision(state.mode).unwrap_or(judged);
        state.has_pinned |= decision.is_pinned;
        drop(state);
        let pinned = decision.is_pinned.then(pin).transpose();
        if let Err(cause) = &pinned {
            let reason = format!("the VM's memory could not be pinned: {cause}");
            decision = Decision { is_pinned: false, reason };
        }
        self.0.lock().unwrap().last = Some(decision);
        pinned
    }
}

fn fixed_decision(mode: PinningMode) -> Option<Decision> {
    let reason = format!("the controller's pinning is set to {}", mode.name());
    (mode != PinningMode::Auto)
        .then_some(Decision { is_pinned: mode == PinningMode::Always, reason })
}
