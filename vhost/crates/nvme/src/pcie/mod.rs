//! The control side of a PCIe drive: start-up (7.6.1), shutdown (7.6.2) and the admin queue. The
//! I/O path is in `queue.rs` and `rings.rs`.

mod address;
mod function;
mod pointer;
mod queue;
mod rings;
mod simulated;

pub use address::Address;
pub use queue::PcieQueue;
pub use simulated::Fault;

use crate::identify::PAGE_BYTES;
use crate::transport::{Admin, wait};
use crate::{Error, Identity, InvalidArgument, Options, Transport};
use dma::{Buffer, vfio};
use function::PciFunction;
use nvme_spec::dwords::CreateQueue;
use nvme_spec::register::{self, Capabilities};
use nvme_spec::{Command, DataPointer, opcode};
use reactor::EventFd;
use rings::Rings;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

const ADMIN_ENTRIES: u16 = 32;
const MAX_ENTRIES: u16 = 512;
const ADMIN_TIMEOUT: Duration = Duration::from_secs(60);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(30);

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

pub struct Pcie {
    function: Arc<dyn PciFunction>,
    capabilities: Capabilities,
    /// The admin queue. It is kept after a time-out, because the drive may still write to it.
    admin: Option<Rings>,
    /// Whether the admin queue has a command that never completed.
    is_stuck: bool,
    page: Buffer,
    unplugged: EventFd,
}

impl Pcie {
    /// Opens the device. A simulated controller uses `name` as its serial number.
    pub fn open(address: &Address, name: &str) -> Result<Self, Error> {
        let unplugged = EventFd::new()?;
        let function: Arc<dyn PciFunction> = match address {
            Address::Pci(pci) => {
                // Check the class first, since writing NVMe registers could harm another kind of
                // device.
                let class = std::fs::read_to_string(vfio::sysfs(pci).join("class"));
                if class.is_ok_and(|class| class.trim() != "0x010802") {
                    return Err(InvalidArgument::NotNvme.into());
                }
                Arc::new(vfio::Device::open(pci, unplugged.as_fd())?)
            }
            Address::Memory(config) => {
                Arc::new(simulated::SimulatedController::new(*config, name)?)
            }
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

    /// Injects a fault into a simulated controller.
    pub fn inject(&self, fault: Fault) -> Result<(), Error> {
        self.simulated().map(|drive| drive.inject(fault))
    }

    /// A simulated controller's counts of flushes, FUA writes and SGL commands.
    pub fn seen(&self) -> Result<serde_json::Value, Error> {
        self.simulated().map(simulated::SimulatedController::seen)
    }

    fn simulated(&self) -> Result<&simulated::SimulatedController, Error> {
        let drive = (&*self.function as &dyn std::any::Any).downcast_ref();
        drive.ok_or(InvalidArgument::NotSimulated.into())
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
            // Disabling a controller that is still starting has undefined results, unless it has
            // crashed.
            let has_started = register::CSTS_READY | register::CSTS_FATAL;
            let _ =
                wait("start", timeout, || Ok((self.status()? & has_started != 0).then_some(())));
        }
        self.function.write(register::CC, 0);
        wait("stop", timeout, || Ok((self.status()? & register::CSTS_READY == 0).then_some(())))
    }

    /// Sends an admin command whose data is the page at `address`, and waits for its result.
    fn admin_at(&mut self, command: Command, address: u64) -> Result<u32, Error> {
        const WHAT: &str = "answer an admin command";
        if std::mem::replace(&mut self.is_stuck, true) {
            return Err(Error::Timeout(WHAT));
        }
        let rings = self.admin.as_mut().expect("the controller was started");
        rings.push(Command { dptr: DataPointer::prps(address, 0), ..command });
        rings.ring_doorbell();
        let (status, result) = wait(WHAT, ADMIN_TIMEOUT, || {
            let rings = self.admin.as_mut().expect("the controller was started");
            match rings.pop() {
                Some(done) => Ok(Some((done.status(), done.result.get() as u32))),
                None => self.check().map(|()| None),
            }
        })?;
        // A `pop` that finds nothing is what releases the entry to the drive.
        self.is_stuck = self.admin.as_mut().and_then(Rings::pop).is_some();
        match status.is_success() {
            true => Ok(result),
            false => Err(Error::Refused { opcode: command.opcode, status: status.code() }),
        }
    }

    fn rings(&self, id: u16, entries: u16, completions: u16) -> Result<Rings, Error> {
        Rings::new(
            self.function.clone(),
            id,
            self.capabilities.doorbell_stride_bytes(),
            entries,
            completions,
        )
    }
}

impl Admin for Pcie {
    fn has_other_command_sets(&self) -> bool {
        self.capabilities.has(Capabilities::OTHER_COMMAND_SETS)
    }

