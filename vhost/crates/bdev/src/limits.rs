//! The limits of bdevs and groups, as control threads set them.
//!
//! A change replaces a whole [`Budget`] and advances the [`generation`]. Each channel then builds
//! a new throttle for itself, so no control thread touches a queue.

use crate::promises::{self, Gate, PromiseKey, PromiseStatus, Registration};
use crate::{Bdev, Error, LimitError, Registry, generation};
use qos::{Limiter, Rate, Share, Spec};
use reactor::clock;
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

/// The depth of a group that has neither a depth nor a rate, so that there is something to share.
const DEFAULT_DEPTH: u32 = 128;

/// How many calls of [`suspended`] are under way.
static SUSPENSIONS: AtomicU64 = AtomicU64::new(0);

/// Lifts every limit for the length of `work`, which waits for all requests to end.
pub fn suspended<T>(work: impl FnOnce() -> T) -> T {
    SUSPENSIONS.fetch_add(1, Ordering::Relaxed);
    generation::advance();
    let result = work();
    SUSPENSIONS.fetch_sub(1, Ordering::Relaxed);
    generation::advance();
    result
}

/// What the queues under one limit share. On the I/O path its lock is only ever tried.
#[repr(align(128))]
pub(crate) struct Budget {
    pub spec: Spec,
    pub limiter: Mutex<Limiter>,
    /// Counted only if there is a depth.
    pub in_flight: AtomicU64,
}

impl Budget {
    pub fn new(spec: Spec) -> Arc<Self> {
        let limiter = Mutex::new(Limiter::new(&spec, clock::rate()));
        Arc::new(Self { spec, limiter, in_flight: AtomicU64::new(0) })
    }
}

/// A bdev's settings.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Policy {
    pub own: Spec,
    pub group: Option<String>,
    pub share: Share,
    /// The latency that 99% of its reads and writes are promised. Zero means no promise.
    pub p99_us: u32,
}

#[derive(Default)]
struct Applied {
    policy: Policy,
    own: Option<Arc<Budget>>,
    group: Option<Arc<Budget>>,
    /// What the volumes of a store on this bdev share.
    pool: Option<Group>,
    promise: Option<Registration>,
}

/// The limits that apply to one bdev, and its counts of throttled requests.
#[derive(Default)]
pub struct Limits {
    applied: Mutex<Applied>,
    /// The requests that had to wait, and for how long in all.
    pub throttled_ios: AtomicU64,
    pub throttled_ticks: AtomicU64,
}

impl Limits {
    pub fn policy(&self) -> Policy {
        self.applied.lock().unwrap().policy.clone()
    }

    /// The limit of the pool on this bdev: what was asked for, and the depth in force.
    pub fn pool(&self) -> Option<(Spec, u32)> {
        self.applied.lock().unwrap().pool.as_ref().map(|(spec, it)| (*spec, it.spec.depth))
    }

    pub fn promise(&self) -> Option<PromiseStatus> {
        self.applied.lock().unwrap().promise.as_ref().map(Registration::status)
    }

    pub(crate) fn promise_key(&self) -> Option<PromiseKey> {
        self.applied.lock().unwrap().promise.as_ref().map(|it| it.0.clone())
    }
}

/// One limit that a request has to pass, and the account that it is charged to.
pub(crate) struct Charge {
    pub budget: Arc<Budget>,
    /// The id of the bdev that pays.
    pub account: u64,
    pub share: Share,
    /// Whether no other bdev pays from the budget.
    pub is_own: bool,
}

impl PartialEq for Charge {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.budget, &other.budget)
            && (self.account, self.share) == (other.account, other.share)
    }
}

/// Everything that a request to a bdev passes, in order.
#[derive(Default)]
pub(crate) struct Rules {
    pub limits: Vec<Charge>,
    pub promise: Option<PromiseKey>,
    /// These come last, so that no request keeps a place at the drive while a limit delays it.
    pub gates: Vec<(Charge, Arc<Gate>)>,
}

/// Which rules a channel is under.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    All,
    LimitsOnly,
    Nothing,
}

impl Rules {
    pub fn of(bdev: &Bdev, scope: Scope) -> Self {
        if scope == Scope::Nothing || SUSPENSIONS.load(Ordering::Relaxed) > 0 {
            return Self::default();
        }
        let limits = charges(bdev);
        if scope == Scope::LimitsOnly {
            return Self { limits, ..Self::default() };
        }
        // The backlog of a group or a pool may wait at a gate, so minimums and weights hold there.
        let mut shares = bdev.stack().map(|layer| layer.limits().policy().share);
        let share = shares.find(|it| *it != Share::default()).unwrap_or_default();
        let gates = promises::gates_before(bdev).into_iter().map(|gate| {
            (Charge { budget: gate.budget.clone(), account: bdev.id(), share, is_own: false }, gate)
        });
        Self { limits, promise: promises::promise_of(bdev), gates: gates.collect() }
    }

    pub fn is_empty(&self) -> bool {
        self.limits.is_empty() && self.promise.is_none() && self.gates.is_empty()
    }
}

