//! Who may use a limited resource next.
//!
//! Requests wait with their queues. A seat only says which resource its oldest read and its oldest
//! write wait for, so a queue that one resource holds back delays nobody at another. Among those
//! who wait, accounts take turns by start-time fair queueing, and the seats of an account by age.
//! A request within its account's minimum goes before them all.

use crate::bucket::{Bucket, CATCH_UP_MS};
use crate::{Direction, Lease, Load, Rate, Share, Spec, Ticks};

const MAX_RESOURCES: usize = Rate::ALL.len() + 1;
/// Towards a depth or a minimum, a request counts once for each such part.
const PART_BYTES: u64 = 64 << 10;
/// Held requests start in batches of about this many, unless that takes longer than `PACE_US`.
const PACE_IOS: u64 = 8;
const PACE_US: u64 = 500;
/// An account may be ahead of the others by this many requests, and less at low rates.
const LEAD_IOS: u64 = 32;
const LEAD_US: u64 = 250;
/// An account that did not wait may make up this many leads.
const LAG_LEADS: i128 = 4;
/// How early a request within its minimum may start.
const MINIMUM_OVERDRAFT_US: u64 = 10_000;
/// The same for a queue that is stopping. Without a bound, resetting a device would lift a limit.
const STOP_OVERDRAFT_US: u64 = 60_000_000;
/// How soon to look again for a place in flight. It is within a reactor's linger.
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
    /// For time to pass.
    Until(Ticks),
    /// For others to go first or to complete: ask again at any time, and at this one at the latest.
    Others(Ticks),
}

#[derive(Debug, Clone, Copy)]
pub struct Seat(usize);

enum Supply {
    Rate(Rate, Bucket),
    Depth(u64),
}

struct Resource {
    supply: Supply,
    lead_units: u64,
    /// The lowest tag in contention. It only grows.
    clock: i128,
}

struct Account {
    key: u64,
    seats: usize,
    /// What a unit of any resource adds to a tag.
    stride: i128,
    minimum: Option<Bucket>,
    /// For each resource, the service that it had under contention.
    tags: [i128; MAX_RESOURCES],
}

#[derive(Clone, Copy)]
struct Waiting {
    resource: usize,
    since: Ticks,
}

struct Place {
    account: usize,
    /// By direction.
    waiting: [Option<Waiting>; 2],
}

pub struct Limiter {
    resources: Vec<Resource>,
    accounts: Vec<Account>,
    places: Vec<Option<Place>>,
    waiting: usize,
    tick_rate: u64,
}

impl Limiter {
    /// `tick_rate` ticks pass in a second.
    pub fn new(spec: &Spec, tick_rate: u64) -> Self {
        let rates = spec.rates.iter().map(|(rate, per_second)| {
            let bucket = Bucket::new(per_second, spec.burst_ms.into(), tick_rate);
            (Supply::Rate(rate, bucket), per_second / (1_000_000 / LEAD_US))
        });
        let depth = u64::from(spec.depth);
        let resources = rates
            .chain((depth > 0).then_some((Supply::Depth(depth), depth / 4)))
            .map(|(supply, lead_units)| Resource { supply, lead_units, clock: 0 })
            .collect();
        let (accounts, places) = Default::default();
        Self { resources, accounts, places, waiting: 0, tick_rate }
    }

    /// Seats with the same `key` share an account, which takes the latest `share`.
    pub fn join(&mut self, key: u64, share: Share) -> Seat {
        let Share { weight, min_ios_per_sec: min } = share;
        let mut account = Account {
            key,
            seats: 1,
            stride: (1 << 24) / i128::from(weight),
            minimum: (min > 0).then(|| Bucket::new(min, CATCH_UP_MS, self.tick_rate)),
            tags: [0; MAX_RESOURCES],
        };
        let known = self.accounts.iter().position(|it| it.seats > 0 && it.key == key);
        if let Some(old) = known.map(|index| &self.accounts[index]) {
            (account.seats, account.tags) = (old.seats + 1, old.tags);
        }
        let index = known.or_else(|| self.accounts.iter().position(|it| it.seats == 0));
        let account = put(&mut self.accounts, index, account);
        self.compare_weights();
        let free = self.places.iter().position(Option::is_none);
        Seat(put(&mut self.places, free, Some(Place { account, waiting: [None; 2] })))
    }

