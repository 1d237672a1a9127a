//! Splits a byte stream into PDUs, however the stream is fragmented. The reader buffers at most one
//! header and never any data, so a peer cannot make it use more memory.

use super::header::{
    CommandHeader, CommonHeader, DataHeader, InitHeader, ResponseHeader, TermHeader, flag,
    pdu_type, view,
};
use super::{
    DIGEST_BYTES, Digests, InitParams, MAX_TERMINATION_BYTES, Pdu, Termination, Transfer, digest,
};
use zerocopy::little_endian::U32;

/// The offset of a header's field, which is how a termination request names it.
macro_rules! field {
    ($header:ty, $field:ident) => {
        std::mem::offset_of!($header, $field) as u8
    };
}

/// A fatal protocol error. The stream cannot be read any further.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum PduError {
    #[error("a PDU's header is malformed at byte {0}")]
    Field(u8),
    #[error("a PDU came out of turn")]
    Sequence,
    #[error("a header digest is wrong")]
    HeaderDigest,
    #[error("a data digest is wrong")]
    DataDigest,
    #[error("data came that was not asked for")]
    OutOfRange,
    #[error("a PDU has more data than was agreed")]
    TooLong,
    #[error("the greeting asks for something unsupported at byte {0}")]
    Unsupported(u8),
}

impl PduError {
    /// The termination request to send to the peer. The protocol has none for a wrong data digest.
    pub fn termination(self) -> Option<Termination> {
        let (status, at) = match self {
            Self::Field(at) => (Termination::INVALID_FIELD, at),
            Self::Sequence => (Termination::SEQUENCE_ERROR, 0),
            Self::HeaderDigest => (Termination::HEADER_DIGEST, 0),
            Self::DataDigest => return None,
            Self::OutOfRange => (Termination::OUT_OF_RANGE, 0),
            Self::TooLong => (Termination::LIMIT_EXCEEDED, 0),
            Self::Unsupported(at) => (Termination::UNSUPPORTED, at),
        };
        Some(Termination { status, information: at.into() })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event<'a> {
    /// A checked header and the length of its data. If the length is not 0, `Data` and `End`
    /// follow. The caller must reject a length that it has no room for.
    Header(Pdu, u32),
    /// The next part of the data. Its digest has not been checked until `End` arrives.
    Data(&'a [u8]),
    /// All of the data has arrived, and its digest is correct.
    End,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Header,
    Data,
    Trailer,
}

/// Where the parts of a PDU are.
struct Layout {
    header_bytes: usize,
    has_header_digest: bool,
    /// The length of the header, its digest and any padding.
    data_offset: usize,
    data_bytes: u32,
    has_data_digest: bool,
}

pub struct Reader {
    /// The caller sets this once ICReq and ICResp have been exchanged.
    pub digests: Digests,
    reads_host: bool,
    stage: Stage,
    data_left: u32,
    /// The digest of the data so far, if the PDU has a data digest.
    sum: Option<u32>,
    partial_bytes: usize,
    /// The start of a header or digest that arrives in parts. It is long enough for any PDU's
    /// prefix, because the data offset has only eight bits.
    partial: [u8; 256],
}

impl Reader {
    /// A reader for the PDUs that a host sends.
    pub fn from_host() -> Self {
        Self {
            digests: Digests::default(),
            reads_host: true,
            stage: Stage::Header,
            data_left: 0,
            sum: None,
            partial_bytes: 0,
            partial: [0; 256],
        }
    }

    /// A reader for the PDUs that a target sends.
    pub fn from_target() -> Self {
        Self { reads_host: false, ..Self::from_host() }
    }

    pub fn is_between_pdus(&self) -> bool {
        self.stage == Stage::Header && self.partial_bytes == 0
    }

    /// How many of the stream's next bytes are data. A caller may receive those directly into their
    /// final buffer, and then pass that buffer as the input.
    #[inline]
    pub fn data_wanted(&self) -> usize {
        self.data_left as usize
    }

    /// Consumes bytes from the front of `input`. `None` means that all of them were consumed and
    /// more are needed.
    #[inline(always)]
    pub fn next<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Event<'a>>, PduError> {
        match self.stage {
            Stage::Header => self.header(input),
            Stage::Data if input.is_empty() => Ok(None),
            Stage::Data => {
                let data;
                (data, *input) = input.split_at(self.data_wanted().min(input.len()));
                self.sum = self.sum.map(|sum| digest(sum, data));
                self.data_left -= data.len() as u32;
                if self.data_left == 0 {
                    self.stage = Stage::Trailer;
                }
                Ok(Some(Event::Data(data)))
            }
            Stage::Trailer => {
                if let Some(sum) = self.sum {
                    if !self.accumulate(input, DIGEST_BYTES) {
                        return Ok(None);
                    }
                    if view::<U32>(&self.partial).get() != sum {
                        return Err(PduError::DataDigest);
                    }
                }
                (self.stage, self.partial_bytes) = (Stage::Header, 0);
                Ok(Some(Event::End))
            }
        }
    }

    /// Moves input into `partial` until that has `wanted` bytes. Returns whether it does.
    fn accumulate(&mut self, input: &mut &[u8], wanted: usize) -> bool {
        let part;
        (part, *input) = input.split_at(wanted.saturating_sub(self.partial_bytes).min(input.len()));
        self.partial[self.partial_bytes..][..part.len()].copy_from_slice(part);
        self.partial_bytes += part.len();
        self.partial_bytes >= wanted
    }

    #[inline(always)]
    fn header<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Event<'a>>, PduError> {
        let is_fresh = self.partial_bytes == 0 && input.len() >= CommonHeader::BYTES;
        if !is_fresh && (input.is_empty() || !self.accumulate(input, CommonHeader::BYTES)) {
            return Ok(None);
        }
        let layout = self.layout(*view(if is_fresh { input } else { &self.partial }))?;
        let prefix = if is_fresh && input.len() >= layout.data_offset {
            let prefix;
            (prefix, *input) = input.split_at(layout.data_offset);
            prefix
        } else if self.accumulate(input, layout.data_offset) {
            self.partial_bytes = 0;
            &self.partial[..]
        } else {
            return Ok(None);
        };
        let header = &prefix[..layout.header_bytes];
        if layout.has_header_digest
            && view::<U32>(&prefix[header.len()..]).get() != digest(0, header)
        {
            return Err(PduError::HeaderDigest);
        }
        let pdu = decode(header, layout.data_bytes)?;
        if layout.data_bytes > 0 {
            (self.stage, self.data_left) = (Stage::Data, layout.data_bytes);
            self.sum = layout.has_data_digest.then_some(0);
        }
        Ok(Some(Event::Header(pdu, layout.data_bytes)))
    }

