//! The right to write to an image, which one target's guest has at a time.
//!
//! A target lists its ranges in an attribute of the image's header, and then looks for others', so
//! of two that race at least one gives way. For a whole image it also takes librbd's exclusive lock
//! and refuses to pass that on, which keeps out every other client of librbd.

use super::fence::{ClientAttribute, attributes, registered_clients};
use super::image::Image;
use bdev::Error;
use serde_json::json;
use std::io;
use std::ops::Range;

/// A writer's record is an extended attribute whose name is this and the client's number.
const PREFIX: &str = "penstock.writer.";

/// A client's host name, its address in the cluster, and the starts and ends of its ranges.
type Record = (String, String, Vec<(u64, u64)>);

/// The ranges of an image that this client may write.
#[derive(Default)]
pub struct Writers {
    ranges: Vec<Range<u64>>,
    /// It is set while there are ranges.
    record: Option<ClientAttribute>,
}

fn busy(image: &Image, holder: String) -> Error {
    Error::Os {
        what: format!("{:?} is being written by {holder}", image.spec),
        cause: io::Error::from_raw_os_error(libc::EBUSY),
        fix: "; stop its guest there. A host that has died gives it up after 30 s, or at once \
              with penstock_bdev_break_writer_lock",
    }
}

impl Writers {
    pub fn lock(&mut self, image: &Image, range_bytes: Range<u64>) -> Result<(), Error> {
        self.ranges.push(range_bytes.clone());
        let locked = self.acquire(image, &range_bytes);
        locked.inspect_err(|_| self.unlock(image, &range_bytes))
    }

    fn acquire(&mut self, image: &Image, range_bytes: &Range<u64>) -> Result<(), Error> {
        let failed = image.failed("lock");
        self.publish(image).map_err(&failed)?;
        if let Some(holder) = other_writer(image, range_bytes).map_err(&failed)? {
            return Err(busy(image, holder));
        }
        let is_whole = range_bytes.start == 0 && range_bytes.end >= image.opened_bytes;
        if !is_whole || !image.has_exclusive_lock_feature().map_err(&failed)? {
            return Ok(());
        }
        image.acquire_exclusive_lock().map_err(|cause| match cause.raw_os_error() {
            Some(libc::EROFS | libc::EBUSY) => busy(image, "another client".into()),
            _ => failed(cause),
        })
    }

    pub fn unlock(&mut self, image: &Image, range_bytes: &Range<u64>) {
        let index = self.ranges.iter().position(|it| it == range_bytes).expect("it was locked");
        self.ranges.swap_remove(index);
        let unlocked = if self.ranges.is_empty() {
            let released = image.release_exclusive_lock();
            self.record = None;
            released
        } else {
            self.publish(image)
        };
        if let Err(cause) = unlocked {
            tracing::warn!("{}", image.failed("unlock")(cause));
        }
    }

    fn publish(&mut self, image: &Image) -> io::Result<()> {
        let client = image.pool.connection.client();
        let own = image.watchers()?.into_iter().find(|(watcher, _)| *watcher == client);
        let (_, address) = own.ok_or_else(|| io::Error::from_raw_os_error(libc::ENOTCONN))?;
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname")?.trim().into();
        let record: Record =
            (host, address, self.ranges.iter().map(|it| (it.start, it.end)).collect());
        let attribute = match &self.record {
            Some(attribute) => attribute,
            None => {
                self.record.insert(ClientAttribute::named(image, &image.header()?, PREFIX, client)?)
            }
        };
        attribute.set(&json!(record).to_string())
    }
}

/// Who else writes to the range. Writers that Ceph has given up are fenced off on the way.
fn other_writer(image: &Image, range_bytes: &Range<u64>) -> io::Result<Option<String>> {
    let (header, own) = (image.header()?, image.pool.connection.client());
    // In this order, since a client watches before it writes a record.
    let (records, watchers) = (attributes(&image.pool, &header, PREFIX)?, image.watchers()?);
    for (client, text) in records.into_iter().filter(|(client, _)| *client != own) {
        let (host, address, ranges): Record = serde_json::from_str(&text)?;
        if !ranges.iter().any(|&(start, end)| start < range_bytes.end && range_bytes.start < end) {
            continue;
        }
        if watchers.iter().any(|(watcher, _)| *watcher == client) {
            return Ok(Some(format!("a guest on host {host:?} (client {address})")));
        }
        // Read the records again: a client that has just closed the image has removed its own.
        if attributes(&image.pool, &header, PREFIX)?.iter().any(|(other, _)| *other == client) {
            image.pool.connection.blocklist(&address)?;
            tracing::info!("fenced the dead writer {address} off {:?}", image.spec);
            drop(ClientAttribute::named(image, &header, PREFIX, client)?);
        }
    }
    // A client such as QEMU would hand the exclusive lock over, and then fail its guest's writes.
    let (targets, owner) = (registered_clients(&image.pool, &header)?, image.lock_owner()?);
    let is_foreign_owner = |(client, address): &(u64, String)| {
        *client != own
            && Some(address) == owner.as_ref()
            && targets.iter().all(|(target, _)| target != client)
    };
    Ok(watchers.into_iter().find(is_foreign_owner).map(|(_, address)| format!("client {address}")))
}
