//! A connection to a Ceph cluster. librados waits for ever for a cluster that is away, so each
//! call runs on a thread of its own, which the caller gives up on after a time.

use super::RbdError;
use super::api::{self, Api, Handle, c_string, check};
use bdev::Error;
use reactor::CpuSet;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType, socket};
use serde_json::Value;
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::io::{self, ErrorKind};
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// After a timeout, opening fails at once for this long. A saved configuration with many images in
/// one absent cluster thus holds the other disks up only once.
const FAIL_FAST_FOR: Duration = Duration::from_secs(2);

/// Keeps Ceph off stderr, which is our log, because it would print a key that it cannot parse.
const QUIET_OPTIONS: &[(&str, &str)] = &[("log_to_stderr", "false"), ("err_to_stderr", "false")];
/// With any other value for one of these, a completed write could end with the process, or a guest
/// could change a buffer after its checksum is taken.
pub(super) const REQUIRED_OPTIONS: &[(&str, &str)] = &[
    ("rbd_cache", "false"),
    ("rbd_persistent_cache_mode", "disabled"),
    ("rbd_disable_zero_copy_writes", "true"),
];

/// How to reach a cluster. It may hold a key, so it is not `Debug`.
#[derive(Clone, PartialEq, Eq)]
pub struct Settings {
    pub user_id: Option<String>,
    /// With none of these and no `config_file`, Ceph's usual file is read.
    pub options: BTreeMap<String, String>,
    pub config_file: Option<String>,
    pub key_file: Option<String>,
    /// Where Ceph's threads run, if the user has chosen.
    pub core_mask: Option<CpuSet>,
    pub timeout: Duration,
}

impl Settings {
    /// Adds them to a call's parameters, with the options under `options_key`.
    pub(super) fn write(&self, params: &mut Value, options_key: &str) {
        let options = self.options.iter().map(|(name, value)| (name.clone(), value.clone()));
        let timeout_ms = self.timeout.as_millis() as u64;
        for (key, value) in [
            ("user_id", self.user_id.clone().map(Value::from)),
            (options_key, (!self.options.is_empty()).then(|| options.collect())),
            ("config_file", self.config_file.clone().map(Value::from)),
            ("key_file", self.key_file.clone().map(Value::from)),
            ("core_mask", self.core_mask.as_ref().map(|cores| format!("0x{}", cores.hex()).into())),
            ("penstock_timeout_ms", (self.timeout != DEFAULT_TIMEOUT).then(|| timeout_ms.into())),
        ] {
            if let Some(value) = value {
                params[key] = value;
            }
        }
    }
}

/// Blanks the keys among the Ceph options of a call's parameters.
pub fn without_keys(mut params: Value) -> Value {
    for place in ["config", "config_param"] {
        match params.get_mut(place) {
            Some(Value::Object(options)) => options
                .iter_mut()
                .filter(|(name, _)| name.to_lowercase().contains("key"))
                .for_each(|(_, value)| *value = "(hidden)".into()),
            Some(malformed) => *malformed = "(hidden)".into(),
            None => {}
        }
    }
    params
}

pub(super) fn failure(what: String, cause: io::Error, if_missing: &'static str) -> Error {
    let fix = match cause.kind() {
        ErrorKind::NotFound => if_missing,
        ErrorKind::PermissionDenied => "; check user_id, its key and what that may do",
        ErrorKind::TimedOut => "; check the monitors' addresses and `ceph status`",
        _ => "",
    };
    Error::Os { what, cause, fix }
}

pub(super) struct Connection {
    pub api: &'static Api,
    pub handle: Handle,
}

// SAFETY: librados takes calls on a connection from any threads at once.
unsafe impl Send for Connection {}
// SAFETY: as above.
unsafe impl Sync for Connection {}

