//! Decides which of a queue's waiting requests may start. Accounts take turns by start-time fair
//! queueing, and the queues of one account by the age of their requests. A request that is within
//! its account's minimum goes before all others.

use super::{Account, Capacity, Limiter, MAX_RESOURCES, QueueId, QueueState, Resource, Waiting};
use crate::bucket::Bucket;
use crate::{Direction, Load, Rate, Ticks};

/// For the depth limit and for minimums, a request counts once for each part of this size.
const PART_BYTES: u64 = 64 << 10;
/// Throttled requests start in batches of about this many, unless that takes longer than `PACE_US`.
const PACE_IOS: u64 = 8;
const PACE_US: u64 = 500;
/// An account may be ahead of the others by this many requests, and less at low rates.
const LEAD_IOS: u64 = 32;
/// An account that was idle may catch up by this many times that lead.
const LAG_LEADS: i128 = 4;
/// How early a request within its minimum may start.
const MINIMUM_OVERDRAFT_US: u64 = 10_000;
/// How early a request of a stopping queue may start. Without a bound, a guest could evade a limit
/// by resetting its device.
const STOP_OVERDRAFT_US: u64 = 60_000_000;
/// How soon to retry when the depth limit is reached. It is shorter than the time for which a
/// reactor polls before it sleeps.
const DEPTH_RETRY_US: u64 = 60;

#[derive(Debug, Clone, Copy)]
pub struct Request {
    pub direction: Direction,
    pub bytes: u64,
    /// When it arrived.
    pub since: Ticks,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    /// The rate allows the request at this time.
    Until(Ticks),
    /// Other requests must start or complete first. Ask again at any time, and at the latest at
    /// this one.
    Others(Ticks),
}

fn parts(bytes: u64) -> u64 {
    bytes.div_ceil(PART_BYTES).max(1)
}

/// Rounds `time` up to a multiple of about `step`, so that queues with similar waits wake together.
fn next_step(time: Ticks, step: Ticks) -> Ticks {
    (time | ((1 << step.max(1).ilog2()) - 1)) + 1
}

/// The strongest claims among the other queues that wait for a resource.
#[derive(Clone, Copy)]
struct Contenders {
    /// The lowest tag among other accounts.
    tag: i128,
    /// The oldest arrival time among the same account's other queues.
    since: Ticks,
}

/// One pass over a queue's waiting requests. Offer the requests of each direction in order, until
/// one is refused. A direction with no refusal is taken to have no more requests.
pub struct Session<'a> {
    limiter: &'a mut Limiter,
    queue: QueueId,
    account: usize,
    in_flight: u64,
    now: Ticks,
    is_stopping: bool,
    minimum_ios: u64,
    contenders: [Option<Contenders>; MAX_RESOURCES],
}

impl<'a> Session<'a> {
    pub(super) fn new(
        limiter: &'a mut Limiter,
        queue: QueueId,
        account: usize,
        in_flight: u64,
        now: Ticks,
    ) -> Self {
        let (is_stopping, contenders) = (false, [None; MAX_RESOURCES]);
        Self { limiter, queue, account, in_flight, now, is_stopping, minimum_ios: 0, contenders }
    }

    /// Lets requests start early and out of turn, for a queue that is stopping. Later requests pay
    /// for that by waiting, so use it only on a limiter with one account.
    pub fn hurry(&mut self) {
        self.is_stopping = true;
    }

    /// How many of the admitted requests were within the account's minimum.
    pub fn minimum_ios(&self) -> u64 {
        self.minimum_ios
    }

    pub fn admit(&mut self, request: Request) -> Result<(), Wait> {
        let (direction, instalment) = (request.direction as usize, self.limiter.instalment_bytes);
        loop {
            let left = request.bytes - self.state().paid_bytes[direction];
            let is_last = left <= instalment || self.limiter.accounts.len() == 1;
            let mut load = Load::default();
            (load.ios[direction], load.bytes[direction]) =
                if is_last { (1, left) } else { (0, instalment) };
            self.pay(request, &load)?;
            if is_last {
                self.state().paid_bytes[direction] = 0;
                self.in_flight += 1;
                return Ok(());
            }
            self.state().paid_bytes[direction] += instalment;
        }
    }

    fn state(&mut self) -> &mut QueueState {
        self.limiter.queues[self.queue.0].as_mut().expect("the queue has joined")
    }

