//! Rate limiting and fair sharing: decides when a request may start.
//!
//! A [`Limiter`] guards up to seven resources: six rates, and the number of requests in flight.
//! Each queue joins it and gets a [`QueueId`]. The queues of one disk share an account, and
//! accounts compete for the resources by weight. A [`Promise`] finds the number of requests in
//! flight to which a disk's neighbours must be held for the sake of its latency.
//!
//! The crate has no clock, thread or lock of its own, so a simulation can drive it.

#![forbid(unsafe_code)]

mod bucket;
mod lease;
mod limiter;
mod promise;
mod spec;

pub use lease::Lease;
pub use limiter::{Limiter, QueueId, Request, Session, Wait};
pub use promise::{Promise, PromiseState, Sample};
pub use spec::{Direction, Load, Rate, Rates, Share, Spec};

/// A reading of the caller's clock.
pub type Ticks = u64;
