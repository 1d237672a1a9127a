//! Messages from any thread to one poller.

use crate::{EventFd, Waker, Watch};
use std::io;
use std::sync::{Arc, Weak, mpsc};

pub struct Mailbox<T> {
    messages: mpsc::Receiver<T>,
    _watch: Watch<Arc<EventFd>>,
}

pub struct MailboxSender<T> {
    messages: mpsc::Sender<T>,
    signal: Weak<EventFd>,
}

impl<T> Clone for MailboxSender<T> {
    fn clone(&self) -> Self {
        Self { messages: self.messages.clone(), signal: self.signal.clone() }
    }
}

impl<T> Mailbox<T> {
    /// Each message wakes `waker`.
    pub fn new(waker: &Waker) -> io::Result<(Self, MailboxSender<T>)> {
        let fd = Arc::new(EventFd::new()?);
        let (sender, messages) = mpsc::channel();
        let address = MailboxSender { messages: sender, signal: Arc::downgrade(&fd) };
        Ok((Self { messages, _watch: waker.watch(fd)? }, address))
    }

    #[inline]
    pub fn receive(&self) -> Option<T> {
        self.messages.try_recv().ok()
    }
}

impl<T> MailboxSender<T> {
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
