//! The old process's part: it sends the target, pauses all I/O, and gives up what the next process
//! cannot share with it. No call may run meanwhile.
//!
//! Whatever else is open stays so until the guests run again, since closing it takes time.

use super::close::close_all;
use super::error::HandoverError;
use super::memory::copy_out;
use super::take_over::Handover;
use super::wire::{Manifest, Pending, Preview, Remainder, encode, packet_of};
use crate::graph::Graph;
use crate::inventory::{Part, open_parts};
use crate::methods::scsi_state::{self, SET_STATE};
use crate::parallel::all_at_once;
use crate::reconcile::reconcile;
use crate::resource::Call;
use crate::shutdown::release_held_requests;
use crate::target::{Export, PendingCall, Target};
use backends::file::descriptor_of;
use bdev::{Bdev, DataLocation};
use std::collections::HashSet;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;
use uuid::Uuid;
use vhost::{Checkpoint, Controller, Description, Disks, Packet, Resumption};

type Sender<'a> = &'a dyn Fn(&Packet) -> Result<(), HandoverError>;

impl Target {
    /// Fails if something that is open now could not be opened again.
    pub fn check_handover(&self) -> Result<(), HandoverError> {
        check_reopening(self, |_| true)
    }
}

/// Checks the stores, and the bdevs that `selects`.
fn check_reopening(target: &Target, selects: impl Fn(&Bdev) -> bool) -> Result<(), HandoverError> {
    let mut bdevs = target.bdevs.list().into_iter().filter(|it| selects(it));
    bdevs.try_for_each(|bdev| bdev.backend().check_reopening(&bdev))?;
    // A store that has failed may not close, or may not open again.
    target.stores.list().iter().try_for_each(|store| match store.fault() {
        Some(fault) => {
            Err(HandoverError::StoreFailed { bdev: store.device().name().into(), fault })
        }
        None => Ok(()),
    })
}

/// A target that is being given to another process. It must end with [`finish`](Self::finish) or
/// [`undo`](Self::undo).
pub struct Release<'a> {
    target: &'a Arc<Target>,
    drain_timeout: Duration,
    /// Whether the next process gets a preview, and with it the open files.
    has_preview: bool,
    calls: Vec<Call>,
    pending: Vec<Pending>,
    controllers: Vec<Arc<Controller>>,
    /// What the pause closes.
    exclusive_parts: Graph<Part>,
    /// Each comes before any store that it lies on.
    stores: Vec<Uuid>,

    // What the pause has yielded so far.
    scsi_states: Vec<Call>,
    checkpoints: Vec<Option<Checkpoint>>,
    closed_controllers: Vec<(String, Description)>,
    has_retired_stores: bool,
    memories: Vec<(String, File)>,
}

impl<'a> Release<'a> {
    /// Does all that needs neither a pause nor the other process.
    pub fn new(target: &'a Arc<Target>, has_preview: bool, drain_timeout: Duration) -> Self {
        let controllers = target.controllers.list();
        // Closing a drive would otherwise unpin the guests' memory within their pause.
        let pinned = controllers.iter().filter(|it| it.has_pinned()).collect();
        all_at_once(pinned, |controller| controller.unpin(drain_timeout));

        // The next process replays each store's log within the pause.
        for store in target.stores.list() {
            store.shorten_log().unwrap_or_else(|error| tracing::warn!("{error}"));
        }

        // Guests change their SCSI disks' states until the pause, so those are read only then.
        let mut calls = target.live_calls(Export::Handover);
        calls.retain(|(method, _)| method != SET_STATE);
        let entry = |PendingCall { call, error }| {
            (call.method.name.into(), call.params, error.code, error.message)
        };
        let is_exclusive = |part: &Part| match part {
            _ if !has_preview => true,
            Part::Bdev(bdev) => {
                bdev.capabilities().location == DataLocation::Persistent
                    && descriptor_of(bdev).is_none()
            }
            Part::CephCluster(_) | Part::Drive(_) | Part::NvmfTarget => true,
            Part::Store(_) | Part::Controller(_) => false,
        };
        let store = |part| if let Part::Store(store) = part { Some(store.uuid()) } else { None };
        Self {
            target,
            drain_timeout,
            has_preview,
            calls,
            pending: target.pending.list().into_iter().map(entry).collect(),
            controllers,
            exclusive_parts: open_parts(target).with_dependents(is_exclusive),
            stores: open_parts(target).dependents_first().flatten().filter_map(store).collect(),
            scsi_states: Vec::new(),
            checkpoints: Vec::new(),
            closed_controllers: Vec::new(),
            has_retired_stores: false,
            memories: Vec::new(),
        }
    }

