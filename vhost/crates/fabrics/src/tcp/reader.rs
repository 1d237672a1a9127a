//! Cuts a byte stream into PDUs, however it arrives. It keeps at most one header, and never any
//! data, so a peer cannot make it grow.

use super::{
    COMMON_BYTES, DIGEST_BYTES, Digests, Greeting, MAX_TERMINATION_BYTES, Pdu, Termination,
    Transfer, digest, flag, kind,
};
use crate::field::{array, u16_at, u32_at};
use crate::{Command, Completion};

/// After one of these the stream cannot be read further.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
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

impl Fault {
    /// What to tell the peer. The protocol has no status for a wrong data digest.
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
    /// A checked header, and the length of its data. If that is not 0, `Data` and `End` follow. The
    /// caller must refuse a length for which it has no room.
    Header(Pdu, u32),
    /// The next part of the data. It is not to be trusted before `End`.
    Data(&'a [u8]),
    /// The data is whole, and its digest is right.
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
    /// All that comes before the data.
    front_bytes: usize,
    data_bytes: u32,
    has_data_digest: bool,
}

pub struct Reader {
    /// Set it once the greetings have settled it.
    pub digests: Digests,
    reads_host: bool,
    stage: Stage,
    data_left: u32,
    /// Of the data so far, if a digest follows it.
    sum: Option<u32>,
    held_bytes: usize,
    /// The start of a header or digest that has come in parts. A data offset has eight bits.
    held: [u8; 256],
}

impl Reader {
    /// For what a host sends.
    pub fn of_host() -> Self {
        Self {
            digests: Digests::default(),
            reads_host: true,
            stage: Stage::Header,
            data_left: 0,
            sum: None,
            held_bytes: 0,
            held: [0; 256],
        }
    }

    /// For what a target sends.
    pub fn of_target() -> Self {
        Self { reads_host: false, ..Self::of_host() }
    }

    pub fn is_between_pdus(&self) -> bool {
        self.stage == Stage::Header && self.held_bytes == 0
    }

    /// How many of the stream's next bytes are data. A caller may receive those straight to their
    /// place, and then pass that place as the input.
    #[inline]
    pub fn data_wanted(&self) -> usize {
        self.data_left as usize
    }

    /// Takes bytes off the front of `input`. `None` means that all are taken and more are needed.
    #[inline(always)]
    pub fn next<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Event<'a>>, Fault> {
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
                    if !self.hold(input, DIGEST_BYTES) {
                        return Ok(None);
                    }
                    if u32_at(&self.held, 0) != sum {
                        return Err(Fault::DataDigest);
                    }
                }
                (self.stage, self.held_bytes) = (Stage::Header, 0);
                Ok(Some(Event::End))
            }
        }
    }

    /// Gathers bytes until `wanted` are held. Returns whether they are.
    fn hold(&mut self, input: &mut &[u8], wanted: usize) -> bool {
        let part;
        (part, *input) = input.split_at(wanted.saturating_sub(self.held_bytes).min(input.len()));
        self.held[self.held_bytes..][..part.len()].copy_from_slice(part);
        self.held_bytes += part.len();
        self.held_bytes >= wanted
    }

    #[inline(always)]
    fn header<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Event<'a>>, Fault> {
        let is_fresh = self.held_bytes == 0 && input.len() >= COMMON_BYTES;
        if !is_fresh && (input.is_empty() || !self.hold(input, COMMON_BYTES)) {
            return Ok(None);
        }
        let layout = self.layout(array(if is_fresh { input } else { &self.held }, 0))?;
        let front = if is_fresh && input.len() >= layout.front_bytes {
            let front;
            (front, *input) = input.split_at(layout.front_bytes);
            front
        } else if self.hold(input, layout.front_bytes) {
            self.held_bytes = 0;
            &self.held[..]
        } else {
            return Ok(None);
        };
        let header = &front[..layout.header_bytes];
        if layout.has_header_digest && u32_at(front, header.len()) != digest(0, header) {
            return Err(Fault::HeaderDigest);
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
    fn layout(&self, common: [u8; COMMON_BYTES]) -> Result<Layout, Fault> {
        let [kind, flags, stated_bytes, data_at, ..] = common;
        let is_from_host = match kind {
            kind::IC_REQ | kind::H2C_TERM | kind::COMMAND | kind::H2C_DATA => true,
            kind::IC_RESP | kind::C2H_TERM | kind::RESPONSE | kind::C2H_DATA | kind::R2T => false,
            _ => return Err(Fault::Field(0)),
        };
        let check = |holds: bool, at: u8| if holds { Ok(()) } else { Err(Fault::Field(at)) };
        check(is_from_host == self.reads_host, 0)?;
        let (header_bytes, is_bare) = (kind::header_bytes(kind), kind::is_bare(kind));
        check(usize::from(stated_bytes) == header_bytes, 2)?;
        let has_header_digest = self.digests.header && !is_bare;
        check(is_bare || (flags & flag::HEADER_DIGEST != 0) == has_header_digest, 1)?;
        let front_bytes = header_bytes + if has_header_digest { DIGEST_BYTES } else { 0 };
        let total_bytes = u32_at(&common, 4) as usize;
        let mut layout = Layout {
            header_bytes,
            has_header_digest,
            front_bytes,
            data_bytes: 0,
            has_data_digest: false,
        };
        match kind {
            kind::H2C_TERM | kind::C2H_TERM => {
                check(
                    (front_bytes..=front_bytes + MAX_TERMINATION_BYTES).contains(&total_bytes),
                    4,
                )?;
                layout.data_bytes = (total_bytes - front_bytes) as u32;
            }
            kind::COMMAND if total_bytes == front_bytes => {}
            kind::COMMAND | kind::H2C_DATA | kind::C2H_DATA => {
                check(total_bytes > front_bytes, 4)?;
                check((flags & flag::DATA_DIGEST != 0) == self.digests.data, 1)?;
                check(usize::from(data_at) >= front_bytes, 3)?;
                (layout.front_bytes, layout.has_data_digest) = (data_at.into(), self.digests.data);
                let around = layout.front_bytes + if self.digests.data { DIGEST_BYTES } else { 0 };
                check(total_bytes > around, 4)?;
                layout.data_bytes = (total_bytes - around) as u32;
            }
            _ => check(total_bytes == front_bytes, 4)?,
        }
        Ok(layout)
    }
}

