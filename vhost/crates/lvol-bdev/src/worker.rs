//! A store's thread. Each round serves all the requests that came in during the previous one, so
//! the busier a store is, the more of them share a flush and a commit. Between rounds it lends the
//! store to the reactors, for the first writes that they can do themselves.

use crate::host::BdevHost;
use crate::queue::Notice;
use crate::shared_store::SharedStore;
use bdev::{Command, Status};
use dma::SegmentRef;
use lvol::{Host, Outcome, Request, Store, VolumeId};
use reactor::MailboxSender;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

/// How long a change may stay unflushed, and freed space unreturned, if no request needs either.
const BACKGROUND_PERIOD: Duration = Duration::from_millis(500);
/// A round stops taking requests once it has this many.
const ROUND_REQUESTS: usize = 1024;
/// The lease is renewed before it ends, since reactors cannot do that for their first writes.
const WATCH_PERIOD: Duration = Duration::from_millis(lvol::LEASE_MS * 9 / 10);
const LOG_PERIOD: Duration = Duration::from_secs(10);

/// What the store needs of a request, whose `Io` stays on its reactor meanwhile.
pub struct StoreRequest {
    pub tag: usize,
    pub command: Command,
    /// The queue keeps this memory valid until it has the outcome.
    pub data: Vec<SegmentRef<'static>>,
}

/// One queue's requests, and where their outcomes go.
pub struct RequestBatch {
    pub volume: VolumeId,
    pub requests: Vec<StoreRequest>,
    pub reply_to: MailboxSender<Notice>,
}

pub type Call = Box<dyn FnOnce(&mut Store<BdevHost>) + Send>;

pub enum Message {
    Requests(RequestBatch),
    Call(Call),
    /// A reactor's first writes have left background work.
    Wake,
    End,
}

/// Copies the store's name and space to the catalog, for RPC to read.
pub fn publish_summary(store: &mut Store<BdevHost>) {
    let name = store.name().to_owned();
    store.host().catalog.lock().name = name;
    publish_space(store);
}

pub fn publish_space(store: &mut Store<BdevHost>) {
    let space = store.space();
    *store.host().catalog.space.lock().unwrap() = space;
}

pub fn run(
    mut store: Box<Store<BdevHost>>,
    shared: &SharedStore,
    messages: &mpsc::Receiver<Message>,
) {
    let (mut background_at, mut last_logged) = (None::<Instant>, None::<Instant>);
    let (is_reachable, mut watch_at) = (store.host().is_reachable_by_others(), None::<Instant>);
    loop {
        let needs_watch = is_reachable || store.host().catalog.lock().fault.is_some();
        watch_at = watch_at.or_else(|| needs_watch.then(|| Instant::now() + WATCH_PERIOD));
        shared.lend(store, background_at.is_some());
        let first = match background_at.into_iter().chain(watch_at).min() {
            Some(time) => messages.recv_timeout(time.saturating_duration_since(Instant::now())),
            None => messages.recv().map_err(RecvTimeoutError::from),
        };
        store = shared.recall();
        let (mut batches, mut count, mut other) = (Vec::new(), 0, None);
        for message in first.into_iter().chain(messages.try_iter()) {
            let Message::Requests(batch) = message else {
                other = Some(message);
                break;
            };
            count += batch.requests.len();
            batches.push(batch);
            if count >= ROUND_REQUESTS {
                break;
            }
        }
        if !batches.is_empty()
            && serve(&mut store, batches)
            && last_logged.is_none_or(|time| time.elapsed() > LOG_PERIOD)
        {
            last_logged = Some(Instant::now());
            tracing::warn!(
                "lvol store {:?} is full; writes that need space wait for room, and fail if none \
                 comes in time",
                store.name()
            );
        }
        match other {
            Some(Message::Call(call)) => call(&mut store),
            Some(Message::End) => return,
            _ => {}
        }
        if watch_at.take_if(|time| *time <= Instant::now()).is_some() {
            // The store publishes an error as its fault.
            let _ = store.watch();
        }
        if background_at.take_if(|time| *time <= Instant::now()).is_some() {
            match store.do_background_work() {
                // The rest follows as soon as the waiting requests are served.
                Ok(()) if store.has_background_work() => background_at = Some(Instant::now()),
                Ok(()) => {}
                Err(error) => tracing::error!("lvol store {:?}: {error}", store.name()),
            }
            publish_summary(&mut store);
        }
        background_at = background_at
            .or_else(|| store.has_background_work().then(|| Instant::now() + BACKGROUND_PERIOD));
    }
}

/// Returns whether any request found the store full.
fn serve(store: &mut Store<BdevHost>, batches: Vec<RequestBatch>) -> bool {
    let requests = batches.iter().flat_map(|RequestBatch { volume, requests, .. }| {
        requests.iter().map(|request| Request {
            volume: *volume,
            command: request.command,
            payload: &request.data,
        })
    });
    let outcomes = store.serve(&requests.collect::<Vec<_>>());
    publish_summary(store);
    let is_full = outcomes.contains(&Outcome::Done(Status::NoSpace));
    let mut outcomes = outcomes.into_iter();
    for RequestBatch { requests, reply_to, .. } in batches {
        reply_to.send(Notice::Outcomes(
            requests.iter().map(|request| request.tag).zip(&mut outcomes).collect(),
        ));
    }
    is_full
}
