//! A whole target on its way to another process, in an upgrade.
//!
//! Stores, files and drives can have one holder only, so the old process closes them (`release`)
//! and the new one makes them again from the configuration (`take_over`). If that fails, the old
//! one takes them over itself. Guests stay connected throughout, and their requests wait in their
//! rings.

mod error;
mod memory;
mod release;
mod take_over;

pub use error::HandoverError;

use crate::resource::Call;
use memory::memory_file;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::fs::File;
use std::os::unix::fs::FileExt;
use vhost::{Packet, Suspended};

/// Releases of any age exchange it, so it may gain only fields with defaults.
#[derive(Default, Serialize, Deserialize)]
struct Manifest {
    /// The configuration's calls, as methods and parameters.
    calls: Vec<Call>,
    /// The pending calls, each with its error's code and message.
    pending: Vec<(String, Value, i32, String)>,
    /// The bdevs whose data is in memory. A packet follows for each, with a file of that data.
    memories: Vec<String>,
    /// Each controller's name, and how many packets follow for it.
    controllers: Vec<(String, usize)>,
}

#[derive(Default)]
pub struct Handover {
    manifest: Manifest,
    memories: Vec<Packet>,
    controllers: Vec<Suspended>,
}

fn packet_of(file: File) -> Packet {
    Packet { bytes: Vec::new(), fds: vec![file.into()] }
}

fn file_of(packet: &Packet) -> Result<File, HandoverError> {
    Ok(packet.fds.first().ok_or(HandoverError::MissingDescriptor)?.try_clone()?.into())
}

impl Handover {
    /// Passes each packet to `send`.
    pub fn send(
        &self,
        mut send: impl FnMut(&Packet) -> std::io::Result<()>,
    ) -> Result<(), HandoverError> {
        let manifest = memory_file()?;
        manifest.write_all_at(&serde_json::to_vec(&self.manifest)?, 0)?;
        send(&packet_of(manifest))?;
        let sockets = self.controllers.iter().flat_map(|it| &it.packets);
        Ok(self.memories.iter().chain(sockets).try_for_each(send)?)
    }

    pub fn receive(
        mut receive: impl FnMut() -> std::io::Result<Packet>,
    ) -> Result<Self, HandoverError> {
        let manifest: Manifest =
            serde_json::from_reader(std::io::BufReader::new(file_of(&receive()?)?))?;
        let mut take = |count| (0..count).map(|_| receive()).collect::<Result<Vec<_>, _>>();
        let memories = take(manifest.memories.len())?;
        let controllers =
            manifest.controllers.iter().map(|&(_, count)| take(count).map(Suspended::from));
        Ok(Self { controllers: controllers.collect::<Result<_, _>>()?, manifest, memories })
    }
}
