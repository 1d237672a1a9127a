//! `--state-dir`: the configuration on disk, replaced atomically after each change.
//!
//! A call that cannot be restored at start, as for a missing device, stays in the file as pending.
//! Its names stay reserved, so that no other data can take its place under a waiting VM.

use crate::client::Client;
use crate::config::{self, Step};
use crate::methods;
use crate::target::Target;
use nvme::fabrics::Endpoint;
use rpc::Error;
use serde_json::{Value, json};
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, RwLock};
use std::time::{Duration, Instant};

const FILE_NAME: &str = "config.json";
const NEW_FILE_NAME: &str = "config.json.new";

pub struct State {
    dir: PathBuf,
    /// The folder, open and locked against a second daemon.
    lock: File,
    /// The calls that could not be restored, each with its error.
    pending: Mutex<Vec<(Step, Error)>>,
    /// What the file holds. It is locked across a save or a retry.
    saved: Mutex<String>,
    /// Written across a retry, which may wait for a guest's commands.
    retrying: RwLock<()>,
}

/// The name that a call takes, if `other` would take it too or might.
fn clash<'a>(method: &str, params: &'a Value, other: &Step) -> Option<&'a str> {
    let same =
        |key| params.get(key).filter(|&value| other.params.get(key) == Some(value))?.as_str();
    let both = |part| method.contains(part) && other.method.name.contains(part);
    if both("_add_target") {
        let number = &params["scsi_target_num"];
        let takes_any = number.as_i64().is_some_and(i64::is_negative);
        same("ctrlr").filter(|_| takes_any || *number == other.params["scsi_target_num"])
    } else if both(methods::ADD_NAMESPACE) {
        let nsid = |params: &Value| params["namespace"]["nsid"].as_u64();
        same("nqn").filter(|_| nsid(params) == nsid(&other.params))
    } else if both("nvmf_create_subsystem") {
        same("nqn")
    } else if both("vhost_create_") {
        same("ctrlr")
    } else if both("_register_cluster") {
        same("name")
    } else {
        same("name").filter(|_| both("_create") || both("_attach_"))
    }
}

/// Whether the controller, subsystem or base bdev that a call builds on exists.
fn has_footing(target: &Target, step: &Step) -> bool {
    let param = |key| step.params.get(key)?.as_str();
    param("ctrlr").is_some_and(|name| target.controller(name).is_ok())
        || param("nqn").is_some_and(|name| target.nvmf.subsystem(name).is_ok())
        || step.method.base_param.and_then(param).is_some_and(|name| target.bdevs.get(name).is_ok())
}

fn mentions(params: &Value, name: &str) -> bool {
    let mut values = params.as_object().into_iter().flat_map(|params| params.values());
    values.any(|value| value == name || mentions(value, name))
}

/// Makes what it can of `steps`, and returns the rest.
pub fn run_all(
    target: &Arc<Target>,
    steps: Vec<Step>,
    mut after_each: impl FnMut(),
) -> Vec<(Step, Error)> {
    let mut client = Client::restoring(target.clone());
    let is_remote = |(step, _): &(Step, Error)| {
        step.method.name == methods::ATTACH
            && step.params["trtype"].as_str().is_some_and(Endpoint::is_fabric)
    };
    let (mut remotes, mut failed): (Vec<_>, Vec<_>) =
        steps.into_iter().map(|step| (step, Error::invalid_params(""))).partition(is_remote);
    let mut silent = Vec::new();
    // Again while that helps, since a call may need one that stands later.
    loop {
        let count = failed.len() + remotes.len() + silent.len();
        failed.retain_mut(|(step, error)| {
            client
                .run(step.method, step.params.clone())
                .map(|_| after_each())
                .map_err(|new| *error = new)
                .is_err()
        });
        if failed.len() + remotes.len() + silent.len() == count {
            // Last, since this daemon may be their target.
            attach_remotes(target, &mut remotes, &mut silent);
        }
        if failed.len() + remotes.len() + silent.len() == count {
            break;
        }
    }
    silent.into_iter().chain(remotes).chain(failed).collect()
}

/// Tries all at once, and moves those that are slow to fail to `silent`, so that targets which do
/// not answer cost one time-out together.
fn attach_remotes(
    target: &Arc<Target>,
    remotes: &mut Vec<(Step, Error)>,
    silent: &mut Vec<(Step, Error)>,
) {
    const SLOW: Duration = Duration::from_millis(500);
    let failures = crate::all_at_once(std::mem::take(remotes), |(step, _)| {
        let began = Instant::now();
        let error =
            Client::restoring(target.clone()).run(step.method, step.params.clone()).err()?;
        Some((step, error, began.elapsed() > SLOW))
    });
    for (step, error, is_slow) in failures.into_iter().flatten() {
        let list = if is_slow { &mut *silent } else { &mut *remotes };
        list.push((step, error));
    }
}

