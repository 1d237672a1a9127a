//! `penstock-perf vhost`: plays both QEMU and the guest driver to vhost-user targets.
//! This file connects the devices, deals their queues out to threads and gathers the results.

mod blk;
mod connection;
mod device;
mod error;
mod flags;
mod job;
mod memory;
mod protocol;
mod queue;
mod ring;
mod scsi;
mod worker;

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicBool;

use self::device::Device;
use self::error::Error;
pub use self::flags::Flags;
use self::job::Job;
use self::worker::{Schedule, Worker};
use crate::clock::Clock;
use crate::report::{Outcome, Report};
use crate::stats::{Errors, Stats};
use crate::verify::Writer;

/// Runs the load until its time is up or `interrupted` is set.
pub fn run(flags: &Flags, interrupted: &AtomicBool) -> Result<Report, Error> {
    raise_descriptor_limit();
    let clock = Clock::calibrate();
    let run = RandomState::new().hash_one(());

    let (mut devices, mut jobs) = (Vec::new(), Vec::new());
    for (index, address) in flags.addresses().enumerate() {
        let (device, queues) = Device::open(&address, flags).map_err(|fault| fault.on(&address))?;
        let writer = Writer { run, device: index as u64 };
        let made = Job::for_each_queue(&device, queues, writer, &flags.load);
        jobs.extend(made.map_err(|fault| fault.on(&address))?);
        devices.push(device);
    }

    let jobs = run_workers(flags, clock, interrupted, &devices, jobs)?;

    let mut outcomes = Vec::new();
    for (index, device) in devices.iter().enumerate() {
        device.stop().map_err(|fault| fault.on(&device.address))?;
        let (mut stats, mut errors) = (Stats::new(), Errors::default());
        for job in jobs.iter().filter(|job| job.device == index) {
            stats.merge(&job.measured);
            errors.merge(&job.errors);
        }
        let (name, protocol) = (device.address.to_string(), device.address.protocol.name());
        outcomes.push(Outcome { name, protocol, stats, errors });
    }
    Ok(Report::new(&flags.load, clock, outcomes))
}

fn run_workers(
    flags: &Flags,
    clock: Clock,
    interrupted: &AtomicBool,
    devices: &[Device],
    jobs: Vec<Job>,
) -> Result<Vec<Job>, Error> {
    let cores = match &flags.load.cpumask {
        Some(mask) => mask.cores().iter().copied().map(Some).take(jobs.len()).collect(),
        None => vec![None],
    };
    let mut hands: Vec<Vec<Job>> = cores.iter().map(|_| Vec::new()).collect();
    for (index, job) in jobs.into_iter().enumerate() {
        hands[index % cores.len()].push(job);
    }

    let failed = AtomicBool::new(false);
    let schedule = Schedule::starting_now(&flags.load, clock, interrupted, &failed);
    std::thread::scope(|scope| {
        let spawn = |(core, jobs)| {
            let worker = Worker { devices, jobs, core, poll: flags.poll, schedule: &schedule };
            scope.spawn(|| worker.run())
        };
        let threads: Vec<_> = cores.into_iter().zip(hands).map(spawn).collect();
        let mut finished = Vec::new();
        for thread in threads {
            finished.extend(thread.join().expect("a worker panicked")?);
        }
        Ok(finished)
    })
}

/// A device takes at least three descriptors, so a few hundred exceed the usual soft limit.
fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this fails and it matters, the call that runs out of descriptors says so.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
