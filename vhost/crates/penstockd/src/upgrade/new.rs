//! The new process's part.

use super::link::{Link, Step};
use crate::paths::Paths;
use control::{Handover, Target};
use std::error::Error;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;

pub struct Predecessor(Link);

pub struct Inheritance {
    pub paths: Paths,
    pub listener: UnixListener,
    pub state_lock: Option<OwnedFd>,
}

impl Predecessor {
    pub fn meet() -> Result<(Self, Inheritance), Box<dyn Error>> {
        let link = Link(std::io::stdin().as_fd().try_clone_to_owned()?);
        let wrong = || format!("{} is for penstock_upgrade alone; leave it out", super::FLAG);
        let Ok((Step::Begin { rpc_socket, socket_dir }, fds)) = link.hear() else {
            return Err(wrong().into());
        };
        let mut fds = fds.into_iter();
        let listener = fds.next().ok_or_else(wrong)?.into();
        let paths = Paths { rpc_socket, socket_dir };
        Ok((Self(link), Inheritance { paths, listener, state_lock: fds.next() }))
    }

    /// Takes the target over and serves it. `announce` is called while the old process still lives.
    pub fn relieve(
        self,
        target: &Arc<Target>,
        announce: impl FnOnce(),
    ) -> Result<(), Box<dyn Error>> {
        let link = self.0;
        let load = || -> Result<_, Box<dyn Error>> {
            link.tell(&Step::Started { version: env!("CARGO_PKG_VERSION").into() }, Vec::new())?;
            let handover = Handover::receive(|| link.receive())?;
            target.take_over(&handover)?;
            target.initialise()?;
            Ok(handover)
        };
        let handover = load()
            .inspect_err(|error| drop(link.tell(&Step::Failed(error.to_string()), Vec::new())))?;
        link.tell(&Step::Loaded, Vec::new())?;
        let (Step::Commit, _) = link.hear()? else {
            return Err("the old process did not commit".into());
        };
        announce();
        target.resume(handover);
        let _ = link.tell(&Step::Serving, Vec::new());
        Ok(())
    }
}
