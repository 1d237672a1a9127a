//! A whole target on its way to another process, in an upgrade. Guests stay connected throughout.
//!
//! While the guests are still served, the old process sends a *preview*: its configuration, its
//! open files and its sessions. The new one makes all that it can from those (`standby`). Only
//! then does the old one pause all I/O, give up what can have one holder only, such as stores and
//! drives, and send the little that has changed (`release`). The new one makes the rest and serves
//! (`take_over`). If that fails, the old one takes over from itself.

mod close;
mod error;
mod memory;
mod receive;
mod release;
mod standby;
mod take_over;
mod wire;

pub use error::HandoverError;
pub use release::Release;
pub use take_over::Handover;
