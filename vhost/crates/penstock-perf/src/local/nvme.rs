//! `penstock-perf nvme`: requests go directly to a queue pair, with no channel and no reactor. A
//! namespace's bdev is used only to describe it, and to check for existing data before overwriting
//! it.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use bdev::{Bdev, Io, IoList, Status};
use clap::Args;
use control::embedded::EmbeddedTarget;
use nvme::fabrics::{Endpoint, FabricsQueue, PathParams, Remote, Settings};
use nvme::{Address, Controller, Identity, Options, Pcie, PcieQueue, QueuePair, TransportQueue};
use reactor::Ticks;

use super::{Common, Port};
use crate::report::Report;

#[derive(Args)]
pub struct Flags {
    /// Drives, as 0000:5e:00.0 or 'trtype:PCIe traddr:0000:5e:00.0', or else remote ones, as
    /// 'trtype:TCP traddr:192.0.2.1 trsvcid:4420 subnqn:NQN', which may have adrfam, hostnqn,
    /// hostaddr, hdgst:1, ddgst:1 and write_back:1 too. They are named Nvme0, Nvme1 and so on, and
    /// each of their namespaces is a device
    #[arg(short = 'r', long, value_name = "DRIVE", required = true, num_args = 1..)]
    #[arg(value_parser = parse_drive)]
    transport: Vec<Location>,

    #[command(flatten)]
    pub common: Common,
}

#[derive(Clone)]
enum Location {
    Local(Address),
    Remote(Endpoint, Settings),
}

impl Location {
    /// A busy target may need longer for a connection than the driver waits by default, since it
    /// pins its memory for the first one over RDMA.
    fn waiting_for(&self, timeout: Duration) -> Self {
        let mut patient = self.clone();
        if let Self::Remote(_, settings) = &mut patient {
            settings.connect_timeout = timeout.clamp(settings.connect_timeout, MAX_CONNECT_TIMEOUT);
        }
        patient
    }
}

/// The most that the driver takes.
const MAX_CONNECT_TIMEOUT: Duration = Duration::from_secs(600);

fn parse_drive(text: &str) -> Result<Location, String> {
    let mut path = PathParams { trtype: "PCIe".into(), ..Default::default() };
    let mut settings = Settings::new(String::new(), &Options::default());
    for word in text.split_whitespace() {
        match word.split_once(':') {
            Some(("trtype", value)) => path.trtype = value.into(),
            Some(("traddr", value)) => path.traddr = value.into(),
            Some(("adrfam", value)) => path.adrfam = Some(value.into()),
            Some(("trsvcid", value)) => path.trsvcid = Some(value.into()),
            Some(("hostaddr", value)) => path.hostaddr = Some(value.into()),
            Some(("subnqn", value)) => settings.subnqn = value.into(),
            Some(("hostnqn", value)) => settings.hostnqn = value.into(),
            Some(("hdgst", value @ ("0" | "1"))) => path.hdgst = value == "1",
            Some(("ddgst", value @ ("0" | "1"))) => path.ddgst = value == "1",
            Some(("write_back", value @ ("0" | "1"))) => settings.write_back = value == "1",
            _ if word == text => path.traddr = word.into(),
            _ => {
                return Err(format!(
                    "{word:?} is neither trtype:TYPE nor traddr:ADDRESS, nor another part that --help lists"
                ));
            }
        }
    }
    let location = match Endpoint::is_fabric(&path.trtype) {
        true => Endpoint::parse(&path).map(|endpoint| Location::Remote(endpoint, settings)),
        false => Address::parse(&path.trtype, &path.traddr).map(Location::Local),
    };
    location.map_err(|error| error.to_string())
}

/// A local controller or a remote one.
trait Drive: Sized + Send + Sync {
    type Queue: TransportQueue;

    fn attach(name: &str, location: &Location, pairs: u16) -> Result<Self, Box<dyn Error>>;
    fn identity(&self) -> &Identity;
    fn bdevs(self: &Arc<Self>, location: &Location) -> Result<Vec<Arc<Bdev>>, bdev::Error>;
    fn queue_pair(&self) -> Result<QueuePair<Self::Queue>, nvme::Error>;
    fn shut_down(&self) -> Result<(), nvme::Error>;
}

const MIXED: &str = "a run takes local drives or remote ones; give only one kind";

impl Drive for Controller {
    type Queue = PcieQueue;

    fn attach(name: &str, location: &Location, pairs: u16) -> Result<Self, Box<dyn Error>> {
        let Location::Local(address) = location else { return Err(MIXED.into()) };
        Ok(Self::attach(name, Pcie::open(address, name)?, pairs, Default::default())?)
    }

    fn identity(&self) -> &Identity {
        self.identity()
    }

    fn bdevs(self: &Arc<Self>, location: &Location) -> Result<Vec<Arc<Bdev>>, bdev::Error> {
        let Location::Local(address) = location else { unreachable!("it was attached there") };
        nvme::bdevs(self, address)
    }

