//! The calls that SPDK's `save_config` always writes. They size pools and tune parts that we do
//! not have, so they are accepted and ignored. Any option that would add a device is refused.

use crate::client::{CLOSING_BRACKET, OPENING_BRACKET};
use crate::target::Method;

pub const METHODS: &[Method] = &[
    Method::tuning("accel_set_options"),
    Method::tuning("bdev_iscsi_set_options"),
    Method::tuning("bdev_nvme_set_hotplug").unsupported(&["enable"]),
    Method::tuning("bdev_raid_set_options"),
    // These two bracket a configuration. `Client` acts on them.
    Method::change(OPENING_BRACKET, |_, _| Ok(true.into()))
        .alias("set_bdev_options")
        .allowed_before_init(),
    Method::change(CLOSING_BRACKET, |_, _| Ok(true.into())),
    Method::tuning("fsdev_set_opts"),
    Method::tuning("iobuf_set_options"),
    Method::tuning("iscsi_set_options"),
    Method::tuning("keyring_linux_set_options"),
    Method::tuning("nvmf_set_config").alias("set_nvmf_target_config"),
    Method::tuning("nvmf_set_crdt"),
    Method::tuning("nvmf_set_max_subsystems").alias("set_nvmf_target_max_subsystems"),
    Method::tuning("sock_impl_set_options"),
    Method::tuning("sock_set_default_impl"),
    Method::tuning("vhost_controller_set_coalescing").alias("set_vhost_controller_coalescing"),
    Method::tuning("virtio_blk_create_transport"),
];
