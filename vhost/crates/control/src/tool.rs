//! The bdevs of a configuration file, for a program that does I/O on them itself. It serves no
//! socket, and it writes only where nothing else lives.

use crate::{Start, Target, config};
use bdev::{Access, Bdev, Blocking};
use dma::eal;
use lvol_bdev::signature;
use reactor::{CpuSet, Pool};
use std::collections::HashSet;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

/// How many bdevs a message about an unknown one lists.
const LISTED: usize = 20;

#[derive(Debug, Clone, Copy)]
pub enum Use {
    Read,
    /// Refused if the bdev holds known data. The text says how the user can force it.
    Write(&'static str),
    Overwrite,
}

pub struct Tool {
    pub target: Arc<Target>,
    /// The bdevs that were found fit for writing, which may since have been written with anything.
    approved: Mutex<HashSet<String>>,
}

impl Tool {
    /// Makes the bdevs of a configuration, if there is one. `threads` of the caller's will
    /// do I/O on them, and stores do their own on `core`. A process can do this once.
    pub fn open(
        path: Option<&Path>,
        core: usize,
        threads: usize,
        no_huge: bool,
    ) -> Result<Self, Box<dyn Error>> {
        let log = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
        let _ = log.with_writer(std::io::stderr).with_target(false).try_init();
        let mut file = path.map(config::File::read).transpose()?;
        if let Some(file) = &mut file {
            file.steps.retain(|step| !step.method.name.contains("vhost_"));
        }
        eal::init(eal::Options { main_core: core, mem_size_mib: None, no_huge })?;
        let pool = Pool::start(&CpuSet::single(core), eal::register_thread)?;
        let target = Arc::new(Target::new(pool, PathBuf::new(), Start::Given(file), None));
        target.drives.tool_threads.store(threads, Ordering::Relaxed);
        if let Err(error) = target.initialise() {
            let _ = target.shut_down();
            return Err(error.into());
        }
        Ok(Self { target, approved: Mutex::default() })
    }

    /// Finds a bdev by its name, alias or UUID, if it is fit for that use.
    pub fn bdev(&self, name: &str, purpose: Use) -> Result<Arc<Bdev>, String> {
        let bdev = self.target.bdevs.get(name).map_err(|_| self.unknown(name))?;
        let mut approved = self.approved.lock().unwrap();
        if matches!(purpose, Use::Read) || approved.contains(bdev.name()) {
            return Ok(bdev);
        }
        if bdev.read_only() {
            return Err(format!("{name} is read-only; only read it, or choose another bdev"));
        }
        // The configuration never changes, so a bdev that is free now stays free.
        if let Err(bdev::Error::Claimed { holder, .. }) = bdev.claim("a tool".into(), Access::Write)
        {
            return Err(format!("{name} is claimed by {holder}; write to a bdev on top of it"));
        }
        if let Use::Write(how_to_force) = purpose {
            let found = Blocking::open(&bdev, self.target.reactor())
                .and_then(|mut device| signature::find(&mut device));
            if let Some(found) = found.map_err(|error| error.to_string())? {
                return Err(format!(
                    "{name} holds {found}, which writing would destroy; choose another, or \
                     {how_to_force}"
                ));
            }
        }
        approved.insert(bdev.name().into());
        Ok(bdev)
    }

    fn unknown(&self, name: &str) -> String {
        let mut names: Vec<_> = self.target.bdevs.list().iter().map(|bdev| label(bdev)).collect();
        if names.len() > LISTED {
            names.splice(LISTED.., ["...".into()]);
        }
        let known = if names.is_empty() { "none".into() } else { names.join(", ") };
        format!("there is no bdev {name:?}; the configuration has {known}")
    }
}

/// What a user calls a bdev: a volume's name is its UUID, so its alias comes first.
pub fn label(bdev: &Bdev) -> String {
    bdev.alias().unwrap_or_else(|| bdev.name().into())
}
