//! `penstock-perf vhost`: acts as both QEMU and the guest driver toward vhost-user targets. This
//! file connects the devices, distributes their queues over threads and gathers the results.

mod blk;
pub mod buffers;
mod calls;
mod chain;
mod connection;
mod device;
mod error;
mod flags;
mod job;
pub mod memory;
mod pace;
mod probe;
mod protocol;
mod queue;
pub mod responder;
mod ring;
mod scsi;
mod worker;

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicBool;

use self::device::Device;
use self::error::Error;
pub use self::flags::Flags;
use self::job::Job;
use self::pace::Pace;
use self::worker::{Finished, Worker};
use crate::clock::Clock;
use crate::report::{Outcome, Report};
use crate::schedule::{Schedule, on_threads};
use crate::stats::{Errors, Stats};
use crate::verify::Writer;

/// Runs the load until its time is up or `interrupted` is set.
pub fn run(flags: &Flags, interrupted: &AtomicBool) -> Result<Report, Error> {
    let clock = Clock::calibrate();
    let run = RandomState::new().hash_one(());

    let loaded = flags.addresses().count() - flags.idle;
    let (mut devices, mut jobs) = (Vec::new(), Vec::new());
    for (index, address) in flags.addresses().enumerate() {
        let (device, mut queues) =
            Device::open(&address, index as u64, flags).map_err(|fault| fault.on(&address))?;
        if index < loaded && flags.load.read_percent() < 100 && !flags.force {
            probe::check_holds_no_data(&device, &mut queues[0].0, flags.load.timeout)
                .map_err(|fault| fault.on(&address))?;
        }
        let writer = Writer { run, device: index as u64 };
        let made = Job::for_each_queue(&device, queues, writer, flags);
        jobs.extend(made.map_err(|fault| fault.on(&address))?);
        devices.push(device);
    }

    // Their rings and eventfds must last until the devices are stopped.
    let _idle_jobs = jobs.split_off(jobs.partition_point(|job| job.device < loaded));
    if flags.announce {
        eprintln!("connected");
    }
    let count = jobs.len();
    for (index, job) in jobs.iter_mut().enumerate() {
        let is_paced = flags.paced.is_none_or(|count| job.device < count);
        job.pace = Pace::of(flags, clock, index as f64 / count as f64).filter(|_| is_paced);
    }
    let finished = run_workers(flags, clock, interrupted, &devices, jobs)?;
    let jobs: Vec<_> = finished.iter().flat_map(|thread| &thread.jobs).collect();

    let mut outcomes = Vec::new();
    for (index, device) in devices.iter().enumerate() {
        device.stop().map_err(|fault| fault.on(&device.address))?;
        if index >= loaded {
            continue;
        }
        let (mut stats, mut errors) = (Stats::new(), Errors::default());
        for job in jobs.iter().filter(|job| job.device == index) {
            stats.merge(&job.measured);
            errors.merge(&job.errors);
        }
        let (name, protocol) = (device.address.to_string(), device.address.protocol.name());
        outcomes.push(Outcome { name, protocol, stats, errors });
    }
    let mut report = Report::new(&flags.load, clock, outcomes);
    report.busy_percent = finished.iter().map(|thread| thread.busy_percent).reduce(f64::max);
    Ok(report)
}

fn run_workers(
    flags: &Flags,
    clock: Clock,
    interrupted: &AtomicBool,
    devices: &[Device],
    jobs: Vec<Job>,
) -> Result<Vec<Finished>, Error> {
    let failed = AtomicBool::new(false);
    let schedule = &Schedule::starting_now(&flags.load, clock, interrupted, &failed);
    let work = |core, jobs| Worker::run(devices, jobs, core, flags, schedule);
    on_threads(&flags.load, jobs, work).into_iter().collect()
}
