//! Carries the data of a bdev in memory to another process, in a sparse memory file.

use super::error::HandoverError;
use crate::target::Target;
use bdev::{Bdev, Blocking};
use rustix::fs::{MemfdFlags, memfd_create};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

/// A multiple of every block size.
const COPY_BYTES: u64 = 1 << 20;

pub fn memory_file() -> std::io::Result<File> {
    Ok(memfd_create("penstock-handover", MemfdFlags::CLOEXEC)?.into())
}

pub fn copy_out(target: &Target, bdev: &Arc<Bdev>) -> Result<File, HandoverError> {
    let (file, mut device) = (memory_file()?, Blocking::open(bdev, target.reactor())?);
    file.set_len(bdev.size_bytes())?;
    let (mut buffer, zeroes) = (vec![0; COPY_BYTES as usize], vec![0; COPY_BYTES as usize]);
    for offset in (0..bdev.size_bytes()).step_by(COPY_BYTES as usize) {
        let piece = &mut buffer[..COPY_BYTES.min(bdev.size_bytes() - offset) as usize];
        device.read(offset, piece)?;
        if !zeroes.starts_with(piece) {
            file.write_all_at(piece, offset)?;
        }
    }
    Ok(file)
}

pub fn copy_in(target: &Target, bdev: &Arc<Bdev>, file: &File) -> Result<(), HandoverError> {
    let (mut device, mut buffer) =
        (Blocking::open(bdev, target.reactor())?, vec![0; COPY_BYTES as usize]);
    let mut offset = 0;
    while let Ok(start) = rustix::fs::seek(file, rustix::fs::SeekFrom::Data(offset)) {
        let piece = &mut buffer[..COPY_BYTES.min(bdev.size_bytes() - start) as usize];
        file.read_exact_at(piece, start)?;
        device.write(start, piece)?;
        offset = start + piece.len() as u64;
    }
    Ok(())
}
