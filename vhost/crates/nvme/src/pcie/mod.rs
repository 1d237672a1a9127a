//! The PCIe transport: registers (3.1), start-up (7.6.1), shutdown (7.6.2) and the admin queue.

mod address;
mod function;
mod memory;
mod pointer;
mod rings;
mod wire;

pub use address::Address;
pub use memory::Fault;
pub use wire::PcieWire;

use crate::command::{Command, opcode};
use crate::identify::PAGE_BYTES;
use crate::transport::{Admin, wait};
use crate::{Error, Identity, Options, Transport};
use dma::{Buffer, vfio};
use function::{Function, register};
use reactor::Signal;
use rings::Rings;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

const ADMIN_ENTRIES: u16 = 32;
const MAX_ENTRIES: u16 = 512;
const ADMIN_TIMEOUT: Duration = Duration::from_secs(60);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(30);
/// Commands of 64 bytes, completions of 16, pages of 4 KiB, the NVM command set, and enabled.
const CONFIGURATION: u32 = 6 << 16 | 4 << 20 | register::CC_ENABLE;

/// The fields of CAP.
#[derive(Clone, Copy, Default)]
struct Capabilities(u64);

impl Capabilities {
    fn max_entries(self) -> u32 {
        u32::from(self.0 as u16) + 1
    }

    fn ready_timeout(self) -> Duration {
        Duration::from_millis(500) * (u32::from((self.0 >> 24) as u8) + 1)
    }

    fn doorbell_stride(self) -> usize {
        4 << (self.0 >> 32 & 0xf)
    }

    fn check(self) -> Result<Self, Error> {
        match () {
            () if self.0 >> 37 & 1 == 0 => Err(Error::Unsupported("lacks the NVM command set")),
            () if self.0 >> 48 & 0xf != 0 => {
                Err(Error::Unsupported("needs pages larger than 4 KiB"))
            }
            () if self.max_entries() < 4 => {
                Err(Error::Unsupported("has queues of under 4 entries"))
            }
            () => Ok(self),
        }
    }
}

pub struct Pcie {
    function: Arc<dyn Function>,
    capabilities: Capabilities,
    /// Kept when a command times out, since the drive may still write to it.
    admin: Option<Rings>,
    /// Whether the admin queue has a command that never ended.
    is_stuck: bool,
    page: Buffer,
    unplugged: Signal,
}

impl Pcie {
    /// Takes the device. `name` gives a controller in memory its serial number.
    pub fn open(address: &Address, name: &str) -> Result<Self, Error> {
        let unplugged = Signal::new()?;
        let function: Arc<dyn Function> = match address {
            Address::Pci(pci) => {
                // Its registers are about to be written, which another kind of device must not suffer.
                let class = std::fs::read_to_string(vfio::sysfs(pci).join("class"));
                if class.is_ok_and(|class| class.trim() != "0x010802") {
                    return Err(Error::Invalid(
                        "it is not an NVMe drive; `penstock nvme list` shows those".into(),
                    ));
                }
                Arc::new(vfio::Device::open(pci, unplugged.as_fd())?)
            }
            Address::Memory(shape) => Arc::new(memory::Drive::new(*shape, name)?),
        };
        let page = Buffer::zeroed(PAGE_BYTES)?;
        Ok(Self {
            function,
            capabilities: Default::default(),
            admin: None,
            is_stuck: false,
            page,
            unplugged,
        })
    }

    /// Makes a controller in memory misbehave.
    pub fn inject(&self, fault: Fault) -> Result<(), Error> {
        self.simulated().map(|drive| drive.inject(fault))
    }

    /// How many commands of each kind a controller in memory has carried out.
    pub fn seen(&self) -> Result<serde_json::Value, Error> {
        self.simulated().map(memory::Drive::seen)
    }

    fn simulated(&self) -> Result<&memory::Drive, Error> {
        let drive = (&*self.function as &dyn std::any::Any).downcast_ref();
        drive.ok_or_else(|| Error::Invalid("only a controller of trtype memory can do that".into()))
    }

    fn status(&self) -> Result<u32, Error> {
        Some(self.function.read(register::CSTS))
            .filter(|&bits| bits != u32::MAX)
            .ok_or(Error::Removed)
    }

    fn write_address(&self, register: usize, address: u64) {
        self.function.write(register, address as u32);
        self.function.write(register + 4, (address >> 32) as u32);
    }

    fn disable(&self) -> Result<(), Error> {
        let timeout = self.capabilities.ready_timeout();
        if self.function.read(register::CC) & register::CC_ENABLE != 0 {
            // To disable a controller that is still starting is undefined, unless it has crashed.
            let has_started = register::CSTS_READY | register::CSTS_FATAL;
            let _ =
                wait("start", timeout, || Ok((self.status()? & has_started != 0).then_some(())));
        }
        self.function.write(register::CC, 0);
        wait("stop", timeout, || Ok((self.status()? & register::CSTS_READY == 0).then_some(())))
    }