    fn admin(&mut self, command: Command, into: &mut [u8]) -> Result<u32, Error> {
        let address = if into.is_empty() { 0 } else { self.page.expose()?.0 };
        self.page.fill(0);
        self.admin_at(command, address).inspect(|_| into.copy_from_slice(&self.page[..into.len()]))
    }
}

impl Transport for Pcie {
    type Queue = PcieQueue;

    fn start(&mut self) -> Result<(), Error> {
        self.status()?;
        let [low, high] =
            [0, 4].map(|offset| u64::from(self.function.read(register::CAP + offset)));
        self.capabilities = check_capabilities(Capabilities(low | high << 32))?;
        if let Err(Error::Timeout(_)) = self.disable() {
            self.function.reset()?;
        }
        self.disable()?;
        let rings = self.rings(0, ADMIN_ENTRIES, ADMIN_ENTRIES)?;
        let size = u32::from(ADMIN_ENTRIES - 1);
        self.function.write(register::AQA, size << 16 | size);
        self.write_address(register::ASQ, rings.submissions().0);
        self.write_address(register::ACQ, rings.completions().0);
        (self.admin, self.is_stuck) = (Some(rings), false);
        self.function.set_bus_master(true)?;
        self.function.write(register::CC, register::CC_ENABLE_NVM);
        wait("start", self.capabilities.ready_timeout(), || {
            Ok((self.status()? & register::CSTS_READY != 0).then_some(()))
        })?;
        // The admin queue always has an interrupt, so mask it.
        self.function.write(register::INTMS, u32::MAX);
        self.check()
    }

    fn connect(
        &mut self,
        id: u16,
        identity: &Identity,
        options: &Options,
    ) -> Result<PcieQueue, Error> {
        let at_most = |entries: u16| self.capabilities.max_entries().min(entries.into()) as u16;
        let (entries, completions) = (at_most(MAX_ENTRIES), at_most(2 * MAX_ENTRIES));
        let queue = PcieQueue::new(
            self.rings(id, entries, completions)?,
            identity.has_sgl && options.use_sgl,
        )?;
        let rings = queue.rings();
        for (opcode, entries, cqid, address) in [
            (opcode::CREATE_CQ, completions, 0, rings.completions()),
            (opcode::CREATE_SQ, entries, id, rings.submissions()),
        ] {
            let command = Command::new(opcode, 0).with_dwords(CreateQueue {
                qid: id.into(),
                qsize: (entries - 1).into(),
                flags: CreateQueue::CONTIGUOUS.into(),
                cqid: cqid.into(),
                ..Default::default()
            });
            self.admin_at(command, address.0)?;
        }
        Ok(queue)
    }

    fn check(&mut self) -> Result<(), Error> {
        if self.status()? & register::CSTS_FATAL == 0 { Ok(()) } else { Err(Error::Fatal) }
    }

    fn shut_down(&mut self) -> Result<(), Error> {
        self.check()?;
        self.function.write(register::CC, register::CC_ENABLE_NVM | register::CC_SHUTDOWN_NORMAL);
        wait("shut down", SHUTDOWN_TIMEOUT, || {
            Ok((self.status()? & register::CSTS_SHUTDOWN == register::CSTS_SHUTDOWN_DONE)
                .then_some(()))
        })
    }

    fn halt(&mut self) {
        // Either step is enough to stop DMA, and a drive that was removed needs neither.
        let _ = self.disable();
        let _ = self.function.set_bus_master(false);
    }

    fn unplugged(&self) -> BorrowedFd<'_> {
        self.unplugged.as_fd()
    }
}
