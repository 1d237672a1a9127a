//! Methods for the saved calls that could not be restored.

use crate::errors::{bdev_error, not_found};
use crate::objects;
use crate::params::params;
use crate::resource::Resource;
use crate::retry::{Retry, retry_pending};
use crate::save::save;
use crate::target::{Method, PendingCall, Reply, Target};
use backends::file;
use backends::rbd::without_keys;
use rpc::Error;
use serde_json::{Value, json};
use std::sync::Arc;

pub const METHODS: &[Method] = &[
    Method::query("penstock_state_get_pending", list),
    Method::action("penstock_state_retry", retry),
    Method::action("penstock_state_forget", forget),
    Method::action("penstock_state_accept_file", accept_file),
];

fn check_keeps_state(target: &Target) -> Result<(), Error> {
    let text = "penstockd keeps no state; start it with --state-dir";
    target.state_dir.as_ref().map(drop).ok_or_else(|| Error::new(Error::INVALID_STATE, text))
}

fn list(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {});
    let describe = |PendingCall { call, error }| {
        let (method, params) = (call.method.name, without_keys(call.params));
        json!({"method": method, "params": params, "error": error.message})
    };
    Ok(target.pending.list().into_iter().map(describe).collect())
}

/// Returns what is still pending.
fn retry(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {});
    check_keeps_state(target)?;
    retry_pending(target, Retry::All);
    save(target)?;
    objects::run_due_cleanups(target);
    list(target, Value::Null)
}

/// Drops the pending calls that have `name` as a parameter. Returns what is still pending.
fn forget(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String });
    check_keeps_state(target)?;
    let no_retry = target.pending.pause_retries(&[&name])?;
    let forgotten = target.pending.take(|call| call.mentions(&name));
    drop(no_retry);
    if forgotten.is_empty() {
        let text = format!("no pending call names {name:?}; penstock_state_get_pending lists them");
        return Err(not_found(text));
    }
    save(target)?;
    list(target, Value::Null)
}

/// Has a pending bdev take the file or device that is at its path now, or at `filename`.
fn accept_file(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String, filename: Option<String> });
    let bdev = Resource::Bdev(name.clone());
    let opens_its_file = |PendingCall { call, .. }: &PendingCall| {
        call.params["filename"].is_string() && call.dependencies().provides.contains(&bdev)
    };
    {
        let _no_retry = target.pending.pause_retries(&[&name])?;
        let mut pending = target.pending.lock();
        let found = pending.iter_mut().find(|it| opens_its_file(it)).ok_or_else(|| {
            not_found(format!(
                "{name:?} is not an aio or uring bdev that is down; penstock_state_get_pending \
                 lists those, and a file can be replaced only while penstockd is stopped"
            ))
        })?;
        let saved = &mut found.call.params;
        let filename = filename.as_deref().or(saved["filename"].as_str());
        let filename = file::absolute(filename.unwrap_or_default()).map_err(bdev_error)?;
        let identity = file::Identity::at(filename.as_ref())
            .map_err(|it| bdev_error(bdev::Error::os(format!("cannot open {filename:?}"), it)))?;
        (saved["filename"], saved["identity"]) = (filename.into(), json!(identity));
    }
    target.records().mark_replaced(&name);
    retry_pending(target, Retry::Safe);
    save(target)?;
    let still_pending = target.pending.list().into_iter().find(opens_its_file);
    still_pending.map_or(Ok(true.into()), |it| Err(it.error))
}
