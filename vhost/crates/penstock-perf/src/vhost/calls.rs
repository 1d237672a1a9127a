//! Receives the calls (interrupts) of many queues, with one system call for all that have come.
//!
//! KVM's irqfd is a callback on the eventfd, which flags the interrupt for another core and wakes no
//! reader. A multishot poll of io_uring is the nearest thing that a program can have, and epoll
//! stands in where the kernel refuses that. Neither reads the eventfd, so it goes on counting.
//!
//! Watching the used ring would be cheaper still. But the generator would then answer completions
//! before their call, and a target that is slow to call would find that it no longer had to.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use io_uring::types::{Fixed, SubmitArgs};
use io_uring::{EnterFlags, IoUring, cqueue, opcode};
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

const EVENTS_PER_WAIT: usize = 256;

pub enum Calls {
    Uring(Box<IoUring>),
    Epoll(OwnedFd),
}

impl Calls {
    /// Only the thread that calls this may use the result.
    pub fn watch(eventfds: &[BorrowedFd]) -> io::Result<Self> {
        Self::with_uring(eventfds).or_else(|_| Self::with_epoll(eventfds))
    }

    fn with_uring(eventfds: &[BorrowedFd]) -> io::Result<Self> {
        // With deferred task work, a call neither interrupts this thread nor takes a lock of ours.
        let mut builder = IoUring::builder();
        let mut ring =
            builder.setup_single_issuer().setup_defer_taskrun().build(eventfds.len() as u32)?;
        let files: Vec<_> = eventfds.iter().map(AsRawFd::as_raw_fd).collect();
        ring.submitter().register_files(&files)?;
        (0..eventfds.len()).try_for_each(|index| arm(&mut ring, index))?;
        ring.submit()?;
        Ok(Self::Uring(Box::new(ring)))
    }

    fn with_epoll(eventfds: &[BorrowedFd]) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        for (index, eventfd) in (0..).zip(eventfds) {
            epoll::add(
                &epoll,
                eventfd,
                EventData::new_u64(index),
                EventFlags::IN | EventFlags::ET,
            )?;
        }
        Ok(Self::Epoll(epoll))
    }

    /// Adds the index of each eventfd that has had a call, waiting up to `max_wait` for the first.
    #[inline]
    pub fn collect(&mut self, max_wait: Duration, called: &mut Vec<usize>) -> io::Result<()> {
        let collected = match self {
            Self::Uring(ring) => collect_from_uring(ring, max_wait, called),
            Self::Epoll(epoll) => collect_from_epoll(epoll, max_wait, called),
        };
        match collected {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EINTR | libc::ETIME)) => Ok(()),
            other => other,
        }
    }
}

fn arm(ring: &mut IoUring, index: usize) -> io::Result<()> {
    let poll = opcode::PollAdd::new(Fixed(index as u32), libc::POLLIN as u32).multi(true);
    // SAFETY: a poll refers to no memory, and the ring holds its own reference to the file.
    unsafe { ring.submission().push(&poll.build().user_data(index as u64)) }
        .map_err(io::Error::other)
}

fn collect_from_uring(
    ring: &mut IoUring,
    max_wait: Duration,
    called: &mut Vec<usize>,
) -> io::Result<()> {
    if max_wait.is_zero() {
        // SAFETY: this submits nothing and passes no argument.
        unsafe { ring.submitter().enter::<()>(0, 0, EnterFlags::GETEVENTS.bits(), None) }?;
    } else {
        ring.submitter().submit_with_args(1, &SubmitArgs::new().timespec(&max_wait.into()))?;
    }
    let mut ended = Vec::new();
    for entry in ring.completion() {
        if entry.result() < 0 {
            return Err(io::Error::from_raw_os_error(-entry.result()));
        }
        called.push(entry.user_data() as usize);
        // The kernel ends a poll whose event finds the completion queue full.
        if !cqueue::more(entry.flags()) {
            ended.push(entry.user_data() as usize);
        }
    }
    for index in ended {
        arm(ring, index)?;
        ring.submit()?;
    }
    Ok(())
}

fn collect_from_epoll(
    epoll: &OwnedFd,
    max_wait: Duration,
    called: &mut Vec<usize>,
) -> io::Result<()> {
    if !max_wait.is_zero() {
        // epoll counts whole milliseconds, which would bunch the requests of paced devices.
        let timeout = Timespec::try_from(max_wait).map_err(io::Error::other)?;
        poll(&mut [PollFd::new(epoll, PollFlags::IN)], Some(&timeout))?;
    }
    let mut space = [MaybeUninit::<Event>::uninit(); EVENTS_PER_WAIT];
    let (ready, _) = epoll::wait(epoll, &mut space, Some(&Timespec::default()))?;
    called.extend(ready.iter().map(|event| { event.data }.u64() as usize));
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use rustix::event::{EventfdFlags, eventfd};

    use super::*;

    #[test]
    fn each_call_is_reported_once_though_its_eventfd_is_never_read() {
        for watch in [Calls::watch, Calls::with_epoll] {
            let eventfds = [(); 3].map(|()| eventfd(0, EventfdFlags::CLOEXEC).unwrap());
            let mut calls = watch(&eventfds.each_ref().map(AsFd::as_fd)).unwrap();
            let mut called = Vec::new();
            for (index, wait_s) in [(2, 0), (2, 60), (0, 0)] {
                rustix::io::write(&eventfds[index], &1u64.to_ne_bytes()).unwrap();
                calls.collect(Duration::from_secs(wait_s), &mut called).unwrap();
                calls.collect(Duration::from_millis(1), &mut called).unwrap();
            }
            assert_eq!(called, [2, 2, 0]);
        }
    }
}
