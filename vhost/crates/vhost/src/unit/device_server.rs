//! A logical unit's device server (SAM-5), for the commands that are too slow for a reactor: those
//! that take several steps, and those that change the unit's state.
//!
//! It runs them one at a time on the shared thread pool, so an idle unit has no thread. The
//! initiators take turns, so that none can put off its own preemption with a backlog of commands.

use super::medium::{DataOut, Medium};
use super::{SharedState, StateStore};
use bdev::{Bdev, Blocking};
use dma::Buffer;
use reactor::Handle;
use reactor::blocking::{Rerun, Work};
use scsi::{Action, Cdb, Change, Failure, Reply, Sense};
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::{Duration, Instant};

/// The memory that a command has to work in.
const SCRATCH_BYTES: usize = 512 << 10;
/// How long an idle unit keeps its [`Workspace`].
const WORKSPACE_LINGER: Duration = Duration::from_secs(1);
/// The pause before a save that found the daemon busy is tried again.
const SAVE_RETRY_PERIOD: Duration = Duration::from_millis(100);

type Job = Box<dyn FnOnce(&DeviceServer) + Send>;

/// What is waiting to be done.
#[derive(Default)]
struct TaskSet {
    /// The initiators that have jobs, in the order of their turns. Each job is for a request in
    /// flight, so their queues' depths bound the number.
    turns: VecDeque<(Arc<str>, VecDeque<Job>)>,
    needs_save: bool,
    is_closed: bool,
}

impl TaskSet {
    fn push(&mut self, initiator: Arc<str>, job: Job) {
        match self.turns.iter_mut().find(|(name, _)| *name == initiator) {
            Some((_, jobs)) => jobs.push_back(job),
            None => self.turns.push_back((initiator, [job].into())),
        }
    }

    fn pop(&mut self) -> Option<Job> {
        let (initiator, mut jobs) = self.turns.pop_front()?;
        let job = jobs.pop_front();
        if !jobs.is_empty() {
            self.turns.push_back((initiator, jobs));
        }
        job
    }
}

/// What a command needs for its own I/O. It is opened on demand.
struct Workspace {
    medium: Medium,
    scratch: Buffer,
    last_used: Instant,
}

pub struct DeviceServer {
    pub state: SharedState,
    tasks: Mutex<TaskSet>,
    work: Work,
    /// Weak, so that a run which is just ending cannot keep a deleted bdev open.
    bdev: Weak<Bdev>,
    reactor: Handle,
    workspace: Mutex<Option<Workspace>>,
    store: Box<dyn StateStore>,
}