    pub fn leave(&mut self, seat: Seat) {
        let place = self.places[seat.0].take().expect("a seat is left once");
        self.waiting -= place.waiting.iter().flatten().count();
        self.accounts[place.account].seats -= 1;
        self.compare_weights();
    }

    /// Lost time that is made up all at once goes to whoever asks first, whatever the weights.
    fn compare_weights(&mut self) {
        let mut strides = self.accounts.iter().filter(|it| it.seats > 0).map(|it| it.stride);
        let first = strides.next();
        let is_uneven = strides.any(|stride| Some(stride) != first);
        for resource in &mut self.resources {
            if let Supply::Rate(_, bucket) = &mut resource.supply {
                bucket.is_paced = is_uneven;
            }
        }
    }

    /// Admits a whole batch, or none of it, if nobody waits and there is enough of everything.
    #[inline]
    pub fn admit_all(&mut self, load: &Load, in_flight: u64, now: Ticks) -> bool {
        let has_enough = |resource: &Resource| match &resource.supply {
            Supply::Rate(rate, bucket) => bucket.covers(rate.cost(load), now),
            Supply::Depth(depth) => in_flight + Rate::Ios.cost(load) <= *depth,
        };
        if self.waiting > 0 || !self.resources.iter().all(has_enough) {
            return false;
        }
        self.charge(load, now);
        true
    }

    /// Fills a lease up, from rates that have plenty saved.
    pub fn renew(&mut self, lease: &mut Lease, now: Ticks) {
        for (term, resource) in lease.0.iter_mut().zip(&mut self.resources) {
            if let Supply::Rate(_, bucket) = &mut resource.supply
                && bucket.covers(4 * term.full, now)
            {
                bucket.charge(term.full - std::mem::replace(&mut term.left, term.full), now);
            }
        }
    }

    #[inline]
    fn charge(&mut self, load: &Load, now: Ticks) {
        for resource in &mut self.resources {
            if let Supply::Rate(rate, bucket) = &mut resource.supply {
                bucket.charge(rate.cost(load), now);
            }
        }
    }

    /// Begins to admit a seat's requests one by one. `in_flight` counts those of all seats.
    pub fn session(&mut self, seat: Seat, in_flight: u64, now: Ticks) -> Session<'_> {
        let place = self.places[seat.0].as_mut().expect("the seat is taken");
        self.waiting -= std::mem::take(&mut place.waiting).iter().flatten().count();
        let (account, rivals) = (place.account, [None; MAX_RESOURCES]);
        Session { limiter: self, seat, account, in_flight, now, is_stopping: false, rivals }
    }

    fn ticks(&self, us: u64) -> Ticks {
        self.tick_rate / 1000 * us / 1000
    }
}

fn put<T>(list: &mut Vec<T>, index: Option<usize>, item: T) -> usize {
    match index {
        Some(index) => list[index] = item,
        None => list.push(item),
    }
    index.unwrap_or(list.len() - 1)
}

/// The first multiple of about `step` after `time`. Queues that wait alike then wake together.
fn next_step(time: Ticks, step: Ticks) -> Ticks {
    (time | ((1 << step.max(1).ilog2()) - 1)) + 1
}

/// The foremost of those who wait for a resource.
#[derive(Clone, Copy)]
struct Rivals {
    /// Of other accounts.
    tag: i128,
    /// Of the same account's other seats.
    since: Ticks,
}

/// One look at a seat's requests. Offer those of each direction in order, until one is refused.
/// A direction without a refusal counts as having no more.
pub struct Session<'a> {
    limiter: &'a mut Limiter,
    seat: Seat,
    account: usize,
    in_flight: u64,
    now: Ticks,
    is_stopping: bool,
    rivals: [Option<Rivals>; MAX_RESOURCES],
}

