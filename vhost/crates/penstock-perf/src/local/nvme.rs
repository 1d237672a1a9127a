//! `penstock-perf nvme`: requests go straight to a queue pair, with no channel and no reactor.
//! A namespace's bdev serves only to describe it, and to look for data before it is overwritten.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bdev::{Bdev, Io, IoList, Status};
use clap::Args;
use control::tool::Tool;
use nvme::{Address, Controller, Pcie, QueuePair};
use reactor::Ticks;

use super::{Common, Port};
use crate::report::Report;

#[derive(Args)]
pub struct Flags {
    /// Drives, as 0000:5e:00.0 or 'trtype:PCIe traddr:0000:5e:00.0'. They are named Nvme0, Nvme1
    /// and so on, and each of their namespaces is a device
    #[arg(short = 'r', long, value_name = "DRIVE", required = true, num_args = 1..)]
    #[arg(value_parser = parse_drive)]
    transport: Vec<Address>,

    #[command(flatten)]
    pub common: Common,
}

fn parse_drive(text: &str) -> Result<Address, String> {
    let (mut trtype, mut traddr) = ("PCIe", "");
    for word in text.split_whitespace() {
        match word.split_once(':') {
            Some(("trtype", value)) => trtype = value,
            Some(("traddr", value)) => traddr = value,
            _ if word == text => traddr = word,
            _ => return Err(format!("{word:?} is neither trtype:TYPE nor traddr:ADDRESS")),
        }
    }
    Address::parse(trtype, traddr).map_err(|error| error.to_string())
}

/// A controller, and where a namespace starts among its offsets.
type Key = (Arc<Controller>, u64);

pub fn run(flags: &Flags, interrupted: &AtomicBool) -> Result<Report, Box<dyn Error>> {
    let (tool, mut controllers) = (flags.common.open_tool(None)?, Vec::new());
    let mut devices = Vec::new();
    let found = flags.transport.iter().enumerate().try_for_each(|(number, address)| {
        let name = format!("Nvme{number}");
        let controller = attach(&name, address, flags.common.queues.into());
        controllers.push(controller.map_err(|error| format!("cannot attach {address}: {error}"))?);
        devices.extend(namespaces(flags, &tool, &controllers[number], address)?);
        Ok(())
    });
    let report = super::run::<Bare>(&flags.common, &tool, found.map(|()| devices), interrupted);
    let closed: Vec<_> = controllers.iter().map(|controller| controller.shut_down()).collect();
    let report = report?;
    closed.into_iter().collect::<Result<(), _>>()?;
    Ok(report)
}

/// Each queue of each namespace gets a queue pair, and the tool's own reactor one more.
fn attach(name: &str, address: &Address, queues: usize) -> Result<Arc<Controller>, nvme::Error> {
    let start = |namespaces: usize| {
        let pairs = u16::try_from(namespaces * queues + 1).unwrap_or(u16::MAX);
        Controller::attach(name, Pcie::open(address, name)?, pairs, Default::default())
    };
    let first = start(1)?;
    match first.identity().namespaces.len() {
        0 => Err(nvme::Error::Invalid("it has no namespace that can be used".into())),
        1 => Ok(Arc::new(first)),
        count => first.shut_down().and_then(|()| start(count)).map(Arc::new),
    }
}

fn namespaces(
    flags: &Flags,
    tool: &Tool,
    controller: &Arc<Controller>,
    address: &Address,
) -> Result<Vec<(Arc<Bdev>, Key)>, String> {
    let bdevs = nvme::bdevs(controller, address).map_err(|error| error.to_string())?;
    tool.target.bdevs.add(&bdevs).map_err(|error| error.to_string())?;
    let device = |(bdev, namespace): (&Arc<Bdev>, &nvme::Namespace)| {
        let bdev = tool.bdev(bdev.name(), flags.common.purpose())?;
        Ok((bdev, (controller.clone(), namespace.base_bytes)))
    };
    bdevs.iter().zip(&controller.identity().namespaces).map(device).collect()
}

struct Bare {
    pair: QueuePair,
    base_bytes: u64,
    batch: IoList,
}

impl Port for Bare {
    type Key = Key;
    const PROTOCOL: &str = "nvme";
    const NEEDS_REACTOR: bool = false;

    fn open(_bdev: &Arc<Bdev>, (controller, base_bytes): &Key) -> Result<Self, String> {
        let pair = controller.queue_pair().map_err(|error| error.to_string())?;
        Ok(Self { pair, base_bytes: *base_bytes, batch: IoList::default() })
    }

    #[inline]
    fn push(&mut self, mut io: Io, _now: Ticks) {
        io.set_offset_bytes(io.offset_bytes() + self.base_bytes);
        self.batch.push(io);
    }

    #[inline]
    fn submit(&mut self) {
        self.pair.submit(self.batch.drain());
        self.pair.ring();
    }

    #[inline]
    fn reap(&mut self, now: Ticks, finish: impl FnMut(Io, Status)) {
        // Sends what had to wait for room, or is tried again.
        self.pair.ring();
        self.pair.reap(now, finish);
    }
}
