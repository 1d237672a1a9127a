//! Reads what the old process sends, and prepares all that can be prepared before the pause.

use super::error::HandoverError;
use super::take_over::Handover;
use super::wire::{Manifest, Preview, Remainder, decode, descriptor_of};
use crate::target::Target;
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
            target.controllers.keep_listener(&name, descriptor_of(receive()?)?.into());
            let session = Resumption::Described(receive_many(receive, count.saturating_sub(1))?);
            handover.sessions.push((name, session));
        }
        Ok(handover)
    }

    /// Receives a preview, and prepares all that does not disturb the process which still serves.
    pub fn receive_preview(
        target: &Arc<Target>,
        receive: Receive<'_>,
    ) -> Result<Self, HandoverError> {
        let Preview { calls, pending, files, controllers } = decode(receive()?)?;
        let mut handover = Self::new(target, calls, pending)?;
        *target.inherited_files.lock().unwrap() = receive_files(receive, files)?;
        // Front ends get no replies once their sessions are described, so the slow part comes first.
        handover.make_in_standby(target, false)?;

        for (name, is_scsi) in controllers {
            let first = receive()?;
            let packets = receive_many(receive, serde_json::from_slice(&first.bytes)?)?;
            let session = match packets.is_empty() {
                true => Resumption::Own,
                false => Resumption::Prepared(PreparedSession::new(packets, is_scsi)),
            };
            target.controllers.keep_listener(&name, descriptor_of(first)?.into());
            handover.sessions.push((name, session));
        }
        handover.make_in_standby(target, true)?;
        for (name, session) in &mut handover.sessions {
            if let (Resumption::Prepared(Ok(session)), Ok(controller)) =
                (session, target.controllers.get(name))
            {
                controller.prepare_queues(session);
            }
        }
        vhost::prepare_reactors(&target.reactors);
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
        if checkpoints.len() != self.sessions.len() {
            return Err(HandoverError::MissingCheckpoint);
        }
        for ((_, session), checkpoint) in self.sessions.iter_mut().zip(checkpoints) {
            match (session, checkpoint) {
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
