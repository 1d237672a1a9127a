//! Upgrade in place. Until the old process commits, the new one has changed no ring and removes no
//! socket, so it can be killed and the old one can go on.

mod error;
mod link;
mod new;
mod old;

pub use error::UpgradeError;
pub use new::{InheritedFiles, Predecessor};
pub use old::hand_over;

/// The flag by which a new process is told that its standard input leads to the old one.
pub const FLAG: &str = "--take-over";
