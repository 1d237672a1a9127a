//! An open image and its exclusive lock. Every call here may wait for the cluster, so none is made
//! on a reactor.

use super::RbdError;
use super::api::{self, Api, Handle, Setting, Watcher, c_string, check};
use super::cluster::{Connection, REQUIRED_OPTIONS, failure};
use super::fence::ClientAttribute;
use super::health::Health;
use super::writer::Writers;
use bdev::Error;
use std::ffi::{CStr, CString, c_int};
use std::io;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

const FEATURE_EXCLUSIVE_LOCK: u64 = 1 << 2;
const MAX_BLOCK_BYTES: u64 = 65536;
const LOCK_MODE_EXCLUSIVE: c_int = 0;

/// An open Ceph pool.
pub struct IoContext {
    pub connection: Arc<Connection>,
    pub handle: Handle,
}

// SAFETY: librados takes calls on a pool from any threads at once.
unsafe impl Send for IoContext {}
// SAFETY: as above.
unsafe impl Sync for IoContext {}

impl IoContext {
    fn open(connection: Arc<Connection>, name: &str) -> io::Result<Self> {
        let (create, name, mut handle) =
            (connection.api.rados_ioctx_create, c_string(name)?, null_mut());
        // SAFETY: the connection is open, and the name is a C string.
        check(unsafe { create(connection.handle, name.as_ptr(), &mut handle) })?;
        Ok(Self { connection, handle })
    }

    fn open_image(&self, name: &str, read_only: bool) -> io::Result<Handle> {
        let (api, name, mut handle) = (self.connection.api, c_string(name)?, null_mut());
        let open = if read_only { api.rbd_open_read_only } else { api.rbd_open };
        // SAFETY: the pool is open, and the name is a C string.
        check(unsafe { open(self.handle, name.as_ptr(), &mut handle, null()) })?;
        Ok(handle)
    }
}

impl Drop for IoContext {
    fn drop(&mut self) {
        // SAFETY: whatever uses the pool holds it.
        unsafe { (self.connection.api.rados_ioctx_destroy)(self.handle) }
    }
}

/// What tells an image from any other of the same name. A part that is `None` is not known.
#[derive(Debug, Clone, Default)]
pub struct Identity {
    /// The cluster's UUID.
    pub fsid: Option<String>,
    /// An image in Ceph's first format has none.
    pub image_id: Option<String>,
}

pub struct Image {
    pub api: &'static Api,
    pub handle: Handle,
    pub pool: Arc<IoContext>,
    /// `POOL/IMAGE`, as the `rbd` tool writes it.
    pub spec: String,
    pub identity: Identity,
    /// Its size when it was opened, rounded down to a multiple of every block size.
    pub opened_bytes: u64,
    pub health: Arc<Health>,
    pub writers: Mutex<Writers>,
    /// Whether we have asked for the exclusive lock, and so refuse to pass it on.
    keeps_lock: AtomicBool,
    /// Whether we have given it back. librbd then no longer takes it for a write by itself.
    has_released_lock: AtomicBool,
    /// Whether we have it only for the writes that are under way.
    is_lock_temporary: AtomicBool,
    /// Held while the exclusive lock is taken or given back.
    lock_change: Mutex<()>,
    /// Tells a later process on this host whether we are still alive.
    registration: Option<ClientAttribute>,
}

// SAFETY: librbd takes calls on an image from any threads at once.
unsafe impl Send for Image {}
// SAFETY: as above.
unsafe impl Sync for Image {}

