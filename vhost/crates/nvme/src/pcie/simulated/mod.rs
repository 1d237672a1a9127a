//! A simulated controller (`trtype` "memory"), which executes commands during the write to their
//! doorbell. It is used to measure the driver's own CPU cost and to inject faults. It enforces the
//! specification's rules, and reaches memory only at addresses that the IOMMU would allow.

mod admin;
mod config;
mod media;

pub use config::Config;

use super::function::PciFunction;
use crate::Error;
use dma::SegmentMut;
use dma::iommu::{Iova, View};
use media::{CommandCounts, Media};
use nvme_spec::register::{self, Capabilities};
use nvme_spec::{Command, Completion, Status};
use serde::Deserialize;
use std::io;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Duration;
use zerocopy::IntoBytes;

const MAX_QUEUES: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    /// Leaves I/O commands unanswered until it is reset.
    Stall = 1,
    /// Like a stall, but a reset does not end it.
    Hang,
    /// Like a stall, but it also reports a fatal error and loses its cache.
    Crash,
    /// Like a crash, but the controller never starts again.
    Die,
    /// Its registers read as all ones.
    Remove,
    /// Fails the next command, and allows a retry.
    Hiccup,
    /// Fails the next command, and forbids a retry.
    Fail,
    /// Answers the next command under an identifier that is not in use.
    Babble,
}

/// A submission or completion queue in the host's memory.
#[derive(Clone, Copy, Default)]
struct Ring {
    memory: SegmentMut<'static>,
    entries: usize,
    head: usize,
    tail: usize,
}

impl Ring {
    fn new(address: u64, entries: usize, entry_bytes: usize) -> Option<Self> {
        let mut view = View::default();
        view.refresh();
        // SAFETY: the driver keeps a queue's memory until it has disabled the controller.
        let memory = unsafe { view.locate(Iova(address), entries * entry_bytes) }?;
        Some(Self { memory, entries, head: 0, tail: 0 })
    }

    fn after(&self, index: usize) -> usize {
        if index + 1 == self.entries { 0 } else { index + 1 }
    }
}

#[derive(Default)]
#[repr(align(128))]
struct Queue {
    submissions: Ring,
    completions: Ring,
    /// Whether the completions have wrapped an odd number of times.
    wrapped: bool,
    view: View,
    seen: CommandCounts,
}

pub struct SimulatedController {
    config: Config,
    serial: String,
    media: Media,
    /// The registers below the doorbells, one dword each.
    registers: Mutex<[u32; 16]>,
    queues: [Mutex<Queue>; MAX_QUEUES + 1],
    /// Zero, or a `Fault`.
    fault: AtomicU8,
}

impl SimulatedController {
    pub fn new(config: Config, name: &str) -> Result<Self, Error> {
        let (registers, queues) = (Mutex::default(), std::array::from_fn(|_| Mutex::default()));
        Ok(Self {
            config,
            serial: name.into(),
            media: Media::new(config)?,
            registers,
            queues,
            fault: 0.into(),
        })
    }

    pub fn inject(&self, fault: Fault) {
        self.fault.store(fault as u8, Relaxed);
    }

    pub fn seen(&self) -> serde_json::Value {
        CommandCounts::total(self.queues.iter().map(|queue| queue.lock().unwrap().seen))
    }

    fn has(&self, faults: &[Fault]) -> bool {
        faults.iter().any(|&fault| self.fault.load(Relaxed) == fault as u8)
    }

    fn configure(&self, registers: &[u32; 16], value: u32) {
        if value & register::CC_ENABLE == 0 {
            for queue in &self.queues {
                let queue = &mut *queue.lock().unwrap();
                *queue = Queue { seen: queue.seen, ..Queue::default() };
            }
            if self.has(&[Fault::Crash]) {
                self.media.lose_cache();
            }
            if self.has(&[Fault::Stall, Fault::Crash]) {
                self.fault.store(0, Relaxed);
            }
        } else if registers[register::CC / 4] & register::CC_ENABLE == 0 {
            let address =
                |at: usize| u64::from(registers[at / 4]) | u64::from(registers[at / 4 + 1]) << 32;
            let entries = |shift: u32| (registers[register::AQA / 4] >> shift & 0xfff) as usize + 1;
            let queue = &mut *self.queues[0].lock().unwrap();
            queue.submissions =
                Ring::new(address(register::ASQ), entries(0), Command::BYTES).unwrap_or_default();
            queue.completions = Ring::new(address(register::ACQ), entries(16), Completion::BYTES)
                .unwrap_or_default();
        }
    }

