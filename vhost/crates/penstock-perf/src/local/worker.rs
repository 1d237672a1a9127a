//! One thread's share of the queues, taken through the ramp, the measurement and the drain.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use reactor::{InlineReactor, Ticks};

use super::job::{Job, Phase};
use super::{Failure, Plan, Port};
use crate::clock::{Clock, now_ticks};
use crate::cpus::pin_this_thread;
use crate::flags::Load;
use crate::report::CpuNs;
use crate::schedule::{CHECK_INTERVAL, Schedule};
use crate::stats::{Errors, Stats};

#[derive(Default)]
pub struct CpuTime {
    submit_ticks: Ticks,
    complete_ticks: Ticks,
    total: Duration,
}

impl CpuTime {
    pub fn add(&mut self, other: &Self) {
        self.submit_ticks += other.submit_ticks;
        self.complete_ticks += other.complete_ticks;
        self.total += other.total;
    }

    pub fn for_each_of(&self, ios: u64, clock: Clock) -> CpuNs {
        let each = |seconds: f64| if ios == 0 { 0.0 } else { seconds * 1e9 / ios as f64 };
        CpuNs {
            submit: each(clock.seconds(self.submit_ticks)),
            complete: each(clock.seconds(self.complete_ticks)),
            total: each(self.total.as_secs_f64()),
        }
    }
}

/// This uses libc, because rustix's vDSO call crashes under callgrind.
fn thread_cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// A device's number, and what one queue counted on it.
type Counts = (usize, Stats, Errors);

pub struct Worker<'a, P> {
    jobs: Vec<Job<P>>,
    /// After the jobs, so that it outlives their ports.
    reactor: Option<InlineReactor>,
    cpu: CpuTime,
    schedule: &'a Schedule<'a>,
}

impl<'a, P: Port> Worker<'a, P> {
    pub fn run(
        load: &Load,
        schedule: &'a Schedule<'a>,
        core: Option<usize>,
        plans: Vec<Plan<P>>,
    ) -> Result<(Vec<Counts>, CpuTime), Failure> {
        let run = || {
            let mut worker = Self::open(load, schedule, core, plans)?;
            let result = worker.run_phases();
            if let Err(Failure::Stalled(_)) = result {
                // The device may still use the buffers.
                std::mem::forget(worker);
            }
            result
        };
        run().inspect_err(|_| schedule.failed.store(true, Relaxed))
    }

    fn open(
        load: &Load,
        schedule: &'a Schedule<'a>,
        core: Option<usize>,
        plans: Vec<Plan<P>>,
    ) -> Result<Self, Failure> {
        core.map_or(Ok(()), pin_this_thread).map_err(Failure::Thread)?;
        dma::eal::register_thread();
        let reactor = P::NEEDS_REACTOR.then(|| InlineReactor::new(reactor::IDLE_POLL_TIME));
        let reactor = reactor.transpose().map_err(Failure::Thread)?;
        let jobs = plans.into_iter().map(|plan| Job::open(plan, load.queue_depth));
        Ok(Self {
            jobs: jobs.collect::<Result<_, _>>()?,
            reactor,
            cpu: CpuTime::default(),
            schedule,
        })
    }

    fn run_phases(&mut self) -> Result<(Vec<Counts>, CpuTime), Failure> {
        while now_ticks() < self.schedule.ramp_end_ticks && !self.schedule.is_cut_short() {
            self.serve(Phase::Running, self.schedule.ramp_end_ticks)?;
        }
        self.jobs.iter_mut().for_each(|job| job.counting = Stats::new());
        self.cpu = CpuTime::default();
        let (start, start_cpu) = (now_ticks(), thread_cpu_time());
        self.measured_part(start + self.schedule.measure_ticks)?;
        let (elapsed_ticks, total) = (now_ticks() - start, thread_cpu_time() - start_cpu);
        let cpu = CpuTime { total, ..self.cpu };
        let take = |job: &mut Job<P>| std::mem::replace(&mut job.counting, Stats::new());
        let measured: Vec<_> = self.jobs.iter_mut().map(take).collect();

        loop {
            let failed = self.schedule.failed.load(Relaxed);
            if !self.serve(if failed { Phase::Stopped } else { Phase::Draining }, Ticks::MAX)? {
                break;
            }
        }
        let finish = |(job, stats): (&mut Job<P>, Stats)| match job.fault.take() {
            Some(fault) => Err(fault.on(&job.name)),
            None => {
                Ok((job.device, Stats { elapsed_ticks, ..stats }, std::mem::take(&mut job.errors)))
            }
        };
        Ok((self.jobs.iter_mut().zip(measured).map(finish).collect::<Result<_, _>>()?, cpu))
    }

    /// The benchmark has callgrind count the instructions within this function, by its name.
    #[inline(never)]
    fn measured_part(&mut self, end_ticks: Ticks) -> Result<(), Failure> {
        loop {
            self.serve(Phase::Running, end_ticks)?;
            if now_ticks() >= end_ticks || self.schedule.is_cut_short() {
                return Ok(());
            }
        }
    }

    /// Serves the queues until the next check is due. Returns false once no request is left.
    #[inline(never)]
    fn serve(&mut self, phase: Phase, end_ticks: Ticks) -> Result<bool, Failure> {
        let began = now_ticks();
        let end_ticks = end_ticks.min(began + self.schedule.clock.ticks(CHECK_INTERVAL));
        let (mut now, mut has_work) = (began, true);
        while has_work {
            let start = now;
            let submitted =
                self.jobs.iter_mut().fold(false, |any, job| job.refill(phase, now) | any);
            let mut busy = submitted;
            match &mut self.reactor {
                Some(reactor) => busy |= reactor.turn(&mut now),
                None => now = now_ticks(),
            }
            let turned = now;
            let completed = self.jobs.iter_mut().fold(false, |any, job| job.reap(now) | any);
            if !busy && !completed {
                has_work = self.jobs.iter().any(|job| job.in_flight > 0);
                if let (true, Some(reactor)) = (has_work, &mut self.reactor) {
                    let left = self.schedule.clock.seconds(end_ticks.saturating_sub(now));
                    reactor.wait_for_events(Some(Duration::from_secs_f64(left)));
                }
            }
            now = now_ticks();
            if submitted {
                self.cpu.submit_ticks += turned.saturating_sub(start);
            }
            if completed {
                self.cpu.complete_ticks +=
                    now.saturating_sub(if submitted { turned } else { start });
            }
            if now >= end_ticks {
                break;
            }
        }
        for job in &self.jobs {
            if job.fault.is_some() {
                self.schedule.failed.store(true, Relaxed);
            }
            // Compare with `began` and not with the present. Every queue was polled after that, so
            // a pause of this process is not mistaken for a stall.
            let waited_ticks = began.saturating_sub(job.progress_ticks);
            if job.in_flight > 0 && waited_ticks > self.schedule.timeout_ticks {
                return Err(Failure::Stalled(job.name.clone()));
            }
        }
        Ok(has_work)
    }
}