impl Image {
    pub fn open(
        connection: Arc<Connection>,
        pool: &str,
        name: &str,
        read_only: bool,
        expected: &Identity,
    ) -> Result<Self, Error> {
        let (api, spec) = (connection.api, format!("{pool}/{name}"));
        let pool = IoContext::open(connection, pool).map_err(|cause| {
            failure(format!("cannot open pool {pool:?}"), cause, "; `ceph osd pool ls` lists them")
        })?;
        let handle = pool.open_image(name, read_only).map_err(|cause| {
            failure(format!("cannot open image {spec:?}"), cause, "; make it with `rbd create`")
        })?;
        let mut image = Self {
            api,
            handle,
            pool: Arc::new(pool),
            spec,
            identity: Identity::default(),
            opened_bytes: 0,
            health: Arc::default(),
            writers: Mutex::default(),
            keeps_lock: false.into(),
            has_released_lock: false.into(),
            is_lock_temporary: false.into(),
            lock_change: Mutex::default(),
            registration: None,
        };
        image.identity = image.identify(expected)?;
        image.opened_bytes = image.size_bytes()? / MAX_BLOCK_BYTES * MAX_BLOCK_BYTES;
        image.check_uncached()?;
        if !read_only {
            match ClientAttribute::register_client(&image) {
                Ok(attribute) => image.registration = Some(attribute),
                Err(cause) => tracing::warn!(
                    "cannot fence killed targets off {:?}, so writes may wait for Ceph to: {cause}",
                    image.spec
                ),
            }
        }
        Ok(image)
    }

    /// Refuses an image that only has the name of the `expected` one.
    fn identify(&self, expected: &Identity) -> Result<Identity, Error> {
        let fsid = self.pool.connection.fsid().map_err(self.failed("identify the cluster of"))?;
        let found = Identity { fsid: Some(fsid), image_id: self.id().ok() };
        let mismatch = |found: &Option<String>, expected: &Option<String>| {
            let expected = expected.clone().filter(|it| Some(it) != found.as_ref())?;
            Some((self.spec.clone(), found.clone().unwrap_or_default(), expected))
        };
        if let Some((image, found, expected)) = mismatch(&found.fsid, &expected.fsid) {
            return Err(RbdError::WrongCluster { image, found, expected }.into());
        }
        if let Some((image, found, expected)) = mismatch(&found.image_id, &expected.image_id) {
            return Err(RbdError::WrongImage { image, found, expected }.into());
        }
        Ok(found)
    }

    pub fn failed(&self, doing: &str) -> impl Fn(io::Error) -> Error {
        move |cause| failure(format!("cannot {doing} {:?}", self.spec), cause, "")
    }

    /// Checks the required options again, since those stored with an image or its pool override
    /// ours.
    fn check_uncached(&self) -> Result<(), Error> {
        let settings = self.settings().map_err(self.failed("read the settings of"))?;
        let differs = |&&(name, value): &&(&str, &str)| {
            let is_same = |its: &str| {
                its.eq_ignore_ascii_case(value)
                    || matches!((its, value), ("0", "false") | ("1", "true"))
            };
            settings.iter().any(|(its_name, its_value)| its_name == name && !is_same(its_value))
        };
        match REQUIRED_OPTIONS.iter().find(differs) {
            None => Ok(()),
            Some(&(option, required)) => {
                Err(RbdError::UnsafeOption { image: self.spec.clone(), option, required }.into())
            }
        }
    }

    fn settings(&self) -> io::Result<Vec<(String, String)>> {
        let mut count = 0;
        loop {
            let mut list = vec![Setting { name: null(), value: null(), source: 0 }; count as usize];
            // SAFETY: the list has room for `count`. On success that many are filled in with C
            // strings, which are copied before they are freed.
            unsafe {
                match (self.api.rbd_config_image_list)(self.handle, list.as_mut_ptr(), &mut count) {
                    result if result == -libc::ERANGE => continue,
                    result => check(result)?,
                }
                let copy = |it: &Setting| (api::owned(it.name), api::owned(it.value));
                let settings = list[..count as usize].iter().map(copy).collect();
                (self.api.rbd_config_image_list_cleanup)(list.as_mut_ptr(), count);
                return Ok(settings);
            }
        }
    }

