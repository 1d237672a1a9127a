//! Why the daemon could not start, or did not end cleanly.

use crate::paths::PathError;
use crate::sandbox::SandboxError;
use crate::upgrade::UpgradeError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Sandbox(#[from] SandboxError),
    #[error(transparent)]
    Path(#[from] PathError),
    #[error(transparent)]
    StateDir(#[from] control::StateDirError),
    #[error(transparent)]
    Config(#[from] control::ConfigError),
    #[error(transparent)]
    Reactors(#[from] reactor::Error),
    #[error(transparent)]
    Memory(#[from] dma::Error),
    /// A call of the start-up configuration failed.
    #[error(transparent)]
    Load(#[from] rpc::Error),
    #[error(transparent)]
    Socket(#[from] rpc::socket::Error),
    #[error(transparent)]
    Upgrade(#[from] UpgradeError),
    #[error("its successor was not heard from")]
    SuccessorSilent,
    #[error(transparent)]
    Shutdown(#[from] control::ShutdownError),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

impl Error {
    /// It is 2, as for a flag that cannot be parsed, where only another flag would help. The
    /// service is not restarted after that status.
    pub fn exit_status(&self) -> i32 {
        match self {
            Self::Reactors(reactor::Error::NoSuchCore { .. }) => 2,
            _ => 1,
        }
    }
}