    /// Checks the common header.
    #[inline(always)]
    fn layout(&self, common: CommonHeader) -> Result<Layout, PduError> {
        const PDU_TYPE: u8 = field!(CommonHeader, pdu_type);
        const FLAGS: u8 = field!(CommonHeader, flags);
        const HLEN: u8 = field!(CommonHeader, hlen);
        const PDO: u8 = field!(CommonHeader, pdo);
        const PLEN: u8 = field!(CommonHeader, plen);
        let CommonHeader { pdu_type, flags, hlen, pdo, plen } = common;
        let is_from_host = match pdu_type {
            pdu_type::IC_REQ | pdu_type::H2C_TERM | pdu_type::COMMAND | pdu_type::H2C_DATA => true,
            pdu_type::IC_RESP
            | pdu_type::C2H_TERM
            | pdu_type::RESPONSE
            | pdu_type::C2H_DATA
            | pdu_type::R2T => false,
            _ => return Err(PduError::Field(PDU_TYPE)),
        };
        let check = |holds: bool, at: u8| if holds { Ok(()) } else { Err(PduError::Field(at)) };
        check(is_from_host == self.reads_host, PDU_TYPE)?;
        let (header_bytes, is_connection_control) =
            (pdu_type::header_bytes(pdu_type), pdu_type::is_connection_control(pdu_type));
        check(usize::from(hlen) == header_bytes, HLEN)?;
        let has_header_digest = self.digests.header && !is_connection_control;
        check(
            is_connection_control || (flags & flag::HEADER_DIGEST != 0) == has_header_digest,
            FLAGS,
        )?;
        let data_offset = header_bytes + if has_header_digest { DIGEST_BYTES } else { 0 };
        let total_bytes = plen.get() as usize;
        let mut layout = Layout {
            header_bytes,
            has_header_digest,
            data_offset,
            data_bytes: 0,
            has_data_digest: false,
        };
        match pdu_type {
            pdu_type::H2C_TERM | pdu_type::C2H_TERM => {
                check(
                    (data_offset..=data_offset + MAX_TERMINATION_BYTES).contains(&total_bytes),
                    PLEN,
                )?;
                layout.data_bytes = (total_bytes - data_offset) as u32;
            }
            pdu_type::COMMAND if total_bytes == data_offset => {}
            pdu_type::COMMAND | pdu_type::H2C_DATA | pdu_type::C2H_DATA => {
                check(total_bytes > data_offset, PLEN)?;
                check((flags & flag::DATA_DIGEST != 0) == self.digests.data, FLAGS)?;
                check(usize::from(pdo) >= data_offset, PDO)?;
                (layout.data_offset, layout.has_data_digest) = (pdo.into(), self.digests.data);
                let overhead_bytes =
                    layout.data_offset + if self.digests.data { DIGEST_BYTES } else { 0 };
                check(total_bytes > overhead_bytes, PLEN)?;
                layout.data_bytes = (total_bytes - overhead_bytes) as u32;
            }
            _ => check(total_bytes == data_offset, PLEN)?,
        }
        Ok(layout)
    }
}

