//! `penstock-perf bdev`: requests go through a channel and a reactor, as a guest's do.

use std::collections::HashSet;
use std::error::Error;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bdev::{Bdev, Channel, Io, Status};
use clap::Args;
use control::embedded::{EmbeddedTarget, Purpose, label};
use reactor::{Ticks, Waker};

use super::error::Failure;
use super::{Common, Port};
use crate::report::Report;

#[derive(Args)]
pub struct Flags {
    /// A configuration from save_config. Its vhost controllers are left out
    #[arg(short = 'c', long, visible_alias = "config", value_name = "FILE")]
    json: PathBuf,

    /// The bdevs to drive [default: each that nothing else is built on]
    #[arg(short = 'T', long = "bdev", value_name = "NAME", num_args = 1..)]
    bdevs: Vec<String>,

    #[command(flatten)]
    pub common: Common,
}

pub fn run(flags: &Flags, interrupted: &AtomicBool) -> Result<Report, Box<dyn Error>> {
    let tool = flags.common.open_tool(Some(&flags.json))?;
    super::run_load::<Channel>(&flags.common, &tool, choose(flags, &tool), interrupted)
}

fn choose(flags: &Flags, tool: &EmbeddedTarget) -> Result<Vec<(Arc<Bdev>, ())>, Failure> {
    let purpose = flags.common.purpose();
    let mut names = flags.bdevs.clone();
    if names.is_empty() {
        let fits = |bdev: &&Arc<Bdev>| {
            bdev.holders().is_empty() && (matches!(purpose, Purpose::Read) || !bdev.read_only())
        };
        names.extend(tool.target.bdevs.list().iter().filter(fits).map(|bdev| label(bdev)));
    }
    if names.is_empty() {
        return Err(Failure::NoBdev(flags.json.clone()));
    }
    let mut seen = HashSet::new();
    let open =
        |name: &String| match tool.bdev(name, purpose).map_err(|it| Failure::Open(it.into()))? {
            bdev if seen.insert(bdev.uuid()) => Ok((bdev, ())),
            _ => Err(Failure::Duplicate(name.clone())),
        };
    names.iter().map(open).collect()
}

impl Port for Channel {
    type Key = ();
    const PROTOCOL: &str = "bdev";
    const NEEDS_REACTOR: bool = true;

    fn open(bdev: &Arc<Bdev>, (): &()) -> Result<Self, String> {
        Channel::open(bdev, false, &Waker::new()).map_err(|error| error.to_string())
    }

    #[inline]
    fn push(&mut self, io: Io, now: Ticks) {
        Channel::push(self, io, now);
    }

    #[inline]
    fn submit(&mut self) {
        Channel::submit(self);
    }

    #[inline]
    fn reap(&mut self, now: Ticks, mut finish: impl FnMut(Io, Status)) {
        Channel::reap(self, now, |io| {
            let status = io.status();
            finish(io, status);
        });
    }
}
