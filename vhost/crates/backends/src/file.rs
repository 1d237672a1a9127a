//! A file or block device, opened for direct I/O and locked against other writers.

use bdev::{Bdev, Error, Io, Spec};
use rustix::fs::{
    self, Access, AtFlags, FallocateFlags, FileType, FlockOperation, Mode, OFlags, StatxFlags,
};
use rustix::io::Errno;
use serde_json::{Value, json};
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use uuid::Uuid;

#[derive(Debug, Clone, Default)]
pub struct Options {
    pub name: String,
    pub uuid: Option<Uuid>,
    pub filename: String,
    /// `None` takes the smallest that the file allows.
    pub block_bytes: Option<u32>,
    pub read_only: bool,
    /// Other targets may write to it too, as during a live migration.
    pub shared: bool,
}

pub(crate) struct Disk {
    pub file: File,
    pub filename: String,
    pub is_device: bool,
    pub shared: bool,
    /// What direct I/O needs of a segment's address and of its length, each less one.
    address_mask: usize,
    len_mask: usize,
}

fn open_error(filename: &str, errno: Errno) -> Error {
    let fix = match errno {
        Errno::NOENT => "; create it first, for example with truncate -s 1G",
        Errno::ACCESS | Errno::PERM | Errno::ROFS => "; give penstockd's user access to it",
        Errno::BUSY | Errno::WOULDBLOCK => {
            "; it is mounted, or in use by another bdev or program, so release it first"
        }
        _ => "",
    };
    let errno = if errno == Errno::WOULDBLOCK { Errno::BUSY } else { errno };
    Error::Os { what: format!("cannot open {filename:?}"), cause: errno.into(), fix }
}

static PATIENT_UNTIL: OnceLock<Instant> = OnceLock::new();

/// Has busy files waited for longer while this process is new. It may follow one that was killed
/// with much I/O in flight, and guests would hang on a file that it gave up on.
pub fn expect_predecessor() {
    PATIENT_UNTIL.get_or_init(|| Instant::now() + Duration::from_secs(15));
}

/// Tries for a while if the file is busy. The kernel tears a killed daemon's io_uring down after
/// the process is gone, and the file stays locked until its last request has ended.
fn once_released<T>(attempt: impl Fn() -> Result<T, Errno>) -> Result<T, Errno> {
    const PATIENCE: Duration = Duration::from_secs(2);
    const PAUSE: Duration = Duration::from_millis(10);
    let usual = Instant::now() + PATIENCE;
    let deadline = PATIENT_UNTIL.get().map_or(usual, |&until| until.max(usual));
    loop {
        match attempt() {
            Err(Errno::BUSY | Errno::WOULDBLOCK) if Instant::now() < deadline => {
                std::thread::sleep(PAUSE)
            }
            result => return result,
        }
    }
}

/// Marks the file as shared among writers or as not, and fails if another holder says otherwise.
/// A shared `flock` could not tell those writers from readers, who count on the data staying put.
fn mark(fd: &OwnedFd, shared: bool) -> Result<(), Errno> {
    /// Far from the bytes that QEMU locks.
    const FIRST_BYTE: i64 = 0x5045_4e53;
    let ask = |command, kind: i32, shared: bool| {
        let (l_type, l_start) = (kind as i16, FIRST_BYTE + i64::from(shared));
        let mut lock =
            libc::flock { l_type, l_whence: libc::SEEK_SET as i16, l_start, l_len: 1, l_pid: 0 };
        // SAFETY: both commands take a `flock`.
        match unsafe { libc::fcntl(fd.as_raw_fd(), command, &raw mut lock) } {
            0 => Ok(lock.l_type),
            _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
        }
    };
    // Each sets its own mark before it looks for the other, so two cannot both miss.
    ask(libc::F_OFD_SETLK, libc::F_RDLCK, shared)?;
    let is_alone = ask(libc::F_OFD_GETLK, libc::F_WRLCK, !shared)? == libc::F_UNLCK as i16;
    if is_alone { Ok(()) } else { Err(Errno::BUSY) }
}

/// Opens and locks the file. Returns it and whether it is a block device.
fn open_locked(filename: &str, read_only: bool, shared: bool) -> Result<(File, bool), Error> {
    let fail = |errno| open_error(filename, errno);
    // Looked at first, because opening a FIFO or a character device can block or act.
    let is_device = match FileType::from_raw_mode(fs::stat(filename).map_err(fail)?.st_mode) {
        FileType::RegularFile => false,
        FileType::BlockDevice => true,
        _ => return Err(Error::Invalid(format!("{filename:?} is not a file or a block device"))),
    };
    let mut flags = OFlags::CLOEXEC | if read_only { OFlags::RDONLY } else { OFlags::RDWR };
    // On a block device this excludes mounts and other exclusive users.
    flags.set(OFlags::EXCL, is_device);
    let mut fd = once_released(|| fs::open(filename, flags, Mode::empty())).map_err(fail)?;
    if is_device && shared {
        // That showed that it is not mounted. The other target must be able to do the same.
        fd = fs::open(filename, flags - OFlags::EXCL, Mode::empty()).map_err(fail)?;
    }
    once_released(|| mark(&fd, shared)).map_err(fail)?;
    if !is_device {
        let lock = match read_only || shared {
            true => FlockOperation::NonBlockingLockShared,
            false => FlockOperation::NonBlockingLockExclusive,
        };
        once_released(|| fs::flock(&fd, lock)).map_err(fail)?;
    }
    Ok((fd.into(), is_device))
}

