//! `penstock-perf respond`: a back end that fetches each request and marks it good unread.
//! No target can do less, so the IOPS that the generator gets from it are the generator's ceiling.

mod calls;
mod memory;
mod ring;
mod session;

use std::error::Error;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use clap::{ArgGroup, Args};
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;

use self::calls::Caller;
use self::session::Session;
use crate::clock::{Clock, now_ticks};
use crate::schedule::CHECK_INTERVAL;

/// How long to poll the rings between looks at the sockets.
const SPIN: Duration = Duration::from_micros(100);
/// Rings are answered in batches. With several in a turn, the generator refills one batch while
/// another is answered.
const BATCHES_PER_TURN: usize = 4;
const MAX_RINGS_PER_BATCH: usize = 32;
/// Marks an event from a listener. Without it, the event is a message.
const LISTENER_EVENT: u64 = 1 << 63;

#[derive(Args)]
#[command(group(ArgGroup::new("sockets").required(true).multiple(true)))]
pub struct Flags {
    /// vhost-user-blk sockets to make
    #[arg(long, value_name = "SOCKET", num_args = 1.., group = "sockets")]
    blk: Vec<PathBuf>,

    /// vhost-user-scsi sockets to make
    #[arg(long, value_name = "SOCKET", num_args = 1.., group = "sockets")]
    scsi: Vec<PathBuf>,
}

struct Socket<'a> {
    path: &'a PathBuf,
    listener: UnixListener,
    is_scsi: bool,
    session: Option<Session>,
}

impl Drop for Socket<'_> {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(self.path);
    }
}

/// Serves until `interrupted` is set.
pub fn run(flags: &Flags, interrupted: &AtomicBool) -> Result<(), Box<dyn Error>> {
    let epoll = epoll::create(CreateFlags::CLOEXEC)?;
    let mut sockets = Vec::new();
    for (index, path) in flags.blk.iter().chain(&flags.scsi).enumerate() {
        let listener = UnixListener::bind(path)
            .map_err(|error| format!("cannot listen on {}: {error}", path.display()))?;
        let data = EventData::new_u64(LISTENER_EVENT | index as u64);
        epoll::add(&epoll, &listener, data, EventFlags::IN)?;
        sockets.push(Socket { path, listener, is_scsi: index >= flags.blk.len(), session: None });
    }

    let (spin_ticks, mut events) = (Clock::calibrate().ticks(SPIN), Vec::with_capacity(256));
    let mut caller = Caller::new(MAX_RINGS_PER_BATCH);
    while !interrupted.load(Relaxed) {
        let sessions = sockets.iter_mut().filter_map(|socket| socket.session.as_mut());
        let mut rings: Vec<_> = sessions.filter_map(|session| session.ring.as_mut()).collect();
        let max_wait = if rings.is_empty() { CHECK_INTERVAL } else { Duration::ZERO };
        let rings_per_batch = (rings.len() / BATCHES_PER_TURN).clamp(1, MAX_RINGS_PER_BATCH);
        let end_ticks = now_ticks() + spin_ticks;
        while !rings.is_empty() && now_ticks() < end_ticks {
            for batch in rings.chunks_mut(rings_per_batch) {
                ring::answer(batch, &mut caller)?;
            }
        }
        let timeout = Timespec::try_from(max_wait)?;
        match epoll::wait(&epoll, spare_capacity(&mut events), Some(&timeout)) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        // A new front end replaces the old one, so handle the old one's messages before accepting
        // it.
        events.sort_by_key(|event| { event.data }.u64());
        for token in events.drain(..).map(|event| { event.data }.u64()) {
            let index = token & !LISTENER_EVENT;
            let socket = &mut sockets[index as usize];
            if token & LISTENER_EVENT != 0 {
                let (stream, _) = socket.listener.accept()?;
                epoll::add(&epoll, &stream, EventData::new_u64(index), EventFlags::IN)?;
                socket.session = Some(Session::new(stream, socket.is_scsi)?);
            } else if let Some(Err(error)) = socket.session.as_mut().map(Session::take_message) {
                if error.kind() != std::io::ErrorKind::UnexpectedEof {
                    eprintln!("penstock-perf: {}: {error}", socket.path.display());
                }
                socket.session = None;
            }
        }
    }
    Ok(())
}
