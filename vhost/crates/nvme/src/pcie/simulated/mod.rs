//! A simulated controller (`trtype` "memory"), which works during the writes to its doorbells. It
//! enforces the specification's rules, and reaches memory only at addresses that the IOMMU would
//! allow. By default it answers at once, which measures the driver's own CPU cost. Its settings and
//! profiles give it the latency and the habits of real drives, and faults can be injected.

mod admin;
mod cache;
mod config;
mod health;
mod media;
mod profiles;
mod registers;
mod throughput;

pub use config::Config;

use super::controller_side::{ControllerSide, Ring};
use super::function::{PciFunction, RegisterWrite};
use crate::{Error, InvalidArgument};
use dma::iommu::View;
use health::Condition;
use media::{CommandCounts, Media};
use nvme_spec::dwords::ReadWrite;
use nvme_spec::{Command, Completion, Status, opcode, register};
use reactor::{Ticks, clock};
use registers::Registers;
use serde::Deserialize;
use std::collections::VecDeque;
use std::io;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Duration;
use throughput::Throughput;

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
    /// Fails the next command with an error of the medium, which the health log counts.
    MediaError,
    /// Loses its cache and its queues, and comes back disabled without reporting any error.
    PowerLoss,
    /// Warns of its temperature.
    Overheat,
    /// Warns that it has few spare blocks left.
    WearOut,
    /// Reports that its first namespace has grown.
    Grow,
    /// Reports that its first namespace was deleted, and another made under the same ID.
    Recreate,
    /// Halves its speed, if it has the setting `iops`.
    SlowDown,
    /// Doubles that speed.
    SpeedUp,
}

#[derive(Default)]
#[repr(align(128))]
struct Queue {
    rings: ControllerSide,
    /// The commands that have been fetched, oldest first, and when each one's latency is over.
    delayed: VecDeque<(Ticks, Command)>,
    view: View,
    seen: CommandCounts,
}

pub struct SimulatedController {
    config: Config,
    serial: String,
    media: Media,
    /// `None` if it executes each command as it finds it.
    latency: Option<Ticks>,
    throughput: Option<Throughput>,
    /// The locks are taken in the order of these three fields.
    registers: Mutex<Registers>,
    queues: [Mutex<Queue>; MAX_QUEUES + 1],
    condition: Mutex<Condition>,
    /// Zero, or a `Fault` that affects I/O commands.
    fault: AtomicU8,
}

impl SimulatedController {
    pub fn new(config: Config, name: &str) -> Result<Self, Error> {
        let is_instant = config.latency_us == 0 && config.iops == 0 && config.drop_every == 0;
        Ok(Self {
            config,
            serial: name.into(),
            media: Media::new(config)?,
            latency: (!is_instant).then(|| clock::ticks(Duration::from_micros(config.latency_us))),
            throughput: (config.iops > 0).then(|| Throughput::new(config.iops, config.block_bytes)),
            registers: Mutex::new(Registers::new(config)),
            queues: std::array::from_fn(|_| Mutex::default()),
            condition: Mutex::new(Condition::new()),
            fault: 0.into(),
        })
    }

    pub fn inject(&self, fault: Fault) -> Result<(), Error> {
        let throughput = || self.throughput.as_ref().ok_or(InvalidArgument::NoBoundOnSpeed);
        match fault {
            Fault::SlowDown => throughput()?.multiply_speed(0.5),
            Fault::SpeedUp => throughput()?.multiply_speed(2.0),
            Fault::Overheat => self.change_condition(Condition::overheat),
            Fault::WearOut => self.change_condition(Condition::wear_out),
            Fault::Grow => self.change_condition(|condition| {
                condition.grown_mib += 1;
                condition.announce_namespace_change();
            }),
            Fault::Recreate => self.change_condition(|condition| {
                condition.generation = condition.generation.wrapping_add(1);
                condition.announce_namespace_change();
            }),
            Fault::PowerLoss => {
                self.fault.store(fault as u8, Relaxed);
                self.registers.lock().unwrap().reset_function();
                // A queue's lock is held while one of its commands is executed.
                self.queues.iter().for_each(|queue| drop(queue.lock()));
                self.media.lose_cache();
            }
            _ => self.fault.store(fault as u8, Relaxed),
        }
        Ok(())
    }