/// `header` has a known kind, and that kind's length.
#[inline(always)]
fn decode(header: &[u8], data_bytes: u32) -> Result<Pdu, Fault> {
    let greeting = || {
        let (version, alignment, limit) = (u16_at(header, 8), header[10], u32_at(header, 12));
        let digests = Digests { header: header[11] & 1 != 0, data: header[11] & 2 != 0 };
        match (version, alignment) {
            (1.., _) => Err(Fault::Unsupported(8)),
            (_, 32..) => Err(Fault::Field(10)),
            _ => Ok(Greeting { version, alignment, digests, limit }),
        }
    };
    let termination = || Termination { status: u16_at(header, 8), information: u32_at(header, 10) };
    let transfer = || Transfer {
        command_id: u16_at(header, 8),
        tag: u16_at(header, 10),
        offset: u32_at(header, 12),
        len: u32_at(header, 16),
    };
    let (last, success) = (header[1] & flag::LAST != 0, header[1] & flag::SUCCESS != 0);
    Ok(match header[0] {
        kind::COMMAND => Pdu::Command(Command(array(header, 8))),
        kind::RESPONSE => Pdu::Response(Completion::decode(&array(header, 8))),
        kind::H2C_DATA | kind::C2H_DATA if transfer().len != data_bytes => {
            return Err(Fault::Field(16));
        }
        kind::H2C_DATA => Pdu::H2cData { transfer: transfer(), last },
        kind::C2H_DATA if success && !last => return Err(Fault::Field(1)),
        kind::C2H_DATA => Pdu::C2hData { transfer: transfer(), last, success },
        kind::R2T => Pdu::R2t(transfer()),
        kind::IC_REQ => Pdu::IcReq(greeting()?),
        kind::IC_RESP => Pdu::IcResp(greeting()?),
        kind::H2C_TERM => Pdu::H2cTerm(termination()),
        _ => Pdu::C2hTerm(termination()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tcp::{Framing, MAX_HEADER_BYTES};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    type Whole = (Pdu, Vec<u8>);

    fn wire(framing: Framing, (pdu, data): &Whole) -> Vec<u8> {
        let mut header = [0xee; MAX_HEADER_BYTES];
        let len = framing.encode(pdu, data.len() as u32, &mut header);
        let sum = digest(0, data).to_le_bytes();
        let has_sum = framing.digests.data && !data.is_empty();
        [&header[..len], data, if has_sum { &sum } else { &[] }].concat()
    }

    /// The PDUs that are whole.
    fn read(digests: Digests, stream: &[u8], step: usize) -> Result<Vec<Whole>, Fault> {
        let (mut reader, mut whole, mut open) = (Reader::of_host(), Vec::new(), None);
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

    fn any_pdu() -> impl Strategy<Value = Whole> {
        (any::<bool>(), any::<u16>(), prop::collection::vec(any::<u8>(), 0..300)).prop_map(
            |(is_command, id, data)| {
                let len = data.len() as u32;
                let transfer = Transfer { command_id: id, tag: !id, offset: 512, len };
                match is_command || len == 0 {
                    true => (Pdu::Command(Command::new(1, 1).with_id(id)), data),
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