    pub fn has_preview(&self) -> bool {
        self.has_preview
    }

    /// The guests' requests are served meanwhile, but their front ends' messages wait.
    pub fn send_preview(&self, send: Sender<'_>) -> Result<(), HandoverError> {
        let bdevs = self.target.bdevs.list();
        let files =
            Vec::from_iter(bdevs.iter().filter_map(|it| Some((it.name(), descriptor_of(it)?))));
        let entry = |controller: &Arc<Controller>| {
            (controller.name().into(), matches!(controller.disks(), Some(Disks::Scsi(_))))
        };
        send(&encode(&Preview {
            calls: self.calls.clone(),
            pending: self.pending.clone(),
            files: files.iter().map(|&(name, _)| name.into()).collect(),
            controllers: self.controllers.iter().map(entry).collect(),
        })?)?;
        files.iter().try_for_each(|(_, file)| send(&packet_of(file)?))?;
        // They go one at a time, since there may not be enough descriptors to describe them all.
        for controller in &self.controllers {
            let Description { listener, session, .. } = controller.describe(self.drain_timeout)?;
            send(&Packet { bytes: serde_json::to_vec(&session.len())?, fds: vec![listener] })?;
            session.iter().try_for_each(send)?;
        }
        Ok(())
    }

    /// Stops all I/O, and gives up all that the next process must open.
    pub fn pause(&mut self) -> Result<(), HandoverError> {
        let target = self.target;
        self.suspend()?;
        // A drive may have failed meanwhile. A file that has been passed on is not opened again.
        check_reopening(target, |bdev| !self.has_preview || descriptor_of(bdev).is_none())?;
        let parts = std::mem::take(&mut self.exclusive_parts);
        self.close(parts)?;
        self.retire_stores();
        for bdev in target.bdevs.list() {
            let is_in_memory =
                bdev.bases().is_empty() && bdev.capabilities().location == DataLocation::Memory;
            if is_in_memory && bdev.backend().may_have_data(0, bdev.size_bytes()) {
                self.memories.push((bdev.name().into(), copy_out(target, &bdev)?));
            }
        }
        Ok(())
    }

    /// Drains and suspends the controllers and the NVMe-oF target.
    fn suspend(&mut self) -> Result<(), HandoverError> {
        let (target, timeout) = (self.target, self.drain_timeout);
        release_held_requests(target);
        let (is_nvmf_drained, checkpoints) = bdev::limits::suspended(|| {
            (target.nvmf.suspend(Some(timeout)), vhost::suspend(&self.controllers, timeout))
        });
        self.scsi_states = scsi_state::config(target);
        self.checkpoints = checkpoints?;
        if is_nvmf_drained { Ok(()) } else { Err(HandoverError::NvmfNotDrained) }
    }

    /// Closes parts in a way that can be undone. Returns the first error.
    fn close(&mut self, parts: Graph<Part>) -> Result<(), HandoverError> {
        let errors = close_all(self.target, parts, |controller| {
            let description = controller.describe(self.drain_timeout)?;
            self.closed_controllers.push((controller.name().into(), description));
            Ok(())
        });
        for error in &errors {
            if let HandoverError::DriveNotShutDown { name, .. } = error {
                self.make_attach_pending(name, error);
            }
        }
        errors.into_iter().next().map_or(Ok(()), Err)
    }

