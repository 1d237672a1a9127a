//! What the two processes of an upgrade tell each other about a target. Releases of any age
//! exchange these, so they may gain only fields with defaults.

use super::error::HandoverError;
use super::memory::memory_file;
use crate::resource::Call;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use vhost::Packet;

/// A pending call, with its error's code and message.
pub type Pending = (String, Value, i32, String);

/// The whole target, sent within the pause to a process that takes no preview.
#[derive(Serialize, Deserialize)]
pub struct Manifest {
    /// The configuration's calls, as methods and parameters.
    pub calls: Vec<Call>,
    pub pending: Vec<Pending>,
    /// The bdevs whose data is in memory. A packet follows for each, with a file of that data.
    pub memories: Vec<String>,
    /// Each controller's name, and how many packets follow for it: its listener, then its session.
    pub controllers: Vec<(String, usize)>,
}

/// What is sent before the pause.
#[derive(Serialize, Deserialize)]
pub struct Preview {
    /// All calls but those of [`Remainder::calls`].
    pub calls: Vec<Call>,
    pub pending: Vec<Pending>,
    /// The bdevs on files. A packet follows for each, with its open file.
    pub files: Vec<String>,
    /// Each controller's name, and whether it is a SCSI one. For each, a packet follows with its
    /// listener and with the number of its session's packets, and then those.
    pub controllers: Vec<(String, bool)>,
}

/// The state and the bases of a [`vhost::Checkpoint`].
pub type Checkpoint = (Vec<u8>, Vec<(u16, u16)>);

/// What follows a [`Preview`] within the pause.
#[derive(Serialize, Deserialize)]
pub struct Remainder {
    /// The calls that a guest's last request may have changed.
    pub calls: Vec<Call>,
    /// As in a [`Manifest`].
    pub memories: Vec<String>,
    /// One for each controller of the preview. It is `None` if no VM is connected.
    pub checkpoints: Vec<Option<Checkpoint>>,
}

pub fn packet_of(fd: impl AsFd) -> io::Result<Packet> {
    Ok(Packet { bytes: Vec::new(), fds: vec![fd.as_fd().try_clone_to_owned()?] })
}

pub fn descriptor_of(mut packet: Packet) -> Result<OwnedFd, HandoverError> {
    packet.fds.pop().ok_or(HandoverError::MissingDescriptor)
}

/// A packet has little room, so it carries the JSON in a memory file.
pub fn encode(message: &impl Serialize) -> Result<Packet, HandoverError> {
    let file = memory_file()?;
    file.write_all_at(&serde_json::to_vec(message)?, 0)?;
    Ok(packet_of(file)?)
}

pub fn decode<T: DeserializeOwned>(packet: Packet) -> Result<T, HandoverError> {
    Ok(serde_json::from_str(&io::read_to_string(File::from(descriptor_of(packet)?))?)?)
}
