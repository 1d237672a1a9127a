//! A channel's side of its limits. A request that has to wait stays on its own reactor, and passes
//! one stage for each limit, and then one for each gate of other disks' promises. A flush passes
//! them all at once, since it covers only what has completed.

use crate::inbox::Inbox;
use crate::limits::{Budget, Charge, Rules};
use crate::promises::{Gate, Probe};
use crate::{Bdev, Io, IoList, Op};
use qos::{Direction, Lease, Limiter, Load, QueueId, Rate, Request, Wait};
use reactor::{Ticks, Waker, clock};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};

/// How often in a second a channel with held requests looks for a change of its limits.
const CHECKS_PER_SECOND: u64 = 50;

/// The bytes that a request without data counts for: none, unless its zeroes are really written.
#[cold]
fn written_bytes(io: &Io, bdev: &Bdev) -> u64 {
    let is_written = io.op() != Op::Unmap && bdev.backend().writes_zeroes_as_data(io.op());
    if is_written { io.len_bytes() } else { 0 }
}

/// What the limiter is asked for.
#[inline]
fn request(io: &Io, bdev: &Bdev) -> Option<Request> {
    let (direction, bytes) = match io.op() {
        Op::Read => (Direction::Read, io.len_bytes()),
        Op::Write => (Direction::Write, io.len_bytes()),
        Op::Flush => return None,
        _ => (Direction::Write, written_bytes(io, bdev)),
    };
    Some(Request { direction, bytes, since: io.started() })
}

#[inline]
fn load_of(batch: &IoList, bdev: &Bdev) -> Load {
    let mut load = Load::default();
    batch.inspect_all(|io| {
        request(io, bdev).into_iter().for_each(|it| load.add(it.direction, it.bytes))
    });
    load
}

impl Budget {
    /// If the budget has a depth, adds `change` to its requests in flight and to a stage's `part`.
    #[inline]
    fn count_in_flight(&self, part: &mut usize, change: isize) {
        if self.spec.depth > 0 && change != 0 {
            self.in_flight.fetch_add(change as u64, Relaxed);
            *part = part.wrapping_add_signed(change);
        }
    }
}

/// The budget's limiter with the present depth of its gate, unless another reactor has it.
#[inline]
fn try_limiter<'a>(
    budget: &'a Budget,
    gate: Option<&Gate>,
    now: Ticks,
) -> Option<MutexGuard<'a, Limiter>> {
    let mut limiter = budget.limiter.try_lock().ok()?;
    if let Some(gate) = gate {
        limiter.set_depth(gate.depth(now));
    }
    Some(limiter)
}

/// One limit or gate, as one channel sees it.
struct Stage {
    charge: Charge,
    gate: Option<Arc<Gate>>,
    bdev: Arc<Bdev>,
    queue_id: QueueId,
    lease: Lease,
    /// The requests that wait, and the earliest time to ask for them again, by direction.
    held: [IoList; 2],
    not_before: [Ticks; 2],
    held_count: usize,
    /// The latest time at which to ask the limiter again.
    deadline: Ticks,
    /// Our part of the budget's `in_flight`.
    counted: usize,
}

impl Stage {
    fn new(charge: Charge, gate: Option<Arc<Gate>>, bdev: Arc<Bdev>) -> Self {
        let Charge { budget, account, share, .. } = &charge;
        let queue_id = budget.limiter.lock().unwrap().join(*account, *share);
        let lease = Lease::new(&budget.spec);
        let (held, not_before) = Default::default();
        Self {
            charge,
            gate,
            bdev,
            queue_id,
            lease,
            held,
            not_before,
            held_count: 0,
            deadline: 0,
            counted: 0,
        }
    }

    #[inline]
    fn budget(&self) -> &Budget {
        &self.charge.budget
    }

    #[inline]
    fn release_depth_above(&mut self, most: usize) {
        let surplus = self.counted.saturating_sub(most);
        self.charge.budget.count_in_flight(&mut self.counted, -(surplus as isize));
    }

