//! The socket between the old and the new process. It carries packets of bytes and descriptors.

use super::error::UpgradeError;
use control::Packet;
use rpc::descriptors::{MAX_FDS, receive};
use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    self, AddressFamily, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketFlags, SocketType,
};
use serde::{Deserialize, Serialize};
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

const MAX_BYTES: usize = 16 << 10;
/// The first byte of each packet, which also keeps a packet from being empty. A change that an
/// older release would misread needs a new version.
const VERSION: u8 = 1;

/// The steps of an upgrade, in their order. The target's own packets follow `Started`, and
/// `Prepared` if both processes know of previews.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// It comes with the RPC socket's descriptor and, if there is one, the state folder's lock.
    Begin {
        rpc_socket: PathBuf,
        socket_dir: PathBuf,
        #[serde(default)]
        offers_preview: bool,
    },
    /// The new process has started its reactors.
    Started {
        version: String,
        #[serde(default)]
        takes_preview: bool,
    },
    /// It has done all that it can while the old one serves, so the pause can begin.
    Prepared,
    /// It has made the configuration, and has changed no ring.
    Loaded,
    /// The old process will not serve again, so the new one may touch the rings.
    Commit,
    /// The new process has resumed the guests' I/O.
    Serving,
    /// The new process sends it in place of any of its steps.
    Failed(String),
}

pub struct Link(pub OwnedFd);

impl Link {
    /// Returns our end, on which each wait ends after `timeout`, and the end for the new process.
    pub fn pair(timeout: Duration) -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        let ours = Self(ours);
        ours.set_timeout(Some(timeout))?;
        Ok((ours, theirs))
    }

    pub fn set_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        Ok([Timeout::Recv, Timeout::Send]
            .into_iter()
            .try_for_each(|way| set_socket_timeout(&self.0, way, timeout))?)
    }

    pub fn send(&self, packet: &Packet) -> io::Result<()> {
        let fds: Vec<_> = packet.fds.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(fds.is_empty() || control.push(SendAncillaryMessage::ScmRights(&fds)));
        let parts = [IoSlice::new(&[VERSION]), IoSlice::new(&packet.bytes)];
        retry_on_intr(|| net::sendmsg(&self.0, &parts, &mut control, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    pub fn receive(&self) -> io::Result<Packet> {
        let (mut bytes, mut fds) = ([0; MAX_BYTES], Vec::new());
        let got = retry_on_intr(|| receive(&self.0, &mut bytes, &mut fds, RecvFlags::empty()))?;
        match &bytes[..got.bytes] {
            [] => Err(io::ErrorKind::UnexpectedEof.into()),
            _ if got.flags.intersects(ReturnFlags::TRUNC | ReturnFlags::CTRUNC) => {
                Err(io::Error::other("a packet was cut short; raise the limit on descriptors"))
            }
            [VERSION, bytes @ ..] => Ok(Packet { bytes: bytes.into(), fds }),
            _ => Err(io::Error::other("the two programs do not share a way to hand over")),
        }
    }

    pub fn send_step(&self, step: &Step, fds: Vec<OwnedFd>) -> io::Result<()> {
        self.send(&Packet { bytes: serde_json::to_vec(step)?, fds })
    }

    pub fn receive_step(&self) -> Result<(Step, Vec<OwnedFd>), UpgradeError> {
        let Packet { bytes, fds } = self.receive()?;
        match serde_json::from_slice(&bytes).map_err(io::Error::from)? {
            Step::Failed(reason) => Err(UpgradeError::PeerFailed(reason)),
            step => Ok((step, fds)),
        }
    }
}
