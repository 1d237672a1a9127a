//! Runs the input as commands from three initiators to one disk.
//!
//! No command may reach beyond the disk or change a read-only one, and the unit's state must
//! always be one that can be saved and loaded.

#![no_main]

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use scsi::{Action, Cdb, Disk, Medium, Range, Reply, Request, Sense, Unit};

const INITIATORS: [&str; 3] = ["a", "b", "c"];

/// Zeroes that fail after a few steps, which keeps a huge command short.
struct Checked<'a> {
    disk: &'a Disk,
    steps_left: u8,
}

impl Checked<'_> {
    fn step(&mut self, lba: u64, blocks: u64, modifies: bool) -> std::result::Result<(), Sense> {
        assert!(lba + blocks <= self.disk.size_blocks && !(modifies && self.disk.read_only));
        self.steps_left = self.steps_left.checked_sub(1).ok_or(Sense::INVALID_FIELD_IN_CDB)?;
        Ok(())
    }

    fn blocks(&self, data: &[u8]) -> u64 {
        assert!(data.len().is_multiple_of(self.disk.block_bytes as usize));
        data.len() as u64 / u64::from(self.disk.block_bytes)
    }
}

impl Medium for Checked<'_> {
    fn read(&mut self, lba: u64, to: &mut [u8]) -> std::result::Result<(), Sense> {
        to.fill(0);
        self.step(lba, self.blocks(to), false)
    }

    fn write(&mut self, lba: u64, from: &[u8], _durable: bool) -> std::result::Result<(), Sense> {
        self.step(lba, self.blocks(from), true)
    }

    fn unmap(&mut self, ranges: &[Range]) -> std::result::Result<(), Sense> {
        ranges.iter().try_for_each(|range| self.step(range.lba, range.blocks.into(), true))
    }

    fn may_have_data(&mut self, range: Range) -> bool {
        let _ = self.step(range.lba, range.blocks.into(), false);
        range.lba.count_ones().is_multiple_of(2)
    }
}

/// Mostly zeroes, as real commands and parameter lists are.
fn sparse(input: &mut Unstructured<'_>, bytes: &mut [u8]) -> Result<()> {
    for _ in 0..input.int_in_range(0..=bytes.len().min(12))? {
        bytes[input.choose_index(bytes.len().min(64))?] = input.arbitrary()?;
    }
    Ok(())
}

fn command(
    disk: &Disk,
    unit: &mut Unit,
    initiator: &str,
    input: &mut Unstructured<'_>,
) -> Result<()> {
    let (mut cdb, mut reply) = (Cdb::default(), Reply::default());
    cdb.opcode = input.arbitrary()?;
    let mut bytes = [0; scsi::CDB_BYTES - 1];
    sparse(input, &mut bytes)?;
    let [flags, rest @ ..] = bytes;
    (cdb.flags, cdb.rest) = (flags, rest);
    let block_bytes = disk.block_bytes as usize;
    let len = *input.choose(&[0, 7, 24, 64, 255, block_bytes, 2 * block_bytes, 4 * block_bytes])?;
    let mut data = vec![0; len];
    sparse(input, &mut data)?;
    let _ = scsi::execute_absent(&cdb, &mut reply);

    let mut medium = Checked { disk, steps_left: 8 };
    match disk.execute(unit, initiator, &cdb, &data, &mut reply) {
        Err(failure) => _ = failure.sense_data(),
        Ok(Action::Done | Action::Request(Request::Flush)) => {}
        Ok(Action::Request(Request::Read(range))) => {
            _ = medium.step(range.lba, range.blocks.into(), false)
        }
        Ok(Action::Request(
            Request::Write { range, .. }
            | Request::Unmap(range)
            | Request::WriteZeroes { range, .. },
        )) => _ = medium.unmap(&[range]),
        Ok(Action::Task(task)) => {
            _ = task.run(&mut medium, &data, &mut vec![0; 4 * block_bytes], &mut reply)
        }
        Ok(Action::Change(change)) => {
            let before = unit.clone();
            assert!(unit.apply(initiator, &change).is_ok() || *unit == before);
        }
    }
    Ok(())
}

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let block_bytes = *input.choose(&[512, 4096, 65536])?;
    let disk = Disk {
        block_bytes,
        size_blocks: *input.choose(&[
            1,
            1000,
            1 << 32,
            i64::MAX as u64 / u64::from(block_bytes),
        ])?,
        unmap_granularity_bytes: block_bytes,
        topology: Default::default(),
        read_only: input.ratio(1, 8)?,
        changeable: input.ratio(7, 8)?,
        serial: "serial".into(),
        id: [7; 16],
    };
    let mut unit = Unit::default();
    INITIATORS.iter().for_each(|initiator| unit.join(initiator));
    while !input.is_empty() {
        let initiator = *input.choose(&INITIATORS)?;
        match input.int_in_range(0..=31)? {
            29 => unit.reset(),
            30 => unit.reset_nexus(initiator),
            31 => unit.lose_nexus(initiator),
            _ => command(&disk, &mut unit, initiator, input)?,
        }
        unit.check().unwrap();
    }
    let mut loaded = unit.clone();
    loaded.restore(serde_json::from_value(serde_json::to_value(&unit).unwrap()).unwrap());
    assert_eq!(loaded, unit);
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = run(&mut Unstructured::new(bytes));
});