impl Session<'_> {
    /// Lets requests start early and out of turn. Later ones wait for what these have used.
    pub fn hurry(&mut self) {
        self.is_stopping = true;
    }

    pub fn admit(&mut self, request: Request) -> Result<(), Wait> {
        let (mut load, now) = (Load::default(), self.now);
        load.add(request.direction, request.bytes);
        let parts = request.bytes.div_ceil(PART_BYTES).max(1);
        let cost = |resource: &Resource| match resource.supply {
            Supply::Rate(rate, _) => rate.cost(&load),
            Supply::Depth(_) => parts,
        };
        let minimum_due = self.limiter.accounts[self.account].minimum.as_ref().map(Bucket::due);
        let is_reserved = minimum_due.is_some_and(|due| due <= now);

        for resource in 0..self.limiter.resources.len() {
            let units = cost(&self.limiter.resources[resource]);
            if units > 0
                && let Err(wait) = self.check(resource, units, request.since, is_reserved)
            {
                let place = self.limiter.places[self.seat.0].as_mut().expect("the seat is taken");
                let waiting = Waiting { resource, since: request.since };
                let old = place.waiting[request.direction as usize].replace(waiting);
                self.limiter.waiting += usize::from(old.is_none());
                return Err(match (wait, minimum_due.filter(|_| !is_reserved)) {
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
        self.limiter.charge(&load, now);
        if is_reserved {
            let minimum = &mut self.limiter.accounts[self.account].minimum;
            minimum.iter_mut().for_each(|bucket| bucket.charge(parts, now));
        }
        self.in_flight += 1;
        Ok(())
    }

    fn check(
        &mut self,
        resource: usize,
        units: u64,
        since: Ticks,
        is_reserved: bool,
    ) -> Result<(), Wait> {
        let (now, is_first) = (self.now, is_reserved || self.is_stopping);
        let (tag, lead, _) = self.standing(resource, units);
        // Those who wait compare with it, so an old one would hold them all up.
        self.limiter.accounts[self.account].tags[resource] = tag;
        let overdraft_us = match (self.is_stopping, is_reserved) {
            (true, _) => STOP_OVERDRAFT_US,
            (_, true) => MINIMUM_OVERDRAFT_US,
            _ => 0,
        };
        let [overdraft, pace, retry] =
            [overdraft_us, PACE_US, DEPTH_RETRY_US].map(|us| self.limiter.ticks(us));
        let step = match &mut self.limiter.resources[resource].supply {
            Supply::Rate(_, bucket) => {
                let step = bucket.ticks_for(units).saturating_mul(PACE_IOS).min(pace);
                let due = bucket.due().saturating_sub(overdraft);
                if due > now {
                    bucket.fall_short(now);
                    return Err(Wait::Until(next_step(due, step)));
                }
                step
            }
            Supply::Depth(depth) if self.in_flight >= *depth && !is_first => {
                return Err(Wait::Others(next_step(now, retry)));
            }
            Supply::Depth(_) => retry,
        };
        let rivals = self.rivals(resource);
        if self.is_stopping || since <= rivals.since && (is_reserved || tag - lead <= rivals.tag) {
            Ok(())
        } else {
            Err(Wait::Others(next_step(now, step)))
        }
    }

    /// The account's tag, how far it may be ahead, and what these units add to it.
    fn standing(&self, resource: usize, units: u64) -> (i128, i128, i128) {
        let Resource { lead_units, clock, .. } = self.limiter.resources[resource];
        let Account { stride, tags, .. } = &self.limiter.accounts[self.account];
        let lead = i128::from(lead_units.min(units * LEAD_IOS)) * stride;
        let charge = i128::from(units) * stride;
        (tags[resource].max(clock - LAG_LEADS * (lead + charge)), lead, charge)
    }

    fn advance(&mut self, resource: usize, units: u64) {
        let (rivals, (tag, lead, charge)) = (self.rivals(resource), self.standing(resource, units));
        let clock = &mut self.limiter.resources[resource].clock;
        *clock = tag.min(rivals.tag).max(*clock);
        // What an account gets beyond its turn, for its minimum, is not held against it later.
        let most = *clock + 2 * (lead + charge);
        self.limiter.accounts[self.account].tags[resource] = tag.min(most) + charge;
    }

    fn rivals(&mut self, resource: usize) -> Rivals {
        let Limiter { places, accounts, waiting, .. } = &*self.limiter;
        *self.rivals[resource].get_or_insert_with(|| {
            let mut rivals = Rivals { tag: i128::MAX, since: Ticks::MAX };
            for (index, place) in places.iter().enumerate().take_while(|_| *waiting > 0) {
                let Some(place) = place.as_ref().filter(|_| index != self.seat.0) else { continue };
                for other in place.waiting.iter().flatten().filter(|it| it.resource == resource) {
                    if place.account == self.account {
                        rivals.since = rivals.since.min(other.since);
                    } else {
                        rivals.tag = rivals.tag.min(accounts[place.account].tags[resource]);
                    }
                }
            }
            rivals
        })
    }
}
