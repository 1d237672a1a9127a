//! The control side of a PCIe drive: its admin queue, and the making of its I/O queues. The I/O path
//! is in `queue.rs` and `rings.rs`.

mod address;
mod bounce;
mod controller_side;
mod function;
mod pointer;
mod queue;
mod registers;
mod rings;
mod shared_queue;
mod simulated;

pub use address::Address;
pub use function::PciId;
pub use queue::PcieQueue;
pub use simulated::Fault;

use crate::identify::PAGE_BYTES;
use crate::quirks::Quirks;
use crate::transport::{Admin, wait};
use crate::{Error, Identity, InvalidArgument, Options, Transport};
use dma::{Buffer, vfio};
use function::PciFunction;
use nvme_spec::dwords::CreateQueue;
use nvme_spec::event::Event;
use nvme_spec::register::Capabilities;
use nvme_spec::{Command, Completion, DataPointer, opcode};
use reactor::EventFd;
use registers::Registers;
use rings::Rings;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

const ADMIN_ENTRIES: u16 = 32;
const MAX_ENTRIES: u16 = 512;
const ADMIN_TIMEOUT: Duration = Duration::from_secs(60);
/// The identifier of the Asynchronous Event Request. Every other admin command has 0.
const EVENT_ID: u16 = 1;

pub struct Pcie {
    registers: Registers,
    numa_node: Option<u32>,
    /// The admin queue. It is kept after a time-out, because the drive may still write to it.
    admin: Option<Rings>,
    /// Whether the admin queue has a command that never completed.
    is_stuck: bool,
    /// The completion of the Asynchronous Event Request, until it is taken.
    event: Option<Completion>,
    has_failed_to_start: bool,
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
        let numa_node = address.numa_node();
        Ok(Self {
            registers: Registers::new(
                function,
                address.pci_id().map(Quirks::of).unwrap_or_default(),
            ),
            numa_node,
            admin: None,
            is_stuck: false,
            event: None,
            has_failed_to_start: false,
            page: Buffer::zeroed_on(PAGE_BYTES, numa_node)?,
            unplugged,
        })
    }

    /// Injects a fault into a simulated controller.
    pub fn inject(&self, fault: Fault) -> Result<(), Error> {
        self.simulated()?.inject(fault)
    }

    /// A simulated controller's counts of what it was asked to do.
    pub fn seen(&self) -> Result<serde_json::Value, Error> {
        self.simulated().map(simulated::SimulatedController::seen)
    }

    fn simulated(&self) -> Result<&simulated::SimulatedController, Error> {
        let drive = (&*self.registers.function as &dyn std::any::Any).downcast_ref();
        drive.ok_or(InvalidArgument::NotSimulated.into())
    }

    fn send_admin(&mut self, command: Command) {
        let rings = self.admin.as_mut().expect("the controller was started");
        rings.push(command);
        rings.ring_doorbell();
    }

    /// The next completion of the admin queue that is not an event.
    fn next_admin_answer(&mut self) -> Option<Completion> {
        let rings = self.admin.as_mut().expect("the controller was started");
        loop {
            match rings.pop()? {
                done if done.cid == EVENT_ID => self.event = Some(done),
                done => return Some(done),
            }
        }
    }

    /// Sends an admin command whose data is the page at `address`, and waits for its result.
    fn admin_at(&mut self, command: Command, address: u64) -> Result<u32, Error> {
        const WHAT: &str = "answer an admin command";
        if std::mem::replace(&mut self.is_stuck, true) {
            return Err(Error::Timeout(WHAT));
        }
        self.send_admin(Command { dptr: DataPointer::prps(address, 0), ..command });
        let done = wait(WHAT, ADMIN_TIMEOUT, || match self.next_admin_answer() {
            None => self.check().map(|()| None),
            done => Ok(done),
        })?;
        // A `pop` that finds nothing is what releases the entry to the drive.
        self.is_stuck = self.next_admin_answer().is_some();
        match done.status().is_success() {
            true => Ok(done.result.get() as u32),
            false => Err(Error::Refused { opcode: command.opcode, status: done.status().code() }),
        }
    }

    fn rings(&self, id: u16, entries: u16, completions: u16) -> Result<Rings, Error> {
        let Registers { function, capabilities, .. } = &self.registers;
        let stride = capabilities.doorbell_stride_bytes();
        Rings::new(function.clone(), id, stride, entries, completions, self.numa_node)
    }

    /// Makes I/O queue pair `id`, which counts from 1.
    fn create_queue_pair(&mut self, id: u16) -> Result<Rings, Error> {
        let most = self.registers.capabilities.max_entries();
        let [entries, completions] = [1, 2].map(|it| most.min((it * MAX_ENTRIES).into()) as u16);
        let rings = self.rings(id, entries, completions)?;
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
        Ok(rings)
    }
}

