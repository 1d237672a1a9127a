//! MAINTENANCE IN: REPORT SUPPORTED OPERATION CODES and REPORT SUPPORTED TASK MANAGEMENT FUNCTIONS
//! (SPC-4, 6.35 and 6.36).

use crate::commands::REPORT_TASK_FUNCTIONS;
use crate::wire::{U16, U32, wire_structs, zeroed};
use crate::{Cdb, Disk, Reply, Sense};
use std::mem::offset_of;

wire_structs! {
    struct ReportSupportedCdb {
        opcode: u8,
        service_action: u8,
        options: u8,
        requested_opcode: u8,
        requested_service_action: U16,
        allocation_length: U32,
    }

    /// An entry in the list of all commands.
    struct CommandDescriptor {
        opcode: u8,
        reserved_1: u8,
        service_action: U16,
        reserved_4: u8,
        flags: u8,
        cdb_length: U16,
    }

    /// The start of the report on one command. The CDB usage data follows it.
    struct OneCommandHeader {
        reserved: u8,
        flags_and_support: u8,
        cdb_size: U16,
    }

    struct TimeoutsDescriptor {
        length: U16,
        reserved: u8,
        command_specific: u8,
        nominal_seconds: U32,
        recommended_seconds: U32,
    }

    struct TaskFunctionsHeader {
        supported: U16,
        reserved: u8,
        additional_length: u8,
    }
}

// The reporting options.
const ALL_COMMANDS: u8 = 0;
const BY_OPCODE: u8 = 1;
const BY_OPCODE_AND_ACTION: u8 = 2;

impl ReportSupportedCdb {
    fn reporting_options(self) -> u8 {
        self.options & 0x07
    }

    /// The RCTD bit, which is called REPD for task management functions.
    fn wants_timeouts(self) -> bool {
        self.options & 0x80 != 0
    }
}

impl Disk {
    pub(crate) fn report_supported(&self, cdb: &Cdb, reply: &mut Reply) -> Result<(), Sense> {
        let request: ReportSupportedCdb = cdb.parse();
        match (cdb.service_action(), request.reporting_options()) {
            (REPORT_TASK_FUNCTIONS, _) => report_task_functions(request.wants_timeouts(), reply),
            (_, ALL_COMMANDS) => self.report_all(request.wants_timeouts(), reply),
            _ => self.report_one(request, reply)?,
        }
        reply.limit(request.allocation_length);
        Ok(())
    }

    fn report_all(&self, timeouts: bool, reply: &mut Reply) {
        for command in self.commands().flatten() {
            let (ctdp, servactv) = (u8::from(timeouts) << 1, u8::from(command.action.is_some()));
            reply.put(&CommandDescriptor {
                opcode: command.opcode,
                service_action: u16::from(command.action.unwrap_or(0)).into(),
                flags: ctdp | servactv,
                cdb_length: command.cdb_bytes().into(),
                ..zeroed()
            });
            put_timeouts(timeouts, reply);
        }
        reply.prepend(&U32::new(reply.len_bytes() as u32));
    }

    fn report_one(&self, request: ReportSupportedCdb, reply: &mut Reply) -> Result<(), Sense> {
        const UNSUPPORTED: u8 = 1;
        const SUPPORTED: u8 = 3;
        let (options, timeouts) = (request.reporting_options(), request.wants_timeouts());
        let family = self.family(request.requested_opcode).unwrap_or_default();
        let has_actions = family.first().map(|command| command.action.is_some());
        if let (BY_OPCODE, Some(true)) | (BY_OPCODE_AND_ACTION, Some(false)) | (4.., _) =
            (options, has_actions)
        {
            let byte = offset_of!(ReportSupportedCdb, options) as u8;
            return Err(Sense::INVALID_FIELD_IN_CDB.at_byte(byte));
        }
        let action = if options == BY_OPCODE { 0 } else { request.requested_service_action.get() };
        match family.iter().find(|command| u16::from(command.action.unwrap_or(0)) == action) {
            None => reply.put(&OneCommandHeader { flags_and_support: UNSUPPORTED, ..zeroed() }),
            Some(command) => {
                let ctdp = u8::from(timeouts) << 7;
                reply.put(&OneCommandHeader {
                    reserved: 0,
                    flags_and_support: ctdp | SUPPORTED,
                    cdb_size: command.cdb_bytes().into(),
                });
                reply.put(&[command.opcode, command.usage[0] | command.action.unwrap_or(0)]);
                reply.put(&command.usage[1..]);
                let control_usage = 0u8;
                reply.put(&control_usage);
                put_timeouts(timeouts, reply);
            }
        }
        Ok(())
    }
}

fn report_task_functions(extended: bool, reply: &mut Reply) {
    // All functions but CLEAR ACA, and QUERY ASYNCHRONOUS EVENT, which virtio lacks.
    let supported = 0xdc03.into();
    let additional_length = if extended { 12 } else { 0 };
    reply.put(&TaskFunctionsHeader { supported, reserved: 0, additional_length });
    reply.pad_to(size_of::<TaskFunctionsHeader>() + usize::from(additional_length));
}

/// The descriptor recommends no time-out, since that depends on the bdev.
fn put_timeouts(wanted: bool, reply: &mut Reply) {
    if wanted {
        let length = (size_of::<TimeoutsDescriptor>() - size_of::<U16>()) as u16;
        reply.put(&TimeoutsDescriptor { length: length.into(), ..zeroed() });
    }
}
