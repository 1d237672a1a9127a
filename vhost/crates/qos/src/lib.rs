//! Decides when a request may start. A [`Limiter`] guards up to seven resources: six rates and a
//! number of requests in flight. Queues take [`Seat`]s at it, and those of one disk share an
//! account.
//!
//! It has no clock, thread or lock of its own, so a simulation can drive it.

#![forbid(unsafe_code)]

mod bucket;
mod lease;
mod limiter;
mod spec;

pub use lease::Lease;
pub use limiter::{Limiter, Request, Seat, Session, Wait};
pub use spec::{Direction, Load, Rate, Rates, Share, Spec};

/// A reading of the caller's clock.
pub type Ticks = u64;
