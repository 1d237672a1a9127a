//! A target inside another program, such as fio or `penstock-perf`, which does I/O on the bdevs of
//! a configuration file itself. It serves no socket, and it writes only where no known data lives.

use crate::config_file::ConfigError;
use crate::resource::Subject;
use crate::target::{ConfigFile, Start, Target};
use bdev::{Access, Bdev, Blocking};
use dma::eal;
use lvol_bdev::signature;
use reactor::{CpuSet, Reactors};
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

/// How many bdevs a message about an unknown one lists.
const MAX_LISTED: usize = 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Memory(#[from] dma::Error),
    #[error(transparent)]
    Reactors(#[from] reactor::Error),
    /// A call of the configuration failed.
    #[error(transparent)]
    Load(rpc::Error),
    #[error("there is no bdev {name:?}; the configuration has {}", summarise(known))]
    UnknownBdev { name: String, known: Vec<String> },
    #[error("{0} is read-only; only read it, or choose another bdev")]
    ReadOnly(String),
    #[error("{name} is claimed by {holder}; write to a bdev on top of it")]
    Claimed { name: String, holder: String },
    #[error("{name} holds {found}, which writing would destroy; choose another, or {how_to_force}")]
    HoldsData { name: String, found: &'static str, how_to_force: &'static str },
    #[error(transparent)]
    Bdev(#[from] bdev::Error),
}

fn summarise(names: &[String]) -> String {
    match names.len() {
        0 => "none".into(),
        1..=MAX_LISTED => names.join(", "),
        _ => names[..MAX_LISTED].join(", ") + ", ...",
    }
}

/// What the program wants to do with a bdev.
#[derive(Debug, Clone, Copy)]
pub enum Purpose {
    Read,
    /// Refused if the bdev holds known data. The text says how the user can force it.
    Write(&'static str),
    Overwrite,
}

pub struct EmbeddedTarget {
    pub target: Arc<Target>,
    /// The bdevs that have passed the checks for writing. They are not checked again, because the
    /// program's own writes may look like known data.
    writable: Mutex<HashSet<String>>,
}

impl EmbeddedTarget {
    /// Makes the bdevs of a configuration, if there is one. The caller will do I/O on them from
    /// `threads` threads, and stores do their own on `core`. A process can do this once.
    pub fn open(
        path: Option<&Path>,
        core: usize,
        threads: usize,
        no_huge: bool,
    ) -> Result<Self, Error> {
        let log = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
        let _ = log.with_writer(std::io::stderr).with_target(false).try_init();
        let mut file = path.map(ConfigFile::read).transpose()?;
        if let Some(file) = &mut file {
            file.calls.retain(|(_, call)| !matches!(call.subject(), Some(Subject::Controller(_))));
        }
        eal::init(eal::Options { main_core: core, mem_size_mib: None, no_huge })?;
        let reactors = Reactors::start(&CpuSet::single(core), eal::register_thread)?;
        let target = Arc::new(Target::new(reactors, PathBuf::new(), Start::Given(file), None));
        target.drives.embedder_threads.store(threads, Ordering::Relaxed);
        if let Err(error) = target.initialise() {
            let _ = target.shut_down();
            return Err(Error::Load(error));
        }
        Ok(Self { target, writable: Mutex::default() })
    }

    /// Finds a bdev by its name, alias or UUID, if it is fit for that purpose.
    pub fn bdev(&self, name: &str, purpose: Purpose) -> Result<Arc<Bdev>, Error> {
        let bdev = self.target.bdevs.get(name).map_err(|_| {
            let known = self.target.bdevs.list().iter().map(|bdev| label(bdev)).collect();
            Error::UnknownBdev { name: name.into(), known }
        })?;
        let mut writable = self.writable.lock().unwrap();
        if matches!(purpose, Purpose::Read) || writable.contains(bdev.name()) {
            return Ok(bdev);
        }
        if bdev.read_only() {
            return Err(Error::ReadOnly(name.into()));
        }
        // The configuration never changes, so a bdev that is free now stays free.
        if let Err(bdev::Error::Claimed { holder, .. }) = bdev.claim("a tool".into(), Access::Write)
        {
            return Err(Error::Claimed { name: name.into(), holder });
        }
        if let Purpose::Write(how_to_force) = purpose
            && let Some(found) =
                signature::find(&mut Blocking::open(&bdev, self.target.reactor())?)?
        {
            return Err(Error::HoldsData { name: name.into(), found, how_to_force });
        }
        writable.insert(bdev.name().into());
        Ok(bdev)
    }
}

/// What a user calls a bdev. A volume's name is its UUID, so its alias comes first.
pub fn label(bdev: &Bdev) -> String {
    bdev.alias().unwrap_or_else(|| bdev.name().into())
}