    /// The number and address of each client that has the image open for writing.
    pub fn watchers(&self) -> io::Result<Vec<(u64, String)>> {
        let mut count = 8;
        loop {
            let mut list = vec![Watcher { address: null(), client: 0, cookie: 0 }; count];
            // SAFETY: as in `settings`.
            unsafe {
                match (self.api.rbd_watchers_list)(self.handle, list.as_mut_ptr(), &mut count) {
                    result if result == -libc::ERANGE => continue,
                    result => check(result)?,
                }
                let copy = |it: &Watcher| (it.client, api::owned(it.address));
                let watchers = list[..count].iter().map(copy).collect();
                (self.api.rbd_watchers_list_cleanup)(list.as_mut_ptr(), count);
                return Ok(watchers);
            }
        }
    }

    fn id(&self) -> io::Result<String> {
        let mut id = [0u8; 256];
        // SAFETY: the call writes no more than the length that it is given.
        check(unsafe { (self.api.rbd_get_id)(self.handle, id.as_mut_ptr().cast(), id.len()) })?;
        Ok(CStr::from_bytes_until_nul(&id).map_err(io::Error::other)?.to_string_lossy().into())
    }

    /// The name of the object that describes the image.
    pub fn header(&self) -> io::Result<CString> {
        c_string(&match (&self.identity.image_id, self.spec.split_once('/')) {
            (Some(id), _) => format!("rbd_header.{id}"),
            (None, spec) => format!("{}.rbd", spec.expect("it has a pool").1),
        })
    }

    pub fn size_bytes(&self) -> Result<u64, Error> {
        let mut size_bytes = 0;
        // SAFETY: the image is open.
        check(unsafe { (self.api.rbd_get_size)(self.handle, &mut size_bytes) })
            .map_err(self.failed("measure"))?;
        Ok(size_bytes)
    }

    /// Makes it at least that large, and returns its size.
    pub fn grow(&self, size_bytes: u64) -> Result<u64, Error> {
        extern "C" fn ignore_progress(_done: u64, _total: u64, _argument: Handle) -> c_int {
            0
        }
        if self.size_bytes()? < size_bytes {
            let (resize, may_shrink) = (self.api.rbd_resize2, false);
            // SAFETY: the image is open, and `ignore_progress` ignores its argument.
            check(unsafe {
                resize(self.handle, size_bytes, may_shrink, ignore_progress, null_mut())
            })
            .map_err(self.failed("resize"))?;
            // librbd takes a free lock for a resize, and would keep it as it keeps a guest's.
            if self.has_released_lock.load(Relaxed) && self.owns_lock().unwrap_or(false) {
                self.prepare_write();
            }
        }
        self.size_bytes()
    }

    /// Takes the exclusive lock, and refuses it to every client that asks until the image is
    /// closed.
    pub fn lock(&self) -> Result<(), Error> {
        let (failed, spec) = (self.failed("lock"), &self.spec);
        if !self.has_exclusive_lock_feature().map_err(&failed)? {
            return Err(RbdError::NoExclusiveLock(spec.clone()).into());
        }
        // Another client would hand the lock over, and then fail its guest's writes.
        if self.watchers().map_err(&failed)?.len() > 1 {
            return Err(Error::Os {
                what: format!("cannot lock {spec:?}, which another client has open"),
                cause: io::Error::from_raw_os_error(libc::EBUSY),
                fix: "; `rbd status` lists them, and one that has died goes after 30 s",
            });
        }
        self.acquire_exclusive_lock().map_err(&failed)
    }

    pub fn has_exclusive_lock_feature(&self) -> io::Result<bool> {
        let mut features = 0;
        // SAFETY: the image is open.
        check(unsafe { (self.api.rbd_get_features)(self.handle, &mut features) })?;
        Ok(features & FEATURE_EXCLUSIVE_LOCK != 0)
    }

    /// Takes the exclusive lock, and keeps it until it is released.
    pub fn acquire_exclusive_lock(&self) -> io::Result<()> {
        let _change = self.lock_change.lock().unwrap();
        self.acquire().inspect(|()| self.is_lock_temporary.store(false, Relaxed))
    }

