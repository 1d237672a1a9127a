//! One thread's share of the queues, taken through the ramp, the measurement and the drain. It
//! either polls them or, like a guest, looks at a queue only after its call.
//!
//! Real guests each have their own vCPUs, and this thread stands in for all of them. So it serves
//! queues in groups whose cache misses overlap, with one clock reading and one fence for a group.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::calls::Calls;
use super::device::Device;
use super::error::{Error, Fault};
use super::flags::Flags;
use super::job::Job;
use crate::clock::now_ticks;
use crate::cpus::pin_this_thread;
use crate::schedule::{CHECK_INTERVAL, Schedule};

/// How long a thread with a core of its own waits for a call before it sleeps. KVM keeps a halted
/// vCPU polling for as long (`halt_poll_ns`), so a busy guest's calls have nobody to wake.
const HALT_POLL: Duration = Duration::from_micros(200);
/// A group of queues ends once it has this many completions.
const GROUP_COMPLETIONS: usize = 8;

pub struct Worker<'a> {
    devices: &'a [Device],
    schedule: &'a Schedule<'a>,
    jobs: Vec<Job>,
    /// `None` if the queues are polled.
    calls: Option<Calls>,
    /// The jobs that the current step is about.
    chosen: Vec<usize>,
    /// When each paced job has its next turn, earliest first.
    turns: BinaryHeap<Reverse<(u64, usize)>>,
    halt_poll_ticks: u64,
    /// When a request last started or completed.
    active_ticks: u64,
    /// The time spent on starting requests, on receiving calls and on completions.
    busy_ticks: u64,
    /// When [`Self::check_devices`] last ran.
    checked_ticks: u64,
}

pub struct Finished {
    /// The jobs, drained and with their results.
    pub jobs: Vec<Job>,
    /// How much of the measured time went on serving them, and not on waiting for calls.
    pub busy_percent: f64,
}

impl<'a> Worker<'a> {
    pub fn run(
        devices: &'a [Device],
        jobs: Vec<Job>,
        core: Option<usize>,
        flags: &Flags,
        schedule: &'a Schedule<'a>,
    ) -> Result<Finished, Error> {
        Self::new(devices, jobs, core, flags.poll, schedule)
            .and_then(|worker| worker.run_phases(flags.intervals()))
            .inspect_err(|_| schedule.failed.store(true, Relaxed))
    }

    fn new(
        devices: &'a [Device],
        jobs: Vec<Job>,
        core: Option<usize>,
        polls: bool,
        schedule: &'a Schedule<'a>,
    ) -> Result<Self, Error> {
        if let Some(core) = core {
            pin_this_thread(core).map_err(|error| Error::System("pin a thread", error))?;
        }
        let eventfds: Vec<_> = jobs.iter().map(|job| job.queue.call.as_fd()).collect();
        let calls = (!polls).then(|| Calls::watch(&eventfds)).transpose();
        let turn =
            |(index, job): (usize, &Job)| Some(Reverse((job.pace.as_ref()?.due_ticks, index)));
        Ok(Self {
            devices,
            schedule,
            calls: calls.map_err(|error| Error::System("watch for calls", error))?,
            chosen: Vec::with_capacity(jobs.len()),
            turns: jobs.iter().enumerate().filter_map(turn).collect(),
            jobs,
            halt_poll_ticks: core.map_or(0, |_| schedule.clock.ticks(HALT_POLL)),
            active_ticks: now_ticks(),
            busy_ticks: 0,
            checked_ticks: now_ticks(),
        })
    }

