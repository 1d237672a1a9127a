//! Enables, disables and shuts down a controller through its registers (7.6), with the waits that
//! real drives need.

use super::function::PciFunction;
use super::rings::Rings;
use crate::Error;
use crate::identify::PAGE_BYTES;
use crate::quirks::Quirks;
use crate::transport::wait;
use nvme_spec::register::{self, Capabilities};
use std::cell::Cell;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(30);
/// CRTO could ask for nine hours.
const MAX_READY_TIMEOUT: Duration = Duration::from_secs(600);
/// Some drives read as all ones for a moment. One counts as removed only once it has for this long
/// or, in a reset, for as long as that may take.
const MIN_ABSENCE: Duration = Duration::from_secs(1);

fn check_capabilities(capabilities: Capabilities) -> Result<Capabilities, Error> {
    if !capabilities.has(Capabilities::NVM_COMMAND_SET) {
        Err(Error::Unsupported("lacks the NVM command set"))
    } else if capabilities.min_page_bytes() > PAGE_BYTES {
        Err(Error::Unsupported("needs pages larger than 4 KiB"))
    } else if capabilities.max_entries() < 4 {
        Err(Error::Unsupported("has queues of under 4 entries"))
    } else {
        Ok(capabilities)
    }
}

pub struct Registers {
    pub function: Arc<dyn PciFunction>,
    pub quirks: Quirks,
    pub capabilities: Capabilities,
    ready_timeout: Duration,
    is_removed: Cell<bool>,
}

impl Registers {
    /// `function` has just been opened, which resets it.
    pub fn new(function: Arc<dyn PciFunction>, quirks: Quirks) -> Self {
        sleep(quirks.wait_after_reset);
        let (capabilities, ready_timeout, is_removed) = Default::default();
        Self { function, quirks, capabilities, ready_timeout, is_removed }
    }

    /// Reads CSTS, which may be all ones for up to `patience`.
    fn status(&self, patience: Duration) -> Result<u32, Error> {
        let read = || match self.is_removed.get() {
            true => Err(Error::Removed),
            false => Ok(Some(self.function.read(register::CSTS)).filter(|&it| it != u32::MAX)),
        };
        wait("answer", patience.max(MIN_ABSENCE), read).map_err(|_| {
            self.is_removed.set(true);
            Error::Removed
        })
    }

    fn await_status(&self, what: &'static str, is_it: impl Fn(u32) -> bool) -> Result<(), Error> {
        let timeout = self.ready_timeout;
        wait(what, timeout, || Ok(is_it(self.status(timeout)?).then_some(())))
    }

    pub fn read_capabilities(&mut self) -> Result<(), Error> {
        self.status(self.ready_timeout)?;
        let [low, high] =
            [0, 4].map(|offset| u64::from(self.function.read(register::CAP + offset)));
        self.capabilities = check_capabilities(Capabilities(low | high << 32))?;
        self.ready_timeout = self.capabilities.ready_timeout();
        if self.capabilities.has(Capabilities::HAS_CRTO) {
            // Some drives state less here than in CAP.TO, so the longer time counts.
            let units = u32::from(self.function.read(register::CRTO) as u16) + 1;
            let stated = (register::TIMEOUT_UNIT * units).min(MAX_READY_TIMEOUT);
            self.ready_timeout = self.ready_timeout.max(stated);
        }
        Ok(())
    }

    pub fn reset_function(&self) -> Result<(), Error> {
        self.function.reset()?;
        sleep(self.quirks.wait_after_reset);
        Ok(())
    }

    pub fn disable(&self) -> Result<(), Error> {
        self.status(self.ready_timeout)?;
        let was_enabled = self.function.read(register::CC) & register::CC_ENABLE != 0;
        if was_enabled {
            // Disabling a controller that is still starting has undefined results, unless it has
            // crashed.
            let has_started = register::CSTS_READY | register::CSTS_FATAL;
            let _ = self.await_status("start", |status| status & has_started != 0);
        }
        self.function.write(register::CC, 0);
        if was_enabled {
            sleep(self.quirks.wait_after_disable);
        }
        self.await_status("stop", |status| status & register::CSTS_READY == 0)
    }

    /// Gives a disabled controller its admin queues, which must be equally long.
    pub fn set_admin_queues(&self, rings: &Rings) {
        let size = u32::from(rings.capacity());
        self.function.write(register::AQA, size << 16 | size);
        for (offset, address) in
            [(register::ASQ, rings.submissions().0), (register::ACQ, rings.completions().0)]
        {
            self.function.write(offset, address as u32);
            self.function.write(offset + 4, (address >> 32) as u32);
        }
    }

    pub fn enable(&self) -> Result<(), Error> {
        self.function.set_bus_master(true)?;
        self.function.write(register::CC, register::CC_ENABLE_NVM);
        self.await_status("start", |status| status & register::CSTS_READY != 0)?;
        // The admin queue always has an interrupt, so mask it.
        self.function.write(register::INTMS, u32::MAX);
        self.check()
    }

    /// Fails unless an enabled controller is still running.
    pub fn check(&self) -> Result<(), Error> {
        match self.status(Duration::ZERO)? {
            status if status & register::CSTS_FATAL != 0 => Err(Error::Fatal),
            status if status & register::CSTS_READY == 0 => Err(Error::Stopped),
            _ => Ok(()),
        }
    }

    pub fn shut_down(&self) -> Result<(), Error> {
        self.check()?;
        self.function.write(register::CC, register::CC_ENABLE_NVM | register::CC_SHUTDOWN_NORMAL);
        wait("shut down", SHUTDOWN_TIMEOUT, || {
            let progress = self.status(Duration::ZERO)? & register::CSTS_SHUTDOWN;
            Ok((progress == register::CSTS_SHUTDOWN_DONE).then_some(()))
        })
    }
}