impl State {
    /// Makes and locks the folder. Returns it with the configuration in it, if there is one.
    pub fn open(dir: &Path) -> Result<(Self, Option<config::File>), String> {
        let open = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
            // So that the folder itself survives power loss.
            File::open(dir.join(".."))?.sync_all()?;
            File::open(dir)
        };
        let lock =
            open().map_err(|cause| format!("cannot use {dir:?}: {cause}; change --state-dir"))?;
        rustix::fs::flock(&lock, rustix::fs::FlockOperation::NonBlockingLockExclusive).map_err(
            |_| format!("another penstockd uses {dir:?}; stop it or change --state-dir"),
        )?;
        let path = dir.join(FILE_NAME);
        let file =
            path.try_exists().unwrap_or(true).then(|| config::File::read(&path)).transpose()?;
        Ok((Self::inherit(dir, lock.into()), file))
    }

    /// The folder whose `lock` is held already.
    pub fn inherit(dir: &Path, lock: OwnedFd) -> Self {
        Self {
            dir: dir.into(),
            lock: lock.into(),
            pending: Mutex::default(),
            saved: Mutex::default(),
            retrying: RwLock::default(),
        }
    }

    /// The lock, for a successor. It holds until both have closed it.
    pub fn share_lock(&self) -> io::Result<OwnedFd> {
        self.lock.try_clone().map(Into::into)
    }

    /// Makes what it can of `steps`, and keeps the rest as pending.
    pub fn restore(&self, target: &Arc<Target>, steps: Vec<Step>) {
        self.set_pending(run_all(target, steps, || ()));
    }

    pub(crate) fn set_pending(&self, failed: Vec<(Step, Error)>) {
        for (step, error) in &failed {
            tracing::error!(
                "{} is kept in the configuration but not served: {error}",
                step.method.name
            );
        }
        *self.pending.lock().unwrap() = failed;
    }

    pub fn retry(&self, target: &Arc<Target>) {
        let _retrying = self.retrying.write().unwrap();
        // No save may see a call both as pending and as done.
        let _saved = self.saved.lock().unwrap();
        let steps = self.pending.lock().unwrap().iter().map(|(step, _)| step.clone()).collect();
        self.restore(target, steps);
    }

    pub fn pending(&self) -> Vec<(Step, Error)> {
        self.pending.lock().unwrap().clone()
    }

    /// Drops the pending calls that have `name` as a parameter. Returns how many.
    pub fn forget(&self, name: &str) -> usize {
        let _saved = self.saved.lock().unwrap();
        self.pending
            .lock()
            .unwrap()
            .extract_if(.., |(step, _)| mentions(&step.params, name))
            .count()
    }

    /// Makes a change and saves it. It is refused if it would take a pending call's name, and if
    /// it deletes what a pending call builds on, that call goes too.
    pub fn change(
        &self,
        target: &Target,
        method: &str,
        params: Value,
        change: impl FnOnce(Value) -> Result<Value, Error>,
    ) -> Result<Value, Error> {
        let mut pending = self.pending();
        if let Some(name) = pending.iter().find_map(|(step, _)| clash(method, &params, step)) {
            let text = format!(
                "this would take a place of {name:?}, which is in the saved configuration but could \
                 not be restored; call penstock_state_retry once it is back, or penstock_state_forget"
            );
            return Err(Error::new(-libc::EEXIST, text));
        }
        pending.retain(|(step, _)| has_footing(target, step));
        let result = change(params);
        for (gone, _) in pending.iter().filter(|(step, _)| !has_footing(target, step)) {
            let is_gone =
                |step: &Step| step.method.name == gone.method.name && step.params == gone.params;
            self.pending.lock().unwrap().retain(|(step, _)| !is_gone(step));
        }
        // Saved after an error too: a waiting call's may come after this one's change is made.
        let saved = self.save(target);
        result.and_then(|value| saved.map(|()| value))
    }

    /// Makes and saves a change that a guest's command waits for, or during a retry does neither.
    pub fn change_now(&self, target: &Target, change: impl FnOnce()) -> Option<Result<(), Error>> {
        let _no_retry = self.retrying.try_read().ok()?;
        change();
        Some(self.save(target))
    }

    /// Makes the present configuration durable.
    pub fn save(&self, target: &Target) -> Result<(), Error> {
        let mut saved = self.saved.lock().unwrap();
        let pending = self
            .pending()
            .into_iter()
            .map(|(step, _)| json!({"method": step.method.name, "params": step.params}));
        let mut subsystems = methods::saved_subsystems(target);
        subsystems.push(json!({"subsystem": "pending", "config": pending.collect::<Value>()}));
        let text = format!("{:#}\n", json!({"subsystems": subsystems}));
        if text != *saved {
            saved.clear();
            self.replace_file(&text).map_err(|cause| {
                let text = format!(
                    "the change is made but will not survive a restart, since {:?} cannot be written: \
                     {cause}; mend that and call penstock_state_retry",
                    self.dir
                );
                Error::new(-cause.raw_os_error().unwrap_or(libc::EIO), text)
            })?;
            *saved = text;
        }
        Ok(())
    }

    fn replace_file(&self, text: &str) -> io::Result<()> {
        let new = self.dir.join(NEW_FILE_NAME);
        let mut file =
            OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&new)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(new, self.dir.join(FILE_NAME))?;
        self.lock.sync_all()
    }
}
