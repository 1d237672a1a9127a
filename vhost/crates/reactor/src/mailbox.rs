//! Messages from any thread to one poller.

use crate::{Signal, Waker, Watch};
use std::io;
use std::sync::{Arc, Weak, mpsc};

pub struct Mailbox<T> {
    messages: mpsc::Receiver<T>,
    _watch: Watch<Arc<Signal>>,
}

pub struct Address<T> {
    messages: mpsc::Sender<T>,
    signal: Weak<Signal>,
}

impl<T> Clone for Address<T> {
    fn clone(&self) -> Self {
        Self { messages: self.messages.clone(), signal: self.signal.clone() }
    }
}

impl<T> Mailbox<T> {
    /// Each message wakes `waker`.
    pub fn new(waker: &Waker) -> io::Result<(Self, Address<T>)> {
        let fd = Arc::new(Signal::new()?);
        let (sender, messages) = mpsc::channel();
        let address = Address { messages: sender, signal: Arc::downgrade(&fd) };
        Ok((Self { messages, _watch: waker.watch(fd)? }, address))
    }

    #[inline]
    pub fn receive(&self) -> Option<T> {
        self.messages.try_recv().ok()
    }
}

impl<T> Address<T> {
    /// A message that the poller will never see is dropped.
    pub fn send(&self, message: T) {
        if let (Ok(()), Some(fd)) = (self.messages.send(message), self.signal.upgrade()) {
            fd.signal();
        }
    }

    pub fn is_open(&self) -> bool {
        self.signal.strong_count() > 0
    }
}
