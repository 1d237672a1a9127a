//! Calls SPDK's methods as the steps of a change or a clean-up. Nothing here saves.

use crate::client::run_directly;
use crate::errors::invalid;
use crate::methods::scsi_state;
use crate::records::Device;
use crate::resource::{Call, Subject};
use crate::target::{Footprint, Method, Reply, Target};
use rpc::Error;
use serde_json::Value;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

/// Calls a method, without the parameters that are null. It looks for no store on a new bdev.
pub fn call(target: &Arc<Target>, method: &str, mut params: Value) -> Reply {
    params.as_object_mut().into_iter().for_each(|all| all.retain(|_, value| !value.is_null()));
    let method = target.table.find(method)?;
    target.pending.check_not_reserved(method, &params)?;
    let subjects = subjects_altered_by(target, method, &params);
    let _untracked = subjects.is_none().then(|| target.unsaved.begin_untracked());
    let result = run_directly(target, method, params);
    // A subject with a before-image is noted by its change's commit.
    let before_images = target.before_images.lock();
    target.unsaved.note(subjects.into_iter().flatten().filter(|it| !before_images.contains(it)));
    result
}

/// The subjects whose saved calls a call may alter, or `None` if it may alter any.
fn subjects_altered_by(target: &Target, method: &Method, params: &Value) -> Option<Vec<Subject>> {
    match method.footprint {
        Footprint::Nothing => Some(Vec::new()),
        Footprint::Subject => Some(vec![method.subject_of(params)?]),
        Footprint::DeletedBdev => {
            let bdev = target.bdevs.get(params["name"].as_str()?).ok()?;
            let name = bdev.name();
            let is_plain =
                target.stores.on_bdev(&bdev).is_none() && !scsi_state::is_saved(target, name);
            is_plain.then(|| vec![Subject::Limit(name.into()), Subject::Device(name.into())])
        }
        Footprint::Anything => None,
    }
}

pub fn replay(target: &Arc<Target>, calls: &[Call]) -> Result<(), Error> {
    calls.iter().try_for_each(|(method, params)| call(target, method, params.clone()).map(drop))
}

/// The device that a call makes. It fails for a call whose result no pool or disk may own.
pub fn device_made_by(target: &Target, method: &str, params: &Value) -> Result<Device, Error> {
    let makers = || target.table.methods.iter().filter(|it| it.delete_method.is_some());
    makers().find(|it| it.name == method).and_then(|it| it.device_of(params)).ok_or_else(|| {
        let known = makers().map(|it| it.name).collect::<Vec<_>>().join(", ");
        invalid(format!("{method:?} makes no named device; give one of {known}, with a name"))
    })
}

/// Makes the creation, renaming or removal of a file durable.
pub fn sync_folder_of(path: &Path) -> std::io::Result<()> {
    File::open(path.parent().unwrap_or(path))?.sync_all()
}
