//! Methods that say which reactor serves which queue.

use super::saved_call;
use crate::params::params;
use crate::resource::Call;
use crate::scheduler::{MOVE_TIMEOUT, Settings};
use crate::target::{Method, Reply, Target};
use rpc::Error;
use serde_json::{Value, json};
use std::sync::Arc;
use std::time::Duration;

pub const METHODS: &[Method] = &[
    Method::change(SET, set).allowed_before_init().ignores(&["mappings"]),
    Method::query("framework_get_scheduler", get),
    // A queue's core belongs to a VM's session, which is not saved.
    Method::action("penstock_vhost_move_queue", move_queue),
];

const SET: &str = "framework_set_scheduler";
/// A guest times a request out after 30 s.
const MAX_TIMEOUT_MS: u64 = 10_000;

fn set(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {
        name: String,
        period: Option<u64>,
        load_limit: Option<u8>,
        core_limit: Option<u8>,
        core_busy: Option<u8>,
    });
    let is_dynamic = match name.as_str() {
        "dynamic" => true,
        // SPDK's gscheduler moves nothing either. It sets the cores' frequencies.
        "static" | "gscheduler" => false,
        _ => {
            let text = format!("there is no scheduler {name:?}; use static or dynamic");
            return Err(Error::invalid_params(text));
        }
    };
    let limits = [("load_limit", load_limit), ("core_limit", core_limit), ("core_busy", core_busy)];
    if let Some((key, Some(value))) = limits.into_iter().find(|(_, value)| *value > Some(100)) {
        let text = format!("{key} = {value} is more than a core; give a percentage up to 100");
        return Err(Error::invalid_params(text));
    }
    let changed = target.scheduler.change(&target.reactors, &target.controllers, |settings| {
        *settings = Settings {
            is_dynamic,
            period_us: period.filter(|&it| it > 0).unwrap_or(settings.period_us),
            load_limit: load_limit.unwrap_or(settings.load_limit),
            core_limit: core_limit.unwrap_or(settings.core_limit),
            core_busy: core_busy.unwrap_or(settings.core_busy),
        }
    });
    let failed = |cause| format!("cannot start the scheduler's thread: {cause}");
    changed.map(|()| true.into()).map_err(|cause| Error::new(Error::INTERNAL, failed(cause)))
}

/// As in SPDK, only the dynamic scheduler has limits.
fn describe(settings: Settings, name_key: &str, period_key: &str) -> Value {
    let Settings { is_dynamic, period_us, load_limit, core_limit, core_busy } = settings;
    if is_dynamic {
        json!({
            name_key: "dynamic",
            period_key: period_us,
            "load_limit": load_limit,
            "core_limit": core_limit,
            "core_busy": core_busy,
        })
    } else {
        json!({name_key: "static", period_key: period_us})
    }
}

fn get(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => {});
    let mut reply = describe(target.scheduler.settings(), "scheduler_name", "scheduler_period");
    reply["isolated_core_mask"] = "0".into();
    reply["scheduling_core"] = target.reactors.cores().first().into();
    Ok(reply)
}

pub fn config(target: &Target) -> Vec<Call> {
    let [present, default] =
        [target.scheduler.settings(), Settings::default()].map(|it| describe(it, "name", "period"));
    Vec::from_iter((present != default).then(|| saved_call(SET, present)))
}

fn move_queue(target: &Arc<Target>, params: Value) -> Reply {
    params!(params => { ctrlr: String, queue: usize, lcore: usize, timeout_ms: Option<u64> });
    if let Some(ms) = timeout_ms.filter(|ms| !(1..=MAX_TIMEOUT_MS).contains(ms)) {
        let text = format!("a queue cannot pause for {ms} ms; give 1 to {MAX_TIMEOUT_MS}");
        return Err(Error::invalid_params(text));
    }
    let controller = target.controllers.get(&ctrlr)?;
    let timeout = timeout_ms.map_or(MOVE_TIMEOUT, Duration::from_millis);
    controller.move_queue(queue, lcore, timeout).wait().map_err(Error::invalid_params)?;
    Ok(true.into())
}
