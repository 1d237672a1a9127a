//! Methods of the NVMe over Fabrics target.

use super::saved_call;
use crate::errors::bdev_error;
use crate::params::params;
use crate::resource::{Call, Declaration, Resource, Subject};
use crate::target::{Method, Reply, Target};
use fabrics::nqn::DISCOVERY;
use nvmf::{Address, Kind, NamespaceSpec, Options, ReservationState, Settings, SubsystemView};
use rpc::Error;
use serde::Deserialize;
use serde_json::{Value, json};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use uuid::Uuid;

const CREATE_TRANSPORT: &str = "nvmf_create_transport";
const CREATE_SUBSYSTEM: &str = "nvmf_create_subsystem";
pub const ADD_HOST: &str = "nvmf_subsystem_add_host";
pub const ADD_NAMESPACE: &str = "nvmf_subsystem_add_ns";
pub const ADD_LISTENER: &str = "nvmf_subsystem_add_listener";
const DEFAULT_PORT: u16 = 4420;

/// SPDK can have several targets in a process. There is one here.
const TARGET: &[&str] = &["tgt_name"];

const TRANSPORT_HINTS: &[&str] = &[
    "tgt_name",
    "abort_timeout_sec",
    "acceptor_backlog",
    "acceptor_poll_rate",
    "ack_timeout",
    "buf_cache_size",
    "control_msg_num",
    "data_wr_pool_size",
    "disable_adaptive_irq",
    "disable_command_passthru",
    "disable_mappable_bar0",
    "disable_shadow_doorbells",
    "io_unit_size",
    "iobuf_large_cache_size",
    "iobuf_small_cache_size",
    "kas",
    "max_aq_depth",
    "min_kato",
    "no_srq",
    "no_wr_batching",
    "num_cqe",
    "num_shared_buffers",
    "sock_priority",
    "zcopy",
];

pub const METHODS: &[Method] = &[
    Method::change(CREATE_TRANSPORT, create_transport)
        .declares(|it| it.provides(Resource::NvmfTransport, "trtype"))
        .ignores(TRANSPORT_HINTS)
        .unsupported(&["dif_insert_or_strip", "masked_oncs", "masked_fuses"]),
    Method::query("nvmf_get_transports", get_transports)
        .alias("get_nvmf_transports")
        .ignores(TARGET),
    Method::change(CREATE_SUBSYSTEM, create_subsystem)
        .alias("nvmf_subsystem_create")
        .subject(Subject::Subsystem, "nqn")
        .declares(|it| it.provides(Resource::NvmfSubsystem, "nqn"))
        .ignores(&[
            "tgt_name",
            "max_discard_size_kib",
            "max_write_zeroes_size_kib",
            "dmrsl",
            "wzsl",
        ])
        .unsupported(&["ana_reporting", "passthrough", "enable_nssr"]),
    on_subsystem(Method::change("nvmf_delete_subsystem", delete_subsystem))
        .alias("delete_nvmf_subsystem")
        .ignores(TARGET),
    Method::query("nvmf_get_subsystems", get_subsystems)
        .alias("get_nvmf_subsystems")
        .ignores(TARGET),
    on_subsystem(Method::change(ADD_NAMESPACE, add_namespace))
        .declares(declare_namespace)
        .ignores(TARGET),
    on_subsystem(Method::change("nvmf_subsystem_remove_ns", remove_namespace)).ignores(TARGET),
    on_subsystem(Method::change(ADD_HOST, add_host))
        .declares(|it| it.provides(Resource::NvmfExport, "nqn"))
        .ignores(TARGET)
        .unsupported(&["psk", "dhchap_key", "dhchap_ctrlr_key"]),
    on_subsystem(Method::change("nvmf_subsystem_remove_host", remove_host))
        .ignores(&["tgt_name", "timeout_ms"]),
    on_subsystem(Method::change("nvmf_subsystem_allow_any_host", allow_any_host)).ignores(TARGET),
    on_subsystem(Method::change(ADD_LISTENER, add_listener))
        .declares(|it| {
            it.needs(Resource::NvmfTransport, "listen_address.trtype")
                .provides(Resource::NvmfExport, "nqn")
        })
        .ignores(&["tgt_name", "sock_impl", "numa_id"])
        .unsupported(&["secure_channel", "ana_state"]),
    on_subsystem(Method::change("nvmf_subsystem_remove_listener", remove_listener)).ignores(TARGET),
    Method::query("nvmf_subsystem_get_listeners", get_listeners).ignores(TARGET),
    Method::query("nvmf_subsystem_get_controllers", get_controllers).ignores(TARGET),
    Method::query("nvmf_subsystem_get_qpairs", get_queues).ignores(TARGET),
];