    /// Charges all of a request or a part of it, if each resource allows that.
    fn pay(&mut self, request: Request, load: &Load) -> Result<(), Wait> {
        let (now, ios) = (self.now, Rate::Ios.cost(load));
        let cost = |resource: &Resource| match resource.capacity {
            Capacity::Rate(rate, _) => rate.cost(load),
            Capacity::Depth(_) => ios * parts(request.bytes),
        };
        let minimum_due = self.limiter.accounts[self.account].minimum.as_ref().map(Bucket::due);
        let is_within_minimum = minimum_due.is_some_and(|due| due <= now);

        for resource in 0..self.limiter.resources.len() {
            let units = cost(&self.limiter.resources[resource]);
            if units > 0
                && let Err(wait) = self.check(resource, units, request.since, is_within_minimum)
            {
                let waiting = Waiting { resource, since: request.since };
                let old = self.state().waiting[request.direction as usize].replace(waiting);
                self.limiter.waiting += usize::from(old.is_none());
                return Err(match (wait, minimum_due.filter(|_| !is_within_minimum)) {
                    (Wait::Until(time), Some(due)) => Wait::Until(time.min(due + 1)),
                    _ => wait,
                });
            }
        }

        for resource in 0..self.limiter.resources.len() {
            if let units @ 1.. = cost(&self.limiter.resources[resource]) {
                self.advance(resource, units);
            }
        }
        self.limiter.charge(load, now);
        if is_within_minimum {
            self.minimum_ios += ios;
            let minimum = &mut self.limiter.accounts[self.account].minimum;
            minimum.iter_mut().for_each(|bucket| bucket.charge(parts(Rate::Bytes.cost(load)), now));
        }
        Ok(())
    }

    fn check(
        &mut self,
        resource: usize,
        units: u64,
        since: Ticks,
        is_within_minimum: bool,
    ) -> Result<(), Wait> {
        let (now, is_first) = (self.now, is_within_minimum || self.is_stopping);
        let (tag, lead, _) = self.tag_lead_and_charge(resource, units);
        // Waiting accounts compare themselves with this tag, so a stale one would block them all.
        self.limiter.accounts[self.account].tags[resource] = tag;
        let overdraft_us = match (self.is_stopping, is_within_minimum) {
            (true, _) => STOP_OVERDRAFT_US,
            (_, true) => MINIMUM_OVERDRAFT_US,
            _ => 0,
        };
        let [overdraft, pace, retry] =
            [overdraft_us, PACE_US, DEPTH_RETRY_US].map(|us| self.limiter.ticks(us));
        let step = match &mut self.limiter.resources[resource].capacity {
            Capacity::Rate(_, bucket) => {
                let step = bucket.ticks_for(units).saturating_mul(PACE_IOS).min(pace);
                let due = bucket.due().saturating_sub(overdraft);
                if due > now {
                    bucket.note_throttled(now);
                    return Err(Wait::Until(next_step(due, step)));
                }
                step
            }
            Capacity::Depth(depth) if self.in_flight >= *depth && !is_first => {
                return Err(Wait::Others(next_step(now, retry)));
            }
            Capacity::Depth(_) => retry,
        };
        let contenders = self.contenders(resource);
        if self.is_stopping
            || since <= contenders.since && (is_within_minimum || tag - lead <= contenders.tag)
        {
            Ok(())
        } else {
            Err(Wait::Others(next_step(now, step)))
        }
    }

    /// The account's current tag, how far it may run ahead of others, and what these units add to
    /// it.
    fn tag_lead_and_charge(&self, resource: usize, units: u64) -> (i128, i128, i128) {
        let Resource { lead_units, clock, .. } = self.limiter.resources[resource];
        let Account { stride, tags, .. } = &self.limiter.accounts[self.account];
        let lead = i128::from(lead_units.min(units * LEAD_IOS)) * stride;
        let charge = i128::from(units) * stride;
        (tags[resource].max(clock - LAG_LEADS * (lead + charge)), lead, charge)
    }

    fn advance(&mut self, resource: usize, units: u64) {
        let (contenders, (tag, lead, charge)) =
            (self.contenders(resource), self.tag_lead_and_charge(resource, units));
        let clock = &mut self.limiter.resources[resource].clock;
        *clock = tag.min(contenders.tag).max(*clock);
        // Service beyond an account's turn, which it got for its minimum, does not count against it
        // later.
        let most = *clock + 2 * (lead + charge);
        self.limiter.accounts[self.account].tags[resource] = tag.min(most) + charge;
    }

    fn contenders(&mut self, resource: usize) -> Contenders {
        let Limiter { queues, accounts, waiting, .. } = &*self.limiter;
        *self.contenders[resource].get_or_insert_with(|| {
            let mut contenders = Contenders { tag: i128::MAX, since: Ticks::MAX };
            for (index, state) in queues.iter().enumerate().take_while(|_| *waiting > 0) {
                let Some(state) = state.as_ref().filter(|_| index != self.queue.0) else {
                    continue;
                };
                for other in state.waiting.iter().flatten().filter(|it| it.resource == resource) {
                    if state.account == self.account {
                        contenders.since = contenders.since.min(other.since);
                    } else {
                        contenders.tag = contenders.tag.min(accounts[state.account].tags[resource]);
                    }
                }
            }
            contenders
        })
    }
}
