//! Writes a virtio-scsi command's response into guest memory.

use super::wire::{RESPONSE_BYTES, ResponseHeader};
use crate::queue::protocol::Request;
use dma::{Scatter, SegmentMut};
use scsi::{Failure, Reply};
use virtio_bindings::virtio_scsi::{VIRTIO_SCSI_S_OK, VIRTIO_SCSI_S_OVERRUN};
use virtqueue::Error;
use zerocopy::IntoBytes;

/// What is needed to answer a command. The functions that answer return how many bytes of the
/// chain were written.
#[derive(Default)]
pub struct Pending {
    /// The response buffer, or its first piece if the driver split it across descriptors.
    pub(super) response: SegmentMut<'static>,
    /// All pieces of a split response. No known driver splits it, so this may allocate.
    pieces: Vec<SegmentMut<'static>>,
    /// The size of the data buffer.
    pub(super) buffer_bytes: u32,
    /// How many bytes of the data buffer a successful command transfers.
    pub(super) transferred_bytes: u32,
    /// How many of those go to the guest.
    pub(super) read_bytes: u32,
}

impl Pending {
    /// Removes the response buffer from the front of a chain's writable part, and keeps it.
    #[inline]
    pub(super) fn take_response(&mut self, writable: &mut Scatter<'_>) -> Result<(), Error> {
        let mut next_piece = |max_bytes| {
            let piece = writable.pop_front(max_bytes).ok_or(Error::TooShort("response"))?;
            // SAFETY: it is written only while the request is unanswered, as `Protocol` allows.
            Ok(unsafe { piece.detach() })
        };
        self.response = next_piece(RESPONSE_BYTES)?;
        let mut missing = RESPONSE_BYTES - self.response.len();
        if missing > 0 {
            self.pieces.clear();
            self.pieces.push(self.response);
        }
        while missing > 0 {
            let piece = next_piece(missing)?;
            self.pieces.push(piece);
            missing -= piece.len();
        }
        Ok(())
    }

    #[inline(always)]
    fn header(&self, transferred_bytes: u32) -> ResponseHeader {
        ResponseHeader {
            sense_bytes: 0.into(),
            residual_bytes: (self.buffer_bytes - transferred_bytes).into(),
            status_qualifier: 0.into(),
            status: 0,
            response: VIRTIO_SCSI_S_OK as u8,
        }
    }

    /// Writes to a response buffer in any number of pieces.
    fn write(&self, header: &ResponseHeader, sense: &[u8]) -> u32 {
        let is_whole = self.response.len() == RESPONSE_BYTES;
        let pieces = if is_whole { std::slice::from_ref(&self.response) } else { &self.pieces };
        dma::copy_in(pieces, size_of::<ResponseHeader>(), sense);
        dma::copy_in(pieces, 0, header.as_bytes());
        RESPONSE_BYTES as u32
    }

    #[inline]
    pub(super) fn succeed(&self) -> u32 {
        if self.response.len() == RESPONSE_BYTES {
            self.response.write(self.header(self.transferred_bytes).as_bytes());
        } else {
            self.succeed_in_pieces();
        }
        RESPONSE_BYTES as u32 + self.read_bytes
    }

    /// It builds a header of its own, so that the one in `succeed` never has to be on the stack.
    #[cold]
    #[inline(never)]
    fn succeed_in_pieces(&self) {
        self.write(&self.header(self.transferred_bytes), &[]);
    }

    #[cold]
    pub(super) fn fail(&self, failure: Failure) -> u32 {
        let sense = failure.sense_data();
        let sense = sense.as_ref().map_or(&[][..], |data| data);
        let (sense_bytes, status) = ((sense.len() as u32).into(), failure.status());
        self.write(&ResponseHeader { sense_bytes, status, ..self.header(0) }, sense)
    }

    /// Answers a command that did not reach a logical unit, with a `VIRTIO_SCSI_S_*` code.
    #[cold]
    pub(super) fn reject<'a>(&self, response: u32) -> Request<'a> {
        let header = ResponseHeader { response: response as u8, ..self.header(0) };
        Request::Answered(self.write(&header, &[]))
    }

    /// Answers a command that needed no request to the bdev, and copies its reply to `data_in`.
    pub(super) fn answer<'a>(
        &mut self,
        result: Result<&Reply, Failure>,
        data_in: &[SegmentMut<'_>],
    ) -> Request<'a> {
        let reply = match result {
            Ok(reply) => reply.bytes(),
            Err(failure) => return Request::Answered(self.fail(failure)),
        };
        if reply.len() > data_in.iter().map(|segment| segment.len()).sum() {
            return self.reject(VIRTIO_SCSI_S_OVERRUN);
        }
        self.read_bytes = dma::copy_in(data_in, 0, reply) as u32;
        self.transferred_bytes += self.read_bytes;
        Request::Answered(self.succeed())
    }
}
