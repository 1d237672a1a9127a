//! A unit's own thread. It runs the commands that take several steps or change the unit, one at a
//! time, and gives the initiators turns, so that none can put off its own fencing with a backlog.

use super::medium::{DataOut, Medium};
use super::{Gate, Keeper};
use bdev::{Bdev, Blocking};
use dma::{Buffer, Segment};
use reactor::Handle;
use scsi::{Action, Cdb, Change, Failure, Reply, Sense};
use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, Weak, mpsc};
use std::time::Duration;

/// All the memory that a task works in.
const SCRATCH_BYTES: usize = 512 << 10;
/// How long an idle steward keeps that, and its way to the bdev.
const LINGER: Duration = Duration::from_secs(1);
/// The pause before a save that was put off is tried again.
const SAVE_RETRY: Duration = Duration::from_millis(100);

type Job = Box<dyn FnOnce(&Steward) + Send>;

#[derive(Default)]
struct Agenda {
    /// The initiators that have jobs, in the order of their turns. Their slots bound the jobs.
    turns: VecDeque<(Arc<str>, VecDeque<Job>)>,
    save: bool,
    dismissed: bool,
}

impl Agenda {
    fn next_job(&mut self) -> Option<Job> {
        let (initiator, mut jobs) = self.turns.pop_front()?;
        let job = jobs.pop_front();
        if !jobs.is_empty() {
            self.turns.push_back((initiator, jobs));
        }
        job
    }
}

pub struct Steward {
    pub gate: Gate,
    agenda: Mutex<Agenda>,
    called: Condvar,
    /// Weak, so that the bdev is let go with the unit and not when the thread gets round to it.
    bdev: Weak<Bdev>,
    reactor: Handle,
    tools: Mutex<Option<(Medium, Buffer)>>,
    keeper: Box<dyn Keeper>,
}

impl Steward {
    pub fn spawn(
        bdev: &Arc<Bdev>,
        state: scsi::Unit,
        reactor: Handle,
        keeper: Box<dyn Keeper>,
    ) -> std::io::Result<Arc<Self>> {
        let (agenda, called, tools) = Default::default();
        let (gate, bdev) = (Gate::new(state), Arc::downgrade(bdev));
        let steward = Arc::new(Self { gate, agenda, called, bdev, reactor, tools, keeper });
        let own = steward.clone();
        std::thread::Builder::new().name("scsi".into()).spawn(move || own.run())?;
        Ok(steward)
    }

    fn call(&self, note: impl FnOnce(&mut Agenda)) {
        note(&mut self.agenda.lock().unwrap());
        self.called.notify_one();
    }

    pub fn post(&self, initiator: Arc<str>, job: impl FnOnce(&Self) + Send + 'static) {
        let job: Job = Box::new(job);
        self.call(|agenda| match agenda.turns.iter_mut().find(|(name, _)| *name == initiator) {
            Some((_, jobs)) => jobs.push_back(job),
            None => agenda.turns.push_back((initiator, [job].into())),
        });
    }

    /// Has the state saved, for a change that need not be durable at once.
    pub fn save_soon(&self) {
        self.call(|agenda| agenda.save = true);
    }

    /// Changes the state between the commands of all initiators, and waits for that.
    pub fn edit_at_rest(
        &self,
        initiator: Arc<str>,
        change: impl FnOnce(&mut scsi::Unit) + Send + 'static,
    ) {
        let (sender, done) = mpsc::channel();
        self.post(initiator, move |this| {
            let _ = sender.send(this.gate.at_rest(|| this.gate.edit(change)));
        });
        if done.recv().expect("the steward runs until its unit is dropped") {
            self.save_soon();
        }
    }

    /// Lets the bdev go and ends the thread. No job may be left.
    pub fn dismiss(&self) {
        *self.tools.lock().unwrap() = None;
        self.call(|agenda| agenda.dismissed = true);
    }

