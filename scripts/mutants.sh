#!/usr/bin/env bash
# For scripts that show that a test can fail, by breaking a copy of the source in one place at a
# time. The caller runs in the checkout, and defines the functions `build` and `check`.

copy=build/mutants/vhost
survivors=0

# A failure means something only if the code passes as it is.
check_the_original() {
    mkdir -p "$copy"
    cp -R vhost/. "$copy"
    build
    check
}

# try_mutant NAME FILE COMMAND...: checks the copy with FILE replaced by what COMMAND makes of it.
try_mutant() {
    local name=$1 file=$2
    "${@:3}" "vhost/$file" >"$copy/$file"
    if cmp -s "vhost/$file" "$copy/$file"; then
        echo "$name: there is no such place; update $0" >&2
        exit 1
    fi
    build
    if check &>"$copy/../last.log"; then
        echo "$name: NOT NOTICED"
        survivors=$((survivors + 1))
    else
        echo "$name: noticed"
    fi
    cp "vhost/$file" "$copy/$file"
}
