//! An I/O queue's reservation commands. A report is answered at once. A change is passed to the
//! reservation thread, because it may have to be saved.

use super::{CommandRef, Response};
use crate::association::{QueueIdentity, QueueNotifier};
use crate::reservation::{Change, Reservation};
use crate::tables::Shared;
use dma::SegmentMut;
use nvme_spec::reservation::{Keys, ReportDwords, Request};
use nvme_spec::{Command, Status, opcode};
use std::sync::{Arc, OnceLock};

pub struct Reservations {
    notifier: Arc<QueueNotifier>,
    out: Vec<(CommandRef, Arc<Change>)>,
}

impl Reservations {
    pub fn new(notifier: Arc<QueueNotifier>) -> Self {
        Self { notifier, out: Vec::new() }
    }

    /// `Err` carries the status of a command that has finished already, and that status may be
    /// success.
    pub fn start(
        &mut self,
        command_ref: CommandRef,
        command: &Command,
        data: SegmentMut<'_>,
        reservation: Arc<Reservation>,
        (identity, shared): (&QueueIdentity, &Shared),
    ) -> Result<(), Status> {
        if command.opcode == opcode::RESERVATION_REPORT {
            return Err(report(command, data, &reservation));
        }
        let mut keys = [0; Keys::BYTES];
        let keys = &mut keys[..data.len().min(Keys::BYTES)];
        data.read(keys);
        let change = Arc::new(Change {
            reservation,
            subsystem: identity.nqn.clone(),
            host: identity.host(),
            request: Request::decode(command, keys)?,
            notifier: self.notifier.clone(),
            status: OnceLock::new(),
        });
        let changes = shared.reservation_changes.get().expect("it starts with the first transport");
        changes.send(change.clone()).map_err(|_| Status::INTERNAL_ERROR)?;
        self.out.push((command_ref, change));
        Ok(())
    }

    pub fn take_responses(&mut self, responses: &mut Vec<(CommandRef, Response)>) {
        self.out.retain(|(command_ref, change)| {
            let status = change.status.get();
            responses.extend(status.map(|&status| (*command_ref, (status, 0))));
            status.is_none()
        });
    }

    pub fn is_idle(&self) -> bool {
        self.out.is_empty()
    }
}

fn report(command: &Command, data: SegmentMut<'_>, reservation: &Reservation) -> Status {
    let dwords: &ReportDwords = command.dwords();
    if !dwords.is_extended() {
        return Status::HOST_ID_FORMAT;
    }
    if dwords.len_bytes() != data.len() as u64 {
        return Status::SGL_LENGTH_INVALID;
    }
    let bytes = reservation.state().report().encode();
    data.write(&bytes[..bytes.len().min(data.len())]);
    Status::SUCCESS
}