    fn run(&self) {
        let mut is_unsaved = false;
        loop {
            let has_tools = self.tools.lock().unwrap().is_some();
            let patience = if is_unsaved {
                SAVE_RETRY
            } else if has_tools {
                LINGER
            } else {
                Duration::MAX
            };
            let is_idle = |it: &mut Agenda| it.turns.is_empty() && !it.save && !it.dismissed;
            let waited =
                self.called.wait_timeout_while(self.agenda.lock().unwrap(), patience, is_idle);
            let (mut agenda, wait) = waited.unwrap();
            if agenda.dismissed {
                return;
            }
            let (job, save) = (agenda.next_job(), std::mem::take(&mut agenda.save));
            drop(agenda);
            if save || is_unsaved {
                is_unsaved = self.keeper.keep(&mut || ()) == Err(Failure::Busy);
            }
            if let Some(job) = job {
                job(self);
            } else if wait.timed_out() {
                *self.tools.lock().unwrap() = None;
            }
        }
    }

    fn with_tools(
        &self,
        work: impl FnOnce(&mut Medium, &mut Buffer) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let mut tools = self.tools.lock().unwrap();
        if tools.is_none() {
            let bdev = self.bdev.upgrade().expect("a command's disk is claimed");
            let open = || -> Result<_, bdev::Error> {
                Ok((
                    Medium(Blocking::open_limited(&bdev, &self.reactor)?),
                    Buffer::zeroed(SCRATCH_BYTES)?,
                ))
            };
            *tools = Some(open().map_err(|error| {
                tracing::error!("a SCSI command on {} fails: {error}", bdev.name());
                Sense::INTERNAL_FAILURE
            })?);
        }
        let (medium, scratch) = tools.as_mut().expect("just made");
        work(medium, scratch)
    }

    /// Lets `decide` see the state, and has it saved if that took an attention.
    pub fn consult<T>(&self, initiator: &str, decide: impl FnOnce(&mut scsi::Unit) -> T) -> T {
        let (result, took_attention) = self.gate.with_state(|state| {
            let before = state.attention_count(initiator);
            (decide(state), state.attention_count(initiator) != before)
        });
        if took_attention {
            self.save_soon();
        }
        result
    }

    /// Carries out a task or a change. Call it in a job.
    pub fn perform(
        &self,
        disk: &scsi::Disk,
        initiator: &str,
        cdb: &Cdb,
        action: &Action,
        data: &[Segment],
    ) -> Result<Reply, Failure> {
        // The initiator may have been fenced while the command waited. Only this thread fences.
        self.consult(initiator, |state| disk.admit(state, initiator, cdb))?;
        let mut reply = Reply::default();
        match action {
            Action::Task(task) => self.with_tools(|medium, scratch| {
                let mut run = || task.run(medium, &DataOut(data), scratch, &mut reply);
                if task.is_exclusive() { self.gate.at_rest(run) } else { run() }
            })?,
            Action::Change(change) => self.change(initiator, change)?,
            Action::Done | Action::Request(_) => unreachable!("a queue does these itself"),
        }
        Ok(reply)
    }

    fn change(&self, initiator: &str, change: &Change) -> Result<(), Failure> {
        // A command that fails or changes nothing holds nobody up.
        let before = self.gate.state();
        let mut trial = before.clone();
        trial.apply(initiator, change)?;
        if trial == before {
            return Ok(());
        }
        self.gate.at_rest(|| {
            if change.needs_flush() {
                self.with_tools(|medium, _| Ok(medium.flush()?))?;
            }
            let (mut before, mut applied) = (None, Ok(()));
            let kept = self.keeper.keep(&mut || {
                self.gate.edit(|state| {
                    before = Some(state.clone());
                    applied = state.apply(initiator, change);
                });
            });
            // No command has seen it yet, so what could not be saved is taken back.
            if let (Err(_), Some(before)) = (kept, before) {
                self.gate.edit(|state| state.restore(before));
                self.save_soon();
            }
            kept.and(applied)
        })
    }
}