    fn change_condition(&self, change: impl FnOnce(&mut Condition)) {
        change(&mut self.condition.lock().unwrap());
        self.serve_admin(&mut self.queues[0].lock().unwrap());
    }

    pub fn seen(&self) -> serde_json::Value {
        let registers = self.registers.lock().unwrap();
        let mut seen = CommandCounts::total(self.queues.iter().map(|it| it.lock().unwrap().seen));
        seen["starts"] = registers.starts.into();
        seen["failed_starts"] = registers.failed_starts.into();
        seen
    }

    fn has(&self, faults: &[Fault]) -> bool {
        faults.iter().any(|&fault| self.fault.load(Relaxed) == fault as u8)
    }

    /// What every kind of reset does.
    fn stop(&self) {
        for queue in &self.queues {
            let queue = &mut *queue.lock().unwrap();
            *queue = Queue { seen: queue.seen, ..Queue::default() };
        }
        self.condition.lock().unwrap().events = Default::default();
        self.throughput.iter().for_each(Throughput::clear);
        self.media.lose_cache();
        if self.has(&[Fault::Stall, Fault::Crash, Fault::PowerLoss]) {
            self.fault.store(0, Relaxed);
        }
    }

    #[cold]
    fn write_register(&self, offset: usize, value: u32) {
        let mut registers = self.registers.lock().unwrap();
        let was_enabled = registers.is_enabled();
        registers.write(offset, value);
        if offset != register::CC {
            return;
        }
        if !registers.is_enabled() {
            self.stop();
        } else if !was_enabled {
            let [(commands, command_count), (answers, answer_count)] = registers.admin_queues();
            let queue = &mut *self.queues[0].lock().unwrap();
            queue.rings.submissions =
                Ring::new(commands, command_count, Command::BYTES).unwrap_or_default();
            queue.rings.completions =
                Ring::new(answers, answer_count, Completion::BYTES).unwrap_or_default();
        }
        if value & register::CC_SHUTDOWN != 0 {
            self.media.save_cache();
            tracing::info!("drive {} in memory was told to shut down", self.serial);
        }
    }

    /// Consumes a fault that affects only the next I/O command. Returns the identifier and the
    /// status with which that command is answered, or `None` if it must go unanswered.
    #[cold]
    fn misbehave(&self, command: &Command) -> Option<(u16, Status)> {
        let id = command.cid.get();
        let once = [
            (Fault::Hiccup, (id, Status(Status::INTERNAL_ERROR.code()))),
            (Fault::Fail, (id, Status::INTERNAL_ERROR)),
            (Fault::MediaError, (id, Status::READ_ERROR)),
            (Fault::Babble, (id + 0x8000, Status::SUCCESS)),
        ];
        let take =
            |fault: Fault| self.fault.compare_exchange(fault as u8, 0, Relaxed, Relaxed).is_ok();
        let (fault, answer) = once.into_iter().find(|&(fault, _)| take(fault))?;
        if fault == Fault::MediaError {
            self.condition.lock().unwrap().count_media_error();
        }
        Some(answer)
    }

    fn serve_at_once(&self, id: usize, queue: &mut Queue) {
        queue.view.refresh();
        while queue.rings.has_room()
            && let Some(command) = queue.rings.peek()
        {
            let (command_id, result) = if self.fault.load(Relaxed) == 0 {
                let result = self.media.execute(&command, &queue.view, &mut queue.seen);
                (command.cid.get(), result.map(|()| 0))
            } else {
                let Some((command_id, status)) = self.misbehave(&command) else { return };
                (command_id, Err(status))
            };
            queue.rings.consume();
            queue.rings.post(id, command_id, result);
        }
    }

