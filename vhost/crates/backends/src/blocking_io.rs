//! Does one request on a file or block device with blocking system calls. It runs on the blocking
//! thread pool, and copies all data through an aligned bounce buffer.

use crate::file::{BackingFile, Damage, steps};
use bdev::{Io, Op};
use rustix::fs::{FallocateFlags, SeekFrom, seek};
use rustix::io::Errno;
use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

/// A multiple of every block size.
const BOUNCE_BYTES: usize = 256 << 10;
/// Enough for direct I/O on any device.
const BOUNCE_ALIGN_BYTES: usize = 4096;

thread_local! {
    /// Scratch space that lasts for one request, so that an idle file needs none of its own.
    static BOUNCE: RefCell<Vec<u8>> = RefCell::new(vec![0; BOUNCE_BYTES + BOUNCE_ALIGN_BYTES]);
}

/// The most that one system call frees or zeroes. A file's steps are smaller, because a file system
/// blocks all other I/O to the file during such a call, while a drive only slows down.
fn step_bytes(file: &BackingFile) -> u64 {
    if file.is_device { 128 << 20 } else { 8 << 20 }
}

/// Whether the request may take long, or tends to come in large numbers, as a guest's trims do.
pub(crate) fn is_bulk(file: &BackingFile, io: &Io) -> bool {
    match io.op() {
        Op::Unmap => true,
        Op::UnmapZeroes | Op::WriteZeroes => io.len_bytes() > step_bytes(file),
        Op::Read | Op::Write | Op::Flush => false,
    }
}

fn check_file(file: &BackingFile, op: Op) -> io::Result<()> {
    match file.damage() {
        Some(Damage::Truncated) => Err(io::Error::other("the file has been truncated")),
        Some(Damage::Deleted) if op != Op::Read => Err(io::Error::other("the file is deleted")),
        _ => Ok(()),
    }
}

pub(crate) fn execute(file: &BackingFile, io: &Io) -> io::Result<()> {
    check_file(file, io.op())?;
    let result = BOUNCE.with_borrow_mut(|memory| {
        let start = memory.as_ptr().align_offset(BOUNCE_ALIGN_BYTES);
        transfer(file, io, &mut memory[start..][..BOUNCE_BYTES])
    });
    // The file may have been truncated meanwhile, which would also explain an error best.
    check_file(file, io.op()).and(result)
}

fn transfer(file: &BackingFile, io: &Io, bounce: &mut [u8]) -> io::Result<()> {
    let (offset, len, chunk_bytes) = (io.offset_bytes(), io.len_bytes() as usize, bounce.len());
    let chunks = (0..len).step_by(chunk_bytes).map(|done| (done, chunk_bytes.min(len - done)));
    match io.op() {
        Op::Read => {
            for (done, len) in chunks {
                file.fd.read_exact_at(&mut bounce[..len], offset + done as u64)?;
                dma::copy_in(io.data_mut(), done, &bounce[..len]);
            }
        }
        Op::Write => {
            for (done, len) in chunks {
                dma::copy_out(io.data(), done, &mut bounce[..len]);
                file.fd.write_all_at(&bounce[..len], offset + done as u64)?;
            }
        }
        Op::Flush => sync(file)?,
        op @ (Op::Unmap | Op::UnmapZeroes | Op::WriteZeroes) => {
            for step in steps(offset..offset + io.len_bytes(), step_bytes(file)) {
                clear(file, op, step, bounce)?;
            }
        }
    }
    if io.durable() && io.op().modifies() { sync(file) } else { Ok(()) }
}

/// Hides the errno, so that ENOSPC does not make the request wait for room. The cached writes are
/// already lost, and a retry would only hide that.
fn sync(file: &BackingFile) -> io::Result<()> {
    file.fd.sync_data().inspect_err(|_| file.note_failed_sync()).map_err(io::Error::other)
}

/// Unmaps or zeroes a range, in a way that works on a full file system too.
fn clear(file: &BackingFile, op: Op, range: Range<u64>, bounce: &mut [u8]) -> io::Result<()> {
    if op == Op::Unmap && file.is_device {
        return discard(file, range);
    }
    let mode = match op {
        Op::WriteZeroes => FallocateFlags::ZERO_RANGE,
        _ => FallocateFlags::PUNCH_HOLE,
    };
    let is_full = match file.fallocate(mode, &range) {
        Ok(()) => return Ok(()),
        Err(Errno::OPNOTSUPP) => false,
        // Splitting an extent can itself take a block.
        Err(Errno::NOSPC | Errno::DQUOT) => true,
        Err(errno) => return Err(errno.into()),
    };
    match op {
        // An unmap is only a hint, so a range that cannot be freed may keep its data.
        Op::Unmap => Ok(()),
        Op::UnmapZeroes if is_full && !file.is_device => overwrite_data(file, range, bounce),
        Op::UnmapZeroes => clear(file, Op::WriteZeroes, range, bounce),
        _ => write_zeroes(file, range, bounce),
    }
}

fn write_zeroes(file: &BackingFile, range: Range<u64>, bounce: &mut [u8]) -> io::Result<()> {
    bounce.fill(0);
    steps(range, bounce.len() as u64).try_for_each(|chunk| {
        file.fd.write_all_at(&bounce[..(chunk.end - chunk.start) as usize], chunk.start)
    })
}

/// Writes zeroes only where the file has data, which takes no more space.
fn overwrite_data(file: &BackingFile, mut range: Range<u64>, bounce: &mut [u8]) -> io::Result<()> {
    loop {
        let start = match seek(&file.fd, SeekFrom::Data(range.start)) {
            Ok(start) if start < range.end => start,
            Ok(_) | Err(Errno::NXIO) => return Ok(()),
            Err(errno) => return Err(errno.into()),
        };
        range.start = seek(&file.fd, SeekFrom::Hole(start))?.min(range.end);
        write_zeroes(file, start..range.start, bounce)?;
    }
}

/// On a block device, punching a hole means writing zeroes, which fewer drives can do.
fn discard(file: &BackingFile, range: Range<u64>) -> io::Result<()> {
    const BLKDISCARD: libc::Ioctl = 0x1277;
    let range = [range.start, range.end - range.start];
    // SAFETY: the call reads two 64-bit numbers, which is what `range` is.
    if unsafe { libc::ioctl(file.fd.as_raw_fd(), BLKDISCARD, range.as_ptr()) } == 0 {
        return Ok(());
    }
    // An unmap is only a hint, so a device that cannot discard may keep the data.
    let error = io::Error::last_os_error();
    if error.raw_os_error() == Some(libc::EOPNOTSUPP) { Ok(()) } else { Err(error) }
}