    fn run_phases(mut self, intervals: Option<u64>) -> Result<Finished, Error> {
        let schedule = self.schedule;
        self.choose_all();
        self.jobs.iter_mut().for_each(|job| job.fill(now_ticks()));
        self.kick(0..self.chosen.len())?;
        self.serve_until(schedule.ramp_end_ticks, |_| schedule.is_cut_short())?;

        self.jobs.iter_mut().for_each(Job::start_measuring);
        self.busy_ticks = 0;
        let start = now_ticks();
        self.make_up_for_counted_calls()?;
        let (count, mut end) = (intervals.unwrap_or(1), start);
        for number in (1..=count).take_while(|_| !schedule.is_cut_short()) {
            let due = start + schedule.measure_ticks / count * number;
            self.serve_until(due, |jobs| {
                schedule.is_cut_short() || jobs.iter().all(Job::is_finished)
            })?;
            let begin = std::mem::replace(&mut end, now_ticks());
            if intervals.is_some() {
                self.jobs.iter_mut().for_each(|job| job.end_interval(end - begin));
            }
        }
        for job in &mut self.jobs {
            job.stop_measuring(end - start);
            job.draining = true;
        }
        let busy_percent = 100.0 * self.busy_ticks as f64 / (end - start).max(1) as f64;
        self.turns.clear();
        self.make_up_for_counted_calls()?;

        self.serve_until(u64::MAX, |jobs| {
            schedule.failed.load(Relaxed) || jobs.iter().all(|job| job.queue.ring.in_flight() == 0)
        })?;
        Ok(Finished { jobs: self.jobs, busy_percent })
    }

    /// Counting a queue's calls empties its eventfd, which can cancel one that is not reported yet.
    fn make_up_for_counted_calls(&mut self) -> Result<(), Error> {
        self.choose_all();
        self.serve_chosen(now_ticks())
    }

    /// Serves the queues until the clock reaches `end_ticks` or `is_done` says so.
    fn serve_until(
        &mut self,
        end_ticks: u64,
        is_done: impl Fn(&[Job]) -> bool,
    ) -> Result<(), Error> {
        let interval_ticks = self.schedule.clock.ticks(CHECK_INTERVAL);
        loop {
            let now = now_ticks();
            if now >= end_ticks || is_done(&self.jobs) {
                return Ok(());
            }
            if now >= self.checked_ticks + interval_ticks {
                self.check_devices(now)?;
            }
            let next_turn_ticks = self.release(now)?;
            let wake_ticks =
                end_ticks.min(next_turn_ticks).min(self.checked_ticks + interval_ticks);
            let may_have_slept = self.choose_called(now, wake_ticks)?;
            self.serve_chosen(if may_have_slept { now_ticks() } else { now })?;
        }
    }

    /// Starts the requests that paced queues have due, and returns when the next is due.
    fn release(&mut self, now: u64) -> Result<u64, Error> {
        self.chosen.clear();
        while let Some(mut turn) = self.turns.peek_mut().filter(|turn| turn.0.0 <= now) {
            let Reverse((due_ticks, index)) = &mut *turn;
            let job = &mut self.jobs[*index];
            if job.release(now) {
                self.chosen.push(*index);
            }
            *due_ticks = job.pace.as_ref().map_or(u64::MAX, |pace| pace.due_ticks);
        }
        if !self.chosen.is_empty() {
            self.kick(0..self.chosen.len())?;
            self.note_work(now);
        }
        Ok(self.turns.peek().map_or(u64::MAX, |turn| turn.0.0))
    }

    /// Counts the time from `begin_ticks` until now as busy, as far as it is not counted yet.
    fn note_work(&mut self, begin_ticks: u64) {
        let begin_ticks = begin_ticks.max(self.active_ticks);
        self.active_ticks = now_ticks();
        self.busy_ticks += self.active_ticks.saturating_sub(begin_ticks);
    }

    fn choose_all(&mut self) {
        self.chosen.clear();
        self.chosen.extend(0..self.jobs.len());
    }