    /// Admits the whole batch or none of it.
    #[inline]
    fn admit_all(&mut self, batch: &IoList, load: Option<Load>, now: Ticks) -> bool {
        let load = load.unwrap_or_else(|| load_of(batch, &self.bdev));
        let (budget, gate) = (&*self.charge.budget, self.gate.as_deref());
        let Some(mut limiter) = try_limiter(budget, gate, now) else { return false };
        if !limiter.admit_all(&load, budget.in_flight.load(Relaxed), now) {
            return false;
        }
        limiter.renew(&mut self.lease, now);
        budget.count_in_flight(&mut self.counted, Rate::Ios.cost(&load) as isize);
        if let Some(gate) = gate {
            gate.note_turn(now);
        }
        true
    }

    /// Adds the batch to the held requests, and returns those that the limit admits now.
    #[inline(never)]
    fn admit_some(&mut self, batch: IoList, is_stopping: bool, now: Ticks) -> IoList {
        // Only a bdev's own limit is hurried, since a shared one would make other bdevs pay.
        let is_stopping = is_stopping && self.charge.is_own;
        let mut passed = IoList::default();
        for io in batch {
            match request(&io, &self.bdev) {
                None => passed.push(io),
                Some(Request { direction, .. }) => {
                    self.held[direction as usize].push(io);
                    self.held_count += 1;
                }
            }
        }
        let is_ready = |direction: usize| {
            !self.held[direction].is_empty() && self.not_before[direction] <= now
        };
        if !(is_ready(0) || is_ready(1) || is_stopping) {
            return passed;
        }
        let (budget, gate) = (&*self.charge.budget, self.gate.as_deref());
        let Some(mut limiter) = try_limiter(budget, gate, now) else {
            self.deadline = now;
            return passed;
        };
        let mut session = limiter.session(self.queue_id, budget.in_flight.load(Relaxed), now);
        if is_stopping {
            session.hurry();
        }
        let before = self.held_count;
        (self.not_before, self.deadline) = ([0; 2], Ticks::MAX);
        let first = usize::from(self.held[1].first_started() < self.held[0].first_started());
        for direction in [first, 1 - first] {
            let oldest = self.held[direction].split_while(|io| {
                let result = session.admit(request(io, &self.bdev).expect("no flush is held"));
                match result {
                    Ok(()) => self.held_count -= 1,
                    Err(Wait::Until(time)) => {
                        (self.not_before[direction], self.deadline) =
                            (time, self.deadline.min(time));
                    }
                    Err(Wait::Others(time)) => self.deadline = self.deadline.min(time),
                }
                result.is_ok()
            });
            passed.append(oldest);
        }
        let started = (before - self.held_count) as u64;
        budget.count_in_flight(&mut self.counted, started as isize);
        match gate {
            Some(gate) if started > session.minimum_ios() => gate.note_turn(now),
            Some(gate) if started > 0 => gate.note_out_of_turn(started),
            _ => {}
        }
        passed
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        self.release_depth_above(0);
        self.budget().limiter.lock().unwrap().leave(self.queue_id);
    }
}

pub(crate) struct Throttle {
    /// The limits, and then the gates.
    stages: Vec<Stage>,
    limit_count: usize,
    probe: Option<Probe>,
    bdev: Arc<Bdev>,
    waker: Waker,
    check_period_ticks: Ticks,
}

impl Throttle {
    pub fn new(Rules { limits, promise, gates }: Rules, bdev: Arc<Bdev>, waker: Waker) -> Self {
        let limit_count = limits.len();
        let limits = limits.into_iter().map(|it| Stage::new(it, None, bdev.clone()));
        let gates = gates.into_iter().map(|(it, gate)| Stage::new(it, Some(gate), bdev.clone()));
        let (stages, probe) = (limits.chain(gates).collect(), promise.map(Probe::new));
        let check_period_ticks = clock::rate() / CHECKS_PER_SECOND;
        Self { stages, limit_count, probe, bdev, waker, check_period_ticks }
    }

