//! The flags of `penstock-perf vhost`: which sockets to drive, and as what kind of guest.

use std::collections::HashSet;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, value_parser};

use super::buffers::{BufferShape, MemoryFlags};
use super::protocol::Protocol;
use super::ring::RingLayout;
use crate::flags::{Load, Workload, parse_positive_seconds};
use crate::usage::UsageError;

const MAX_INTERVALS: f64 = 1e5;

#[derive(Args)]
#[command(group(ArgGroup::new("sockets").required(true).multiple(true)))]
pub struct Flags {
    /// vhost-user-blk sockets
    #[arg(long, value_name = "SOCKET", num_args = 1.., group = "sockets")]
    blk: Vec<PathBuf>,

    /// vhost-user-scsi sockets, each with the number of a target on it (0 if left out)
    #[arg(long, value_name = "SOCKET[:TARGET]", num_args = 1.., group = "sockets")]
    #[arg(value_parser = parse_scsi_address)]
    scsi: Vec<Address>,

    /// Request queues to load on each device
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u8).range(1..=128))]
    pub queues: u8,

    /// Set up a queue for each of this many vCPUs, if the device has them, and leave the rest idle
    #[arg(long, value_name = "N", default_value_t = 2)]
    #[arg(value_parser = value_parser!(u8).range(1..=128))]
    pub vcpus: u8,

    /// Follow each write with a flush, and count the two as one request
    #[arg(long)]
    pub flush: bool,

    /// Poll the used rings and suppress calls, in place of waiting for calls
    #[arg(long)]
    pub poll: bool,

    /// Put each request in an indirect descriptor table, which is the default
    #[arg(long, overrides_with = "no_indirect")]
    indirect: bool,

    /// Decline indirect tables, and put each request's descriptors in the ring
    #[arg(long)]
    pub no_indirect: bool,

    /// Use packed rings, which the controller must offer
    #[arg(long)]
    pub packed: bool,

    /// Decline EVENT_IDX, so that ring flags govern kicks and calls
    #[arg(long)]
    pub no_event_idx: bool,

    /// Fail unless the target offers an in-flight region, which is used wherever it does
    #[arg(long, overrides_with = "no_inflight")]
    pub inflight: bool,

    /// Decline the in-flight region
    #[arg(long)]
    pub no_inflight: bool,

    /// Start this many requests a second on each device, evenly spaced
    #[arg(long, value_name = "IOPS", value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub rate: Option<u32>,

    /// Apply --rate to the first N devices only, and keep the queues of the others full
    #[arg(long, value_name = "N", requires = "rate")]
    pub paced: Option<usize>,

    /// Fill each queue at a stroke this many times, each time once it is empty, and end there
    #[arg(long, value_name = "N", conflicts_with_all = ["rate", "ramp"])]
    #[arg(value_parser = value_parser!(u64).range(1..))]
    pub batches: Option<u64>,

    /// Connect the last N devices, but send them nothing and leave them out of the results
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub idle: usize,

    /// Print "connected" on standard error when the load starts
    #[arg(long)]
    pub announce: bool,

    /// Also report each device's IOPS in every interval of this length, in JSON
    #[arg(long, value_name = "SECONDS", value_parser = parse_positive_seconds)]
    interval: Option<Duration>,

    /// Write even to a disk that holds a partition table, a file system or other known data
    #[arg(long)]
    pub force: bool,

    #[command(flatten)]
    pub memory: MemoryFlags,

    #[command(flatten)]
    pub load: Load,
}

/// Where a disk is and how to talk to it.
#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    pub socket: PathBuf,
    pub protocol: Protocol,
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.protocol {
            Protocol::Blk => write!(formatter, "{}", self.socket.display()),
            Protocol::Scsi { target } => write!(formatter, "{}:{target}", self.socket.display()),
        }
    }
}

impl Flags {
    /// The blk devices, then the scsi ones. Devices are numbered in this order, from 0.
    pub fn addresses(&self) -> impl Iterator<Item = Address> {
        let blk = |socket: &PathBuf| Address { socket: socket.clone(), protocol: Protocol::Blk };
        self.blk.iter().map(blk).chain(self.scsi.iter().cloned())
    }

    pub fn buffer_shape(&self) -> BufferShape {
        self.memory.shape(self.load.io_size)
    }

    /// The ring of a loaded queue, if the target offers EVENT_IDX.
    pub fn ring_layout(&self) -> RingLayout {
        RingLayout {
            slots: self.load.queue_depth.into(),
            segments: self.buffer_shape().segments,
            indirect: !self.no_indirect,
            packed: self.packed,
            event_idx: !self.no_event_idx,
        }
    }

    /// Into how many equal intervals the measured time is cut, if at all.
    pub fn intervals(&self) -> Option<u64> {
        let count = |interval| self.load.time.div_duration_f64(interval).round();
        self.interval.map(|interval| count(interval).clamp(1.0, MAX_INTERVALS) as u64)
    }

    /// Refuses combinations of flags that no target could serve.
    pub fn check(&self) -> Result<(), UsageError> {
        self.load.check()?;
        let layout = self.ring_layout();
        if layout.slots > layout.max_slots() {
            return Err(UsageError::QueueTooDeep(layout.max_slots()));
        }
        if self.flush && self.load.read_percent() == 100 {
            return Err(UsageError::FlushWithoutWrites);
        }
        if self.idle >= self.addresses().count() {
            return Err(UsageError::AllIdle);
        }
        if self.load.workload == Workload::Verify && (self.rate.is_some() || self.batches.is_some())
        {
            return Err(UsageError::PacedVerify);
        }
        let mut seen = HashSet::new();
        match self.addresses().find(|address| !seen.insert(address.socket.clone())) {
            Some(Address { socket, .. }) => Err(UsageError::DuplicateSocket(socket)),
            None => Ok(()),
        }
    }
}

fn parse_scsi_address(text: &str) -> Result<Address, &'static str> {
    let is_number = |suffix: &str| !suffix.is_empty() && suffix.bytes().all(|b| b.is_ascii_digit());
    let (socket, target) =
        text.rsplit_once(':').filter(|(_, suffix)| is_number(suffix)).unwrap_or((text, "0"));
    let target = target.parse().map_err(|_| "the target number must be 0 to 255")?;
    Ok(Address { socket: socket.into(), protocol: Protocol::Scsi { target } })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_numeric_suffix_selects_a_scsi_target() {
        for (text, socket, target) in [("a", "a", 0), ("a:3", "a", 3), ("x:y/a", "x:y/a", 0)] {
            let expected = Address { socket: socket.into(), protocol: Protocol::Scsi { target } };
            assert_eq!(parse_scsi_address(text), Ok(expected));
        }
        assert!(parse_scsi_address("a:256").is_err());
    }
}
