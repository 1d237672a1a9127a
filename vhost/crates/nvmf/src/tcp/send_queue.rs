//! The PDUs that a connection has to send. A batch goes out in one system call, with the data taken
//! directly from the commands' buffers. Encoded PDUs are not kept: after a short write, the message
//! that was cut is encoded again.

use dma::{Scatter, SegmentMut};
use fabrics::tcp::{DIGEST_BYTES, Framing, MAX_HEADER_BYTES, Pdu, Transfer, digest};
use nvme_spec::Completion;
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};
use std::collections::VecDeque;
use std::io::IoSlice;
use std::net::TcpStream;

/// The limits of one batch, which bound how long the reactor's other work has to wait.
const BATCH_MESSAGES: usize = 256;
const BATCH_BYTES: usize = 256 << 10;
/// The most that a message has besides its data: two headers and a digest.
const FRAME_BYTES: usize = 2 * MAX_HEADER_BYTES + DIGEST_BYTES;

#[derive(Clone, Copy)]
pub enum Message {
    /// Asks the host for a write's data.
    R2t(Transfer),
    /// Completes a command, after sending its data if it has any.
    Reply(Completion, SegmentMut<'static>),
}

struct Entry {
    tag: u16,
    message: Message,
    /// The data's digest, if data digests are on.
    sum: u32,
    /// The encoded length, which is 0 until the entry has been encoded.
    wire_bytes: usize,
}

/// Scratch space for assembling a batch, which a reactor's connections share.
pub struct SendBatch {
    frames: Box<[u8]>,
    /// Each element is the offset in `frames` at which a run of headers ends, and the data that
    /// follows that run.
    cuts: Vec<(usize, SegmentMut<'static>)>,
    parts: Vec<SegmentMut<'static>>,
}

impl SendBatch {
    pub fn new() -> Self {
        Self {
            frames: vec![0; BATCH_MESSAGES * FRAME_BYTES].into(),
            cuts: Vec::with_capacity(BATCH_MESSAGES + 1),
            parts: Vec::with_capacity(2 * BATCH_MESSAGES + 1),
        }
    }

    /// Sends all but the first `skip` bytes. Returns how many bytes the socket accepted, and how
    /// many it was offered.
    fn send(&mut self, socket: &TcpStream, mut skip: usize) -> (Result<usize, Errno>, usize) {
        // SAFETY: the frames stay in place and unchanged until `sendmsg` returns, and `parts` is
        // cleared before its next use.
        let frames = unsafe { SegmentMut::from(&mut self.frames[..]).detach() };
        let mut start = 0;
        self.parts.clear();
        for (end, data) in self.cuts.drain(..) {
            let run = frames.get(start, end - start).expect("the cuts are in order");
            self.parts.extend([run, data].into_iter().filter(|part| !part.is_empty()));
            start = end;
        }
        let mut rest = Scatter::new(&mut self.parts);
        while skip > 0 {
            skip -= rest.pop_front(skip).expect("part of the first message is left").len();
        }
        let parts = rest.segments();
        // SAFETY: both types are laid out as `struct iovec`, and no device has these buffers now.
        let slices =
            unsafe { std::slice::from_raw_parts(parts.as_ptr().cast::<IoSlice>(), parts.len()) };
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        (sendmsg(socket, slices, &mut SendAncillaryBuffer::default(), flags), rest.len())
    }
}

pub struct SendQueue {
    pub framing: Framing,
    ends_reads_with_data: bool,
    entries: VecDeque<Entry>,
    /// Whether an R2T or any data has been queued since the queue was last empty.
    has_transfer: bool,
    /// How much of the first entry has been sent.
    sent_bytes: usize,
}

impl SendQueue {
    pub fn new(slots: usize, ends_reads_with_data: bool) -> Self {
        let entries = VecDeque::with_capacity(slots);
        Self {
            framing: Framing::default(),
            ends_reads_with_data,
            entries,
            has_transfer: false,
            sent_bytes: 0,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The number of messages, if all of them are responses without data.
    #[inline]
    pub fn responses_without_data(&self) -> Option<usize> {
        (!self.has_transfer).then_some(self.entries.len())
    }

    pub fn is_between_pdus(&self) -> bool {
        self.sent_bytes == 0
    }

    #[inline]
    pub fn push(&mut self, tag: u16, message: Message) {
        let sum = match message {
            Message::Reply(_, data) if self.framing.digests.data => {
                // SAFETY: the command is over, so nothing writes to its buffer.
                digest(0, unsafe { std::slice::from_raw_parts(data.as_ptr(), data.len()) })
            }
            _ => 0,
        };
        self.has_transfer |= !matches!(message, Message::Reply(_, data) if data.is_empty());
        self.entries.push_back(Entry { tag, message, sum, wire_bytes: 0 });
    }

    pub fn clear(&mut self) {
        self.entries.clear();
    }

    /// Sends one batch, and passes each message that was sent completely to `sent`. Returns whether
    /// the socket accepted the whole batch, or `None` if it accepted nothing.
    pub fn flush(
        &mut self,
        socket: &TcpStream,
        batch: &mut SendBatch,
        mut sent: impl FnMut(u16, &Message),
    ) -> Result<Option<bool>, Errno> {
        self.encode(batch);
        let (result, offered) = batch.send(socket, self.sent_bytes);
        let taken = match result {
            Err(Errno::AGAIN) => return Ok(None),
            other => other?,
        };
        self.sent_bytes += taken;
        // An entry that was never encoded has no length yet.
        while let Some(entry) = self.entries.front()
            && (1..=self.sent_bytes).contains(&entry.wire_bytes)
        {
            self.sent_bytes -= entry.wire_bytes;
            sent(entry.tag, &entry.message);
            self.entries.pop_front();
        }
        self.has_transfer &= !self.entries.is_empty();
        Ok(Some(taken == offered))
    }

    fn encode(&mut self, SendBatch { frames, cuts, .. }: &mut SendBatch) {
        let (framing, mut end, mut total_bytes) = (self.framing, 0, 0);
        for entry in self.entries.iter_mut().take(BATCH_MESSAGES) {
            let (start, mut data_bytes) = (end, 0);
            match entry.message {
                Message::R2t(transfer) => {
                    end += framing.encode(&Pdu::R2t(transfer), 0, &mut frames[end..]);
                }
                Message::Reply(completion, data) => {
                    data_bytes = data.len();
                    let success = data_bytes > 0 && self.ends_reads_with_data;
                    if data_bytes > 0 {
                        let (command_id, len) = (completion.cid.get(), data_bytes as u32);
                        let transfer = Transfer { command_id, tag: 0, offset: 0, len };
                        let pdu = Pdu::C2hData { transfer, last: true, success };
                        end += framing.encode(&pdu, len, &mut frames[end..]);
                        cuts.push((end, data));
                        if framing.digests.data {
                            frames[end..end + DIGEST_BYTES]
                                .copy_from_slice(&entry.sum.to_le_bytes());
                            end += DIGEST_BYTES;
                        }
                    }
                    if !success {
                        end += framing.encode(&Pdu::Response(completion), 0, &mut frames[end..]);
                    }
                }
            }
            entry.wire_bytes = end - start + data_bytes;
            total_bytes += entry.wire_bytes;
            if total_bytes >= BATCH_BYTES {
                break;
            }
        }
        cuts.push((end, SegmentMut::EMPTY));
    }
}
