//! Methods about the daemon itself: its start and end, its reactors, and its configuration.

use crate::params::params;
use crate::save::to_json;
use crate::target::{Export, Method, Reply, Target};
use reactor::{CpuSet, clock};
use rpc::Error;
use serde_json::{Value, json};
use signal_hook::consts::{SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM};
use std::sync::Arc;
use std::time::Duration;

pub const METHODS: &[Method] = &[
    Method::query("rpc_get_methods", get_methods).alias("get_rpc_methods").allowed_before_init(),
    Method::query("spdk_get_version", get_version).alias("get_spdk_version").allowed_before_init(),
    Method::action("spdk_kill_instance", kill_instance)
        .alias("kill_instance")
        .allowed_before_init(),
    Method::action(START_INIT, start_init).alias("start_subsystem_init").allowed_before_init(),
    Method::query("framework_wait_init", wait_init)
        .alias("wait_subsystem_init")
        .allowed_before_init(),
    Method::query("framework_get_subsystems", get_subsystems).alias("get_subsystems"),
    Method::query("framework_get_config", get_config)
        .alias("get_subsystem_config")
        .ignores(&["with_batches"]),
    Method::query("framework_get_reactors", get_reactors),
    // penstockd answers this call before it gets here, since it replaces the process.
    Method::action(UPGRADE, |_, _| {
        Err(Error::new(Error::INVALID_STATE, "only penstockd can be upgraded"))
    }),
];

pub const UPGRADE: &str = "penstock_upgrade";
const START_INIT: &str = "framework_start_init";

fn get_methods(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { #[serde(default)] current: bool, #[serde(default)] include_aliases: bool });
    let is_current = |method: &Method| match target.is_initialised() {
        true => method.name != START_INIT,
        false => method.is_allowed_before_init,
    };
    let methods = target.table.methods.iter().filter(|method| !current || is_current(method));
    let names =
        methods.flat_map(|method| [Some(method.name), method.alias.filter(|_| include_aliases)]);
    Ok(names.flatten().collect())
}

fn get_version(_target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {});
    let number = |text: &str| text.parse::<u32>().expect("Cargo checks the version");
    Ok(json!({
        "version": concat!("Penstock v", env!("CARGO_PKG_VERSION")),
        "fields": {
            "major": number(env!("CARGO_PKG_VERSION_MAJOR")),
            "minor": number(env!("CARGO_PKG_VERSION_MINOR")),
            "patch": number(env!("CARGO_PKG_VERSION_PATCH")),
            "suffix": env!("CARGO_PKG_VERSION_PRE"),
        },
    }))
}

fn kill_instance(_target: &Arc<Target>, params: Value) -> Reply {
    const SIGNALS: [(&str, i32); 5] = [
        ("SIGTERM", SIGTERM),
        ("SIGINT", SIGINT),
        ("SIGHUP", SIGHUP),
        ("SIGQUIT", SIGQUIT),
        ("SIGKILL", SIGKILL),
    ];
    params!(params => { sig_name: String });
    let found =
        SIGNALS.iter().find(|(name, number)| *name == sig_name || number.to_string() == sig_name);
    let unknown =
        || Error::invalid_params(format!("{sig_name:?} does not stop penstockd; use SIGTERM"));
    let &(_, signal) = found.ok_or_else(unknown)?;
    raise_after_reply(signal)
}

fn raise_after_reply(signal: i32) -> Reply {
    const GRACE: Duration = Duration::from_millis(500);
    let raise = move || {
        std::thread::sleep(GRACE);
        signal_hook::low_level::raise(signal)
    };
    std::thread::Builder::new().spawn(raise).map_err(|cause| Error::new(Error::INTERNAL, cause))?;
    Ok(true.into())
}

fn start_init(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {});
    if let Err(error) = target.initialise() {
        // Half a configuration is never served, with or without --wait-for-rpc.
        raise_after_reply(SIGTERM)?;
        return Err(error);
    }
    Ok(true.into())
}

fn wait_init(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {});
    Ok(target.wait_until(None, || target.is_initialised()).into())
}

fn get_subsystems(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {});
    Ok(target
        .table
        .sections
        .iter()
        .map(|it| json!({"subsystem": it.name, "depends_on": it.depends_on}))
        .collect())
}

fn get_config(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { name: String });
    let subsystem = target.table.sections.iter().find(|it| it.name == name).ok_or_else(|| {
        Error::invalid_params(format!(
            "there is no subsystem {name:?}; framework_get_subsystems lists them"
        ))
    })?;
    Ok(to_json((subsystem.calls)(target, Export::ConfigFile)))
}

fn get_reactors(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {});
    let reactors = target.reactors.reactors().iter().map(|reactor| {
        let stats = reactor.stats();
        let cpumask = CpuSet::single(stats.core).hex();
        let queues = stats.queue_names.iter().zip(1..);
        let queues = queues.map(|(name, id)| json!({"name": name, "id": id, "cpumask": cpumask}));
        json!({
            "lcore": stats.core,
            "tid": stats.tid,
            "busy": stats.busy_ticks,
            "idle": stats.idle_ticks,
            "in_interrupt": stats.sleeping,
            "lw_threads": queues.collect::<Value>(),
        })
    });
    let reactors: Value = reactors.collect();
    Ok(json!({"tick_rate": clock::rate(), "pid": std::process::id(), "reactors": reactors}))
}