const fn on_subsystem(method: Method) -> Method {
    method.subject(Subject::Subsystem, "nqn").builds_on(Resource::NvmfSubsystem, "nqn")
}

fn declare_namespace(it: Declaration<'_>) -> Declaration<'_> {
    let nsid = it.params["namespace"]["nsid"].as_u64();
    it.needs(Resource::Bdev, "namespace.bdev_name")
        .after(Resource::Limit, "namespace.bdev_name")
        .provides(|nqn| Resource::NvmfNamespace { nqn, nsid }, "nqn")
        .provides(Resource::NvmfExport, "nqn")
}

fn error(error: nvmf::Error) -> Error {
    match error {
        nvmf::Error::Invalid(_) | nvmf::Error::Name(_) => Error::invalid_params(error),
        _ => Error::new(-error.errno(), error),
    }
}

fn done(result: Result<(), nvmf::Error>) -> Reply {
    result.map(|()| true.into()).map_err(error)
}

fn kind(trtype: &str) -> Result<Kind, Error> {
    let found =
        [Kind::Tcp, Kind::Rdma].into_iter().find(|it| it.name().eq_ignore_ascii_case(trtype));
    found.ok_or_else(|| Error::invalid_params(format!("trtype is {trtype:?}; give TCP or RDMA")))
}

fn create_transport(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {
        trtype: String,
        max_queue_depth: Option<u16>,
        max_io_qpairs_per_ctrlr: Option<u16>,
        /// The older form, which counts the admin queue.
        max_qpairs_per_ctrlr: Option<u16>,
        in_capsule_data_size: Option<u32>,
        max_io_size: Option<u32>,
        c2h_success: Option<bool>,
        max_srq_depth: Option<u32>,
        penstock_max_connections: Option<u32>,
        penstock_stall_timeout_ms: Option<u32>,
    });
    let usual = Options::default();
    let queues = max_io_qpairs_per_ctrlr.or(max_qpairs_per_ctrlr.map(|all| all.saturating_sub(1)));
    let options = Options {
        max_queue_depth: max_queue_depth.unwrap_or(usual.max_queue_depth),
        max_io_queues: queues.unwrap_or(usual.max_io_queues),
        in_capsule_bytes: in_capsule_data_size.unwrap_or(usual.in_capsule_bytes),
        max_io_bytes: max_io_size.unwrap_or(usual.max_io_bytes),
        c2h_success: c2h_success.unwrap_or(usual.c2h_success),
        max_srq_depth: max_srq_depth.unwrap_or(usual.max_srq_depth),
        max_connections: penstock_max_connections.unwrap_or(usual.max_connections),
        stall_timeout_ms: penstock_stall_timeout_ms.unwrap_or(usual.stall_timeout_ms),
    };
    done(target.nvmf.create_transport(kind(&trtype)?, options))
}

fn describe_transport((kind, options): (Kind, Options)) -> Value {
    let mut fields = json!({
        "trtype": kind.name(),
        "max_queue_depth": options.max_queue_depth,
        "max_io_qpairs_per_ctrlr": options.max_io_queues,
        "in_capsule_data_size": options.in_capsule_bytes,
        "max_io_size": options.max_io_bytes,
        "penstock_max_connections": options.max_connections,
        "penstock_stall_timeout_ms": options.stall_timeout_ms,
    });
    match kind {
        Kind::Tcp => fields["c2h_success"] = options.c2h_success.into(),
        Kind::Rdma => fields["max_srq_depth"] = options.max_srq_depth.into(),
    }
    fields
}

