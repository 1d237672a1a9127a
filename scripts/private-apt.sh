#!/usr/bin/env bash
# For scripts that fetch from the machine's own archive, and leave its apt set-up as it is.

codename=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)

# apt_sources TYPE SUITE: prints the machine's sources for its own release as lines of TYPE (deb or
# deb-src) for SUITE. Ubuntu keeps in universe much of what Debian has in main, such as fio.
apt_sources() {
    local component lines
    lines=$(for component in main universe; do
        apt-get indextargets --no-release-info --format "$1 \$(REPO_URI) $2 $component" \
            'Created-By: Packages' "Release: $codename" "Component: $component"
    done | sort -u)
    if [ -z "$lines" ]; then
        echo "apt has no source for $codename" >&2
        return 1
    fi
    echo "$lines"
}

# private_apt FOLDER TYPE [SUFFIX]: sets the array `apt` to an apt-get that keeps its state in FOLDER
# and knows only the TYPE index of this release's name plus SUFFIX, and fetches that index.
private_apt() {
    local folder=$1
    apt_sources "$2" "$codename${3:-}" >"$folder/sources.list" || return
    mkdir -p "$folder/lists/partial" "$folder/cache"
    apt=(apt-get -qq -o "Dir::Etc::sourcelist=$folder/sources.list" -o Dir::Etc::sourceparts=-
        -o "Dir::State::lists=$folder/lists" -o "Dir::Cache=$folder/cache"
        -o "APT::Sandbox::User=$(id -un)" -o Acquire::Retries=3)
    # A vendor's archive for this release may lack the index or the key. The download that follows
    # fails if that matters.
    "${apt[@]}" update || true
}
