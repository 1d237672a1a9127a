//! I/O for control threads: one request at a time, carried out by a reactor while the caller waits.

use crate::{Bdev, Channel, Command, Error, IoPool, Status};
use dma::{Buffer, Scatter, Segment};
use reactor::{Handle, Poll, Poller, Ticks, Waker, clock};
use std::sync::{Arc, mpsc};

pub struct Blocking {
    bdev: Arc<Bdev>,
    reactor: Handle,
}

struct Request {
    /// `None` once the request is answered.
    path: Option<(Channel, IoPool)>,
    answer: mpsc::Sender<Status>,
}

impl Poller for Request {
    fn poll(&mut self, now: Ticks) -> Poll {
        let (channel, pool) = self.path.as_mut().expect("not polled once finished");
        let mut status = None;
        channel.reap(now, |io| {
            status = Some(io.status());
            pool.put(io);
        });
        let Some(status) = status else { return Poll::Idle };
        // The device is let go first, so that the caller may close it at once.
        self.path = None;
        let _ = self.answer.send(status);
        Poll::Finished
    }
}

impl Blocking {
    pub fn new(bdev: Arc<Bdev>, reactor: Handle) -> Self {
        Self { bdev, reactor }
    }

    /// Carries out a command. A read or write uses the first bytes of `buffer`.
    pub fn execute(&self, command: Command, buffer: Option<&mut Buffer>) -> Result<Status, Error> {
        // SAFETY: the buffer stays borrowed until the request has completed.
        let data = buffer.map_or(Segment::EMPTY, |buffer| unsafe { buffer.segment() });
        let (answer, status) = mpsc::channel();
        let bdev = self.bdev.clone();
        self.reactor.call(move || {
            let waker = Waker::new();
            let mut channel = Channel::open(&bdev, false, &waker)?;
            let mut pool = IoPool::new(1).map_err(|cause| Error::os(bdev.name(), cause))?;
            let mut list = [data];
            let mut data = Scatter::new(&mut list);
            data.truncate(command.len_bytes as usize);
            channel.push(pool.get(command, &data), clock::now());
            channel.submit();
            reactor::spawn(&waker, Request { path: Some((channel, pool)), answer });
            Ok::<_, Error>(())
        })?;
        Ok(status.recv().expect("every request is answered"))
    }

    pub fn flush(&self) -> Result<(), Error> {
        match self.execute(Command::FLUSH, None)? {
            Status::Ok => Ok(()),
            status => {
                let what = format!("cannot flush {}", self.bdev.name());
                Err(Error::os(what, std::io::Error::other(status)))
            }
        }
    }
}