    pub fn follows(&self, rules: &Rules) -> bool {
        let charges = rules.limits.iter().chain(rules.gates.iter().map(|(charge, _)| charge));
        self.stages.iter().map(|stage| &stage.charge).eq(charges)
            && self.probe.as_ref().map(|probe| &probe.key) == rules.promise.as_ref()
    }

    /// Returns the held requests, beginning with those that had passed the most stages.
    pub fn into_held(mut self) -> IoList {
        let mut all = IoList::default();
        let lists = self.stages.iter_mut().rev().flat_map(|stage| &mut stage.held);
        lists.for_each(|list| all.append(list.drain()));
        all
    }

    pub fn held_count(&self) -> usize {
        self.stages.iter().map(|stage| stage.held_count).sum()
    }

    /// Whether it holds requests, or has to hear of completions for a depth or a promise.
    pub fn needs_polling(&self) -> bool {
        self.probe.is_some()
            || self.stages.iter().any(|stage| stage.held_count > 0 || stage.budget().spec.depth > 0)
    }

    /// Lets a batch pass without touching shared memory, if the leases cover it.
    #[inline]
    pub fn pay_from_leases(&mut self, load: &Load) -> bool {
        let covered = self.probe.is_none()
            && self.stages.iter().all(|it| it.held_count == 0 && it.lease.covers(load));
        if covered {
            self.stages.iter_mut().for_each(|stage| stage.lease.pay(load));
        }
        covered
    }

    /// Times the requests that are about to be reaped, if the bdev has a promise.
    #[inline]
    pub fn note_completions(&mut self, inbox: &Inbox, now: Ticks) {
        if let Some(probe) = &mut self.probe {
            inbox.peek(|done| probe.note_completions(done, now));
        }
    }

    /// Returns the depth that completed requests took. The channel has `in_flight` requests, held
    /// ones included.
    #[inline]
    pub fn settle(&mut self, in_flight: usize) {
        let mut beyond = in_flight;
        for stage in &mut self.stages {
            beyond -= stage.held_count;
            stage.release_depth_above(beyond);
        }
    }

    /// Takes new requests, and returns those that may start now, new or held. `load` is that
    /// of the batch, if it is known.
    #[inline]
    pub fn pass(
        &mut self,
        mut batch: IoList,
        mut load: Option<Load>,
        is_stopping: bool,
        now: Ticks,
    ) -> IoList {
        let mut may_have_waited = false;
        let mut pass_stage = |mut batch: IoList, stage: &mut Stage| {
            if stage.held_count > 0 || !batch.is_empty() && !stage.admit_all(&batch, load, now) {
                (batch, load) = (stage.admit_some(batch, is_stopping, now), None);
                may_have_waited = true;
                if stage.held_count > 0 {
                    self.waker.wake_at(stage.deadline.min(now + self.check_period_ticks));
                }
            }
            batch
        };
        let (limits, gates) = self.stages.split_at_mut(self.limit_count);
        batch = limits.iter_mut().fold(batch, &mut pass_stage);
        if let Some(probe) = &mut self.probe {
            probe.note_starts(&batch, now);
        }
        batch = gates.iter_mut().fold(batch, &mut pass_stage);
        if may_have_waited && !batch.is_empty() {
            self.count_waits(&batch, now);
        }
        batch
    }

    fn count_waits(&self, batch: &IoList, now: Ticks) {
        let (mut ios, mut ticks) = (0, 0);
        batch.inspect_all(|io| {
            ios += u64::from(io.started() < now);
            ticks += now.saturating_sub(io.started());
        });
        if ios > 0 {
            self.bdev.limits().throttled_ios.fetch_add(ios, Relaxed);
            self.bdev.limits().throttled_ticks.fetch_add(ticks, Relaxed);
        }
    }
}