    /// Chooses the queues that have had a call. An idle thread sleeps for one until `wake_ticks`.
    /// Returns whether it may have slept.
    fn choose_called(&mut self, now: u64, wake_ticks: u64) -> Result<bool, Error> {
        let Some(calls) = &mut self.calls else {
            self.choose_all();
            return Ok(false);
        };
        let max_wait = match now < self.active_ticks + self.halt_poll_ticks {
            true => Duration::ZERO,
            false => {
                Duration::from_secs_f64(self.schedule.clock.seconds(wake_ticks.saturating_sub(now)))
            }
        };
        self.chosen.clear();
        calls
            .collect(max_wait, &mut self.chosen)
            .map_err(|error| Error::System("wait for calls", error))?;
        Ok(!max_wait.is_zero())
    }

    /// Takes the completions of the chosen queues, and refills them. Each group is refilled only
    /// once the next is taken, so that its cache lines have had time to arrive.
    fn serve_chosen(&mut self, begin_ticks: u64) -> Result<(), Error> {
        self.chosen.iter().for_each(|&index| self.jobs[index].queue.ring.prefetch_used());
        let (mut taken, mut completions) = (0..0, 0);
        for position in 0..self.chosen.len() {
            completions += self.on_job(position, Job::take_completions)?;
            let is_last = position + 1 == self.chosen.len();
            if completions >= GROUP_COMPLETIONS || is_last && completions > 0 {
                self.refill(taken.clone())?;
                (taken, completions) = (taken.end..position + 1, 0);
            }
        }
        if !taken.is_empty() {
            self.refill(taken)?;
            self.note_work(begin_ticks);
        }
        Ok(())
    }

    /// Examines the completions that these chosen queues have taken, and starts new requests.
    fn refill(&mut self, positions: Range<usize>) -> Result<(), Error> {
        if positions.is_empty() {
            return Ok(());
        }
        let now = now_ticks();
        for position in positions.clone() {
            self.on_job(position, |job| job.finish_and_refill(now))?;
        }
        self.kick(positions)
    }

    /// Kicks those of these chosen queues whose target asks for it.
    #[inline]
    fn kick(&mut self, mut positions: Range<usize>) -> Result<(), Error> {
        // Pairs with the target's fence between asking for kicks and reading the ring again.
        fence(SeqCst);
        positions.try_for_each(|position| self.on_job(position, Job::kick_if_asked))
    }

    /// Runs a step of the job at this position among the chosen, and names its device in an error.
    #[inline(always)]
    fn on_job<T>(
        &mut self,
        position: usize,
        step: impl FnOnce(&mut Job) -> Result<T, Fault>,
    ) -> Result<T, Error> {
        let job = &mut self.jobs[self.chosen[position]];
        step(job).map_err(|fault| fault.on(&self.devices[job.device].address))
    }

    /// Fails if a target has hung up or a queue has stalled.
    fn check_devices(&mut self, now: u64) -> Result<(), Error> {
        // Every queue was served after the previous check, so judging by its time never mistakes
        // a pause of this process for a stall.
        let previous_ticks = std::mem::replace(&mut self.checked_ticks, now);
        let watch = |device: &'a Device| PollFd::new(&device.connection, PollFlags::RDHUP);
        let mut sockets: Vec<_> = self.devices.iter().map(watch).collect();
        rustix::io::retry_on_intr(|| poll(&mut sockets, Some(&Timespec::default())))
            .map_err(|errno| Error::System("watch the sockets", errno.into()))?;
        if let Some(index) = sockets.iter().position(|socket| !socket.revents().is_empty()) {
            return Err(Fault::Disconnected.on(&self.devices[index].address));
        }

        let is_stalled = |job: &&Job| {
            job.queue.ring.in_flight() > 0
                && previous_ticks.saturating_sub(job.progress_ticks) > self.schedule.timeout_ticks
        };
        let Some(job) = self.jobs.iter().find(is_stalled) else { return Ok(()) };
        let fault = match job.queue.ring.has_used() {
            true if self.calls.is_some() => Fault::MissingInterrupt,
            _ => Fault::Stalled(job.queue.ring.in_flight().into()),
        };
        Err(fault.on(&self.devices[job.device].address))
    }
}
