//! One thread's share of the queues, taken through the ramp, the measurement and the drain. It
//! either polls them or, like a guest, looks at a queue only after an interrupt.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::device::Device;
use super::error::{Error, Fault};
use super::job::Job;
use crate::clock::now_ticks;
use crate::cpus::pin_this_thread;
use crate::schedule::{CHECK_INTERVAL, Schedule};

/// Marks an event from a device's socket. Any other event is an interrupt for the job that it
/// names.
const SOCKET_EVENT: u64 = 1 << 63;
const EVENTS_PER_WAIT: usize = 256;

pub struct Worker<'a> {
    pub devices: &'a [Device],
    pub jobs: Vec<Job>,
    pub core: Option<usize>,
    pub poll: bool,
    pub intervals: Option<u64>,
    pub schedule: &'a Schedule<'a>,
}

/// The interrupts and disconnections that a worker waits for.
struct Events {
    epoll: OwnedFd,
    /// For each job, whether it has had an interrupt and may still have completions.
    interrupted: Vec<bool>,
}

impl Events {
    /// Counting a queue's interrupts empties its eventfd, which cancels one that epoll has not
    /// reported yet.
    fn assume_all_interrupted(&mut self) {
        self.interrupted.fill(true);
    }
}

impl Worker<'_> {
    /// Returns the jobs, drained and with their results.
    pub fn run(mut self) -> Result<Vec<Job>, Error> {
        self.run_phases().inspect_err(|_| self.schedule.failed.store(true, Relaxed))?;
        Ok(self.jobs)
    }

    fn run_phases(&mut self) -> Result<(), Error> {
        let schedule = self.schedule;
        if let Some(core) = self.core {
            pin_this_thread(core).map_err(|error| Error::System("pin a thread", error))?;
        }
        let events = self.watch().map_err(|errno| Error::System("set up epoll", errno.into()));
        let events = &mut events?;
        for job in &mut self.jobs {
            job.fill();
            if self.poll {
                job.queue.ring.suppress_interrupts();
            } else {
                job.queue.ring.enable_interrupts();
            }
            job.submit().map_err(|fault| fault.on(&self.devices[job.device].address))?;
        }
        self.serve_until(events, schedule.ramp_end_ticks, |_| schedule.is_cut_short())?;

        self.jobs.iter_mut().for_each(Job::start_measuring);
        events.assume_all_interrupted();
        let start = now_ticks();
        let (count, mut end) = (self.intervals.unwrap_or(1), start);
        for number in (1..=count).take_while(|_| !schedule.is_cut_short()) {
            let due = start + schedule.measure_ticks / count * number;
            self.serve_until(events, due, |jobs| {
                schedule.is_cut_short() || jobs.iter().all(Job::is_finished)
            })?;
            let begin = std::mem::replace(&mut end, now_ticks());
            if self.intervals.is_some() {
                self.jobs.iter_mut().for_each(|job| job.end_interval(end - begin));
            }
        }
        let elapsed_ticks = end - start;
        for job in &mut self.jobs {
            job.stop_measuring(elapsed_ticks);
            job.draining = true;
        }
        events.assume_all_interrupted();

        self.serve_until(events, u64::MAX, |jobs| {
            schedule.failed.load(Relaxed) || jobs.iter().all(|job| job.queue.ring.in_flight() == 0)
        })
    }

    fn watch(&self) -> rustix::io::Result<Events> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        for (index, device) in (0..).zip(self.devices) {
            let data = EventData::new_u64(SOCKET_EVENT | index);
            epoll::add(&epoll, &device.connection, data, EventFlags::RDHUP)?;
        }
        if !self.poll {
            for (index, job) in (0..).zip(&self.jobs) {
                // Edge-triggered, so each interrupt wakes us without a read, and the eventfd counts
                // them.
                let flags = EventFlags::IN | EventFlags::ET;
                epoll::add(&epoll, &job.queue.call, EventData::new_u64(index), flags)?;
            }
        }
        Ok(Events { epoll, interrupted: vec![false; self.jobs.len()] })
    }

    /// Serves the queues until the clock reaches `end_ticks` or `is_done` says so.
    fn serve_until(
        &mut self,
        events: &mut Events,
        end_ticks: u64,
        is_done: impl Fn(&[Job]) -> bool,
    ) -> Result<(), Error> {
        let interval_ticks = self.schedule.clock.ticks(CHECK_INTERVAL);
        loop {
            let now = now_ticks();
            if now >= end_ticks || is_done(&self.jobs) {
                return Ok(());
            }
            let check_ticks = end_ticks.min(now + interval_ticks).min(self.release(now)?);
            if self.poll {
                self.poll_until(check_ticks)?;
                self.wait(events, Duration::ZERO)?;
            } else {
                self.handle_interrupts_until(events, check_ticks)?;
            }
            // Every queue was polled after `now`, so a pause of this process is not mistaken for a
            // stall.
            self.check_for_stalls(now)?;
        }
    }

    /// Starts the requests that paced queues have due, and returns when the next is due.
    fn release(&mut self, now: u64) -> Result<u64, Error> {
        let mut next_ticks = u64::MAX;
        for job in &mut self.jobs {
            job.release(now).map_err(|fault| fault.on(&self.devices[job.device].address))?;
            if let Some(pace) = job.pace.as_ref().filter(|_| !job.draining) {
                next_ticks = next_ticks.min(pace.due_ticks);
            }
        }
        Ok(next_ticks)
    }

    fn poll_until(&mut self, end_ticks: u64) -> Result<(), Error> {
        loop {
            let mut latest_ticks = None;
            for job in &mut self.jobs {
                match poll_once(job) {
                    Ok(true) => latest_ticks = Some(job.progress_ticks),
                    Ok(false) => {}
                    Err(fault) => return Err(fault.on(&self.devices[job.device].address)),
                }
            }
            if latest_ticks.unwrap_or_else(now_ticks) >= end_ticks {
                return Ok(());
            }
        }
    }

    fn handle_interrupts_until(
        &mut self,
        events: &mut Events,
        end_ticks: u64,
    ) -> Result<(), Error> {
        let mut now = now_ticks();
        loop {
            let max_wait = if events.interrupted.contains(&true) {
                Duration::ZERO
            } else {
                Duration::from_secs_f64(self.schedule.clock.seconds(end_ticks.saturating_sub(now)))
            };
            self.wait(events, max_wait)?;
            for (job, interrupted) in self.jobs.iter_mut().zip(&mut events.interrupted) {
                if *interrupted {
                    let address = &self.devices[job.device].address;
                    *interrupted = handle_interrupt(job).map_err(|fault| fault.on(address))?;
                }
            }
            now = now_ticks();
            if now >= end_ticks {
                return Ok(());
            }
        }
    }

    fn wait(&self, events: &mut Events, max_wait: Duration) -> Result<(), Error> {
        let mut timeout = Timespec { tv_sec: 0, tv_nsec: max_wait.subsec_nanos().into() };
        if self.jobs[0].pace.is_some() {
            // epoll counts whole milliseconds, which would bunch the requests of many devices.
            // A signal only ends the wait early.
            let _ = poll(&mut [PollFd::new(&events.epoll, PollFlags::IN)], Some(&timeout));
            timeout.tv_nsec = 0;
        }
        let mut space = [MaybeUninit::<Event>::uninit(); EVENTS_PER_WAIT];
        let ready = loop {
            match epoll::wait(&events.epoll, &mut space, Some(&timeout)) {
                Ok((ready, _)) => break ready,
                Err(Errno::INTR) => {}
                Err(errno) => return Err(Error::System("wait for calls", errno.into())),
            }
        };
        for token in ready.iter().map(|event| { event.data }.u64()) {
            let index = (token & !SOCKET_EVENT) as usize;
            if token & SOCKET_EVENT != 0 {
                return Err(Fault::Disconnected.on(&self.devices[index].address));
            }
            events.interrupted[index] = true;
        }
        Ok(())
    }

    fn check_for_stalls(&self, now: u64) -> Result<(), Error> {
        let is_stalled = |job: &&Job| {
            job.queue.ring.in_flight() > 0
                && now.saturating_sub(job.progress_ticks) > self.schedule.timeout_ticks
        };
        let Some(job) = self.jobs.iter().find(is_stalled) else { return Ok(()) };
        let fault = match job.queue.ring.completed() {
            Err(error) => error.into(),
            Ok(1..) if !self.poll => Fault::MissingInterrupt,
            Ok(_) => Fault::Stalled(job.queue.ring.in_flight().into()),
        };
        Err(fault.on(&self.devices[job.device].address))
    }
}

/// Returns whether anything had completed.
#[inline]
fn poll_once(job: &mut Job) -> Result<bool, Fault> {
    let count = job.queue.ring.completed()?;
    if count > 0 {
        job.complete_and_refill(count)?;
        job.queue.ring.suppress_interrupts();
        job.submit()?;
    }
    Ok(count > 0)
}

/// A guest's interrupt handler. Returns whether more requests completed meanwhile, since those may
/// bring no interrupt.
fn handle_interrupt(job: &mut Job) -> Result<bool, Fault> {
    let count = job.queue.ring.completed()?;
    if count == 0 {
        return Ok(false);
    }
    job.queue.ring.suppress_interrupts();
    job.complete_and_refill(count)?;
    job.queue.ring.enable_interrupts();
    job.submit()?;
    Ok(job.queue.ring.completed()? > 0)
}