impl Admin for Pcie {
    fn has_other_command_sets(&self) -> bool {
        self.registers.capabilities.has(Capabilities::OTHER_COMMAND_SETS)
    }

    fn quirks(&self) -> Quirks {
        self.registers.quirks
    }

    fn admin(&mut self, command: Command, into: &mut [u8]) -> Result<u32, Error> {
        let address = if into.is_empty() { 0 } else { self.page.expose()?.0 };
        self.page.fill(0);
        self.admin_at(command, address).inspect(|_| into.copy_from_slice(&self.page[..into.len()]))
    }
}

impl Transport for Pcie {
    type Queue = PcieQueue;

    fn numa_node(&self) -> Option<u32> {
        self.numa_node
    }

    fn start(&mut self) -> Result<(), Error> {
        if std::mem::replace(&mut self.has_failed_to_start, true) {
            // Not every function can be reset, and the start may succeed without.
            let _ = self.registers.reset_function();
        }
        self.registers.read_capabilities()?;
        if let Err(Error::Timeout(_)) = self.registers.disable() {
            self.registers.reset_function()?;
        }
        self.registers.disable()?;
        let rings = self.rings(0, ADMIN_ENTRIES, ADMIN_ENTRIES)?;
        self.registers.set_admin_queues(&rings);
        (self.admin, self.is_stuck, self.event) = (Some(rings), false, None);
        self.registers.enable()?;
        self.has_failed_to_start = false;
        Ok(())
    }

    fn connect(
        &mut self,
        count: u16,
        granted: u16,
        identity: &Identity,
        options: &Options,
    ) -> Result<Vec<PcieQueue>, Error> {
        let mut all: Vec<Rings> =
            (1..=granted).map(|id| self.create_queue_pair(id)).collect::<Result<_, _>>()?;
        if granted < count {
            let last = all.pop().expect("a drive grants at least one");
            all.extend(shared_queue::share(last, (count - granted + 1).into(), self.numa_node)?);
        }
        let has_sgl = identity.has_sgl && options.use_sgl;
        all.into_iter().map(|rings| PcieQueue::new(rings, has_sgl, self.numa_node)).collect()
    }

    fn request_event(&mut self) {
        self.send_admin(Command::new(opcode::ASYNC_EVENT, 0).with_cid(EVENT_ID));
    }

    fn take_event(&mut self) -> Option<Event> {
        self.is_stuck |= self.next_admin_answer().is_some();
        // A drive that refuses the request would only refuse another.
        let done = self.event.take().filter(|done| done.status().is_success())?;
        self.request_event();
        Some(Event::decode(done.result.get() as u32))
    }

    fn check(&mut self) -> Result<(), Error> {
        self.registers.check()
    }

    fn shut_down(&mut self) -> Result<(), Error> {
        self.registers.shut_down()
    }

    fn halt(&mut self) {
        // Either step is enough to stop DMA, and a drive that was removed needs neither.
        let _ = self.registers.disable();
        let _ = self.registers.function.set_bus_master(false);
    }

    fn unplugged(&self) -> BorrowedFd<'_> {
        self.unplugged.as_fd()
    }
}
