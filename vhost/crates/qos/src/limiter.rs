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
/// Among several accounts, a request pays for its bytes in parts of this much of a rate before it
/// starts, so that others get their turns in between.
const INSTALMENT_US: u64 = 10_000;
const LEAST_INSTALMENT_BYTES: u64 = 128 << 10;
/// Beyond so many, accounts without seats are forgotten.
const KEPT_ACCOUNTS: usize = 4096;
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

#[derive(Default)]
struct Account {
    key: u64,
    seats: usize,
    /// What a unit of any resource adds to a tag.
    stride: i128,
    min_ios_per_sec: u64,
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
    /// What the oldest request of each direction has paid.
    paid_bytes: [u64; 2],
}

pub struct Limiter {
    resources: Vec<Resource>,
    accounts: Vec<Account>,
    places: Vec<Option<Place>>,
    waiting: usize,
    instalment_bytes: u64,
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
        let bandwidths = [Rate::Bytes, Rate::ReadBytes, Rate::WriteBytes].map(|it| spec.rates[it]);
        let lowest = bandwidths.into_iter().filter(|&it| it > 0).min().unwrap_or(u64::MAX);
        let instalment_bytes = LEAST_INSTALMENT_BYTES.max(lowest / (1_000_000 / INSTALMENT_US));
        let (accounts, places) = Default::default();
        Self { resources, accounts, places, waiting: 0, instalment_bytes, tick_rate }
    }

    /// Seats with the same `key` share an account, which takes the latest `share`. It outlives
    /// them, so that a guest gains nothing by restarting a queue.
    pub fn join(&mut self, key: u64, share: Share) -> Seat {
        let known = self.accounts.iter().position(|it| it.key == key);
        let account = known.unwrap_or_else(|| {
            let is_full = self.accounts.len() >= KEPT_ACCOUNTS;
            let spare = self.accounts.iter().position(|it| is_full && it.seats == 0);
            put(&mut self.accounts, spare, Account { key, ..Account::default() })
        });
        let Account { seats, stride, minimum, min_ios_per_sec: min, .. } =
            &mut self.accounts[account];
        (*seats, *stride) = (*seats + 1, (1 << 24) / i128::from(share.weight));
        if std::mem::replace(min, share.min_ios_per_sec) != *min {
            *minimum = (*min > 0).then(|| Bucket::new(*min, CATCH_UP_MS, self.tick_rate));
        }
        self.compare_weights();
        let free = self.places.iter().position(Option::is_none);
        Seat(put(
            &mut self.places,
            free,
            Some(Place { account, waiting: [None; 2], paid_bytes: [0; 2] }),
        ))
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

fn parts(bytes: u64) -> u64 {
    bytes.div_ceil(PART_BYTES).max(1)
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
    /// Lets requests start early and out of turn. Later ones wait for what these have used, so it
    /// is only for a limiter with one account.
    pub fn hurry(&mut self) {
        self.is_stopping = true;
    }

    pub fn admit(&mut self, request: Request) -> Result<(), Wait> {
        let (way, instalment) = (request.direction as usize, self.limiter.instalment_bytes);
        loop {
            let left = request.bytes - self.place().paid_bytes[way];
            let is_last = left <= instalment || self.limiter.accounts.len() == 1;
            let mut load = Load::default();
            (load.ios[way], load.bytes[way]) = if is_last { (1, left) } else { (0, instalment) };
            self.pay(request, &load)?;
            if is_last {
                self.place().paid_bytes[way] = 0;
                self.in_flight += 1;
                return Ok(());
            }
            self.place().paid_bytes[way] += instalment;
        }
    }

    fn place(&mut self) -> &mut Place {
        self.limiter.places[self.seat.0].as_mut().expect("the seat is taken")
    }

    /// Charges all of a request or a part of it, if each resource allows that.
    fn pay(&mut self, request: Request, load: &Load) -> Result<(), Wait> {
        let (now, ios) = (self.now, Rate::Ios.cost(load));
        let cost = |resource: &Resource| match resource.supply {
            Supply::Rate(rate, _) => rate.cost(load),
            Supply::Depth(_) => ios * parts(request.bytes),
        };
        let minimum_due = self.limiter.accounts[self.account].minimum.as_ref().map(Bucket::due);
        let is_reserved = minimum_due.is_some_and(|due| due <= now);

        for resource in 0..self.limiter.resources.len() {
            let units = cost(&self.limiter.resources[resource]);
            if units > 0
                && let Err(wait) = self.check(resource, units, request.since, is_reserved)
            {
                let waiting = Waiting { resource, since: request.since };
                let old = self.place().waiting[request.direction as usize].replace(waiting);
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
        self.limiter.charge(load, now);
        if is_reserved {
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