    /// Fetches the new commands, and executes those whose latency is over. A command touches its
    /// memory only then, so a driver that reuses a buffer too early gets wrong data.
    #[inline(never)]
    fn serve_after(&self, latency: Ticks, id: usize, queue: &mut Queue) {
        let now = clock::now();
        while let Some(command) = queue.rings.peek() {
            queue.rings.consume();
            let served = self.throughput.as_ref().map_or(now, |it| it.schedule(&command, now));
            queue.delayed.push_back((served + latency, command));
        }
        let mut due =
            queue.delayed.iter().take(queue.rings.room()).take_while(|it| it.0 <= now).count();
        if due > 0 && self.fault.load(Relaxed) != 0 {
            let Some((command_id, status)) = self.misbehave(&queue.delayed[0].1) else { return };
            queue.delayed.pop_front();
            queue.rings.post(id, command_id, Err(status));
            due -= 1;
        }
        queue.view.refresh();
        // A drive promises no order, so those that are due together go from the newest down.
        for index in (0..due).rev() {
            let (_, command) = queue.delayed[index];
            let result = match self.observe(&command, &mut queue.seen) {
                Fate::Executed => self.media.execute(&command, &queue.view, &mut queue.seen),
                Fate::Dropped => Ok(()),
            };
            queue.rings.post(id, command.cid.get(), result.map(|()| 0));
        }
        queue.delayed.drain(..due);
    }

    #[inline]
    fn observe(&self, command: &Command, seen: &mut CommandCounts) -> Fate {
        let Config { block_bytes, mdts_kib, drop_every, .. } = self.config;
        if matches!(command.opcode, opcode::READ | opcode::WRITE) {
            let (dwords, stripe_bytes) = (command.dwords::<ReadWrite>(), mdts_kib << 10);
            let start = dwords.slba.get().wrapping_mul(block_bytes) & (stripe_bytes - 1);
            seen.crossings += u64::from(start + dwords.blocks() * block_bytes > stripe_bytes);
        }
        if command.opcode == opcode::WRITE {
            seen.writes += 1;
            if drop_every > 0 && seen.writes.is_multiple_of(drop_every) {
                return Fate::Dropped;
            }
        }
        Fate::Executed
    }
}

/// What becomes of a command. One that is dropped still succeeds.
enum Fate {
    Executed,
    Dropped,
}

impl PciFunction for SimulatedController {
    fn read(&self, offset: usize) -> u32 {
        match self.registers.lock().unwrap().read(offset) {
            value if value == u32::MAX || self.has(&[Fault::Remove]) => u32::MAX,
            _ if offset == register::CSTS && self.has(&[Fault::Crash, Fault::Die]) => {
                register::CSTS_FATAL
            }
            value => value,
        }
    }

    fn reset(&self) -> io::Result<()> {
        let mut registers = self.registers.lock().unwrap();
        registers.reset_function();
        self.stop();
        Ok(())
    }

    fn set_bus_master(&self, _on: bool) -> io::Result<()> {
        Ok(())
    }
}

impl RegisterWrite for SimulatedController {
    fn write(&self, offset: usize, value: u32) {
        let Some(doorbell) = offset.checked_sub(register::DOORBELLS).map(|offset| offset / 4)
        else {
            return self.write_register(offset, value);
        };
        let queue = &mut *self.queues[doorbell / 2].lock().unwrap();
        match (doorbell % 2, value as usize) {
            (0, tail) if tail < queue.rings.submissions.entries => {
                queue.rings.submissions.tail = tail
            }
            (1, head) if head < queue.rings.completions.entries => {
                queue.rings.completions.head = head
            }
            _ => panic!("the driver wrote {value} to doorbell {doorbell}"),
        }
        match (doorbell / 2, self.latency) {
            (0, _) => self.serve_admin(queue),
            (id, None) => self.serve_at_once(id, queue),
            (id, Some(latency)) => self.serve_after(latency, id, queue),
        }
    }

    fn needs_polling(&self) -> bool {
        self.latency.is_some()
    }
}