impl Connection {
    fn open(settings: &Settings) -> Result<Self, Error> {
        // Under --no-network, librados would retry for ever without a message.
        if socket(AddressFamily::INET, SocketType::STREAM, None).is_err_and(|it| it == Errno::NOSYS)
        {
            return Err(RbdError::NoNetwork.into());
        }
        let (api, mut handle) = (api::get()?, null_mut());
        let mut create = || {
            // No option takes effect until the cluster has a name. Ceph's tools take the file's.
            let file = settings.config_file.as_deref().and_then(|path| path.rsplit('/').next());
            let name = file.and_then(|file| file.strip_suffix(".conf")).filter(|it| !it.is_empty());
            let name = c_string(name.unwrap_or("ceph"))?;
            let user =
                c_string(&format!("client.{}", settings.user_id.as_deref().unwrap_or("admin")))?;
            // SAFETY: both are C strings.
            check(unsafe { (api.rados_create2)(&mut handle, name.as_ptr(), user.as_ptr(), 0) })
        };
        create().map_err(|cause| Error::os("cannot make a Ceph client for that user_id", cause))?;
        let connection = Self { api, handle };
        connection.configure(settings)?;
        // SAFETY: the handle is open.
        check(unsafe { (api.rados_connect)(handle) }).map_err(|cause| {
            let (what, fix) =
                ("cannot connect to Ceph".into(), "; check mon_host, and the key or keyring");
            match cause.raw_os_error() {
                Some(libc::EINVAL | libc::EIO) => Error::Os { what, cause, fix },
                _ => failure(what, cause, fix),
            }
        })?;
        Ok(connection)
    }

    fn configure(&self, settings: &Settings) -> Result<(), Error> {
        let set = |name: &str, value: &str| {
            self.set(name, value).map_err(|cause| {
                Error::from(match cause.kind() {
                    ErrorKind::NotFound => RbdError::UnknownOption(option_name(name)),
                    _ => RbdError::BadOptionValue(option_name(name)),
                })
            })
        };
        // Ceph logs errors at first whatever this option says, and reacts only to a change of it.
        set("err_to_stderr", "true")?;
        QUIET_OPTIONS.iter().try_for_each(|(name, value)| set(name, value))?;
        if settings.config_file.is_some() || settings.options.is_empty() {
            let file = settings.config_file.as_deref();
            self.read_file(file).map_err(|cause| Error::Os {
                what: format!("cannot read {:?}", file.unwrap_or("/etc/ceph/ceph.conf")),
                cause,
                fix: "; name a Ceph configuration file, or give mon_host and a key as options",
            })?;
        }
        // This ends the connecting thread soon after our own timeout has abandoned it.
        set("client_mount_timeout", &(settings.timeout.as_secs() + 1).to_string())?;
        set("rbd_skip_partial_discard", "false")?;
        settings.options.iter().try_for_each(|(name, value)| set(name, value))?;
        settings.key_file.iter().try_for_each(|file| set("keyring", file))?;
        QUIET_OPTIONS.iter().chain(REQUIRED_OPTIONS).try_for_each(|(name, value)| set(name, value))
    }

    fn set(&self, name: &str, value: &str) -> io::Result<()> {
        let (name, value) = (c_string(name)?, c_string(value)?);
        // SAFETY: the handle is open, and both are C strings.
        check(unsafe { (self.api.rados_conf_set)(self.handle, name.as_ptr(), value.as_ptr()) })
    }

    fn read_file(&self, file: Option<&str>) -> io::Result<()> {
        let file = file.map(c_string).transpose()?;
        let file = file.as_ref().map_or(null(), |file| file.as_ptr());
        // SAFETY: the handle is open, and the name is null or a C string.
        check(unsafe { (self.api.rados_conf_read_file)(self.handle, file) })
    }

    /// The number by which the cluster knows this connection.
    pub fn client(&self) -> u64 {
        // SAFETY: the handle is open.
        unsafe { (self.api.rados_get_instance_id)(self.handle) }
    }

    /// The cluster's own UUID.
    pub fn fsid(&self) -> io::Result<String> {
        let mut text = [0u8; 64];
        // SAFETY: the handle is open, and the call writes no more than the length that it is given.
        check(unsafe {
            (self.api.rados_cluster_fsid)(self.handle, text.as_mut_ptr().cast(), text.len())
        })?;
        Ok(CStr::from_bytes_until_nul(&text).map_err(io::Error::other)?.to_string_lossy().into())
    }

    /// Has the cluster ignore a client from now on.
    pub fn blocklist(&self, address: &str) -> io::Result<()> {
        const CLUSTERS_DEFAULT_TIME: u32 = 0;
        let (add, address) = (self.api.rados_blocklist_add, c_string(address)?);
        // SAFETY: the handle is open, and the address is a C string, which is only read.
        check(unsafe { add(self.handle, address.as_ptr(), CLUSTERS_DEFAULT_TIME) })
    }
}

