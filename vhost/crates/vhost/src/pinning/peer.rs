//! Judges from a peer's command line whether anything can take pages away from its memory.
//!
//! vhost-user has no message for that. Whatever cannot be read or is not recognised counts as
//! unsafe.

use super::Decision;
use std::io::{self, Read};
use std::os::unix::net::UnixStream;

/// Far more than the command line of a QEMU with a thousand devices.
const MAX_COMMAND_LINE_BYTES: u64 = 4 << 20;
/// libvirt's own monitor. libvirt cannot hot-plug a balloon through it.
const LIBVIRT_MONITOR: &str = "chardev=charmonitor,id=monitor,mode=control";

pub(super) fn judge(socket: &UnixStream) -> Decision {
    let verdict = match command_line(socket) {
        Ok(text) => keeps_its_pages(&text.split('\0').collect::<Vec<_>>()).map_err(String::from),
        Err(cause) => Err(format!("the VM's command line cannot be read: {cause}")),
    };
    Decision { is_pinned: verdict.is_ok(), reason: verdict.map_or_else(|it| it, String::from) }
}

fn command_line(socket: &UnixStream) -> io::Result<String> {
    let mut bytes = Vec::new();
    let file = std::fs::File::open(crate::peer::folder(socket)?.join("cmdline"))?;
    if file.take(MAX_COMMAND_LINE_BYTES).read_to_end(&mut bytes)? as u64 == MAX_COMMAND_LINE_BYTES {
        return Err(io::Error::other("it is too long"));
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// `Ok` and `Err` both carry the reason. The CLI's `pinning_obstacle` predicts the result from XML.
fn keeps_its_pages(arguments: &[&str]) -> Result<&'static str, &'static str> {
    if arguments[0].rsplit('/').next() == Some("penstock-perf") {
        return Ok("penstock-perf never gives pages back");
    }
    // QEMU takes each option with one dash or with two.
    let options = arguments.windows(2).filter(|pair| pair[0].starts_with('-'));
    let options: Vec<_> = options.map(|pair| (pair[0].trim_start_matches('-'), pair[1])).collect();
    let has = |name, text| options.iter().any(|it| it.0 == name && it.1.contains(text));
    let is_other_monitor = |&(name, value): &(&str, &str)| match name {
        "mon" => value != LIBVIRT_MONITOR,
        "monitor" | "qmp" | "qmp-pretty" => true,
        _ => value.starts_with("mon:"),
    };
    if has("device", "balloon") {
        Err("the VM has a memory balloon")
    } else if has("device", "virtio-mem") {
        Err("the VM has virtio-mem")
    } else if has("m", "maxmem") || has("machine", "max-size") || has("M", "max-size") {
        Err("the VM has room to hot-plug virtio-mem")
    } else if !options.contains(&("mon", LIBVIRT_MONITOR)) {
        Err("the VM is not a QEMU that libvirt started, so it may give pages back")
    } else if options.iter().any(is_other_monitor) {
        Err("the VM has a second monitor, which can hot-plug a balloon")
    } else if has("readconfig", "") || has("set", ".driver=") {
        Err("the VM may have devices that its command line does not show")
    } else {
        Ok("the VM has no balloon and cannot get virtio-mem")
    }
}