fn get_transports(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { trtype: Option<String> });
    let wanted = trtype.as_deref().map(kind).transpose()?;
    let all = target.nvmf.transports().into_iter();
    Ok(all.filter(|it| wanted.is_none_or(|kind| kind == it.0)).map(describe_transport).collect())
}

fn create_subsystem(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {
        nqn: String,
        serial_number: Option<String>,
        model_number: Option<String>,
        #[serde(default)]
        allow_any_host: bool,
        max_namespaces: Option<u32>,
        min_cntlid: Option<u16>,
        max_cntlid: Option<u16>,
    });
    let usual = Settings::new(nqn);
    done(target.nvmf.create_subsystem(Settings {
        nqn: usual.nqn,
        serial: serial_number.unwrap_or(usual.serial),
        model: model_number.unwrap_or(usual.model),
        allows_any_host: allow_any_host,
        max_namespaces: max_namespaces.filter(|&it| it > 0).unwrap_or(usual.max_namespaces),
        min_controller_id: min_cntlid.unwrap_or(usual.min_controller_id),
        max_controller_id: max_cntlid.unwrap_or(usual.max_controller_id),
    }))
}

fn delete_subsystem(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { nqn: String });
    done(target.nvmf.delete_subsystem(&nqn))
}

fn describe_settings(settings: &Settings) -> Value {
    json!({
        "nqn": settings.nqn,
        "allow_any_host": settings.allows_any_host,
        "serial_number": settings.serial,
        "model_number": settings.model,
        "max_namespaces": settings.max_namespaces,
        "min_cntlid": settings.min_controller_id,
        "max_cntlid": settings.max_controller_id,
    })
}

fn describe_reservation(state: &ReservationState) -> Value {
    let registrants = state.registrants.iter().map(|it| {
        json!({
            "hostnqn": it.host.nqn,
            "hostid": it.host.id,
            "rkey": format!("{:#x}", it.key),
            "holder": it.is_holder,
        })
    });
    json!({"rtype": state.rtype, "ptpl": state.persists, "registrants": registrants.collect::<Value>()})
}

fn describe_subsystem(view: &SubsystemView) -> Value {
    let mut fields = json!({"nqn": DISCOVERY, "allow_any_host": true, "subtype": "Discovery"});
    if view.settings.nqn != DISCOVERY {
        let namespaces = view.namespaces.iter().map(|it| {
            let mut fields = describe_namespace(it);
            fields["name"] = fields["bdev_name"].clone();
            let reservation = &view.reservations[&it.0];
            if !reservation.registrants.is_empty() {
                fields["penstock_reservation"] = describe_reservation(reservation);
            }
            fields
        });
        fields = describe_settings(&view.settings);
        fields["subtype"] = "NVMe".into();
        fields["namespaces"] = namespaces.collect();
    }
    fields["listen_addresses"] = view.listeners.iter().copied().map(describe_address).collect();
    fields["hosts"] = view.hosts.iter().map(|host| json!({"nqn": host})).collect();
    fields
}

fn get_subsystems(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { nqn: Option<String> });
    let views = match nqn {
        Some(nqn) => vec![target.nvmf.subsystem(&nqn).map_err(error)?],
        None => target.nvmf.subsystems(),
    };
    Ok(views.iter().map(describe_subsystem).collect())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NamespaceParams {
    bdev_name: String,
    nsid: Option<u32>,
    uuid: Option<Uuid>,
    nguid: Option<String>,
    eui64: Option<String>,
    #[serde(default)]
    readonly: bool,
    #[serde(default)]
    penstock_allow_unlocked: bool,
    #[serde(default)]
    no_auto_visible: bool,
    ptpl_file: Option<String>,
    #[serde(default, rename = "anagrpid")]
    _group: Value,
    #[serde(default, rename = "hide_metadata")]
    _hides_metadata: Value,
}