    fn queue_pair(&self) -> Result<QueuePair, nvme::Error> {
        self.queue_pair()
    }

    fn shut_down(&self) -> Result<(), nvme::Error> {
        self.shut_down()
    }
}

impl Drive for Remote {
    type Queue = FabricsQueue;

    fn attach(name: &str, location: &Location, pairs: u16) -> Result<Self, Box<dyn Error>> {
        let Location::Remote(endpoint, settings) = location else { return Err(MIXED.into()) };
        Ok(Self::attach(name, &[*endpoint], settings.clone(), pairs, Default::default())?)
    }

    fn identity(&self) -> &Identity {
        self.identity()
    }

    fn bdevs(self: &Arc<Self>, _place: &Location) -> Result<Vec<Arc<Bdev>>, bdev::Error> {
        nvme::fabrics::bdevs(self)
    }

    fn queue_pair(&self) -> Result<QueuePair<FabricsQueue>, nvme::Error> {
        self.queue_pair()
    }

    fn shut_down(&self) -> Result<(), nvme::Error> {
        self.shut_down()
    }
}

/// A controller, and the offset at which one of its namespaces starts.
type Key<D> = (Arc<D>, u64);

pub fn run(flags: &Flags, interrupted: &AtomicBool) -> Result<Report, Box<dyn Error>> {
    match flags.transport[0] {
        Location::Local(_) => run_on::<Controller>(flags, interrupted),
        Location::Remote(..) => run_on::<Remote>(flags, interrupted),
    }
}

fn run_on<D: Drive>(flags: &Flags, interrupted: &AtomicBool) -> Result<Report, Box<dyn Error>> {
    let (tool, mut controllers) = (flags.common.open_tool(None)?, Vec::new());
    let mut devices = Vec::new();
    let found = flags.transport.iter().enumerate().try_for_each(|(number, location)| {
        let address = match location {
            Location::Local(address) => address.to_string(),
            Location::Remote(endpoint, _) => endpoint.to_string(),
        };
        let patient = location.waiting_for(flags.common.load.timeout);
        let controller =
            attach::<D>(&format!("Nvme{number}"), &patient, flags.common.queues.into());
        controllers.push(controller.map_err(|error| format!("cannot attach {address}: {error}"))?);
        devices.extend(namespaces(flags, &tool, &controllers[number], location)?);
        Ok(())
    });
    let report =
        super::run::<DirectPort<D>>(&flags.common, &tool, found.map(|()| devices), interrupted);
    let closed: Vec<_> = controllers.iter().map(|controller| controller.shut_down()).collect();
    let report = report?;
    closed.into_iter().collect::<Result<(), _>>()?;
    Ok(report)
}

/// Attaches with a queue pair for each queue of each namespace, and one more for the tool's own
/// reactor.
fn attach<D: Drive>(
    name: &str,
    location: &Location,
    queues: usize,
) -> Result<Arc<D>, Box<dyn Error>> {
    let start = |namespaces: usize| {
        D::attach(name, location, u16::try_from(namespaces * queues + 1).unwrap_or(u16::MAX))
    };
    let first = start(1)?;
    match first.identity().namespaces.len() {
        0 => Err("it has no namespace that can be used".into()),
        1 => Ok(Arc::new(first)),
        count => {
            first.shut_down()?;
            start(count).map(Arc::new)
        }
    }
}

fn namespaces<D: Drive>(
    flags: &Flags,
    tool: &EmbeddedTarget,
    controller: &Arc<D>,
    location: &Location,
) -> Result<Vec<super::Device<DirectPort<D>>>, String> {
    let bdevs = controller.bdevs(location).map_err(|error| error.to_string())?;
    tool.target.bdevs.add(&bdevs).map_err(|error| error.to_string())?;
    let device = |(bdev, namespace): (&Arc<Bdev>, &nvme::Namespace)| {
        let bdev = tool.bdev(bdev.name(), flags.common.purpose()).map_err(|it| it.to_string())?;
        Ok((bdev, (controller.clone(), namespace.base_bytes)))
    };
    bdevs.iter().zip(&controller.identity().namespaces).map(device).collect()
}

struct DirectPort<D: Drive> {
    pair: QueuePair<D::Queue>,
    base_bytes: u64,
    batch: IoList,
}

impl<D: Drive> Port for DirectPort<D> {
    type Key = Key<D>;
    const PROTOCOL: &str = "nvme";
    const NEEDS_REACTOR: bool = false;

    fn open(_bdev: &Arc<Bdev>, (controller, base_bytes): &Key<D>) -> Result<Self, String> {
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
        self.pair.ring_doorbell();
    }

    #[inline]
    fn reap(&mut self, now: Ticks, finish: impl FnMut(Io, Status)) {
        // This sends the commands that had to wait for room or are being retried.
        self.pair.ring_doorbell();
        self.pair.reap(now, finish);
    }
}
