# Lists a guest's disks and all that uses them, and changes nothing. Each line is one of:
#   disk NAME MAJOR:MINOR SECTORS READ_ONLY SCHEDULER SERIAL
#   use NAME HOW

# Prints "MAJOR:MINOR PID" for each block device that a process has open, by whatever path.
open_devices=$(LC_ALL=C ls -lLn /proc/[0-9]*/fd/ 2>/dev/null |
    awk '/^\/proc/ { split($0, path, "/") } /^b/ { print ($5 + 0) ":" $6, path[3] }')

# The kernel refuses an exclusive open of a disk if anything has claimed it or a partition of it.
is_claimed() {
    if command -v perl >/dev/null; then
        ! perl -e 'exit !sysopen(DISK, $ARGV[0], 128)' "$1"
    elif command -v python3 >/dev/null; then
        ! python3 -ISc 'import os, sys; os.open(sys.argv[1], os.O_EXCL)' "$1" 2>/dev/null
    else
        false
    fi
}

# Prints how the disk or partition with this folder in /sys is used.
uses_of() {
    device=${1##*/}
    read -r number <"$1/dev"
    awk -v number="$number" '$3 == number { print "mounted on " $5 }' /proc/self/mountinfo
    for entry in /sys/fs/*/"$device" /sys/fs/btrfs/*/devices/"$device"; do
        [ ! -e "$entry" ] || echo "mounted"
    done
    for holder in "$1"/holders/*; do
        [ ! -e "$holder" ] || echo "a part of ${holder##*/}"
    done
    # These have no holder while their volumes or their array are inactive.
    kind=$(blkid -p -o value -s TYPE "/dev/$device" 2>/dev/null || true)
    case $kind in *_member) echo "a part of LVM or RAID ($kind)" ;; esac
    ! grep -q "^/dev/$device " /proc/swaps 2>/dev/null || echo "used as swap"
    ! grep -qx "/dev/$device" /sys/block/loop*/loop/backing_file 2>/dev/null ||
        echo "behind a loop device"
    echo "$open_devices" | awk -v number="$number" '$1 == number { print "open in process " $2 }'
}

for disk in /sys/block/*; do
    name=${disk##*/}
    case $name in sr* | fd*) continue ;; esac
    [ -e "$disk/device" ] && [ -b "/dev/$name" ] || continue
    if [ -e "$disk/device/vpd_pg80" ]; then
        serial=$(tail -c +5 "$disk/device/vpd_pg80" | tr -cd ' -~')
    else
        serial=$(cat "$disk/serial" "$disk/device/serial" 2>/dev/null | tr -cd ' -~')
    fi
    read -r number <"$disk/dev"
    read -r sectors <"$disk/size"
    read -r read_only <"$disk/ro"
    scheduler=$(sed -n 's/.*\[\(.*\)\].*/\1/p' "$disk/queue/scheduler" 2>/dev/null || true)
    echo "disk $name $number $sectors $read_only ${scheduler:-none} $serial"
    {
        for part in "$disk" "$disk/$name"*; do
            [ ! -e "$part/dev" ] || uses_of "$part"
        done
        true 2>/dev/null <"/dev/$name" || echo "closed to the guest agent, perhaps by SELinux"
        ! is_claimed "/dev/$name" || echo "claimed by the kernel"
    } | sed "s/^/use $name /"
done
