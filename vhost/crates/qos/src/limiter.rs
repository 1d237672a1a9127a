//! The resources of one limit, and the accounts and queues that share them. Requests wait in their
//! own queues, and the limiter records only which resource each queue's oldest read and oldest
//! write wait for. So a queue that waits for one resource delays nobody at another.

mod session;

pub use session::{Request, Session, Wait};

use crate::bucket::{Bucket, CATCH_UP_MS};
use crate::{Lease, Load, Rate, Share, Spec, Ticks};

const MAX_RESOURCES: usize = Rate::ALL.len() + 1;
/// An account may run ahead of the others by at most this much time at the rate.
const LEAD_US: u64 = 250;
/// Under a depth limit, it may run ahead by the depth divided by this.
const LEADS_PER_DEPTH: u64 = 4;
/// When accounts compete, a large request pays for its bytes in instalments, each worth this much
/// time at the rate, so that other accounts get turns in between.
const INSTALMENT_US: u64 = 10_000;
const LEAST_INSTALMENT_BYTES: u64 = 128 << 10;
/// Beyond this many accounts, those that have no queue are reused.
const KEPT_ACCOUNTS: usize = 4096;
/// Identifies a queue that has joined a limiter.
#[derive(Debug, Clone, Copy)]
pub struct QueueId(usize);

enum Capacity {
    Rate(Rate, Bucket),
    Depth(u64),
}

struct Resource {
    capacity: Capacity,
    lead_units: u64,
    /// The resource's virtual time: the lowest tag among the competing accounts. It never
    /// decreases.
    clock: i128,
}

#[derive(Default)]
struct Account {
    key: u64,
    queue_count: usize,
    /// How much one unit of any resource adds to a tag. It is inversely proportional to the weight.
    stride: i128,
    min_ios_per_sec: u64,
    minimum: Option<Bucket>,
    /// For each resource, the account's start tag: the weighted service that it has received.
    tags: [i128; MAX_RESOURCES],
}

#[derive(Clone, Copy)]
struct Waiting {
    resource: usize,
    since: Ticks,
}

struct QueueState {
    account: usize,
    /// By direction.
    waiting: [Option<Waiting>; 2],
    /// The instalments that the oldest request of each direction has paid.
    paid_bytes: [u64; 2],
}

pub struct Limiter {
    resources: Vec<Resource>,
    accounts: Vec<Account>,
    queues: Vec<Option<QueueState>>,
    waiting: usize,
    instalment_bytes: u64,
    tick_rate: u64,
}

impl Limiter {
    /// `tick_rate` ticks pass in a second.
    pub fn new(spec: &Spec, tick_rate: u64) -> Self {
        let rates = spec.rates.iter().map(|(rate, per_second)| {
            let bucket = Bucket::new(per_second, spec.burst_ms.into(), tick_rate);
            (Capacity::Rate(rate, bucket), per_second / (1_000_000 / LEAD_US))
        });
        let depth = u64::from(spec.depth);
        let resources = rates
            .chain((depth > 0).then_some((Capacity::Depth(depth), depth / LEADS_PER_DEPTH)))
            .map(|(capacity, lead_units)| Resource { capacity, lead_units, clock: 0 })
            .collect();
        let bandwidths = [Rate::Bytes, Rate::ReadBytes, Rate::WriteBytes].map(|it| spec.rates[it]);
        let lowest = bandwidths.into_iter().filter(|&it| it > 0).min().unwrap_or(u64::MAX);
        let instalment_bytes = LEAST_INSTALMENT_BYTES.max(lowest / (1_000_000 / INSTALMENT_US));
        let (accounts, queues) = Default::default();
        Self { resources, accounts, queues, waiting: 0, instalment_bytes, tick_rate }
    }

