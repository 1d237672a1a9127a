//! Gathers every RPC method and every section of the configuration into one table.
//!
//! A new module of methods is one line here. A new kind of bdev needs none, since those come from
//! [`backends::KINDS`].

mod pending;
mod sections;

use crate::methods::{
    bdevs, faults, framework, inspect, limits, lvols, nvme, nvmf, rbd, scheduler, scsi_state,
    tuning, vhost,
};
use crate::objects;
use crate::state_dir::StateDir;
use crate::target::{MethodTable, Start, Target};
use std::path::PathBuf;
use std::sync::LazyLock;

pub static TABLE: LazyLock<MethodTable> = LazyLock::new(|| {
    let mut methods = [
        framework::METHODS,
        bdevs::METHODS,
        faults::METHODS,
        inspect::METHODS,
        limits::METHODS,
        lvols::METHODS,
        nvme::METHODS,
        rbd::METHODS,
        vhost::METHODS,
        scheduler::METHODS,
        scsi_state::METHODS,
        nvmf::METHODS,
        objects::METHODS,
        pending::METHODS,
        tuning::METHODS,
    ]
    .concat();
    methods.extend(backends::KINDS.iter().flat_map(bdevs::methods_of_kind));
    MethodTable::new(methods, sections::SECTIONS, sections::calls_of)
});

impl Target {
    /// A target with nothing in it yet. [`Target::initialise`] loads `start`.
    pub fn new(
        reactors: reactor::Reactors,
        socket_dir: PathBuf,
        start: Start,
        state_dir: Option<StateDir>,
    ) -> Self {
        Self::with_table(&TABLE, reactors, socket_dir, start, state_dir)
    }
}