/// The limits that a request to a bdev passes, in order. A base's limits apply to everything that
/// is built on it.
fn charges(bdev: &Bdev) -> Vec<Charge> {
    let mut charges: Vec<Charge> = Vec::new();
    // For each base, by id: the id and share of the bdev that is built on it.
    let mut users = HashMap::new();
    for layer in bdev.stack() {
        let Applied { policy, own, group, pool, .. } = &*layer.limits().applied.lock().unwrap();
        users.extend(layer.bases().iter().map(|base| (base.id(), (layer.id(), policy.share))));
        // Each volume pays for itself, with its own minimum and weight.
        if let (Some(&(account, share)), Some((_, budget))) = (users.get(&layer.id()), pool) {
            charges.push(Charge { budget: budget.clone(), account, share, is_own: false });
        }
        if let Some(budget) = own.clone() {
            let (account, is_own) = (bdev.id(), layer.id() == bdev.id());
            charges.push(Charge { budget, account, share: Share::default(), is_own });
        }
        if let Some(budget) = group.clone()
            && !charges.iter().any(|it| Arc::ptr_eq(&it.budget, &budget))
        {
            charges.push(Charge {
                budget,
                account: layer.id(),
                share: policy.share,
                is_own: false,
            });
        }
    }
    // A request keeps its place in one depth while it waits for the next. To avoid a deadlock, all
    // channels take the depths in the same order.
    charges.sort_by_key(|it| (it.budget.spec.depth > 0).then_some(Arc::as_ptr(&it.budget)));
    charges
}

/// The spec that was asked for, and the budget made from it, which may have a default depth.
type Group = (Spec, Arc<Budget>);

/// The groups by name. Its lock puts all changes of limits in one order.
#[derive(Default)]
pub struct Groups(Mutex<BTreeMap<String, Group>>);

fn no_group(name: &str) -> Error {
    LimitError::NoGroup(name.into()).into()
}

/// The bdevs in a group.
pub fn members(bdevs: &Registry, group: &str) -> Vec<Arc<Bdev>> {
    let is_member = |bdev: &Arc<Bdev>| bdev.limits().policy().group.as_deref() == Some(group);
    bdevs.list().into_iter().filter(is_member).collect()
}

/// The volumes of the store on `device`.
pub fn volumes(bdevs: &Registry, device: &Arc<Bdev>) -> Vec<Arc<Bdev>> {
    let is_on_it = |bdev: &Arc<Bdev>| bdev.bases().iter().any(|it| Arc::ptr_eq(it, device));
    bdevs.list().into_iter().filter(is_on_it).collect()
}

fn shared_budget(spec: Spec) -> Arc<Budget> {
    let is_open = spec.depth == 0 && spec.rates.is_empty();
    Budget::new(if is_open { Spec { depth: DEFAULT_DEPTH, ..spec } } else { spec })
}

fn pool_of(bdev: &Bdev) -> Option<(&Arc<Bdev>, Spec)> {
    bdev.bases().iter().find_map(|device| Some((device, device.limits().pool()?.0)))
}

/// Resets a bdev's minimum and weight if it is no longer in a group or a limited pool.
fn drop_idle_share(bdev: &Bdev) {
    if pool_of(bdev).is_none() {
        let policy = &mut bdev.limits().applied.lock().unwrap().policy;
        policy.share = policy.group.as_ref().map_or(Share::default(), |_| policy.share);
    }
}

fn leave_group(bdev: &Bdev) {
    let applied = &mut *bdev.limits().applied.lock().unwrap();
    (applied.policy.group, applied.group) = (None, None);
}

fn minimum_of(bdev: &Arc<Bdev>) -> u128 {
    bdev.limits().policy().share.min_ios_per_sec.into()
}

/// `whose` names the group or the pool.
fn check_minimums(whose: &str, spec: &Spec, sum: u128) -> Result<(), Error> {
    let is_short = |&(rate, limit): &(Rate, u64)| {
        matches!(rate, Rate::Ios | Rate::ReadIos | Rate::WriteIos) && u128::from(limit) < sum
    };
    spec.rates.iter().find(is_short).map_or(Ok(()), |(rate, limit)| {
        Err(LimitError::MinimumsTooHigh { whose: whose.into(), sum, rate, limit }.into())
    })
}

impl Groups {
    /// Each group's name, what was asked for, and the depth in force.
    pub fn list(&self) -> Vec<(String, Spec, u32)> {
        let groups = self.0.lock().unwrap();
        groups.iter().map(|(name, (spec, it))| (name.clone(), *spec, it.spec.depth)).collect()
    }

