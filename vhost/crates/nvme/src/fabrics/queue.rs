//! The transport queue of a remote drive. It tracks the commands in flight, because a write that is
//! unanswered when the link ends may still be executed.

use super::admin;
use super::association::Association;
use super::link::{Link, LinkError, Payload};
use super::write_through::WriteThrough;
use crate::transport::{Data, TransportQueue};
use crate::{Error, RemoteError};
use dma::SegmentRef;
use nvme_spec::dwords::{DatasetRange, ReadWrite};
use nvme_spec::{Command, Status, opcode};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

const SMALL_BYTES: usize = DatasetRange::BYTES;

pub struct FabricsQueue {
    /// This field is first so that it is dropped before the memory that it uses.
    link: Box<dyn Link>,
    signal: Arc<OwnedFd>,
    association: Arc<Association>,
    /// For each command identifier, the opcode of the command in flight.
    in_flight: Box<[Option<u8>]>,
    in_flight_count: usize,
    small: Box<[[u8; SMALL_BYTES]]>,
    /// Flags that are added to every write.
    write_flags: u16,
    /// Present if the target has a cache and is not known to honour FUA.
    write_through: Option<Box<WriteThrough>>,
    broken: Option<LinkError>,
    has_lost_flush: bool,
}

impl FabricsQueue {
    pub(super) fn new(
        link: Box<dyn Link>,
        association: Arc<Association>,
        capacity: u16,
        writes_through: bool,
    ) -> Result<Self, Error> {
        let may_ignore_fua = association.has_cache && !association.is_penstock;
        Ok(Self {
            write_through: may_ignore_fua.then(|| Box::new(WriteThrough::new(capacity.into()))),
            signal: Arc::new(link.fd().try_clone_to_owned()?),
            link,
            association,
            in_flight: vec![None; capacity.into()].into(),
            in_flight_count: 0,
            small: vec![[0; SMALL_BYTES]; capacity.into()].into(),
            write_flags: if writes_through { ReadWrite::FUA } else { 0 },
            broken: None,
            has_lost_flush: false,
        })
    }

    pub(super) fn broken(&self) -> Option<&LinkError> {
        self.broken.as_ref()
    }

    /// Whether the target may still change data for a command of this queue.
    pub(super) fn has_write_in_flight(&self) -> bool {
        self.in_flight.iter().flatten().any(|&it| it != opcode::READ && it != opcode::FLUSH)
    }

    /// Whether `drain` has discarded the completion of a failed flush.
    pub(super) fn has_lost_flush(&self) -> bool {
        self.has_lost_flush
    }

    /// Waits for the writes in flight, and discards all completions. The queue pair still holds the
    /// requests, and sends them again on its next queue.
    pub(super) fn drain(&mut self, deadline: Instant) {
        while self.has_write_in_flight() && self.broken.is_none() && Instant::now() < deadline {
            match self.receive() {
                Some((_, status, opcode::FLUSH)) => self.has_lost_flush |= !status.is_success(),
                Some(_) => {}
                None if self.broken.is_some() => {}
                None => admin::wait_for_work(&mut *self.link, &self.association.closed, deadline),
            }
            if self.association.closed.is_set() {
                break;
            }
        }
    }

    /// Flushes a namespace and waits for the result. Completions of other commands are discarded.
    pub(super) fn flush(&mut self, nsid: u32, deadline: Instant) -> Result<(), Error> {
        let failure = || Error::Remote(RemoteError::FlushFailed { nsid });
        let id = self.in_flight.iter().position(Option::is_none).ok_or_else(failure)? as u16;
        self.send_small(id, Command::new(opcode::FLUSH, nsid), &[]);
        self.ring_doorbell();
        while !self.association.closed.is_set() && Instant::now() < deadline {
            match self.receive() {
                Some((done, status, _)) if done == id => {
                    return status.is_success().then_some(()).ok_or_else(failure);
                }
                Some(_) => {}
                None => admin::wait_for_work(&mut *self.link, &self.association.closed, deadline),
            }
        }
        Err(failure())
    }

    #[inline]
    fn send(&mut self, id: u16, mut command: Command, payload: Payload) -> bool {
        // The queue pair keeps the request, and sends it again on its next queue.
        if self.broken.is_some() {
            return true;
        }
        // The target may give this namespace ID to someone else's volume at any time. No namespace
        // has ID 0, so the command fails.
        if self.association.is_blocked(command.nsid.get()) {
            command.nsid.set(0);
        }
        let is_write = matches!(command.opcode, opcode::WRITE | opcode::WRITE_ZEROES);
        if is_write {
            command.dwords_mut::<ReadWrite>().control |= self.write_flags;
        }
        let is_sent = self.link.send(id, command.with_cid(id), payload);
        if is_sent {
            self.in_flight[usize::from(id)] = Some(command.opcode);
            self.in_flight_count += 1;
            if is_write
                && let Some(write_through) = &mut self.write_through
                && command.dwords::<ReadWrite>().has(ReadWrite::FUA)
            {
                write_through.note_write(id, command.nsid.get());
            }
        }
        is_sent
    }

