#!/usr/bin/env bash
# For scripts that fetch from the machine's own Debian archive, and leave its apt set-up as it is.

# private_apt FOLDER TYPE [SUFFIX]: sets the array `apt` to an apt-get that keeps its state in FOLDER
# and knows only the TYPE (deb or deb-src) index of this release's name plus SUFFIX.
private_apt() {
    local folder=$1 type=$2 suffix=${3:-} codename
    codename=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
    apt-get indextargets --no-release-info --format "$type \$(REPO_URI) $codename$suffix main" \
        'Created-By: Packages' "Release: $codename" 'Component: main' |
        sort -u >"$folder/sources.list"
    if [ ! -s "$folder/sources.list" ]; then
        echo "apt has no source for $codename" >&2
        return 1
    fi
    mkdir -p "$folder/lists/partial" "$folder/cache"
    # shellcheck disable=SC2034 # the caller uses it
    apt=(apt-get -qq -o "Dir::Etc::sourcelist=$folder/sources.list" -o Dir::Etc::sourceparts=-
        -o "Dir::State::lists=$folder/lists" -o "Dir::Cache=$folder/cache"
        -o "APT::Sandbox::User=$(id -un)" -o Acquire::Retries=3)
}