    /// Adds a queue. Queues with the same `key` share an account, which uses the latest `share`.
    /// The account outlives them, so that a guest gains nothing by restarting a queue.
    pub fn join(&mut self, key: u64, share: Share) -> QueueId {
        let known = self.accounts.iter().position(|it| it.key == key);
        let account = known.unwrap_or_else(|| {
            let is_full = self.accounts.len() >= KEPT_ACCOUNTS;
            let spare = self.accounts.iter().position(|it| is_full && it.queue_count == 0);
            put(&mut self.accounts, spare, Account { key, ..Account::default() })
        });
        let Account { queue_count, stride, minimum, min_ios_per_sec: min, .. } =
            &mut self.accounts[account];
        (*queue_count, *stride) = (*queue_count + 1, (1 << 24) / i128::from(share.weight));
        if std::mem::replace(min, share.min_ios_per_sec) != *min {
            *minimum = (*min > 0).then(|| Bucket::new(*min, CATCH_UP_MS, self.tick_rate));
        }
        self.update_pacing();
        let free = self.queues.iter().position(Option::is_none);
        QueueId(put(
            &mut self.queues,
            free,
            Some(QueueState { account, waiting: [None; 2], paid_bytes: [0; 2] }),
        ))
    }

    pub fn leave(&mut self, queue: QueueId) {
        let state = self.queues[queue.0].take().expect("a queue leaves once");
        self.waiting -= state.waiting.iter().flatten().count();
        self.accounts[state.account].queue_count -= 1;
        self.update_pacing();
    }

    /// A burst of catching up goes to whoever asks first, regardless of weights. So it is paced
    /// when the weights differ.
    fn update_pacing(&mut self) {
        let mut strides = self.accounts.iter().filter(|it| it.queue_count > 0).map(|it| it.stride);
        let first = strides.next();
        let is_uneven = strides.any(|stride| Some(stride) != first);
        for resource in &mut self.resources {
            if let Capacity::Rate(_, bucket) = &mut resource.capacity {
                bucket.is_paced = is_uneven;
            }
        }
    }

    /// Changes the depth of a limiter that has one. Requests in flight beyond it just run out.
    #[inline]
    pub fn set_depth(&mut self, depth: u64) {
        if let Some(Resource { capacity: Capacity::Depth(old), lead_units, .. }) =
            self.resources.last_mut()
        {
            (*old, *lead_units) = (depth, depth / LEADS_PER_DEPTH);
        }
    }

    /// Admits a whole batch, or none of it, if nobody waits and there is enough of everything.
    #[inline]
    pub fn admit_all(&mut self, load: &Load, in_flight: u64, now: Ticks) -> bool {
        let has_enough = |resource: &Resource| match &resource.capacity {
            Capacity::Rate(rate, bucket) => bucket.covers(rate.cost(load), now),
            Capacity::Depth(depth) => in_flight + Rate::Ios.cost(load) <= *depth,
        };
        if self.waiting > 0 || !self.resources.iter().all(has_enough) {
            return false;
        }
        self.charge(load, now);
        true
    }

    /// Refills a lease, from those rates that have plenty saved.
    pub fn renew(&mut self, lease: &mut Lease, now: Ticks) {
        for (allowance, resource) in lease.0.iter_mut().zip(&mut self.resources) {
            if let Capacity::Rate(_, bucket) = &mut resource.capacity
                && bucket.covers(4 * allowance.full, now)
            {
                bucket.charge(
                    allowance.full - std::mem::replace(&mut allowance.left, allowance.full),
                    now,
                );
            }
        }
    }

    #[inline]
    fn charge(&mut self, load: &Load, now: Ticks) {
        for resource in &mut self.resources {
            if let Capacity::Rate(rate, bucket) = &mut resource.capacity {
                bucket.charge(rate.cost(load), now);
            }
        }
    }

    /// Begins to admit a queue's requests one by one. `in_flight` counts the requests of all
    /// queues.
    pub fn session(&mut self, queue: QueueId, in_flight: u64, now: Ticks) -> Session<'_> {
        let state = self.queues[queue.0].as_mut().expect("the queue has joined");
        self.waiting -= std::mem::take(&mut state.waiting).iter().flatten().count();
        let account = state.account;
        Session::new(self, queue, account, in_flight, now)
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
