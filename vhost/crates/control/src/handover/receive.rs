//! Reads what the old process sends, and prepares all that can be prepared before the pause.

use super::error::HandoverError;
use super::take_over::{Handover, InheritedController};
use super::wire::{Manifest, Preview, Remainder, decode, descriptor_of};
use crate::objects::RESTORE_RECORDS;
use crate::resource::Resource;
use crate::restore::restore;
use crate::target::{Invocation, Target};
use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::sync::Arc;
use vhost::{Checkpoint, Packet, PreparedSession, Resumption};

type Receive<'a> = &'a dyn Fn() -> io::Result<Packet>;

fn receive_many(receive: Receive<'_>, count: usize) -> io::Result<Vec<Packet>> {
    (0..count).map(|_| receive()).collect()
}

fn receive_files<All: FromIterator<(String, File)>>(
    receive: Receive<'_>,
    names: Vec<String>,
) -> Result<All, HandoverError> {
    names.into_iter().map(|name| Ok((name, descriptor_of(receive()?)?.into()))).collect()
}

impl Handover {
    /// Receives a target from a process that sends no preview.
    pub fn receive_whole(target: &Target, receive: Receive<'_>) -> Result<Self, HandoverError> {
        let Manifest { calls, pending, memories, controllers } = decode(receive()?)?;
        let mut handover = Self::new(target, calls, pending)?;
        handover.memories = receive_files(receive, memories)?;
        for (name, count) in controllers {
            let listener = Some(descriptor_of(receive()?)?);
            let session = Resumption::Described(receive_many(receive, count.saturating_sub(1))?);
            handover.controllers.push(InheritedController { name, listener, session });
        }
        Ok(handover)
    }

    /// Receives a preview, makes its records and the bdevs of its files, and prepares its sessions.
    /// None of that disturbs the process that still serves them.
    pub fn receive_preview(
        target: &Arc<Target>,
        receive: Receive<'_>,
    ) -> Result<Self, HandoverError> {
        let Preview { calls, pending, files, controllers } = decode(receive()?)?;
        let mut handover = Self::new(target, calls, pending)?;
        let files: HashMap<_, _> = receive_files(receive, files)?;
        let is_file =
            |it: &Resource| matches!(it, Resource::Bdev(name) if files.contains_key(name));
        let is_early = |call: &mut Invocation| {
            call.method.name == RESTORE_RECORDS || call.dependencies().provides.iter().any(is_file)
        };
        let early = handover.calls.extract_if(.., is_early).collect();
        *target.inherited_files.lock().unwrap() = files;
        if let Some(failed) = restore(target, early, || ()).first() {
            return Err(failed.into());
        }

        for (name, is_scsi) in controllers {
            let first = receive()?;
            let packets = receive_many(receive, serde_json::from_slice(&first.bytes)?)?;
            let session = match packets.is_empty() {
                true => Resumption::Own,
                false => Resumption::Prepared(PreparedSession::new(packets, is_scsi)),
            };
            let listener = Some(descriptor_of(first)?);
            handover.controllers.push(InheritedController { name, listener, session });
        }
        Ok(handover)
    }

    /// Receives what follows a preview, once the old process has paused.
    pub fn receive_remainder(
        &mut self,
        target: &Target,
        receive: Receive<'_>,
    ) -> Result<(), HandoverError> {
        let Remainder { calls, memories, checkpoints } = decode(receive()?)?;
        self.add_calls(target, calls)?;
        self.memories = receive_files(receive, memories)?;
        if checkpoints.len() != self.controllers.len() {
            return Err(HandoverError::MissingCheckpoint);
        }
        for (controller, checkpoint) in self.controllers.iter_mut().zip(checkpoints) {
            match (&mut controller.session, checkpoint) {
                (Resumption::Prepared(Ok(session)), Some((state, bases))) => {
                    session.advance_to(Checkpoint { state, bases })?
                }
                // The old process has disconnected that VM meanwhile.
                (session, None) => *session = Resumption::Own,
                _ => {}
            }
        }
        Ok(())
    }
}
