//! The jobs that run, and the latest that have ended. `objects::jobs` starts and cancels them.
//!
//! The table is not saved, because a job that the daemon does not finish is undone.

use crate::errors::busy;
use crate::records::{Cleanup, LockKey, Work};
use rpc::Error;
use serde::Serialize;
use std::path::PathBuf;
use std::sync::Mutex;
use uuid::Uuid;

/// Beyond this many jobs, the oldest one that has ended is dropped.
const MAX_LISTED: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum JobState {
    Running,
    Done,
    Failed,
}

/// A job as `penstock_job_list` shows it.
#[derive(Clone, Serialize)]
pub struct Job {
    pub id: Uuid,
    pub kind: &'static str,
    pub disk: Option<String>,
    pub path: Option<PathBuf>,
    pub state: JobState,
    pub done_bytes: u64,
    pub total_bytes: u64,
    pub error: Option<String>,
    #[serde(skip)]
    pub is_cancelled: bool,
}

impl Job {
    pub fn running(id: Uuid, kind: &'static str) -> Self {
        let (disk, path, done_bytes, total_bytes, error, is_cancelled) = Default::default();
        Self {
            id,
            kind,
            disk,
            path,
            state: JobState::Running,
            done_bytes,
            total_bytes,
            error,
            is_cancelled,
        }
    }

    pub fn of_cleanup(Cleanup { id, key, work, error }: &Cleanup) -> Self {
        Self {
            disk: if let LockKey::Disk(name) = key { Some(name.clone()) } else { None },
            path: if let Work::File { path, .. } = work { Some(path.clone()) } else { None },
            state: if error.is_some() { JobState::Failed } else { JobState::Running },
            error: error.clone(),
            ..Self::running(*id, "cleanup")
        }
    }
}

#[derive(Default)]
pub struct JobTable(Mutex<Vec<Job>>);

impl JobTable {
    pub fn list(&self) -> Vec<Job> {
        self.0.lock().unwrap().clone()
    }

    pub fn add(&self, job: Job) {
        let mut jobs = self.0.lock().unwrap();
        if jobs.len() >= MAX_LISTED
            && let Some(oldest) = jobs.iter().position(|it| it.state != JobState::Running)
        {
            jobs.remove(oldest);
        }
        jobs.push(job);
    }

    /// Returns `None` if there is no such job.
    pub fn update<T>(&self, id: Uuid, update: impl FnOnce(&mut Job) -> T) -> Option<T> {
        self.0.lock().unwrap().iter_mut().find(|job| job.id == id).map(update)
    }

    /// Fails while a job runs, since a new process could not carry it on.
    pub fn check_none_runs(&self) -> Result<(), Error> {
        match self.0.lock().unwrap().iter().find(|job| job.state == JobState::Running) {
            None => Ok(()),
            Some(Job { id, kind, .. }) => Err(busy(format!(
                "an {kind} is running; wait for it, or run `penstock job cancel {id}`"
            ))),
        }
    }
}