/// `None` for one that is left out or all zeroes, which is how NVMe says that there is none.
fn parse_id<const N: usize>(name: &str, text: Option<String>) -> Result<Option<[u8; N]>, Error> {
    let Some(text) = text else { return Ok(None) };
    let digits: Option<Vec<_>> =
        text.chars().filter(|&it| it != '-').map(|it| it.to_digit(16)).collect();
    let digits = digits.filter(|it| it.len() == 2 * N).ok_or_else(|| {
        Error::invalid_params(format!("{name} is {text:?}; give {} hexadecimal digits", 2 * N))
    })?;
    let id = std::array::from_fn(|index| (digits[2 * index] << 4 | digits[2 * index + 1]) as u8);
    Ok((id != [0; N]).then_some(id))
}

fn add_namespace(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { nqn: String, namespace: NamespaceParams });
    if namespace.no_auto_visible || namespace.ptpl_file.is_some() {
        let text = "no_auto_visible and ptpl_file are not supported; leave them out. Give each \
                    set of hosts a subsystem of its own. Reservations persist without a ptpl_file";
        return Err(Error::invalid_params(text));
    }
    let bdev = target.bdevs.get(&namespace.bdev_name).map_err(bdev_error)?;
    let uuid = namespace.uuid.filter(|it| !it.is_nil()).unwrap_or(bdev.uuid());
    let spec = NamespaceSpec {
        bdev,
        uuid,
        nguid: parse_id("nguid", namespace.nguid)?.unwrap_or(uuid.into_bytes()),
        eui64: parse_id("eui64", namespace.eui64)?.unwrap_or_default(),
        read_only: namespace.readonly,
        is_unlocked: namespace.penstock_allow_unlocked,
    };
    // The id of a pending namespace must not come to mean other data.
    let pending = target.pending.list().into_iter().flat_map(|it| it.call.dependencies().provides);
    let reserved_id = |resource| match resource {
        Resource::NvmfNamespace { nqn: its, nsid } if its == nqn => u32::try_from(nsid?).ok(),
        _ => None,
    };
    let reserved: Vec<_> = pending.filter_map(reserved_id).collect();
    let nsid = namespace.nsid.filter(|&it| it > 0);
    Ok(target
        .nvmf
        .add_namespace(&nqn, nsid, &reserved, spec, &target.fabrics_state_dir())
        .map_err(error)?
        .into())
}

fn describe_namespace((nsid, spec): &(u32, NamespaceSpec)) -> Value {
    let mut fields = json!({
        "nsid": nsid,
        "bdev_name": spec.bdev.name(),
        "nguid": format!("{:032X}", u128::from_be_bytes(spec.nguid)),
        "uuid": spec.uuid,
    });
    if spec.eui64 != [0; 8] {
        fields["eui64"] = format!("{:016X}", u64::from_be_bytes(spec.eui64)).into();
    }
    if spec.read_only {
        fields["readonly"] = true.into();
    }
    if spec.is_unlocked {
        fields["penstock_allow_unlocked"] = true.into();
    }
    fields
}

fn remove_namespace(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { nqn: String, nsid: u32 });
    done(target.nvmf.remove_namespace(&nqn, nsid))
}

fn add_host(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { nqn: String, host: String });
    done(target.nvmf.add_host(&nqn, &host))
}

fn remove_host(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { nqn: String, host: String });
    done(target.nvmf.remove_host(&nqn, &host))
}

fn allow_any_host(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { nqn: String, allow_any_host: bool });
    done(target.nvmf.allow_any_host(&nqn, allow_any_host))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AddressParams {
    #[serde(alias = "transport")]
    trtype: String,
    adrfam: Option<String>,
    traddr: String,
    /// SPDK gives it as text, and a number is accepted too.
    #[serde(default)]
    trsvcid: Value,
}

fn family(ip: IpAddr) -> &'static str {
    if ip.is_ipv4() { "IPv4" } else { "IPv6" }
}

