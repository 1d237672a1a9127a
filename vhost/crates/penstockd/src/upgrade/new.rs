//! The new process's part of an upgrade. It reaches the old one through its standard input.

use super::error::UpgradeError;
use super::link::{Link, Step};
use crate::paths::Paths;
use control::{Handover, Target};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;

/// The old process.
pub struct Predecessor {
    link: Link,
    offers_preview: bool,
}

/// The sockets and the lock that the old process passes on before the new one starts its reactors.
pub struct InheritedFiles {
    pub paths: Paths,
    pub listener: UnixListener,
    pub state_lock: Option<OwnedFd>,
}

impl Predecessor {
    pub fn connect() -> Result<(Self, InheritedFiles), UpgradeError> {
        let link = Link(std::io::stdin().as_fd().try_clone_to_owned()?);
        let Ok((Step::Begin { rpc_socket, socket_dir, offers_preview }, fds)) = link.receive_step()
        else {
            return Err(UpgradeError::NoPredecessor);
        };
        let mut fds = fds.into_iter();
        let listener = fds.next().ok_or(UpgradeError::NoPredecessor)?.into();
        let paths = Paths { rpc_socket, socket_dir };
        Ok((
            Self { link, offers_preview },
            InheritedFiles { paths, listener, state_lock: fds.next() },
        ))
    }

    fn receive(&self, target: &Arc<Target>) -> Result<Handover, UpgradeError> {
        let (link, takes_preview) = (&self.link, self.offers_preview);
        let (version, receive) = (env!("CARGO_PKG_VERSION").into(), &|| link.receive());
        link.send_step(&Step::Started { version, takes_preview }, Vec::new())?;
        if !takes_preview {
            return Ok(Handover::receive_whole(target, receive)?);
        }
        let mut handover = Handover::receive_preview(target, receive)?;
        link.send_step(&Step::Prepared, Vec::new())?;
        handover.receive_remainder(target, receive)?;
        Ok(handover)
    }

    /// Takes the target over and serves it. `announce` is called while the old process still lives.
    pub fn take_over(
        self,
        target: &Arc<Target>,
        announce: impl FnOnce(),
    ) -> Result<(), UpgradeError> {
        let link = &self.link;
        let load = || -> Result<_, UpgradeError> {
            let mut handover = self.receive(target)?;
            target.take_over(&mut handover)?;
            target.initialise().map_err(UpgradeError::Initialise)?;
            Ok(handover)
        };
        let handover = load().inspect_err(|error| {
            drop(link.send_step(&Step::Failed(error.to_string()), Vec::new()))
        })?;
        link.send_step(&Step::Loaded, Vec::new())?;
        let (Step::Commit, _) = link.receive_step()? else {
            return Err(UpgradeError::NotCommitted);
        };
        announce();
        target.resume(handover);
        let _ = link.send_step(&Step::Serving, Vec::new());
        Ok(())
    }
}
