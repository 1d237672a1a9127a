//! Why an upgrade failed. Until it has committed, the old process goes on serving.

use control::{GateError, HandoverError};

#[derive(Debug, thiserror::Error)]
pub enum UpgradeError {
    // In the old process. "It" is the new one, but for `NotInitialised`.
    #[error(transparent)]
    Gate(#[from] GateError),
    #[error("another upgrade came first")]
    AlreadyReplaced,
    #[error(transparent)]
    JobRunning(rpc::Error),
    #[error(transparent)]
    RetryRunning(rpc::Error),
    #[error("it has not been initialised; call framework_start_init")]
    NotInitialised,
    #[error("it is not penstockd")]
    NotPenstockd,
    #[error("it answered out of turn")]
    UnexpectedStep,
    #[error("it ended")]
    SuccessorEnded,
    #[error("it did not answer within timeout_ms")]
    SuccessorTimedOut,
    /// The upgrade failed for `cause`, and the old process now has pending calls.
    #[error("{cause}; but it could not open everything again: {loss}")]
    NotRestored { cause: Box<Self>, loss: Box<HandoverError> },

    // In the new process.
    #[error("{} is for penstock_upgrade alone; leave it out", super::FLAG)]
    NoPredecessor,
    #[error(transparent)]
    Initialise(rpc::Error),
    #[error("the old process did not commit")]
    NotCommitted,

    // In either.
    /// The reason that the other process gave for its own failure.
    #[error("{0}")]
    PeerFailed(String),
    #[error(transparent)]
    Handover(#[from] HandoverError),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}