impl AddressParams {
    fn parse(self) -> Result<Address, Error> {
        let Self { trtype, adrfam, traddr, trsvcid } = self;
        let ip = traddr.trim_matches(['[', ']']).parse().map_err(|_| {
            Error::invalid_params(format!("traddr is {traddr:?}; give an IP address of this host"))
        })?;
        if let Some(adrfam) = adrfam.filter(|it| !it.eq_ignore_ascii_case(family(ip))) {
            let text = format!("adrfam is {adrfam:?}, but {ip} is {}; leave it out", family(ip));
            return Err(Error::invalid_params(text));
        }
        let port = match &trsvcid {
            Value::Null => Ok(DEFAULT_PORT),
            Value::String(text) => text.parse(),
            other => other.to_string().parse(),
        };
        let port = port.map_err(|_| {
            Error::invalid_params(format!("trsvcid is {trsvcid}; give a port, such as 4420"))
        })?;
        Ok(Address { kind: kind(&trtype)?, socket: SocketAddr::new(ip, port) })
    }
}

fn describe_address(Address { kind, socket }: Address) -> Value {
    json!({
        "trtype": kind.name(),
        "adrfam": family(socket.ip()),
        "traddr": socket.ip().to_string(),
        "trsvcid": socket.port().to_string(),
    })
}

fn add_listener(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { nqn: String, listen_address: AddressParams });
    done(target.nvmf.add_listener(&nqn, listen_address.parse()?))
}

fn remove_listener(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { nqn: String, listen_address: AddressParams });
    done(target.nvmf.remove_listener(&nqn, listen_address.parse()?))
}

fn named_subsystem(target: &Target, params: Value) -> Result<SubsystemView, Error> {
    params!(params => { nqn: String });
    target.nvmf.subsystem(&nqn).map_err(error)
}

fn get_listeners(target: &Arc<Target>, params: Value) -> Reply {
    let listeners = named_subsystem(target, params)?.listeners.into_iter();
    Ok(listeners.map(|it| json!({"address": describe_address(it)})).collect())
}

fn get_controllers(target: &Arc<Target>, params: Value) -> Reply {
    let controllers = named_subsystem(target, params)?.controllers.into_iter().map(|it| {
        json!({
            "cntlid": it.id,
            "hostnqn": it.host_nqn,
            "hostid": it.host_id,
            "num_io_qpairs": it.queues.len() - 1,
        })
    });
    Ok(controllers.collect())
}

fn get_queues(target: &Arc<Target>, params: Value) -> Reply {
    let controllers = named_subsystem(target, params)?.controllers;
    let queues = controllers.iter().flat_map(|controller| {
        controller.queues.iter().map(|queue| {
            json!({
                "cntlid": controller.id,
                "qid": queue.id,
                "state": "enabled",
                "hostnqn": controller.host_nqn,
                "listen_address": describe_address(controller.listener),
                "peer_address": describe_address(Address { socket: queue.peer, ..controller.listener }),
            })
        })
    });
    Ok(queues.collect())
}

/// Listeners come last, so that no host meets a subsystem that is incomplete.
pub fn config(target: &Target) -> Vec<Call> {
    let transports = target.nvmf.transports().into_iter();
    let mut calls: Vec<_> =
        transports.map(|it| saved_call(CREATE_TRANSPORT, describe_transport(it))).collect();
    let mut listeners = Vec::new();
    for view in target.nvmf.subsystems() {
        let call = |method, key: &str, value: Value| {
            saved_call(method, json!({"nqn": view.settings.nqn, key: value}))
        };
        if view.settings.nqn != DISCOVERY {
            calls.push(saved_call(CREATE_SUBSYSTEM, describe_settings(&view.settings)));
        }
        calls.extend(view.hosts.iter().map(|host| call(ADD_HOST, "host", host.as_str().into())));
        let namespaces = view.namespaces.iter().map(describe_namespace);
        calls.extend(namespaces.map(|it| call(ADD_NAMESPACE, "namespace", it)));
        let addresses = view.listeners.iter().copied().map(describe_address);
        listeners.extend(addresses.map(|it| call(ADD_LISTENER, "listen_address", it)));
    }
    calls.extend(listeners);
    calls
}
