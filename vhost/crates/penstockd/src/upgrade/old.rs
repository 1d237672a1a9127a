//! The old process's part of an upgrade. Whatever fails before the commit, it goes on serving.

use super::error::UpgradeError;
use super::link::{Link, Step};
use crate::daemon::Daemon;
use control::{GateError, HandoverError, Release, StateDir, Target};
use serde::Deserialize;
use serde_json::{Value, json};
use std::io::{self, ErrorKind};
use std::num::NonZeroU32;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

/// It is less than the 30 s after which a Linux guest gives up on a SCSI command.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(20);

/// It is short, because all guests are paused until the slowest request of any has ended.
const DEFAULT_DRAIN: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Params {
    binary: Option<PathBuf>,
    timeout_ms: Option<NonZeroU32>,
    drain_timeout_ms: Option<NonZeroU32>,
}

/// The new process. Dropping this kills it, unless `child` has been taken.
struct Successor {
    child: Option<Child>,
    link: Link,
}

impl Drop for Successor {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            // Its files and drives are free again only once it has been waited for.
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

impl Successor {
    fn start(daemon: &Daemon, binary: &Path, timeout: Duration) -> io::Result<Self> {
        let (link, theirs) = Link::pair(timeout)?;
        let mut fds = vec![OwnedFd::from(daemon.listener.try_clone()?)];
        fds.extend(daemon.target.state_dir.as_ref().map(StateDir::share_lock).transpose()?);
        let (rpc_socket, socket_dir) =
            (daemon.rpc_socket.clone(), daemon.target.socket_dir.clone());
        link.send_step(&Step::Begin { rpc_socket, socket_dir, offers_preview: true }, fds)?;
        dma::eal::close_on_exec();
        let flags = std::env::args_os().skip(1).filter(|word| word != super::FLAG);
        let child = Command::new(binary).args(flags).arg(super::FLAG).stdin(theirs).spawn()?;
        Ok(Self { child: Some(child), link })
    }

    fn receive_step(&self) -> Result<Step, UpgradeError> {
        self.link.receive_step().map(|(step, _)| step).map_err(|error| match &error {
            UpgradeError::Io(cause) => match cause.kind() {
                ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => {
                    UpgradeError::SuccessorEnded
                }
                ErrorKind::WouldBlock => UpgradeError::SuccessorTimedOut,
                _ => error,
            },
            _ => error,
        })
    }

    /// Waits for the step that answers what has been `sent`.
    fn expect(&self, step: Step, sent: Result<(), HandoverError>) -> Result<(), UpgradeError> {
        match sent {
            // A failure of the link is reported last, because the new process's own reason says more.
            Ok(()) | Err(HandoverError::Link(_)) if self.receive_step()? != step => {
                Err(UpgradeError::UnexpectedStep)
            }
            sent => Ok(sent?),
        }
    }

    /// Sends the target, and commits once the new process has loaded it. Returns when the pause
    /// began.
    fn send_and_commit(
        &self,
        target: &Target,
        release: &mut Release<'_>,
    ) -> Result<Instant, UpgradeError> {
        let send = &|packet: &_| self.link.send(packet).map_err(HandoverError::Link);
        if release.has_preview() {
            self.expect(Step::Prepared, release.send_preview(send))?;
            // The new process would not notice that a file was truncated just before it looked.
            target.check_handover()?;
        }
        let paused_at = Instant::now();
        release.pause()?;
        self.expect(Step::Loaded, release.send_rest(send))?;
        self.link.send_step(&Step::Commit, Vec::new())?;
        Ok(paused_at)
    }
}

/// Starts the new process and makes the last checks, while the guests are still served. Returns it
/// with its version, and whether it takes a preview.
fn prepare(
    daemon: &Daemon,
    binary: &Path,
    timeout: Duration,
) -> Result<(Successor, String, bool), UpgradeError> {
    let target = &daemon.target;
    target.check_no_job_runs().map_err(UpgradeError::JobRunning)?;
    target.gate.wait_until_idle();
    target.await_retries(timeout).map_err(UpgradeError::RetryRunning)?;
    if !target.is_initialised() {
        return Err(UpgradeError::NotInitialised);
    }
    let successor = Successor::start(daemon, binary, timeout)?;
    let Step::Started { version, takes_preview } = successor.receive_step()? else {
        return Err(UpgradeError::NotPenstockd);
    };
    target.check_handover()?;
    Ok((successor, version, takes_preview))
}

/// Serves `penstock_upgrade`: it replaces this process, or leaves it serving as before.
pub fn hand_over(daemon: &Daemon, params: Value) -> Result<Value, rpc::Error> {
    let Params { binary, timeout_ms, drain_timeout_ms } = rpc::decode(params)?;
    let duration = |ms: NonZeroU32| Duration::from_millis(ms.get().into());
    let timeout = timeout_ms.map_or(DEFAULT_TIMEOUT, duration);
    let drain_timeout = drain_timeout_ms.map_or(DEFAULT_DRAIN, duration);
    let (binary, target) = (binary.unwrap_or_else(|| daemon.program.clone()), &daemon.target);
    let failed = |cause: UpgradeError| {
        let text =
            format!("the upgrade to {binary:?} failed, and the old process goes on: {cause}");
        tracing::error!("{text}");
        rpc::Error::new(rpc::Error::INTERNAL, text)
    };
    let closed_gate = target.gate.close(timeout).map_err(|error| match error {
        GateError::Stopping if daemon.is_replaced() => failed(UpgradeError::AlreadyReplaced),
        GateError::Stopping => error.into(),
        GateError::CallRunning => failed(error.into()),
    })?;
    let (mut successor, version, takes_preview) =
        prepare(daemon, &binary, timeout).map_err(failed)?;
    let mut release = Release::new(target, takes_preview, drain_timeout);
    let paused_at = match successor.send_and_commit(target, &mut release) {
        Ok(paused_at) => paused_at,
        Err(cause) => {
            drop(successor);
            return Err(failed(match release.undo() {
                Ok(()) => cause,
                Err(loss) => UpgradeError::NotRestored { cause: cause.into(), loss: loss.into() },
            }));
        }
    };

    let pid = successor.child.take().expect("it was started").id();
    // There is no time-out from here on: there is no way back.
    let unlimited = successor.link.set_timeout(None).map_err(UpgradeError::from);
    let served = unlimited.and_then(|()| successor.receive_step());
    let paused_us = paused_at.elapsed().as_micros() as u64;
    // This is set before the gate opens, so that the calls waiting there are forwarded.
    let _ = daemon.is_successor_serving.set(served.is_ok());
    closed_gate.stop();
    release.finish();
    daemon.signals.close();
    served.map_err(|cause| {
        rpc::Error::new(
            rpc::Error::INTERNAL,
            format!("process {pid} took over, but {cause}; start penstockd again if it is gone"),
        )
    })?;
    tracing::info!("handed over to process {pid}; I/O was paused for {paused_us} us");
    Ok(json!({"pid": pid, "version": version, "paused_us": paused_us}))
}