    fn admin_at(&mut self, command: Command, pointer: [u64; 2]) -> Result<u32, Error> {
        const WHAT: &str = "answer an admin command";
        if std::mem::replace(&mut self.is_stuck, true) {
            return Err(Error::Timeout(WHAT));
        }
        let rings = self.admin.as_mut().expect("the controller was started");
        rings.push(command.encode(0, 0, pointer));
        rings.ring();
        let (outcome, word) = wait(WHAT, ADMIN_TIMEOUT, || {
            let rings = self.admin.as_mut().expect("the controller was started");
            match rings.next() {
                Some(done) => Ok(Some((done.outcome, done.word))),
                None => self.check().map(|()| None),
            }
        })?;
        // Finding no more is what gives the entry back to the drive.
        self.is_stuck = self.admin.as_mut().and_then(Rings::next).is_some();
        match outcome.is_success() {
            true => Ok(word),
            false => Err(Error::Refused { opcode: command.opcode, status: outcome.code() }),
        }
    }

    fn rings(&self, id: u16, entries: u16, completions: u16) -> Result<Rings, Error> {
        Rings::new(
            self.function.clone(),
            id,
            self.capabilities.doorbell_stride(),
            entries,
            completions,
        )
    }
}

impl Admin for Pcie {
    fn has_other_command_sets(&self) -> bool {
        self.capabilities.0 >> 43 & 1 == 1
    }

    fn admin(&mut self, command: Command, into: &mut [u8]) -> Result<u32, Error> {
        let pointer = [if into.is_empty() { 0 } else { self.page.expose()?.0 }, 0];
        self.page.fill(0);
        self.admin_at(command, pointer).inspect(|_| into.copy_from_slice(&self.page[..into.len()]))
    }
}

impl Transport for Pcie {
    type Wire = PcieWire;

    fn start(&mut self) -> Result<(), Error> {
        self.status()?;
        let [low, high] =
            [0, 4].map(|offset| u64::from(self.function.read(register::CAP + offset)));
        self.capabilities = Capabilities(low | high << 32).check()?;
        if let Err(Error::Timeout(_)) = self.disable() {
            self.function.reset()?;
        }
        self.disable()?;
        let rings = self.rings(0, ADMIN_ENTRIES, ADMIN_ENTRIES)?;
        self.function.write(register::AQA, u32::from(ADMIN_ENTRIES - 1) * 0x1_0001);
        self.write_address(register::ASQ, rings.submissions().0);
        self.write_address(register::ACQ, rings.completions().0);
        (self.admin, self.is_stuck) = (Some(rings), false);
        self.function.set_bus_master(true)?;
        self.function.write(register::CC, CONFIGURATION);
        wait("start", self.capabilities.ready_timeout(), || {
            Ok((self.status()? & register::CSTS_READY != 0).then_some(()))
        })?;
        // The admin queue cannot be made without an interrupt.
        self.function.write(register::INTMS, u32::MAX);
        self.check()
    }

    fn connect(
        &mut self,
        id: u16,
        identity: &Identity,
        options: &Options,
    ) -> Result<PcieWire, Error> {
        const CONTIGUOUS: u32 = 1;
        let at_most = |entries: u16| self.capabilities.max_entries().min(entries.into()) as u16;
        let (entries, completions) = (at_most(MAX_ENTRIES), at_most(2 * MAX_ENTRIES));
        let wire = PcieWire::new(
            self.rings(id, entries, completions)?,
            identity.has_sgl && options.use_sgl,
        )?;
        let rings = wire.rings();
        for (opcode, entries, flags, place) in [
            (opcode::CREATE_CQ, completions, CONTIGUOUS, rings.completions()),
            (opcode::CREATE_SQ, entries, CONTIGUOUS | u32::from(id) << 16, rings.submissions()),
        ] {
            let command =
                Command::new(opcode, 0, u32::from(id) | u32::from(entries - 1) << 16, flags);
            self.admin_at(command, [place.0, 0])?;
        }
        Ok(wire)
    }

    fn check(&mut self) -> Result<(), Error> {
        if self.status()? & register::CSTS_FATAL == 0 { Ok(()) } else { Err(Error::Fatal) }
    }

    fn shut_down(&mut self) -> Result<(), Error> {
        self.check()?;
        self.function.write(register::CC, CONFIGURATION | register::CC_SHUTDOWN);
        wait("shut down", SHUTDOWN_TIMEOUT, || {
            Ok((self.status()? & register::CSTS_SHUTDOWN == register::CSTS_SHUTDOWN_DONE)
                .then_some(()))
        })
    }

    fn halt(&mut self) {
        // Either is enough, and a drive that is gone needs neither.
        let _ = self.disable();
        let _ = self.function.set_bus_master(false);
    }

    fn unplugged(&self) -> BorrowedFd<'_> {
        self.unplugged.as_fd()
    }
}
