# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034,SC2154 # a part of common.sh
# The supported kernels, and the guest that ROXE_SUITE, ROXE_ARCH and ROXE_LINUX choose.

# Sets `matrix` to the rows of matrix.list, and `suites` and `tested` to the suites and the kernel
# series in them. The first row's suite is the default.
read_matrix() {
	local suite arch linux tests
	matrix=() suites=() tested=()
	while read -r suite arch linux tests; do
		[[ $suite == [a-z]* ]] || continue
		matrix+=("$suite $arch $linux $tests")
		[[ " ${suites[*]} " == *" $suite "* ]] || suites+=("$suite")
		[[ " ${tested[*]} " == *" ${linux%-*} "* ]] || tested+=("${linux%-*}")
	done <"$checkout/scripts/matrix.list"
}

# Prints the series of a kernel release: 6.12 for 6.12.9+deb13-amd64.
series_of() {
	[[ ! $1 =~ ^[0-9]+\.[0-9]+ ]] || echo "${BASH_REMATCH[0]}"
}

oldest_series() {
	printf '%s\n' "${tested[@]}" | sort -V | sed -n 1p
}

is_too_old() {
	! printf '%s\n' "$(oldest_series)" "$(series_of "$1")" | sort -CV
}

is_tested() {
	[[ " ${tested[*]} " == *" $(series_of "$1") "* ]]
}

# Refuses a kernel release that is too old, and warns of one that is too new.
check_release() {
	! is_too_old "$1" ||
		die "Linux $1 is not supported; use $(oldest_series) or later (Debian 13 has such a kernel in" \
			"trixie-backports), or a guest with \"make run\"."
	is_tested "$1" || say "warning: roxe is not tested on Linux $1, only on: ${tested[*]}. Trying it."
}

# setting NAME DEFAULT: prints a variable in lower case, without the space around it.
setting() {
	local value
	IFS=$' \t\r' read -r value <<<"${!1-}"
	value=${value,,}
	echo "${value:-$2}"
}

read_matrix

suite=$(setting ROXE_SUITE "${suites[0]}")
[[ " ${suites[*]} " == *" $suite "* && $suite != *' '* ]] ||
	die "ROXE_SUITE must be one of: ${suites[*]}; not '$ROXE_SUITE'"

case $HOSTTYPE in
x86_64) host_arch=amd64 ;;
aarch64) host_arch=arm64 ;;
*) host_arch=$HOSTTYPE ;;
esac

# Debian's name for the guest's architecture, and that of the compilers and QEMU.
case $(setting ROXE_ARCH "$host_arch") in
amd64 | x86[-_]64) arch=amd64 machine=x86_64 ;;
arm64 | aarch64) arch=arm64 machine=aarch64 ;;
"$host_arch") arch=$host_arch machine=$HOSTTYPE ;;
*) die "ROXE_ARCH must be amd64 or arm64, not '$ROXE_ARCH'" ;;
esac

# The version that was asked for, if any, and Debian's name for the kernel's configuration.
[[ $(setting ROXE_LINUX '') =~ ^([0-9]+\.[0-9]+(\.[0-9]+)?)?[-\ ]*(cloud|16k)?$ ]] ||
	die "ROXE_LINUX must be a version, cloud or 16k, or both as in ${tested[0]}-cloud; not '$ROXE_LINUX'"
linux=${BASH_REMATCH[1]} variant=${BASH_REMATCH[3]}
case $arch-$variant in
*-cloud) kernel_flavour=cloud-$arch ;;
arm64-16k) kernel_flavour=arm64-16k ;;
*-16k) die "only arm64 has a kernel with 16 KiB pages; set ROXE_ARCH=arm64" ;;
*) kernel_flavour=$arch ;;
esac

# What is not the default shows in the names in the cache.
suite_tag='' arch_tag=''
[[ $suite == "${suites[0]}" ]] || suite_tag=-$suite
[[ $arch == "$host_arch" ]] || arch_tag=-$arch
kernel_tag=$arch_tag${linux:+-$linux}${variant:+-$variant}

# The build root is also the guest's, unless that has another architecture.
root=$cache/root$suite_tag
guest_root=$root$arch_tag
release_file=$root/var/lib/roxe/release$kernel_tag

# Relative to the cache: the guest's kernels, and the build output of this checkout.
kernels=kernel$suite_tag$kernel_tag
output=build/$(digest <<<"$checkout")$suite_tag
