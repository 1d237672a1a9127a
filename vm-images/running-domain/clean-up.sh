# Removes all that the run with the id $1 has left in a guest. It is safe to run this twice.
# With $2 "io", it also turns the io controller off again.

cgroups="/sys/fs/cgroup/penstock-$1 /sys/fs/cgroup/blkio/penstock-$1"

# The brackets keep grep from finding itself.
processes() {
    grep -las "PENSTOCK_RUN[=]$1" /proc/[0-9]*/cmdline /proc/[0-9]*/environ | cut -d / -f 3
}

kill -KILL $(processes "$1") 2>/dev/null || true

# A process with requests in flight ends only once they complete, so its limits are lifted.
for cgroup in $cgroups; do
    if [ -e "$cgroup/io.max" ]; then
        while read -r number _; do
            echo "$number riops=max wiops=max rbps=max wbps=max" >"$cgroup/io.max" || true
        done <"$cgroup/io.max"
    fi
    for file in "$cgroup"/blkio.throttle.*_device; do
        [ -e "$file" ] || continue
        while read -r number _; do echo "$number 0" >"$file" || true; done <"$file"
    done
done

tries=30
while pids=$(processes "$1") && [ -n "$pids" ]; do
    [ $((tries -= 1)) -gt 0 ] || { echo "process" $pids "does not end" && exit 1; }
    kill -KILL $pids 2>/dev/null || true
    sleep 1
done

# A process that is ending has no environment any more, but is still in its cgroup.
for cgroup in $cgroups; do
    while [ -d "$cgroup" ] && ! rmdir "$cgroup" 2>/dev/null; do
        [ $((tries -= 1)) -gt 0 ] || { echo "$cgroup is still in use" && exit 1; }
        sleep 1
    done
done
# The kernel refuses this if another cgroup has come to need the controller.
[ "$2" != io ] || echo -io >/sys/fs/cgroup/cgroup.subtree_control || true
rm -rf "/run/penstock-$1"