    #[inline]
    fn receive(&mut self) -> Option<(u16, Status, u8)> {
        let entry = self.link.receive().map_err(|cause| self.give_up(cause)).ok()??;
        let (id, status) = (entry.cid.get(), entry.status());
        let Some(opcode) = self.in_flight.get_mut(usize::from(id)).and_then(Option::take) else {
            self.give_up(LinkError::Protocol("answered a command that is not out"));
            return None;
        };
        self.in_flight_count -= 1;
        if status.is_path_error() {
            self.give_up(LinkError::Protocol("cannot reach the namespace by this path"));
            return None;
        }
        Some((id, status, opcode))
    }

    /// Like `next_completion`, but holds back the completions of FUA writes until they have been
    /// flushed.
    #[inline(never)]
    fn next_flushed(&mut self) -> Option<(u16, Status)> {
        loop {
            if let Some(answer) = self.write_through.as_mut()?.next_answer() {
                return Some(answer);
            }
            let may_receive = self.broken.is_none() && self.in_flight_count > 0;
            let Some((id, status, opcode)) = may_receive.then(|| self.receive()).flatten() else {
                break;
            };
            self.write_through.as_mut()?.complete(id, status, opcode == opcode::FLUSH);
        }
        let (id, nsid) = self.write_through.as_mut()?.next_flush()?;
        self.send_small(id, Command::new(opcode::FLUSH, nsid), &[]);
        self.ring_doorbell();
        None
    }

    #[cold]
    fn give_up(&mut self, cause: LinkError) {
        self.broken = Some(cause);
        self.association.closed.set();
    }
}

impl TransportQueue for FabricsQueue {
    fn capacity(&self) -> u16 {
        self.in_flight.len() as u16
    }

    #[inline]
    fn begin_batch(&mut self) {}

    #[inline]
    unsafe fn send_whole(
        &mut self,
        id: u16,
        command: Command,
        segments: &[SegmentRef<'_>],
    ) -> bool {
        let len_bytes = segments.iter().map(|segment| segment.len()).sum();
        // SAFETY: this method's contract is that of `Payload::new`.
        let payload =
            unsafe { Payload::new(segments, 0, len_bytes, command.opcode == opcode::READ) };
        self.send(id, command, payload)
    }

    unsafe fn send_part(
        &mut self,
        id: u16,
        data: Data<'_>,
        command: impl FnOnce(usize) -> Command,
    ) -> Option<usize> {
        let Data { segments, offset_bytes, len_bytes, is_read, .. } = data;
        // SAFETY: this method's contract is that of `Payload::new`.
        let payload = unsafe { Payload::new(segments, offset_bytes, len_bytes, is_read) };
        self.send(id, command(len_bytes), payload).then_some(len_bytes)
    }

    fn send_small(&mut self, id: u16, command: Command, bytes: &[u8]) {
        let place = &mut self.small[usize::from(id)][..bytes.len()];
        place.copy_from_slice(bytes);
        // SAFETY: only this command uses the buffer, and it outlives the link.
        let payload = unsafe { Payload::new(&[SegmentRef::from(&*place)], 0, bytes.len(), false) };
        assert!(self.send(id, command, payload), "a link has room for a small payload");
    }

    #[inline]
    fn ring_doorbell(&mut self) {
        if self.broken.is_none() {
            self.link.flush();
        }
    }

    #[inline]
    fn next_completion(&mut self) -> Option<(u16, Status)> {
        if self.write_through.is_some() {
            return self.next_flushed();
        }
        if self.broken.is_some() || self.in_flight_count == 0 {
            return None;
        }
        self.receive().map(|(id, status, _)| (id, status))
    }

    fn take_bounces(&mut self) -> u64 {
        0
    }

    #[inline]
    fn signal(&self) -> Option<&Arc<OwnedFd>> {
        Some(&self.signal)
    }

    fn arm(&mut self) -> bool {
        if self.broken.is_none() && self.in_flight_count == 0 {
            // Only the link's end can arrive now, and it is better to find that before a write is
            // in flight.
            self.receive();
        }
        self.broken.is_some() || self.link.arm().is_some()
    }
}
