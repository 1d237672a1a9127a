//! Starts and stops a session's queues. A queue runs exactly when its set-up is complete, its disks
//! are locked and the device is not broken, and `reconcile` restores that after any change.

use super::{Session, first_request_queue};
use crate::queue::{Drain, MAX_REQUEST_QUEUES, Outcome, QueueStatus, Running, Setup};
use crate::socket::context::Context;
use crate::socket::protocol::{VHOST_F_LOG_ALL, VHOST_USER_F_PROTOCOL_FEATURES};
use crate::socket::scsi_control::{CONTROL_QUEUE, ControlQueue, EVENT_QUEUE};
use crate::{Disks, Settings};
use bdev::WaitTimes;
use reactor::{CpuSet, Placement};
use std::ops::{Deref, DerefMut, Range};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;
use virtqueue::{Format, Layout};

/// A bad ring, a bdev that cannot be opened, or a lack of descriptors.
type StartError = Box<dyn std::error::Error + Send + Sync>;

pub(super) enum RunningQueue {
    /// A request queue, on a reactor.
    Request(Running),
    /// virtio-scsi's control or event queue, which the session serves itself.
    Control(Box<ControlQueue>),
}

/// What we keep of a queue beside libvhost-user's part.
#[derive(Default)]
pub(super) struct QueueState {
    pub layout: Option<Layout>,
    pub is_enabled: bool,
    /// Whether it failed while the memory map was changing, and waits for the next map.
    is_parked: bool,
    /// The core that it was last moved to.
    pub core: Option<usize>,
    /// Where it is to start next, if an upgrade has chosen that ahead.
    pub placement: Option<Placement>,
    pub running: Option<RunningQueue>,
    wait_times: WaitTimes,
}

/// A session's queues, up to the last that the front end has named. Most of those that it could
/// have are never used, and each step of a session looks at all in this list.
pub(super) struct Queues {
    states: Vec<QueueState>,
    pub max_count: u16,
}

impl Queues {
    pub fn new(is_scsi: bool) -> Self {
        let control_count = EVENT_QUEUE as u16 + 1;
        let max_count = MAX_REQUEST_QUEUES + if is_scsi { control_count } else { 0 };
        Self { states: (0..control_count).map(|_| QueueState::default()).collect(), max_count }
    }

    /// `queue` must be below `max_count`.
    pub fn entry(&mut self, queue: u16) -> &mut QueueState {
        let index = usize::from(queue);
        self.states.resize_with(self.states.len().max(index + 1), QueueState::default);
        &mut self.states[index]
    }
}

impl Deref for Queues {
    type Target = [QueueState];

    fn deref(&self) -> &[QueueState] {
        &self.states
    }
}

impl DerefMut for Queues {
    fn deref_mut(&mut self) -> &mut [QueueState] {
        &mut self.states
    }
}

/// Places a request queue on `core`, or else on the reactor near its disks that has the fewest.
pub(super) fn place(
    settings: &Settings,
    disks: &Disks,
    index: usize,
    core: Option<usize>,
) -> Placement {
    let local = disks.local_cores().unwrap_or(settings.cores());
    let cores = core.map_or_else(|| settings.cores().preferring(local), CpuSet::single);
    settings.reactors.place(&cores, format!("{}.{index}", settings.name))
}

impl QueueState {
    fn as_control(&mut self) -> Option<&mut ControlQueue> {
        match &mut self.running {
            Some(RunningQueue::Control(queue)) => Some(queue),
            _ => None,
        }
    }

    fn has_failed(&self) -> bool {
        match &self.running {
            Some(RunningQueue::Request(running)) => running.has_failed(),
            Some(RunningQueue::Control(queue)) => queue.outcome().fault.is_some(),
            None => false,
        }
    }
}

impl Session {
    /// Brings the queues in line with their set-up, and serves the SCSI control queues.
    pub(super) fn reconcile(&mut self) {
        // This comes before the settling ends, so that a queue which failed during it is tried
        // again.
        self.stop_failed();
        if self.settle_until.take_if(|time| *time <= Instant::now()).is_some() {
            self.unpark_all();
        }
        self.reconcile_locks();
        self.reconcile_config();
        self.start_ready();
        self.serve_scsi_control();
        self.stop_failed();
        let mut status = self.context.status.lock().unwrap();
        status.broken = self.is_broken;
        status.queues.retain(|&index, _| self.queues[index].running.is_some());
    }

    pub(super) fn has_started_rings(&self) -> bool {
        (0..self.queues.len()).any(|index| self.device.queue(index as u16).started)
    }

    /// Whether any ring has been served before, here or on another host.
    pub(super) fn has_used_rings(&self) -> bool {
        // A packed ring begins with its wrap counter set.
        let first = if Setup::format(self.features) == Format::Packed { 1 << 15 } else { 0 };
        let mut rings = (0..self.queues.len()).map(|index| self.device.queue(index as u16));
        rings.any(|ring| ring.started && ring.base != first)
    }

    /// Moves a split ring's base back to its oldest unanswered request. cloud-hypervisor gives the
    /// available index as the base, which would skip the requests made while we were away.
    pub(super) fn rewind_base(&mut self, queue: u16) {
        self.stop_for_change(queue);
        let (state, ring) = (&self.queues[usize::from(queue)], self.device.queue(queue));
        if Setup::format(self.features) == Format::Split
            && let Some(layout) = state.layout
            && let Some(base) = virtqueue::oldest_unanswered(
                &self.memory.table.memory,
                layout,
                ring.size,
                ring.base,
            )
        {
            self.device.set_base(queue, base);
        }
    }

