# Shared by the set-up scripts, which run from the top of the repository.
set -euo pipefail
PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

installed() {
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null)" = installed ]
}

# Installs whichever of the named Debian packages are missing. No service starts, now or at boot.
install_packages() (
    missing=()
    for package; do installed "$package" || missing+=("$package"); done
    [ ${#missing[@]} != 0 ] || exit 0
    echo "Installing ${missing[*]}"
    if [ ! -e /usr/sbin/policy-rc.d ]; then
        trap 'as_root rm -f /usr/sbin/policy-rc.d' EXIT
        printf '#!/bin/sh\nexit 101\n' | as_root tee /usr/sbin/policy-rc.d >/dev/null
        as_root chmod +x /usr/sbin/policy-rc.d
    fi
    as_root apt-get update -qq || echo "Some package lists are stale; trying those at hand." >&2
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
    for package in "${missing[@]}"; do
        [ ! -x "/etc/init.d/$package" ] || as_root update-rc.d "$package" disable
    done
)

# Sets `apt` to the options that reach Debian 13's packages (deb) or sources (deb-src) on this machine's mirror,
# with signatures checked. The configuration is private, in a directory that is made afresh.
open_debian_13() {
    local kind=$1 work=$2 keyring=/usr/share/keyrings/debian-archive-keyring.gpg mirror
    install_packages debian-archive-keyring
    rm -rf "$work"
    mkdir -p "$work"/{lists/partial,cache,empty}
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' \
        "Release: $(. /etc/os-release && echo "$VERSION_CODENAME")" | sed -n 1p)
    : "${mirror:?apt has no source for this Debian release; add one}"
    echo "$kind [signed-by=$keyring] $mirror trixie main" >"$work/sources.list"
    apt=(-qq -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts="$work/empty"
        -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work/cache" -o APT::Sandbox::User="$(id -un)")
    apt-get "${apt[@]}" update
}