    /// Consumes a fault that affects only the next I/O command. Returns what to add to that
    /// command's identifier, and its status. Returns `None` if the command must go unanswered.
    #[cold]
    fn misbehave(&self) -> Option<(u16, Status)> {
        let once = [
            (Fault::Hiccup, (0, Status(Status::INTERNAL_ERROR.code()))),
            (Fault::Fail, (0, Status::INTERNAL_ERROR)),
            (Fault::Babble, (0x8000, Status::SUCCESS)),
        ];
        let take =
            |fault: Fault| self.fault.compare_exchange(fault as u8, 0, Relaxed, Relaxed).is_ok();
        once.into_iter().find(|&(fault, _)| take(fault)).map(|(_, answer)| answer)
    }

    fn serve(&self, id: usize, queue: &mut Queue) {
        let Queue { submissions, completions, wrapped, view, seen } = queue;
        view.refresh();
        while submissions.head != submissions.tail
            && completions.after(completions.tail) != completions.head
        {
            let mut command = Command::default();
            let entry = submissions.memory.split_at(submissions.head * Command::BYTES).1;
            entry.read(command.as_mut_bytes());
            let mut command_id = command.cid.get();
            let result = match id {
                0 => self.execute_admin(&command, view),
                _ if self.fault.load(Relaxed) == 0 => {
                    self.media.execute(&command, view, seen).map(|()| 0)
                }
                _ => {
                    let Some((offset, status)) = self.misbehave() else { return };
                    command_id += offset;
                    Err(status)
                }
            };
            submissions.head = submissions.after(submissions.head);
            let mut completion = Completion {
                result: u64::from(result.unwrap_or(0)).into(),
                sqhd: (submissions.head as u16).into(),
                sqid: (id as u16).into(),
                ..Completion::new(command_id, result.err().unwrap_or(Status::SUCCESS))
            };
            completion.phase_and_status |= u16::from(!*wrapped);
            completions
                .memory
                .split_at(completions.tail * Completion::BYTES)
                .1
                .write(completion.as_bytes());
            completions.tail = completions.after(completions.tail);
            *wrapped ^= completions.tail == 0;
        }
    }
}

impl PciFunction for SimulatedController {
    fn read(&self, offset: usize) -> u32 {
        const CAP_HIGH: usize = register::CAP + 4;
        let Capabilities(capabilities) = Capabilities::new(
            self.config.entries as u32,
            Duration::ZERO,
            Capabilities::NVM_COMMAND_SET,
        );
        let registers = self.registers.lock().unwrap();
        let configuration = registers[register::CC / 4];
        match offset {
            _ if self.has(&[Fault::Remove]) => u32::MAX,
            register::CAP => capabilities as u32,
            CAP_HIGH => (capabilities >> 32) as u32,
            register::CSTS if self.has(&[Fault::Crash, Fault::Die]) => register::CSTS_FATAL,
            register::CSTS if configuration & register::CC_SHUTDOWN != 0 => {
                register::CSTS_READY | register::CSTS_SHUTDOWN_DONE
            }
            register::CSTS => configuration & register::CC_ENABLE,
            _ => registers.get(offset / 4).copied().unwrap_or(u32::MAX),
        }
    }

    fn write(&self, offset: usize, value: u32) {
        let Some(doorbell) = offset.checked_sub(register::DOORBELLS).map(|offset| offset / 4)
        else {
            let mut registers = self.registers.lock().unwrap();
            if offset == register::CC {
                self.configure(&registers, value);
                if value & register::CC_SHUTDOWN != 0 {
                    self.media.save_cache();
                    tracing::info!("drive {} in memory was told to shut down", self.serial);
                }
            }
            return registers[offset / 4] = value;
        };
        let queue = &mut *self.queues[doorbell / 2].lock().unwrap();
        match (doorbell % 2, value as usize) {
            (0, tail) if tail < queue.submissions.entries => queue.submissions.tail = tail,
            (1, head) if head < queue.completions.entries => queue.completions.head = head,
            _ => panic!("the driver wrote {value} to doorbell {doorbell}"),
        }
        self.serve(doorbell / 2, queue);
    }

    fn reset(&self) -> io::Result<()> {
        self.write(register::CC, 0);
        Ok(())
    }

    fn set_bus_master(&self, _on: bool) -> io::Result<()> {
        Ok(())
    }
}