    /// Creates or changes a group. `absent` gives the sum of the minimums of a group's members
    /// that are down now and will be back.
    pub fn set(
        &self,
        bdevs: &Registry,
        name: &str,
        absent: impl Fn(&str) -> u128,
        change: impl FnOnce(&mut Spec),
    ) -> Result<(), Error> {
        crate::device::check_name(name, "group")?;
        let mut groups = self.0.lock().unwrap();
        let old = groups.get(name).map(|&(spec, _)| spec);
        let (mut spec, members) = (old.unwrap_or_default(), members(bdevs, name));
        change(&mut spec);
        check_minimums(
            &format!("group {name:?}"),
            &spec,
            members.iter().map(minimum_of).sum::<u128>() + absent(name),
        )?;
        if old != Some(spec) {
            let budget = shared_budget(spec);
            for member in members {
                member.limits().applied.lock().unwrap().group = Some(budget.clone());
            }
            groups.insert(name.into(), (spec, budget));
            generation::advance();
        }
        Ok(())
    }

    /// Sets or changes the limit of the pool on `device`.
    pub fn set_pool(
        &self,
        bdevs: &Registry,
        device: &Arc<Bdev>,
        change: impl FnOnce(&mut Spec),
    ) -> Result<(), Error> {
        let _in_order = self.0.lock().unwrap();
        let old = device.limits().pool().map(|(spec, _)| spec);
        let mut spec = old.unwrap_or_default();
        change(&mut spec);
        check_minimums("the pool", &spec, volumes(bdevs, device).iter().map(minimum_of).sum())?;
        if old != Some(spec) {
            device.limits().applied.lock().unwrap().pool = Some((spec, shared_budget(spec)));
            generation::advance();
        }
        Ok(())
    }

    /// Returns whether the pool on `device` had a limit.
    pub fn clear_pool(&self, bdevs: &Registry, device: &Arc<Bdev>) -> bool {
        let _in_order = self.0.lock().unwrap();
        let old = device.limits().applied.lock().unwrap().pool.take();
        volumes(bdevs, device).iter().for_each(|it| drop_idle_share(it));
        generation::advance();
        old.is_some()
    }

    /// Turns a group into the limit of the pool on `device`. Its members keep their shares.
    pub fn make_pool_limit(&self, bdevs: &Registry, name: &str, device: &Bdev) {
        let mut groups = self.0.lock().unwrap();
        device.limits().applied.lock().unwrap().pool = groups.remove(name);
        members(bdevs, name).iter().for_each(|it| leave_group(it));
        generation::advance();
    }

    /// A group with members is refused, unless they are to be released.
    pub fn delete(&self, bdevs: &Registry, name: &str, release: bool) -> Result<(), Error> {
        let mut groups = self.0.lock().unwrap();
        for member in members(bdevs, name).iter().filter(|_| release) {
            leave_group(member);
            drop_idle_share(member);
            generation::advance();
        }
        if let Some(member) = members(bdevs, name).first() {
            let (group, member) = (name.into(), member.name().into());
            return Err(LimitError::GroupNotEmpty { group, member }.into());
        }
        groups.remove(name).map(drop).ok_or_else(|| no_group(name))
    }

    /// Changes a bdev's settings.
    pub fn apply(
        &self,
        bdevs: &Registry,
        bdev: &Arc<Bdev>,
        absent: impl Fn(&str) -> u128,
        change: impl FnOnce(&mut Policy),
    ) -> Result<(), Error> {
        let groups = self.0.lock().unwrap();
        let mut policy = bdev.limits().policy();
        change(&mut policy);
        let (name, Share { weight, min_ios_per_sec }) = (bdev.name(), policy.share);
        if !(1..=Share::MAX_WEIGHT).contains(&weight) {
            return Err(LimitError::BadWeight { bdev: name.into(), weight: weight.into() }.into());
        }
        let p99_us = policy.p99_us;
        if p99_us > 0 && !promises::P99_US.contains(&p99_us) {
            return Err(LimitError::BadPromise { bdev: name.into(), p99_us }.into());
        }
        let pool = pool_of(bdev);
        if let Some((device, spec)) = &pool {
            let others = volumes(bdevs, device).into_iter().filter(|it| !Arc::ptr_eq(it, bdev));
            let sum: u128 = others.map(|it| minimum_of(&it)).sum();
            check_minimums("its pool", spec, sum + u128::from(min_ios_per_sec))?;
        }
        let group = match &policy.group {
            None if policy.share != Share::default() && pool.is_none() => {
                return Err(LimitError::NothingToShare(name.into()).into());
            }
            None => None,
            Some(group) => {
                let (spec, budget) = groups.get(group).ok_or_else(|| no_group(group))?;
                let others = members(bdevs, group).into_iter().filter(|it| !Arc::ptr_eq(it, bdev));
                let sum: u128 = others.map(|it| minimum_of(&it)).sum();
                check_minimums(
                    &format!("group {group:?}"),
                    spec,
                    sum + absent(group) + u128::from(min_ios_per_sec),
                )?;
                Some(budget.clone())
            }
        };
        let mut applied = bdev.limits().applied.lock().unwrap();
        if applied.policy.own != policy.own {
            applied.own = (!policy.own.rates.is_empty()).then(|| Budget::new(policy.own));
        }
        if applied.policy.p99_us != p99_us {
            applied.promise = (p99_us > 0).then(|| Registration::new(bdev, p99_us));
        }
        (applied.policy, applied.group) = (policy, group);
        generation::advance();
        Ok(())
    }
}