/// An option's name for a message. A value that was joined to it by mistake may be a key, and is
/// cut off.
fn option_name(text: &str) -> String {
    text.split(['=', ':']).next().unwrap_or_default().into()
}

impl Drop for Connection {
    fn drop(&mut self) {
        // SAFETY: each image holds its connection, so none is open.
        unsafe { (self.api.rados_shutdown)(self.handle) }
    }
}

pub struct Cluster {
    /// `None` for one that a single bdev has to itself.
    pub name: Option<String>,
    pub(super) settings: Settings,
    cores: CpuSet,
    connection: Mutex<Option<Arc<Connection>>>,
}

impl Cluster {
    /// Ceph's threads run on the settings' cores, or else on `cores`.
    pub fn connect(name: Option<String>, settings: Settings, cores: CpuSet) -> Result<Self, Error> {
        let cores = settings.core_mask.clone().unwrap_or(cores);
        let cluster = Self { name, settings: settings.clone(), cores, connection: None.into() };
        let connection =
            cluster.run_opening("cannot connect to Ceph", move || Connection::open(&settings))?;
        *cluster.connection.lock().unwrap() = Some(Arc::new(connection));
        Ok(cluster)
    }

    /// Adds the parameters that register it again to `params`.
    pub fn config(&self, mut params: Value) -> Value {
        self.settings.write(&mut params, "config_param");
        params
    }

    pub(super) fn connection(&self) -> Result<Arc<Connection>, Error> {
        let closed = || RbdError::Disconnected.into();
        self.connection.lock().unwrap().clone().ok_or_else(closed)
    }

    pub fn disconnect(&self) {
        let Some(connection) = self.connection.lock().unwrap().take() else { return };
        let close = move || {
            drop(connection);
            Ok(())
        };
        if let Err(error) = self.run("cannot disconnect from Ceph", close) {
            tracing::warn!("{error}");
        }
    }

    /// Runs `work` on the cluster's cores, which the threads that it starts inherit. If it takes
    /// too long, it goes on alone and its result is dropped.
    pub(super) fn run<T: Send + 'static>(
        &self,
        what: &str,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let cores = self.cores.clone();
        // The channel has no buffer, so that a late result is dropped by the thread that made it.
        let (sender, result) = mpsc::sync_channel(0);
        let thread = std::thread::Builder::new().name("ceph".into()).spawn(move || {
            let placed = cores
                .pin_current_thread()
                .map_err(|cause| Error::os("cannot move Ceph's threads to their cores", cause));
            let _ = sender.send(placed.and_then(|()| work()));
        });
        thread.map_err(|cause| Error::os("cannot start a thread", cause))?;
        let timeout = self.settings.timeout;
        result.recv_timeout(timeout).unwrap_or_else(|_| Err(self.timed_out(what)))
    }

    /// `run`, unless opening something with the same settings has only just timed out.
    pub(super) fn run_opening<T: Send + 'static>(
        &self,
        what: &str,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        static RECENT_TIMEOUTS: Mutex<Vec<(Settings, Instant)>> = Mutex::new(Vec::new());
        let mut timeouts = RECENT_TIMEOUTS.lock().unwrap();
        timeouts.retain(|(_, since)| since.elapsed() < FAIL_FAST_FOR);
        if timeouts.iter().any(|(settings, _)| *settings == self.settings) {
            return Err(self.timed_out(what));
        }
        drop(timeouts);
        self.run(what, work).inspect_err(|error| {
            if error.errno() == libc::ETIMEDOUT {
                // Renew the other entries too, since they would have expired during this wait.
                let (mut timeouts, now) = (RECENT_TIMEOUTS.lock().unwrap(), Instant::now());
                timeouts.iter_mut().for_each(|(_, since)| *since = now);
                timeouts.push((self.settings.clone(), now));
            }
        })
    }

    fn timed_out(&self, what: &str) -> Error {
        let what = format!("{what} within {:?}", self.settings.timeout);
        failure(what, io::Error::from_raw_os_error(libc::ETIMEDOUT), "")
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.disconnect();
    }
}
