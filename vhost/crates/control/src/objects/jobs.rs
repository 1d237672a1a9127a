//! Long changes. Each runs on a thread of its own, so that it does not depend on its client.
//!
//! A job is a `Change` like any other. If the daemon ends first, the job is undone.

use crate::errors::{busy, not_found, shutting_down};
use crate::job_table::{Job, JobState};
use crate::params::params;
use crate::records::Cleanup;
use crate::save::save;
use crate::target::{Reply, Target};
use rpc::Error;
use serde_json::{Value, json};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use uuid::Uuid;

/// A job as its own thread sees it.
pub struct Progress<'a> {
    target: &'a Target,
    job: Job,
    reply: Option<mpsc::Sender<Reply>>,
}

impl Progress<'_> {
    pub fn id(&self) -> Uuid {
        self.job.id
    }

    /// Lists the job and answers the call that began it. An error before this fails that call
    /// instead.
    pub fn announce(&mut self, total_bytes: u64) {
        self.job.total_bytes = total_bytes;
        self.target.jobs.add(self.job.clone());
        self.reply.take().map(|reply| reply.send(Ok(json!(self.job))));
    }

    /// Records the progress. Fails if the job has been cancelled or the daemon is stopping.
    pub fn advance(&self, done_bytes: u64) -> Result<(), Error> {
        let is_cancelled = self.target.jobs.update(self.id(), |job| {
            job.done_bytes = done_bytes;
            job.is_cancelled
        });
        match is_cancelled == Some(true) || self.target.gate.is_stopping() {
            true => Err(Error::new(-libc::ECANCELED, "it was cancelled")),
            false => Ok(()),
        }
    }
}

/// Starts `work`, and returns the job once that has announced it.
pub fn start(
    target: &Arc<Target>,
    kind: &'static str,
    (disk, path): (String, PathBuf),
    work: impl FnOnce(&Arc<Target>, &mut Progress<'_>) -> Result<(), Error> + Send + 'static,
) -> Reply {
    let (target, (reply, answer)) = (target.clone(), mpsc::channel());
    let job = Job { disk: Some(disk), path: Some(path), ..Job::running(Uuid::new_v4(), kind) };
    let run = move || {
        // This makes a shutdown wait until the job has been undone.
        let Some(_admission) = target.gate.try_enter_background() else { return };
        let mut progress = Progress { target: &target, job, reply: Some(reply) };
        let error = work(&target, &mut progress).err();
        if let Some((reply, error)) = progress.reply.take().zip(error.clone()) {
            let _ = reply.send(Err(error));
        }
        target.jobs.update(progress.id(), |job| {
            job.state = if error.is_some() { JobState::Failed } else { JobState::Done };
            job.error = error.map(|error| error.message);
        });
    };
    std::thread::Builder::new().name("job".into()).spawn(run).map_err(busy)?;
    answer.recv().map_err(|_| shutting_down())?
}

fn all(target: &Target) -> Vec<Job> {
    let mut jobs = target.jobs.list();
    let records = target.records();
    // The undo records of a change that is under way are not listed.
    let is_due = |it: &&Cleanup| it.error.is_some() || !target.object_locks.is_locked(&it.key);
    jobs.extend(records.cleanups.iter().filter(is_due).map(Job::of_cleanup));
    jobs
}

fn find(target: &Target, id: Uuid) -> Result<Job, Error> {
    let found = all(target).into_iter().find(|job| job.id == id);
    found.ok_or_else(|| not_found(format!("there is no job {id}; `penstock job list` shows them")))
}

pub fn list(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { id: Option<Uuid> });
    Ok(json!(id.map_or_else(|| Ok(all(target)), |id| find(target, id).map(|job| vec![job]))?))
}

/// Returns once the job has ended. Cancelling a failing clean-up leaves what it was to remove.
pub fn cancel(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { id: Uuid });
    let (job, jobs) = (find(target, id)?, &target.jobs);
    if jobs.update(id, |job| job.is_cancelled = true).is_none() && job.state == JobState::Failed {
        target.records().cleanups.retain(|it| it.id != id);
        return save(target).map(|()| json!(job));
    }
    target.wait_until(None, || !find(target, id).is_ok_and(|job| job.state == JobState::Running));
    Ok(json!(find(target, id).unwrap_or(Job { state: JobState::Done, ..job })))
}
