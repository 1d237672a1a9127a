//! The one thread that waits on every controller's descriptors.
//!
//! It only schedules the controller's [`Work`], and never reads a descriptor or takes a
//! controller's lock, so no peer can hold it up. Watches are edge-triggered: whoever is scheduled
//! must go on until nothing is left to read.

use reactor::blocking::Work;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

struct Dispatcher {
    epoll: OwnedFd,
    /// By the key of their events. A key is never reused, so a late event finds nothing.
    subscribers: Mutex<HashMap<u64, Work>>,
}

impl Dispatcher {
    /// Starts the thread at the first call.
    fn get() -> io::Result<Arc<Self>> {
        static DISPATCHER: Mutex<Option<Arc<Dispatcher>>> = Mutex::new(None);
        let mut running = DISPATCHER.lock().unwrap();
        if let Some(dispatcher) = &*running {
            return Ok(dispatcher.clone());
        }
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let dispatcher = Arc::new(Self { epoll, subscribers: Mutex::default() });
        let own = dispatcher.clone();
        std::thread::Builder::new().name("vhost".into()).spawn(move || own.run())?;
        Ok(running.insert(dispatcher).clone())
    }

    fn run(&self) -> ! {
        let mut events = Vec::with_capacity(64);
        loop {
            match epoll::wait(&self.epoll, spare_capacity(&mut events), None) {
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(error) => panic!("epoll_wait on our own descriptor failed: {error}"),
            }
            let subscribers = self.subscribers.lock().unwrap();
            let ready = events.drain(..).filter_map(|event| subscribers.get(&event.data.u64()));
            ready.for_each(Work::schedule);
        }
    }
}

/// The descriptors that one controller waits on.
pub struct WatchSet {
    dispatcher: Arc<Dispatcher>,
    key: u64,
}

impl WatchSet {
    pub fn new() -> io::Result<Self> {
        static NEXT_KEY: AtomicU64 = AtomicU64::new(0);
        Ok(Self { dispatcher: Dispatcher::get()?, key: NEXT_KEY.fetch_add(1, Relaxed) })
    }

    /// Schedules `work` at each event from now on. Earlier events are lost.
    pub fn subscribe(&self, work: &Work) {
        self.dispatcher.subscribers.lock().unwrap().insert(self.key, work.clone());
    }

    pub fn unsubscribe(&self) {
        let _work = self.dispatcher.subscribers.lock().unwrap().remove(&self.key);
    }

    /// Raises an event each time that `fd` gets something to read, or its peer hangs up.
    pub fn watch<F: AsFd>(&self, fd: F) -> io::Result<Watched<F>> {
        let (key, flags) = (EventData::new_u64(self.key), EventFlags::IN | EventFlags::ET);
        epoll::add(&self.dispatcher.epoll, &fd, key, flags)?;
        Ok(Watched { fd, dispatcher: self.dispatcher.clone() })
    }
}

/// A descriptor, and its watch. Closing alone would not end a watch while a duplicate is open, in
/// this process or in the peer.
pub struct Watched<F: AsFd> {
    fd: F,
    dispatcher: Arc<Dispatcher>,
}

impl<F: AsFd> Watched<F> {
    pub fn get(&self) -> &F {
        &self.fd
    }
}

impl<F: AsFd> Drop for Watched<F> {
    fn drop(&mut self) {
        let _ = epoll::delete(&self.dispatcher.epoll, &self.fd);
    }
}
