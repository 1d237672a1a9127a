//! Polls one thread's connections through the ramp-up, the measurement and the drain.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use reactor::Ticks;
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use std::os::fd::OwnedFd;

use super::Flags;
use super::connection::{Connection, WorkerState};
use crate::clock::now_ticks;
use crate::cpus::pin_this_thread;
use crate::pattern::Geometry;
use crate::schedule::{CHECK_INTERVAL, Schedule};
use crate::stats::{Errors, Stats};

struct Worker<'a> {
    connections: Vec<Connection>,
    state: WorkerState,
    epoll: OwnedFd,
    events: Vec<epoll::Event>,
    schedule: &'a Schedule<'a>,
}

pub fn run(
    flags: &Flags,
    geometry: Geometry,
    schedule: &Schedule<'_>,
    core: Option<usize>,
    connections: Vec<Connection>,
) -> io::Result<(Stats, Errors)> {
    let run = || {
        core.map_or(Ok(()), pin_this_thread)?;
        let (epoll, state) =
            (epoll::create(epoll::CreateFlags::CLOEXEC)?, WorkerState::new(flags.nsid, geometry));
        let events = Vec::with_capacity(connections.len());
        Worker { connections, state, epoll, events, schedule }.run_phases()
    };
    run().inspect_err(|_| schedule.failed.store(true, Relaxed))
}

impl Worker<'_> {
    fn run_phases(mut self) -> io::Result<(Stats, Errors)> {
        for (key, connection) in (0..).zip(&mut self.connections) {
            epoll::add(&self.epoll, &connection.socket, EventData::new_u64(key), EventFlags::IN)?;
            connection.progress = now_ticks();
        }
        for key in 0..self.connections.len() {
            self.send(key, true)?;
        }
        self.load_until(self.schedule.ramp_end_ticks)?;
        self.state.stats = Stats::new();
        let start = now_ticks();
        self.load_until(start + self.schedule.measure_ticks)?;
        let elapsed_ticks = now_ticks() - start;
        let stats = std::mem::replace(&mut self.state.stats, Stats::new());
        while !self.connections.iter().all(Connection::is_idle) {
            self.serve(false, now_ticks())?;
        }
        Ok((Stats { elapsed_ticks, ..stats }, self.state.errors))
    }

    fn load_until(&mut self, end: Ticks) -> io::Result<()> {
        let span = self.schedule.clock.ticks(CHECK_INTERVAL);
        while now_ticks() < end && !self.schedule.is_cut_short() {
            self.serve(true, end.min(now_ticks() + span))?;
        }
        Ok(())
    }

    /// Serves the connections until `end`, and at least once. Then fails if one of them has
    /// stalled.
    fn serve(&mut self, refills: bool, end: Ticks) -> io::Result<()> {
        // Stalls are judged as of this time. Each connection is polled after it, so a pause of this
        // process is not taken for a stall.
        let began = now_ticks();
        loop {
            epoll::wait(&self.epoll, spare_capacity(&mut self.events), Some(&Timespec::default()))?;
            for index in 0..self.events.len() {
                let key = self.events[index].data.u64() as usize;
                self.connections[key].receive(&mut self.state)?;
                self.send(key, refills)?;
            }
            self.events.clear();
            if now_ticks() >= end {
                break;
            }
        }
        let waits = self.connections.iter().filter(|it| !it.is_idle());
        match waits.map(|it| began.saturating_sub(it.progress)).max() {
            Some(ticks) if ticks > self.schedule.timeout_ticks => {
                Err(io::Error::other("a connection has completed nothing within --timeout"))
            }
            _ => Ok(()),
        }
    }

    /// Sends, and watches the socket for room only while it has unsent bytes.
    fn send(&mut self, key: usize, refills: bool) -> io::Result<()> {
        let connection = &mut self.connections[key];
        let was_full = connection.has_unsent();
        connection.send(&mut self.state, refills, now_ticks())?;
        if connection.has_unsent() != was_full {
            let flags = if was_full { EventFlags::IN } else { EventFlags::IN | EventFlags::OUT };
            epoll::modify(&self.epoll, &connection.socket, EventData::new_u64(key as u64), flags)?;
        }
        Ok(())
    }
}
