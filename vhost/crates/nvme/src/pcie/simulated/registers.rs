//! The simulated controller's registers below the doorbells, and its habits in a start or a reset.

use super::config::{Config, Version};
use nvme_spec::register::{self, Capabilities};
use std::time::{Duration, Instant};

pub struct Registers {
    config: Config,
    /// What was last written to each.
    values: [u32; 16],
    /// When the controller will be ready. It is `None` if it is disabled or its start has failed.
    ready_at: Option<Instant>,
    /// A read before this time makes the next start fail.
    quiet_until: Instant,
    is_disturbed: bool,
    blinks_left: u64,
    pub starts: u64,
    pub failed_starts: u64,
}

impl Registers {
    pub fn new(config: Config) -> Self {
        let mut registers = Self {
            config,
            values: [0; 16],
            ready_at: None,
            quiet_until: Instant::now(),
            is_disturbed: false,
            blinks_left: 0,
            starts: 0,
            failed_starts: 0,
        };
        // The kernel resets a function when VFIO opens it.
        registers.reset_function();
        registers
    }

    pub fn reset_function(&mut self) {
        self.values = [0; 16];
        self.stop(self.config.reset_wait_ms);
    }

    fn stop(&mut self, quiet_ms: u64) {
        (self.ready_at, self.blinks_left) = (None, self.config.blink_reads);
        self.quiet_until = Instant::now() + Duration::from_millis(quiet_ms);
    }

    fn start(&mut self) {
        self.starts += 1;
        if std::mem::take(&mut self.is_disturbed) || self.starts <= self.config.failed_starts {
            self.failed_starts += 1;
        } else {
            self.ready_at = Some(Instant::now() + Duration::from_millis(self.config.ready_ms));
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.values[register::CC / 4] & register::CC_ENABLE != 0
    }

    /// The address and the number of entries of the admin submission queue, and of its completion
    /// queue.
    pub fn admin_queues(&self) -> [(u64, usize); 2] {
        let dword = |offset: usize| u64::from(self.values[offset / 4]);
        [(register::ASQ, 0), (register::ACQ, 16)].map(|(at, shift)| {
            (dword(at) | dword(at + 4) << 32, (dword(register::AQA) >> shift & 0xfff) as usize + 1)
        })
    }

    fn status(&self) -> u32 {
        match self.ready_at {
            None if self.is_enabled() => register::CSTS_FATAL,
            Some(_) if self.values[register::CC / 4] & register::CC_SHUTDOWN != 0 => {
                register::CSTS_READY | register::CSTS_SHUTDOWN_DONE
            }
            Some(time) if time <= Instant::now() => register::CSTS_READY,
            _ => 0,
        }
    }

    pub fn read(&mut self, offset: usize) -> u32 {
        const CAP_HIGH: usize = register::CAP + 4;
        self.is_disturbed |= Instant::now() < self.quiet_until;
        if self.blinks_left > 0 {
            self.blinks_left -= 1;
            return u32::MAX;
        }
        // A drive that has CRTO states its time there alone.
        let has_crto = self.config.version >= Version::V2_0;
        let ready_units = self.config.ready_ms.div_ceil(500) as u32;
        let Capabilities(capabilities) = Capabilities::new(
            self.config.entries as u32,
            register::TIMEOUT_UNIT * if has_crto { 0 } else { ready_units },
            Capabilities::NVM_COMMAND_SET | if has_crto { Capabilities::HAS_CRTO } else { 0 },
        );
        match offset {
            register::CAP => capabilities as u32,
            CAP_HIGH => (capabilities >> 32) as u32,
            register::VS => self.config.version as u32,
            register::CSTS => self.status(),
            register::CRTO if has_crto => ready_units,
            _ => self.values.get(offset / 4).copied().unwrap_or(u32::MAX),
        }
    }

    pub fn write(&mut self, offset: usize, value: u32) {
        let was_enabled = self.is_enabled();
        self.values[offset / 4] = value;
        match (was_enabled, self.is_enabled()) {
            (false, true) => self.start(),
            (true, false) => self.stop(self.config.disable_wait_ms),
            _ => {}
        }
    }
}