    fn acquire(&self) -> io::Result<()> {
        // SAFETY: the image is open.
        let acquired =
            check(unsafe { (self.api.rbd_lock_acquire)(self.handle, LOCK_MODE_EXCLUSIVE) });
        self.keeps_lock.fetch_or(acquired.is_ok(), Relaxed);
        self.has_released_lock.store(!self.keeps_lock.load(Relaxed), Relaxed);
        acquired
    }

    pub fn release_exclusive_lock(&self) -> io::Result<()> {
        let _change = self.lock_change.lock().unwrap();
        self.release()
    }

    fn release(&self) -> io::Result<()> {
        self.is_lock_temporary.store(false, Relaxed);
        if !self.keeps_lock.swap(false, Relaxed) {
            return Ok(());
        }
        self.has_released_lock.store(true, Relaxed);
        // SAFETY: the image is open.
        check(unsafe { (self.api.rbd_lock_release)(self.handle) })
    }

    /// Takes the exclusive lock for a writer that has no writer lock, where librbd would not. If
    /// another client keeps it, the write fails. librbd does not pass it on either, so the image's
    /// submitter gives it back when the writes pause.
    pub fn prepare_write(&self) {
        if self.has_released_lock.load(Relaxed) {
            let _change = self.lock_change.lock().unwrap();
            if self.has_released_lock.load(Relaxed) {
                self.is_lock_temporary.store(self.acquire().is_ok(), Relaxed);
            }
        }
    }

    pub fn has_temporary_lock(&self) -> bool {
        self.is_lock_temporary.load(Relaxed)
    }

    /// Gives back the lock that `prepare_write` took, unless a guest or a store has it by now.
    pub fn release_temporary_lock(&self) {
        let _change = self.lock_change.lock().unwrap();
        if self.has_temporary_lock()
            && let Err(cause) = self.release()
        {
            tracing::warn!("{}", self.failed("unlock")(cause));
        }
    }

    fn owns_lock(&self) -> io::Result<bool> {
        let Some(owner) = self.lock_owner()? else { return Ok(false) };
        Ok(self.watchers()?.contains(&(self.pool.connection.client(), owner)))
    }

    /// The address of the client that has the exclusive lock.
    pub fn lock_owner(&self) -> io::Result<Option<String>> {
        if !self.has_exclusive_lock_feature()? {
            return Ok(None);
        }
        let (mut mode, mut owner, mut count) = (0, null_mut(), 1);
        // SAFETY: there is room for one owner. On success it is a C string, which is copied before
        // it is freed.
        unsafe {
            match (self.api.rbd_lock_get_owners)(self.handle, &mut mode, &mut owner, &mut count) {
                result if result == -libc::ENOENT || result >= 0 && count == 0 => return Ok(None),
                result => check(result)?,
            }
            let address = api::owned(owner);
            (self.api.rbd_lock_get_owners_cleanup)(&mut owner, count);
            Ok(Some(address))
        }
    }

    /// Has the cluster ignore every other client that could write to the image.
    pub fn fence_others(&self) -> Result<(), Error> {
        let (failed, connection) = (self.failed("fence other clients off"), &self.pool.connection);
        let (own, others): (Vec<_>, Vec<_>) = (self.watchers().map_err(&failed)?.into_iter())
            .partition(|(client, _)| *client == connection.client());
        // The lock's owner may have been silent for so long that it is no watcher any more.
        let owner = self.lock_owner().map_err(&failed)?;
        let owner = owner.filter(|owner| own.iter().chain(&others).all(|(_, it)| it != owner));
        for address in others.into_iter().map(|(_, address)| address).chain(owner) {
            connection.blocklist(&address).map_err(&failed)?;
            tracing::warn!("fenced client {address} off {:?}", self.spec);
        }
        Ok(())
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        // Remove our writer record first. One without a watcher would look like a dead writer's.
        *self.writers.get_mut().unwrap() = Writers::default();
        // SAFETY: nobody else has the image. The call waits for requests that are in flight.
        if let Err(cause) = check(unsafe { (self.api.rbd_close)(self.handle) }) {
            tracing::warn!("{}", self.failed("close")(cause));
        }
    }
}