    /// Keeps a drive that may have lost writes from being attached again, after which it would
    /// complete a guest's flush as if those writes were safe. `EIO` keeps the automatic retries
    /// away from it too.
    fn make_attach_pending(&mut self, drive: &str, error: &HandoverError) {
        let attaches_it = |(method, params): &mut Call| {
            let method = self.target.table.find(method);
            method.is_ok_and(|it| it.dependencies_of(params).nvme_controller() == Some(drive))
        };
        let calls = self.calls.extract_if(.., attaches_it);
        self.pending
            .extend(calls.map(|(method, params)| (method, params, -libc::EIO, error.to_string())));
    }

    /// Gives up the stores that are still open, and the reservations of the drives under them.
    fn retire_stores(&mut self) {
        self.has_retired_stores = true;
        let stores = &self.target.stores;
        let open =
            Vec::from_iter(self.stores.iter().filter_map(|it| stores.get(&it.to_string()).ok()));
        for store in &open {
            // If the next process cannot open it after this, that calls the upgrade off.
            stores.retire(store).unwrap_or_else(|error| tracing::error!("{error}"));
        }
        // Closing a drive later would end the reservation that the next process has taken by then.
        let layers = open.iter().flat_map(|store| store.device().stack());
        for leaf in layers.filter(|it| descriptor_of(it).is_some()) {
            leaf.backend().admit_others().unwrap_or_else(|error| tracing::error!("{error}"));
        }
    }

    /// Sends all that the next process still lacks. Call it after [`pause`](Self::pause).
    pub fn send_rest(&self, send: Sender<'_>) -> Result<(), HandoverError> {
        let memories = self.memories.iter().map(|(name, _)| name.clone()).collect();
        let send_memories =
            || self.memories.iter().try_for_each(|(_, file)| send(&packet_of(file)?));
        if self.has_preview {
            let checkpoints = self.checkpoints.iter().cloned();
            let checkpoints = checkpoints.map(|it| it.map(|it| (it.state, it.bases))).collect();
            send(&encode(&Remainder { calls: self.scsi_states.clone(), memories, checkpoints })?)?;
            return send_memories();
        }
        let closed = self.closed_controllers.iter();
        send(&encode(&Manifest {
            calls: [&self.calls[..], &self.scsi_states].concat(),
            pending: self.pending.clone(),
            memories,
            controllers: closed.map(|(name, it)| (name.clone(), 1 + it.session.len())).collect(),
        })?)?;
        send_memories()?;
        for (_, description) in &self.closed_controllers {
            send(&packet_of(&description.listener)?)?;
            description.session.iter().try_for_each(send)?;
        }
        Ok(())
    }

    /// Closes the rest, once the next process serves. Its files are then its own.
    pub fn finish(self) {
        let target = self.target;
        drop(self);
        for error in close_all(target, open_parts(target), |_| Ok(())) {
            tracing::warn!("{error}");
        }
    }

    /// Serves the guests again, once the next process has ended. Returns the first error of what
    /// could not be opened again.
    pub fn undo(mut self) -> Result<(), HandoverError> {
        let target = self.target;
        self.exclusive_parts = Graph::default();
        let is_retired = |part: &Part| self.has_retired_stores && matches!(part, Part::Store(_));
        let closed = self.close(open_parts(target).with_dependents(is_retired));

        let present: HashSet<_> = target.live_calls(Export::Handover).into_iter().collect();
        let calls = self.calls.into_iter().chain(self.scsi_states);
        let missing = calls.filter(|call| !present.contains(call)).collect();
        let mut handover = Handover::new(target, missing, self.pending).expect("they are our own");
        for (name, Description { listener, session, .. }) in self.closed_controllers {
            target.controllers.keep_listener(&name, listener.into());
            handover.sessions.push((name, Resumption::Described(session)));
        }
        let restored = target.take_over(&mut handover);
        target.resume(handover);
        // This gives the stores that were opened again their pools' settings.
        reconcile(target, &target.before_images.lock());
        closed.and(restored)
    }
}
