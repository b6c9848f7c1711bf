# Shared by the set-up scripts, which run from the top of the repository.
set -euo pipefail
PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin

# Maintainer scripts ask this program whether they may start a service. See invoke-rc.d(8).
POLICY=/usr/sbin/policy-rc.d

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

codename() (
    . /etc/os-release && echo "${VERSION_CODENAME-}"
)

installed() {
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null)" = installed ]
}

# Prints every package whose files are on this machine, configured or not.
unpacked() {
    dpkg-query -W -f '${db:Status-Status} ${binary:Package}\n' |
        awk '$1 != "not-installed" && $1 != "config-files" { print $2 }' | sort
}

# Puts a policy in place that starts nothing for a command that has SPIN_INSTALLING set. It leaves every other
# command to the machine's own policy, so it does no harm if we are killed before `restore_policy`.
forbid_starting() {
    if grep -qs SPIN_INSTALLING $POLICY; then return; fi
    if [ -e $POLICY ] || [ -L $POLICY ]; then as_root mv $POLICY $POLICY.before-spin; fi
    as_root tee $POLICY >/dev/null <<END
#!/bin/sh
[ -z "\$SPIN_INSTALLING" ] || exit 101
[ ! -x $POLICY.before-spin ] || exec $POLICY.before-spin "\$@"
END
    as_root chmod 755 $POLICY
}

restore_policy() {
    if grep -qs SPIN_INSTALLING $POLICY; then as_root rm $POLICY; fi
    if [ -e $POLICY.before-spin ] || [ -L $POLICY.before-spin ]; then as_root mv $POLICY.before-spin $POLICY; fi
}

# Disables every init script and systemd unit of the named packages. A service is often not named after its package.
disable_services() {
    local package file
    for package; do
        # systemd's own links, such as the console's, are part of any boot with it, and start no server.
        [ "$package" != systemd ] || continue
        while read -r file; do
            case $file in
            /etc/init.d/*)
                if compgen -G "/etc/rc[2-5S].d/S??${file##*/}" >/dev/null; then
                    as_root update-rc.d "${file##*/}" disable
                fi
                ;;
            */lib/systemd/system/*.* | */lib/systemd/user/*.*)
                # This is what `systemctl disable` does, but systemctl may not be installed.
                [ -d "$file" ] || [ ! -d /etc/systemd ] ||
                    as_root find /etc/systemd -lname "*/lib/${file#*/lib/}" -delete
                ;;
            esac
        done < <(dpkg-query -L "$package" | grep -E '^/etc/init.d/|/lib/systemd/')
    done
}

# Installs whichever of the named Debian packages are missing, and says so first. It removes no package. No service of
# a new package starts, now or at boot, even if installing fails half way.
install_packages() (
    missing=()
    for package; do installed "$package" || missing+=("$package"); done
    [ ${#missing[@]} != 0 ] || exit 0
    echo "Installing with apt, as root, with what they depend on: ${missing[*]}"
    echo "No service will be started or enabled."
    as_root apt-get update -qq || echo "Some package lists are stale; trying those at hand." >&2
    before=$(unpacked)
    trap 'restore_policy; disable_services $(comm -13 <(echo "$before") <(unpacked))' EXIT
    forbid_starting
    as_root env SPIN_INSTALLING=1 NEEDRESTART_SUSPEND=1 DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends --no-remove "${missing[@]}" >/dev/null
)

# Prints the addresses of this machine's mirrors of Debian. A vendor's archive may have Debian's codename, but its
# Release file gives another origin.
debian_mirrors() {
    apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' "Codename: $(codename)" |
        awk '!seen[$0]++'
}

# Sets `apt` to the options that reach Debian 12's or 13's packages (deb) or sources (deb-src) on the first of this
# machine's mirrors that has them, signed by Debian. The configuration is private, in a directory that is made afresh.
open_debian() {
    local release=$1 kind=$2 work=$3 keyring=/usr/share/keyrings/debian-archive-keyring.gpg mirror
    local -A codenames=([12]=bookworm [13]=trixie)
    install_packages debian-archive-keyring
    if [ -z "$(debian_mirrors)" ]; then
        echo "Updating apt's package lists, as root, to find Debian's mirror"
        as_root apt-get update -qq || true
    fi
    apt=(-qq -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts="$work/empty"
        -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work/cache" -o APT::Sandbox::User="$(id -un)")
    for mirror in $(debian_mirrors); do
        rm -rf "$work"
        mkdir -p "$work"/{lists/partial,cache,empty}
        echo "$kind [signed-by=$keyring] $mirror ${codenames[$release]} main" >"$work/sources.list"
        echo "Looking for Debian $release at $mirror"
        if apt-get "${apt[@]}" --error-on=any update; then return; fi
    done
    echo "None of apt's sources is a mirror of Debian that also has Debian $release. Add one, such as:" >&2
    echo "  deb http://deb.debian.org/debian $(codename) main" >&2
    return 1
}