/// `header` must have a known type, and the length that belongs to that type.
#[inline(always)]
fn decode(header: &[u8], data_bytes: u32) -> Result<Pdu, PduError> {
    let init_params = || {
        let InitHeader { pfv, pda, dgst, limit, .. } = *view(header);
        let digests = Digests {
            header: dgst & flag::HEADER_DIGEST != 0,
            data: dgst & flag::DATA_DIGEST != 0,
        };
        match (pfv.get(), pda) {
            (1.., _) => Err(PduError::Unsupported(field!(InitHeader, pfv))),
            (_, 32..) => Err(PduError::Field(field!(InitHeader, pda))),
            (version, alignment) => {
                Ok(InitParams { version, alignment, digests, limit: limit.get() })
            }
        }
    };
    let termination = || {
        let TermHeader { fes, fei, .. } = view(header);
        Termination { status: fes.get(), information: fei.get() }
    };
    let transfer = || {
        let DataHeader { cccid, ttag, datao, datal, .. } = view(header);
        Transfer { command_id: cccid.get(), tag: ttag.get(), offset: datao.get(), len: datal.get() }
    };
    let common: &CommonHeader = view(header);
    let (last, success) = (common.flags & flag::LAST != 0, common.flags & flag::SUCCESS != 0);
    Ok(match common.pdu_type {
        pdu_type::COMMAND => Pdu::Command(view::<CommandHeader>(header).ccsqe),
        pdu_type::RESPONSE => Pdu::Response(view::<ResponseHeader>(header).rccqe),
        pdu_type::H2C_DATA | pdu_type::C2H_DATA if transfer().len != data_bytes => {
            return Err(PduError::Field(field!(DataHeader, datal)));
        }
        pdu_type::H2C_DATA => Pdu::H2cData { transfer: transfer(), last },
        pdu_type::C2H_DATA if success && !last => {
            return Err(PduError::Field(field!(CommonHeader, flags)));
        }
        pdu_type::C2H_DATA => Pdu::C2hData { transfer: transfer(), last, success },
        pdu_type::R2T => Pdu::R2t(transfer()),
        pdu_type::IC_REQ => Pdu::IcReq(init_params()?),
        pdu_type::IC_RESP => Pdu::IcResp(init_params()?),
        pdu_type::H2C_TERM => Pdu::H2cTerm(termination()),
        _ => Pdu::C2hTerm(termination()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tcp::{Framing, MAX_HEADER_BYTES};
    use nvme_spec::Command;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    type WholePdu = (Pdu, Vec<u8>);

    fn wire(framing: Framing, (pdu, data): &WholePdu) -> Vec<u8> {
        let mut header = [0xee; MAX_HEADER_BYTES];
        let len = framing.encode(pdu, data.len() as u32, &mut header);
        let sum = digest(0, data).to_le_bytes();
        let has_sum = framing.digests.data && !data.is_empty();
        [&header[..len], data, if has_sum { &sum } else { &[] }].concat()
    }

    /// Returns the PDUs that the stream holds completely.
    fn read(digests: Digests, stream: &[u8], step: usize) -> Result<Vec<WholePdu>, PduError> {
        let (mut reader, mut whole, mut open) = (Reader::from_host(), Vec::new(), None);
        reader.digests = digests;
        for mut input in stream.chunks(step) {
            while let Some(event) = reader.next(&mut input)? {
                match event {
                    Event::Header(pdu, 0) => whole.push((pdu, Vec::new())),
                    Event::Header(pdu, _) => open = Some((pdu, Vec::new())),
                    Event::Data(data) => open.as_mut().unwrap().1.extend(data),
                    Event::End => whole.extend(open.take()),
                }
            }
            assert!(input.is_empty());
        }
        Ok(whole)
    }

    fn any_pdu() -> impl Strategy<Value = WholePdu> {
        (any::<bool>(), any::<u16>(), prop::collection::vec(any::<u8>(), 0..300)).prop_map(
            |(is_command, id, data)| {
                let len = data.len() as u32;
                let transfer = Transfer { command_id: id, tag: !id, offset: 512, len };
                match is_command || len == 0 {
                    true => (Pdu::Command(Command::new(1, 1).with_cid(id)), data),
                    false => (Pdu::H2cData { transfer, last: id & 1 == 0 }, data),
                }
            },
        )
    }

    #[test]
    fn digest_is_crc32c() {
        assert_eq!(digest(digest(0, b"1234"), b"56789"), 0xe306_9283);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn pdus_read_back_however_the_stream_is_cut(
            pdus in prop::collection::vec(any_pdu(), 1..6),
            (header, data, alignment) in (any::<bool>(), any::<bool>(), 0..32u8),
            step in 1..700usize,
        ) {
            let framing = Framing { digests: Digests { header, data }, alignment };
            let stream: Vec<u8> = pdus.iter().flat_map(|pdu| wire(framing, pdu)).collect();
            prop_assert_eq!(read(framing.digests, &stream, step), Ok(pdus));
        }

        #[test]
        fn with_digests_no_damaged_pdu_is_whole(pdu in any_pdu(), bit: usize, step in 1..700usize) {
            let digests = Digests { header: true, data: true };
            let mut stream = wire(Framing { digests, alignment: 0 }, &pdu);
            let at = bit / 8 % stream.len();
            stream[at] ^= 1 << (bit % 8);
            prop_assert_eq!(read(digests, &stream, step).unwrap_or_default(), []);
        }
    }
}
