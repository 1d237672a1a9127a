//! A lease is a small allowance that one queue has paid for in advance. A queue far below a high
//! limit spends from its lease, and so seldom needs the lock of the shared limiter.

use crate::{Load, Rate, Spec};

/// A lease holds one second's worth of its rate, divided by this.
const PER_SECOND: u64 = 4000;
/// Below these, a lease would hardly cover one batch.
const LEAST_IOS: u64 = 64;
const LEAST_BYTES: u64 = LEAST_IOS * 4096;

pub(crate) struct Allowance {
    pub rate: Rate,
    pub full: u64,
    pub left: u64,
}

/// One allowance for each rate of a limiter, in the same order. An empty lease covers nothing.
pub struct Lease(pub(crate) Vec<Allowance>);

impl Lease {
    pub fn new(spec: &Spec) -> Self {
        let allowance = |(rate, per_second): (Rate, u64)| {
            let least = rate.cost(&Load { ios: [LEAST_IOS; 2], bytes: [LEAST_BYTES; 2] });
            let full = per_second / PER_SECOND;
            (full >= least && spec.depth == 0).then_some(Allowance { rate, full, left: 0 })
        };
        Self(spec.rates.iter().map(allowance).collect::<Option<_>>().unwrap_or_default())
    }

    #[inline]
    pub fn covers(&self, load: &Load) -> bool {
        !self.0.is_empty()
            && self.0.iter().all(|allowance| allowance.rate.cost(load) <= allowance.left)
    }

    /// The load must be covered.
    #[inline]
    pub fn pay(&mut self, load: &Load) {
        self.0.iter_mut().for_each(|allowance| allowance.left -= allowance.rate.cost(load));
    }
}