impl DeviceServer {
    /// `reactor` carries out the commands' own I/O.
    pub fn new(
        bdev: &Arc<Bdev>,
        state: scsi::Unit,
        reactor: Handle,
        store: Box<dyn StateStore>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| {
            let this = this.clone();
            Self {
                state: SharedState::new(state),
                tasks: Mutex::default(),
                work: Work::new(move || this.upgrade().map_or(Rerun::No, |this| this.run_one())),
                bdev: Arc::downgrade(bdev),
                reactor,
                workspace: Mutex::default(),
                store,
            }
        })
    }

    /// Queues a job behind the initiator's earlier ones. A reactor may call it.
    pub fn post(&self, initiator: Arc<str>, job: impl FnOnce(&Self) + Send + 'static) {
        self.tasks.lock().unwrap().push(initiator, Box::new(job));
        self.work.schedule();
    }

    /// Has the state saved, for a change that need not be durable at once.
    pub fn save_soon(&self) {
        self.tasks.lock().unwrap().needs_save = true;
        self.work.schedule();
    }

    /// Changes the state while no initiator has a command running, and waits for that.
    pub fn edit_quiesced(
        &self,
        initiator: Arc<str>,
        change: impl FnOnce(&mut scsi::Unit) + Send + 'static,
    ) {
        let (sender, has_changed) = mpsc::channel();
        self.post(initiator, move |this| {
            let quiesced = this.state.quiesce();
            let has_changed = this.state.edit(change);
            drop(quiesced);
            let _ = sender.send(has_changed);
        });
        if has_changed.recv().expect("jobs run until the unit is dropped") {
            self.save_soon();
        }
    }

    /// Closes the unit's channel to its bdev, and runs nothing more. No job may be left.
    pub fn close(&self) {
        *self.workspace.lock().unwrap() = None;
        self.tasks.lock().unwrap().is_closed = true;
    }

    /// Does one job, so that other units get their turns on the thread pool.
    fn run_one(&self) -> Rerun {
        let (job, needs_save) = match &mut *self.tasks.lock().unwrap() {
            TaskSet { is_closed: true, .. } => return Rerun::No,
            tasks => (tasks.pop(), std::mem::take(&mut tasks.needs_save)),
        };
        let is_unsaved = needs_save && self.store.save(&mut || ()) == Err(Failure::Busy);
        self.tasks.lock().unwrap().needs_save |= is_unsaved;
        if let Some(job) = job {
            job(self);
            return Rerun::Now;
        }
        let mut workspace = self.workspace.lock().unwrap();
        workspace.take_if(|it| it.last_used.elapsed() >= WORKSPACE_LINGER);
        match (is_unsaved, workspace.is_some()) {
            (true, _) => Rerun::After(SAVE_RETRY_PERIOD),
            (false, true) => Rerun::After(WORKSPACE_LINGER),
            (false, false) => Rerun::No,
        }
    }

    fn open_workspace(&self) -> Result<Workspace, Sense> {
        let bdev = self.bdev.upgrade().expect("a command's disk is claimed");
        let open = || -> Result<_, bdev::Error> {
            let medium = Medium(Blocking::open_limited(&bdev, &self.reactor)?);
            let scratch = Buffer::zeroed(SCRATCH_BYTES)?;
            Ok(Workspace { medium, scratch, last_used: Instant::now() })
        };
        open().map_err(|error| {
            tracing::error!("a SCSI command on {} fails: {error}", bdev.name());
            Sense::INTERNAL_FAILURE
        })
    }

    fn with_workspace(
        &self,
        work: impl FnOnce(&mut Medium, &mut Buffer) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let mut slot = self.workspace.lock().unwrap();
        let workspace = match &mut *slot {
            Some(workspace) => workspace,
            None => slot.insert(self.open_workspace()?),
        };
        let result = work(&mut workspace.medium, &mut workspace.scratch);
        workspace.last_used = Instant::now();
        result
    }

    /// Lets `decide` see the state, and has the state saved if that took a unit attention.
    pub fn consult<T>(&self, initiator: &str, decide: impl FnOnce(&mut scsi::Unit) -> T) -> T {
        let (result, took_attention) = self.state.with(|state| {
            let before = state.attention_count(initiator);
            (decide(state), state.attention_count(initiator) != before)
        });
        if took_attention {
            self.save_soon();
        }
        result
    }

    /// Carries out a command of several steps, or one that changes the state. Call it in a job.
    pub fn perform(
        &self,
        disk: &scsi::Disk,
        initiator: &str,
        cdb: &Cdb,
        action: &Action,
        data: &DataOut<'_>,
    ) -> Result<Reply, Failure> {
        // The initiator may have been preempted while the command waited. That cannot happen again
        // before it ends, since a preemption is a job too.
        self.consult(initiator, |state| disk.admit(state, initiator, cdb))?;
        let mut reply = Reply::default();
        match action {
            Action::Task(task) => self.with_workspace(|medium, scratch| {
                let _quiesced = task.is_exclusive().then(|| self.state.quiesce());
                task.run(medium, data, scratch, &mut reply)
            })?,
            Action::Change(change) => self.change(initiator, change)?,
            Action::Done | Action::Request(_) => unreachable!("a queue does these itself"),
        }
        Ok(reply)
    }

    fn change(&self, initiator: &str, change: &Change) -> Result<(), Failure> {
        // It is tried on a copy first, so that a command which fails or changes nothing pauses
        // no queue.
        let before = self.state.get();
        let mut trial = before.clone();
        trial.apply(initiator, change)?;
        if trial == before {
            return Ok(());
        }
        let _quiesced = self.state.quiesce();
        if change.needs_flush() {
            self.with_workspace(|medium, _| Ok(medium.flush()?))?;
        }
        let (mut before, mut applied) = (None, Ok(()));
        let saved = self.store.save(&mut || {
            self.state.edit(|state| {
                before = Some(state.clone());
                applied = state.apply(initiator, change);
            });
        });
        // The queues are still paused, so no command has seen a change that could not be saved.
        if let (Err(_), Some(before)) = (saved, before) {
            self.state.edit(|state| state.restore(before));
            self.save_soon();
        }
        saved.and(applied)
    }
}
