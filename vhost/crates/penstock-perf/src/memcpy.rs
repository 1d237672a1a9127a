//! `penstock-perf memcpy`: only the memory copies that a load causes, each made by libc in
//! turn. The disks are ordinary anonymous memory, and the buffers are scattered over a guest's
//! memory as those of `penstock-perf vhost` are.

use std::error::Error;
use std::sync::atomic::AtomicBool;

use clap::{Args, value_parser};
use dma::Mapping;

use crate::clock::{Clock, now_ticks};
use crate::cpus::pin_this_thread;
use crate::flags::{Load, Workload};
use crate::pattern::{Direction, Geometry, Share};
use crate::report::{Outcome, Report};
use crate::schedule::Schedule;
use crate::source::Source;
use crate::stats::{Errors, Stats};
use crate::usage::UsageError;
use crate::verify::Writer;
use crate::vhost::buffers::{Buffers, MemoryFlags};
use crate::vhost::memory::{Demand, GuestMemory, PAGE_BYTES};

#[derive(Args)]
pub struct Flags {
    /// How many disks take turns, each with -q buffers
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u8).range(1..))]
    devices: u8,

    /// The size of each disk
    #[arg(long, value_name = "MIB", default_value_t = 64)]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    size_mib: u16,

    /// Copy to and from a bounce buffer for each request in flight, in place of a disk
    #[arg(long, conflicts_with = "size_mib")]
    bounce: bool,

    #[command(flatten)]
    memory: MemoryFlags,

    #[command(flatten)]
    pub load: Load,
}

impl Flags {
    pub fn check(&self) -> Result<(), UsageError> {
        self.load.check()?;
        if self.load.workload == Workload::Verify {
            return Err(UsageError::MemcpyVerify);
        }
        if self.load.cpumask.as_ref().is_some_and(|mask| mask.cores().len() > 1) {
            return Err(UsageError::MemcpyOnSeveralCores);
        }
        if self.load.io_size as usize > self.disk_bytes() {
            return Err(UsageError::MemcpyDiskTooSmall);
        }
        Ok(())
    }

    fn disk_bytes(&self) -> usize {
        match self.bounce {
            true => usize::from(self.load.queue_depth) * self.load.io_size as usize,
            false => usize::from(self.size_mib) << 20,
        }
    }
}

struct Disk {
    data: Mapping,
    buffers: Buffers,
    source: Source,
    stats: Stats,
}

impl Disk {
    fn new(flags: &Flags, device: u64) -> Result<Self, Box<dyn Error>> {
        let (load, shape) = (&flags.load, flags.memory.shape(flags.load.io_size));
        let data = Mapping::anonymous(flags.disk_bytes())
            .map_err(|error| format!("cannot get memory for the disks: {error}"))?;
        // Untouched pages would all be the kernel's one page of zeroes.
        for offset in (0..flags.disk_bytes()).step_by(PAGE_BYTES) {
            data.as_segment().get(offset, 1).expect("it is inside").write(&[1]);
        }
        let demand = Demand {
            driver_bytes: 0,
            segments: usize::from(load.queue_depth) * shape.segments,
            segment_bytes: shape.segment_bytes as usize,
            hugepages: flags.memory.hugepages,
        };
        let mut memory = GuestMemory::new(demand, device)
            .map_err(|error| format!("cannot {}: {error}", demand.action()))?;
        let buffers = Buffers::new(shape, memory.scatter());
        buffers.fill_with_noise(device);
        let chunks = (flags.disk_bytes() / load.io_size as usize) as u64;
        let geometry = Geometry { block_bytes: load.io_size, chunk_blocks: 1, chunks };
        let source =
            Source::new(load, geometry, Writer { run: 0, device }, Share { index: 0, count: 1 })?;
        Ok(Self { data, buffers, source, stats: Stats::new() })
    }

    /// Copies into or out of each buffer once. Returns how many copies were writes.
    fn copy_batch(&mut self, flags: &Flags) -> u64 {
        let Source::Pattern(pattern) = &mut self.source else { unreachable!("verify is refused") };
        let mut writes = 0;
        for slot in 0..flags.load.queue_depth.into() {
            let request = pattern.next();
            let chunk = if flags.bounce { slot } else { request.lba as usize };
            let mut offset = chunk * flags.load.io_size as usize;
            let is_write = request.direction == Direction::Write;
            for segment in self.buffers.segments(slot) {
                let (guest, bytes) = (segment.as_ptr().cast_mut().cast(), size_of_val(segment));
                let disk = self.data.as_segment().get(offset, bytes).expect("a chunk").as_ptr();
                let (to, from) = if is_write { (disk, guest) } else { (guest, disk) };
                // SAFETY: both are `bytes` long, they lie in different mappings that no other
                // thread or process has, and atomics may be written through a shared reference.
                unsafe { std::ptr::copy_nonoverlapping(from, to, bytes) };
                offset += bytes;
            }
            writes += u64::from(is_write);
        }
        writes
    }
}

pub fn run(flags: &Flags, interrupted: &AtomicBool) -> Result<Report, Box<dyn Error>> {
    let (load, clock, failed) = (&flags.load, Clock::calibrate(), AtomicBool::new(false));
    if let Some(mask) = &load.cpumask {
        pin_this_thread(mask.cores()[0])?;
    }
    let disks = (0..flags.devices).map(|device| Disk::new(flags, device.into()));
    let mut disks = disks.collect::<Result<Vec<_>, _>>()?;

    let schedule = Schedule::starting_now(load, clock, interrupted, &failed);
    for span_ticks in [clock.ticks(load.ramp), schedule.measure_ticks] {
        disks.iter_mut().for_each(|disk| disk.stats = Stats::new());
        let start = now_ticks();
        let mut now = start;
        while now - start < span_ticks && !schedule.is_cut_short() {
            for disk in &mut disks {
                disk.stats.writes += disk.copy_batch(flags);
                let begin = std::mem::replace(&mut now, now_ticks());
                disk.stats.record(now - begin, load.queue_depth.into());
            }
        }
        disks.iter_mut().for_each(|disk| disk.stats.elapsed_ticks = now - start);
    }
    let outcome = |(index, disk): (usize, Disk)| Outcome {
        name: format!("disk{index}"),
        protocol: "memcpy",
        stats: disk.stats,
        errors: Errors::default(),
    };
    Ok(Report::new(load, clock, disks.into_iter().enumerate().map(outcome).collect()))
}
