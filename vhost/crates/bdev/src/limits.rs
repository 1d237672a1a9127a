//! The limits of bdevs and groups, as control threads set them.
//!
//! A change replaces a whole [`Budget`] and raises one counter. Each channel compares that counter
//! once for each batch, which is all that limits cost while there are none.

use crate::{Bdev, Error, Registry};
use qos::{Limiter, Rate, Share, Spec};
use reactor::clock;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

/// The depth of a group that has neither a depth nor a rate, so that there is something to share.
const DEFAULT_DEPTH: u32 = 128;

/// Apart from anything that is written often.
#[repr(align(128))]
struct Changes {
    count: AtomicU64,
    suspensions: AtomicU64,
}

static CHANGES: Changes = Changes { count: AtomicU64::new(0), suspensions: AtomicU64::new(0) };

#[inline]
pub(crate) fn generation() -> u64 {
    // Pairs with `announce`.
    CHANGES.count.load(Ordering::Acquire)
}

fn announce() {
    CHANGES.count.fetch_add(1, Ordering::Release);
}

/// Lifts every limit for the length of `work`, which waits for all requests to end.
pub fn suspended<T>(work: impl FnOnce() -> T) -> T {
    CHANGES.suspensions.fetch_add(1, Ordering::Relaxed);
    announce();
    let result = work();
    CHANGES.suspensions.fetch_sub(1, Ordering::Relaxed);
    announce();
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
    fn new(spec: Spec) -> Arc<Self> {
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
}

#[derive(Default)]
struct Applied {
    policy: Policy,
    own: Option<Arc<Budget>>,
    group: Option<Arc<Budget>>,
}

/// A bdev's part of it all.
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
}

pub(crate) struct Duty {
    pub budget: Arc<Budget>,
    /// Who pays.
    pub account: u64,
    pub share: Share,
    /// Whether no other bdev pays from the budget.
    pub is_own: bool,
}

impl PartialEq for Duty {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.budget, &other.budget)
            && (self.account, self.share) == (other.account, other.share)
    }
}

/// What a request to a bdev passes, in order. A base's limits hold for all that is built on it.
pub(crate) fn duties(bdev: &Bdev) -> Vec<Duty> {
    let mut duties: Vec<Duty> = Vec::new();
    for layer in bdev.stack().take_while(|_| CHANGES.suspensions.load(Ordering::Relaxed) == 0) {
        let Applied { policy, own, group } = &*layer.limits().applied.lock().unwrap();
        if let Some(budget) = own.clone() {
            let (account, is_own) = (bdev.id(), layer.id() == bdev.id());
            duties.push(Duty { budget, account, share: Share::default(), is_own });
        }
        if let Some(budget) = group.clone()
            && !duties.iter().any(|it| Arc::ptr_eq(&it.budget, &budget))
        {
            duties.push(Duty { budget, account: layer.id(), share: policy.share, is_own: false });
        }
    }
    // A request keeps its place in one depth while it waits for the next, so all go in one order.
    duties.sort_by_key(|it| (it.budget.spec.depth > 0).then_some(Arc::as_ptr(&it.budget)));
    duties
}

/// The spec that was asked for, and the budget that it comes to.
type Group = (Spec, Arc<Budget>);

/// The groups by name. Its lock puts all changes of limits in one order.
#[derive(Default)]
pub struct Groups(Mutex<BTreeMap<String, Group>>);

fn no_group(name: &str) -> Error {
    Error::Invalid(format!("there is no group {name:?}; make it with penstock_qos_set_group"))
}

/// The bdevs in a group.
pub fn members(bdevs: &Registry, group: &str) -> Vec<Arc<Bdev>> {
    let is_member = |bdev: &Arc<Bdev>| bdev.limits().policy().group.as_deref() == Some(group);
    bdevs.list().into_iter().filter(is_member).collect()
}

fn minimum_of(bdev: &Arc<Bdev>) -> u128 {
    bdev.limits().policy().share.min_ios_per_sec.into()
}

fn check_minimums(group: &str, spec: &Spec, sum: u128) -> Result<(), Error> {
    let is_short = |&(rate, limit): &(Rate, u64)| {
        matches!(rate, Rate::Ios | Rate::ReadIos | Rate::WriteIos) && u128::from(limit) < sum
    };
    spec.rates.iter().find(is_short).map_or(Ok(()), |(rate, limit)| {
        Err(Error::Invalid(format!(
            "the minimums in group {group:?} would add up to {sum} IOPS, above its {} of {limit}; \
             lower a minimum or raise the limit",
            rate.key()
        )))
    })
}

impl Groups {
    /// Each group's name, what was asked for, and the depth in force.
    pub fn list(&self) -> Vec<(String, Spec, u32)> {
        let groups = self.0.lock().unwrap();
        groups.iter().map(|(name, (spec, it))| (name.clone(), *spec, it.spec.depth)).collect()
    }

    /// Makes or changes a group. `absent` gives the minimums in a group of bdevs that will be back.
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
        check_minimums(name, &spec, members.iter().map(minimum_of).sum::<u128>() + absent(name))?;
        if old != Some(spec) {
            let is_open = spec.depth == 0 && spec.rates.is_empty();
            let budget =
                Budget::new(if is_open { Spec { depth: DEFAULT_DEPTH, ..spec } } else { spec });
            for member in members {
                member.limits().applied.lock().unwrap().group = Some(budget.clone());
            }
            groups.insert(name.into(), (spec, budget));
            announce();
        }
        Ok(())
    }

    pub fn delete(&self, bdevs: &Registry, name: &str) -> Result<(), Error> {
        let mut groups = self.0.lock().unwrap();
        if let Some(member) = members(bdevs, name).first() {
            return Err(Error::Invalid(format!(
                "{} is in group {name:?}; take it out first, with a group of \"\"",
                member.name()
            )));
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
            let most = Share::MAX_WEIGHT;
            return Err(Error::Invalid(format!("{name}: give a weight from 1 to {most}")));
        }
        let group = match &policy.group {
            None if policy.share != Share::default() => {
                return Err(Error::Invalid(format!(
                    "{name} is in no group, so a minimum or a weight has nothing to divide; give \
                     a group too"
                )));
            }
            None => None,
            Some(group) => {
                let (spec, budget) = groups.get(group).ok_or_else(|| no_group(group))?;
                let others = members(bdevs, group).into_iter().filter(|it| !Arc::ptr_eq(it, bdev));
                let sum: u128 = others.map(|it| minimum_of(&it)).sum();
                check_minimums(group, spec, sum + absent(group) + u128::from(min_ios_per_sec))?;
                Some(budget.clone())
            }
        };
        let mut applied = bdev.limits().applied.lock().unwrap();
        if applied.policy.own != policy.own {
            applied.own = (!policy.own.rates.is_empty()).then(|| Budget::new(policy.own));
        }
        (applied.policy, applied.group) = (policy, group);
        announce();
        Ok(())
    }
}
