# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154 # common.sh comes first
# Creating a Debian 13 root, and changing the one that $root names.

# Runs a command as root: for an ordinary user, as root of a user namespace in
# which the user's own files are root's and other owners are subordinate ids.
as_root() {
	if ((EUID)); then
		unshare --map-auto --map-root-user -- "$@"
	else
		"$@"
	fi
}

# in_writable_root [BWRAP OPTION...] COMMAND...: runs the command as root in $root.
in_writable_root() {
	as_root bwrap --bind "$root" / "${sandbox[@]}" --perms 1777 --tmpfs /tmp --chdir / \
		--cap-drop CAP_SYS_MODULE --ro-bind "$checkout" "$root_checkout" --setenv HOME /root \
		--setenv DEBIAN_FRONTEND noninteractive --unsetenv PYTHONDONTWRITEBYTECODE "$@"
}

# bootstrap DIR PACKAGES: creates a root that has those packages, and knows the backports.
bootstrap() {
	as_root rm -rf "$1"
	logged root as_root mmdebstrap --mode=unshare --variant=apt \
		--dpkgopt=force-unsafe-io \
		--dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
		--aptopt='APT::Install-Recommends "false"' --aptopt='APT::Sandbox::User "root"' \
		--aptopt='Acquire::Retries "3"' --include="$2" trixie "$1"
	sed -n 's/ trixie / trixie-backports /p' "$1/etc/apt/sources.list" \
		>"$1/etc/apt/sources.list.d/backports.list"
	printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$1/usr/sbin/policy-rc.d" # start no daemons
	mkdir -p "$1/etc/ssl/certs"
	touch "$1/etc/hosts" "$1/etc/resolv.conf"
}

# Installs packages, first finishing whatever an interrupted run left half done.
apt_install() {
	# shellcheck disable=SC2016 # expanded inside the root
	in_writable_root sh -ec '
		dpkg --configure -a || true
		apt-get update
		apt-get install -y --fix-broken
		apt-get install -y --no-remove -o APT::Cmd::Pattern-Only=true "$@"
		apt-get clean' - "$@"
}

# Prints each release of the series that has all four packages, and its version, newest first.
complete_kernels() {
	local version release found=
	for version in $(in_root apt-cache madison "linux-source-$series" | cut -d'|' -f2 | sort -rV); do
		release=${version%%-*}+deb13-amd64
		if (($(in_root apt-cache madison linux-{headers,modules,binary-unsigned}-"$release" |
			grep -cF " $version ") >= 3)); then
			echo "$release $version"
			found=yes
		fi
	done
	[[ $found ]] || die "trixie-backports has no complete Linux $series at present; try again later"
}
