//! An allowance that one queue has paid for ahead. Far below a high limit, the queue then visits
//! the shared limiter only now and then.

use crate::{Load, Rate, Spec};

/// A lease is what its rate gives in a second, divided by this.
const PER_SECOND: u64 = 4000;
/// Below these, a lease would hardly cover one batch.
const LEAST_IOS: u64 = 64;
const LEAST_BYTES: u64 = LEAST_IOS * 4096;

pub(crate) struct Term {
    pub rate: Rate,
    pub full: u64,
    pub left: u64,
}

/// One term for each rate of a limiter, in its order. With none, it covers nothing.
pub struct Lease(pub(crate) Vec<Term>);

impl Lease {
    pub fn new(spec: &Spec) -> Self {
        let term = |(rate, per_second): (Rate, u64)| {
            let least = rate.cost(&Load { ios: [LEAST_IOS; 2], bytes: [LEAST_BYTES; 2] });
            let full = per_second / PER_SECOND;
            (full >= least && spec.depth == 0).then_some(Term { rate, full, left: 0 })
        };
        Self(spec.rates.iter().map(term).collect::<Option<_>>().unwrap_or_default())
    }

    #[inline]
    pub fn covers(&self, load: &Load) -> bool {
        !self.0.is_empty() && self.0.iter().all(|term| term.rate.cost(load) <= term.left)
    }

    /// The load must be covered.
    #[inline]
    pub fn pay(&mut self, load: &Load) {
        self.0.iter_mut().for_each(|term| term.left -= term.rate.cost(load));
    }
}
