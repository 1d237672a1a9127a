//! Reads the input as one direction of an NVMe/TCP connection. It must mean the same however it is
//! cut, and each PDU that is accepted must be written and read again unchanged.

#![no_main]

use fabrics::tcp::{Digests, Event, Framing, MAX_HEADER_BYTES, Pdu, PduError, Reader, digest};
use fabrics::{Connect, ConnectData, Property};

type Whole = (Pdu, Vec<u8>);

/// The PDUs that are whole, and the fault that ended the stream.
fn read(mode: u8, stream: &[u8], step: usize) -> (Vec<Whole>, Option<PduError>) {
    let mut reader = if mode & 4 == 0 { Reader::from_host() } else { Reader::from_target() };
    reader.digests = digests(mode);
    let (mut whole, mut open) = (Vec::new(), None);
    for mut input in stream.chunks(step) {
        while let Some(event) = reader.next(&mut input).transpose() {
            match event {
                Err(fault) => return (whole, Some(fault)),
                Ok(Event::Header(pdu, 0)) => whole.push((pdu, Vec::new())),
                Ok(Event::Header(pdu, len)) => assert!(open.replace((pdu, len, vec![])).is_none()),
                Ok(Event::Data(data)) => open.as_mut().unwrap().2.extend(data),
                Ok(Event::End) => {
                    let (pdu, len, data) = open.take().unwrap();
                    assert_eq!(data.len(), len as usize);
                    whole.push((pdu, data));
                }
            }
        }
        assert!(input.is_empty());
    }
    (whole, None)
}

fn digests(mode: u8) -> Digests {
    Digests { header: mode & 1 != 0, data: mode & 2 != 0 }
}

fn write(mode: u8, (pdu, data): &Whole) -> Vec<u8> {
    let framing = Framing { digests: digests(mode), alignment: mode >> 3 };
    let mut wire = vec![0; MAX_HEADER_BYTES];
    let len = framing.encode(pdu, data.len() as u32, &mut wire);
    wire.truncate(len);
    wire.extend(data);
    let ends = matches!(pdu, Pdu::H2cTerm(_) | Pdu::C2hTerm(_));
    if framing.digests.data && !data.is_empty() && !ends {
        wire.extend(digest(0, data).to_le_bytes());
    }
    wire
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [mode, step, stream @ ..] = bytes else { return };
    let at_once = read(*mode, stream, usize::MAX);
    assert_eq!(read(*mode, stream, usize::from(*step) + 1), at_once);
    for whole in at_once.0 {
        // With digests too, which a fuzzer would seldom get right.
        for mode in [*mode, *mode | 3] {
            assert_eq!(read(mode, &write(mode, &whole), 7), (vec![whole.clone()], None));
        }
        if let Pdu::Command(command) = whole.0 {
            assert_eq!(command.with_sgl(command.sgl()).sgl(), command.sgl());
            let _ = (Connect::decode(&command), Property::decode(&command));
        }
    }
    if let Some(record) = stream.first_chunk() {
        let _ = ConnectData::decode(record);
    }
});
