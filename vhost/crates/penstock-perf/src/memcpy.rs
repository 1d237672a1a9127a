//! `penstock-perf memcpy`: only the memory copies that a load on malloc bdevs causes, as an upper
//! bound on its speed. The disks are ordinary anonymous memory, and the buffers are in a memfd like
//! a guest's.

use std::error::Error;
use std::sync::atomic::AtomicBool;

use clap::{Args, value_parser};
use dma::{Mapping, SegmentMut};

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
use crate::vhost::memory::{GuestMemory, PAGE_BYTES};

#[derive(Args)]
pub struct Flags {
    /// How many disks take turns, each with -q buffers
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u8).range(1..))]
    devices: u8,

    /// The size of each disk
    #[arg(long, value_name = "MIB", default_value_t = 64)]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    size_mib: u16,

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
        usize::from(self.size_mib) << 20
    }
}

struct Disk {
    data: SegmentMut<'static>,
    buffers: SegmentMut<'static>,
    source: Source,
    stats: Stats,
    _memory: (Mapping, GuestMemory),
}

impl Disk {
    fn new(flags: &Flags, device: u64) -> Result<Self, Box<dyn Error>> {
        let (load, io_bytes) = (&flags.load, flags.load.io_size as usize);
        let buffer_bytes = usize::from(load.queue_depth) * io_bytes;
        let no_memory = |error| format!("cannot get memory for the disks: {error}");
        let mapping = Mapping::anonymous(flags.disk_bytes()).map_err(no_memory)?;
        let guest = GuestMemory::new(buffer_bytes).map_err(no_memory)?;
        let base = std::ptr::with_exposed_provenance_mut(guest.host_address() as usize);
        // SAFETY: both mappings are kept beside the segments, and are reached only through them.
        let (data, buffers) =
            unsafe { (mapping.as_segment().detach(), SegmentMut::new(base, buffer_bytes)) };
        // Untouched pages would all be the kernel's one page of zeroes.
        for memory in [data, buffers] {
            for offset in (0..memory.len()).step_by(PAGE_BYTES) {
                memory.get(offset, 1).expect("it is inside").write(&[1]);
            }
        }
        let chunks = (flags.disk_bytes() / io_bytes) as u64;
        let geometry = Geometry { block_bytes: load.io_size, chunk_blocks: 1, chunks };
        let source =
            Source::new(load, geometry, Writer { run: 0, device }, Share { index: 0, count: 1 })?;
        Ok(Self { data, buffers, source, stats: Stats::new(), _memory: (mapping, guest) })
    }

    /// Copies into or out of each buffer once. Returns how many copies were writes.
    fn copy_batch(&mut self, io_bytes: usize) -> u64 {
        let Source::Pattern(pattern) = &mut self.source else { unreachable!("verify is refused") };
        let mut writes = 0;
        for offset in (0..self.buffers.len()).step_by(io_bytes) {
            let request = pattern.next();
            let buffer = self.buffers.get(offset, io_bytes).expect("there are -q buffers");
            let data = self.data.get(request.lba as usize * io_bytes, io_bytes).expect("a chunk");
            let is_write = request.direction == Direction::Write;
            let (to, from) = if is_write { (data, buffer) } else { (buffer, data) };
            // SAFETY: both are `io_bytes` long, and they lie in different mappings.
            unsafe { std::ptr::copy_nonoverlapping(from.as_ptr(), to.as_ptr(), io_bytes) };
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
                disk.stats.writes += disk.copy_batch(load.io_size as usize);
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