/// What direct I/O needs of addresses, and of offsets and lengths.
fn alignment(file: &File, is_device: bool) -> (u32, u32) {
    match fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN) {
        Ok(stat) if stat.stx_dio_offset_align > 0 => {
            (stat.stx_dio_mem_align.max(1), stat.stx_dio_offset_align)
        }
        _ => {
            let sector = is_device.then(|| fs::ioctl_blksszget(file).ok()).flatten();
            (sector.unwrap_or(512), sector.unwrap_or(512))
        }
    }
}

impl Disk {
    pub fn open(options: Options) -> Result<(Self, Spec), Error> {
        let Options { name, uuid, filename, block_bytes, read_only, shared } = options;
        let (mut file, is_device) = open_locked(&filename, read_only, shared)?;
        let (address_bytes, unit_bytes) = match fs::fcntl_setfl(&file, OFlags::DIRECT) {
            Ok(()) => alignment(&file, is_device),
            Err(_) => {
                tracing::warn!("{filename:?} has no direct I/O; {name} uses the page cache");
                (1, 1)
            }
        };
        let block_bytes = block_bytes.unwrap_or(unit_bytes.max(512));
        if block_bytes < unit_bytes {
            return Err(Error::Invalid(format!(
                "{filename:?} takes I/O in units of {unit_bytes} bytes, not {block_bytes}; give a \
                 block_size of {} or more",
                unit_bytes.max(512)
            )));
        }
        let size_bytes =
            file.seek(SeekFrom::End(0)).map_err(|cause| Error::os(&filename, cause))?;
        let size_blocks = size_bytes / u64::from(block_bytes);
        if size_blocks == 0 {
            return Err(Error::Invalid(format!(
                "{filename:?} has {size_bytes} bytes, less than one block; give it a size, for \
                 example with truncate -s 1G"
            )));
        }
        let (address_mask, len_mask) = (address_bytes as usize - 1, unit_bytes as usize - 1);
        // Derived, so that a guest sees the same identifier after a restart.
        let place = format!("{name}:{filename}");
        let uuid = uuid.or_else(|| Some(Uuid::new_v5(&Uuid::NAMESPACE_URL, place.as_bytes())));
        let spec = Spec { name, uuid, block_bytes, size_blocks, read_only };
        Ok((Self { file, filename, is_device, shared, address_mask, len_mask }, spec))
    }

    pub fn size_bytes(&self) -> std::io::Result<u64> {
        (&self.file).seek(SeekFrom::End(0))
    }

    /// Fails unless the name still leads to this file, and we may still open it.
    pub fn check_reopening(&self, read_only: bool) -> Result<(), Error> {
        let access = if read_only { Access::READ_OK } else { Access::READ_OK | Access::WRITE_OK };
        let identity = |stat: fs::Stat| {
            if self.is_device { (stat.st_rdev, 0) } else { (stat.st_dev, stat.st_ino) }
        };
        let check = || {
            fs::accessat(fs::CWD, &self.filename, access, AtFlags::EACCESS)?;
            let is_same = identity(fs::stat(&self.filename)?) == identity(fs::fstat(&self.file)?);
            if is_same { Ok(()) } else { Err(Errno::STALE) }
        };
        let (what, fix) = (
            format!("{:?} cannot be opened again", self.filename),
            "; put it back, or delete its bdev",
        );
        check().map_err(|errno| Error::Os { what, cause: errno.into(), fix })
    }

    pub fn zeroes_are_cheap(&self) -> bool {
        let Ok(stat) = fs::fstat(&self.file) else { return false };
        if !self.is_device {
            // A hole beyond the end changes nothing, and shows whether holes can be made.
            let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            return fs::fallocate(&self.file, mode, stat.st_size as u64, 1).is_ok();
        }
        self.drive_has("write_zeroes_max_bytes") && self.drive_has("discard_max_bytes")
    }

    /// Whether a sysfs attribute of the block device, or of the one under the file, is not zero.
    pub fn drive_has(&self, name: &str) -> bool {
        let Ok(stat) = fs::fstat(&self.file) else { return false };
        let number = if self.is_device { stat.st_rdev } else { stat.st_dev };
        let device = format!("/sys/dev/block/{}:{}", fs::major(number), fs::minor(number));
        // A partition has its disk's attributes.
        let read = |dir| std::fs::read_to_string(format!("{device}/{dir}/{name}")).ok();
        read("queue").or_else(|| read("../queue")).is_some_and(|value| value.trim() != "0")
    }

    pub fn may_have_data(&self, offset_bytes: u64, len_bytes: u64) -> bool {
        match fs::seek(&self.file, fs::SeekFrom::Data(offset_bytes)) {
            Ok(data_at) => data_at < offset_bytes + len_bytes,
            Err(errno) => errno != Errno::NXIO,
        }
    }

    /// The parameters that open it again as `bdev`.
    pub fn config(&self, bdev: &Bdev) -> Value {
        json!({
            "name": bdev.name(),
            "filename": self.filename,
            "block_size": bdev.block_bytes(),
            "uuid": bdev.uuid(),
        })
    }

    /// Whether the kernel can use the request's buffers as they are.
    #[inline]
    pub fn takes_directly(&self, io: &Io) -> bool {
        io.segments().iter().all(|segment| {
            segment.as_ptr().addr() & self.address_mask == 0 && segment.len() & self.len_mask == 0
        })
    }
}