    /// Stops a queue whose set-up the front end is about to change.
    pub(super) fn stop_for_change(&mut self, queue: u16) -> &mut QueueState {
        let index = usize::from(queue);
        self.queues.entry(queue).placement = None;
        self.stop(index..index + 1, Drain::InFlight);
        let state = &mut self.queues[index];
        state.is_parked = false;
        // The guest may be pausing or resetting, so the time that its writes have spent waiting for
        // free space starts again from zero.
        state.wait_times = WaitTimes::default();
        state
    }

    pub(super) fn stop_all(&mut self) {
        self.stop(0..self.queues.len(), Drain::InFlight);
    }

    /// Stops queues, all at once, and waits for their requests.
    fn stop(&mut self, range: Range<usize>, drain: Drain) {
        for state in &self.queues[range.clone()] {
            if let Some(RunningQueue::Request(running)) = &state.running {
                running.ask_to_stop(drain);
            }
        }
        for index in range {
            let outcome = match self.queues[index].running.take() {
                Some(RunningQueue::Request(running)) => running.wait(),
                Some(RunningQueue::Control(queue)) => queue.outcome(),
                None => continue,
            };
            self.record_stop(index, outcome);
        }
    }

    /// Keeps what the queue needs to start again. Returns the fault that it stopped with, if any.
    pub(super) fn record_stop(
        &mut self,
        index: usize,
        outcome: Outcome,
    ) -> Option<virtqueue::Error> {
        let Outcome { base, fault, wait_times } = outcome;
        self.device.set_base(index as u16, base);
        self.queues[index].wait_times = wait_times;
        fault.inspect(|fault| self.fail(index, fault))
    }

    fn stop_failed(&mut self) {
        for index in 0..self.queues.len() {
            if self.queues[index].has_failed() {
                self.stop(index..index + 1, Drain::InFlight);
            }
        }
        if self.is_broken {
            self.stop_all();
        }
    }

    /// Parks the queue while the memory map is changing. Otherwise it marks the device broken, and
    /// `reconcile` then stops the other queues.
    fn fail(&mut self, index: usize, fault: &dyn std::fmt::Display) {
        if self.settle_until.is_some() {
            self.queues[index].is_parked = true;
            return;
        }
        self.is_broken = true;
        // A page that the peer has truncated away reads as zeroes, which breaks any ring. The next
        // step reports that as the real cause.
        if self.memory.check_intact().is_err() {
            return;
        }
        self.context.report(format!("stopped until the guest resets it: queue {index}: {fault}"));
        if let Some(fd) = self.device.queue(index as u16).error {
            reactor::signal(fd);
        }
    }

    pub(super) fn unpark_all(&mut self) {
        self.queues.iter_mut().for_each(|state| state.is_parked = false);
    }

    fn start_ready(&mut self) {
        for index in 0..self.queues.len() {
            if self.is_broken {
                return;
            }
            if let Err(error) = self.start_if_ready(index) {
                self.fail(index, &error);
            }
        }
    }

    pub(super) fn start_if_ready(&mut self, index: usize) -> Result<(), StartError> {
        let (state, ring) = (&mut self.queues[index], self.device.queue(index as u16));
        // Without protocol features there is no SET_VRING_ENABLE, and a ring runs once it has a
        // kick.
        let is_enabled = state.is_enabled || self.features & VHOST_USER_F_PROTOCOL_FEATURES == 0;
        if state.running.is_some() || state.is_parked || !ring.started || !is_enabled {
            return Ok(());
        }
        let Some(layout) = state.layout else { return Ok(()) };
        // The control queue waits for the locks too, since an abort cannot be answered while its
        // task is still in a request ring.
        let Some(disks) = self.locks.usable(&self.disks) else { return Ok(()) };
        let duplicate =
            |fd: Option<BorrowedFd<'_>>| fd.map(|fd| fd.try_clone_to_owned()).transpose();
        let log = self.memory.log.as_ref().filter(|_| self.features & VHOST_F_LOG_ALL != 0);
        let setup = Setup {
            memory: self.memory.table.memory.clone(),
            inflight: self.memory.inflight_of(index, Setup::format(self.features)),
            log: log.map(|(_, file)| file.mapping.clone()),
            layout,
            size: ring.size,
            base: ring.base,
            features: self.features,
            kick: duplicate(ring.kick)?,
            call: duplicate(ring.call)?,
            wait_times: std::mem::take(&mut state.wait_times),
        };
        state.running = Some(if index < first_request_queue(&self.disks) {
            RunningQueue::Control(Box::new(ControlQueue::start(setup, self.context.clone())?))
        } else {
            let Context { settings, wakeup, status, .. } = &*self.context;
            let queue_status = Arc::<QueueStatus>::default();
            status.lock().unwrap().queues.insert(index, queue_status.clone());
            let placement = state.placement.take();
            let placement =
                placement.unwrap_or_else(|| place(settings, &self.disks, index, state.core));
            RunningQueue::Request(Running::start(
                placement,
                setup,
                disks,
                queue_status,
                wakeup.clone(),
            )?)
        });
        Ok(())
    }

    fn serve_scsi_control(&mut self) {
        if let Some(queue) = self.queues[EVENT_QUEUE].as_control() {
            queue.send_events(&mut self.events);
        }
        let queue = self.queues[CONTROL_QUEUE].as_control();
        let Some(count @ 1..) = queue.map(ControlQueue::waiting) else { return };
        // An abort or reset may be answered only when the tasks that it names are gone. Finishing
        // every task that was sent before it satisfies each such function.
        self.stop(first_request_queue(&self.disks)..self.queues.len(), Drain::Available);
        // A parked queue still has such tasks, so the answer waits for the step that unparks it.
        if !self.queues.iter().any(|state| state.is_parked)
            && let Some(queue) = self.queues[CONTROL_QUEUE].as_control()
        {
            queue.answer(count, &self.disks);
        }
        self.start_ready();
    }
}
