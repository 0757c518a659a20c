#!/bin/sh
# Hosts made of network namespaces, with no route out. All of it ends with the command.
#
#   hosts.sh run SETUP COMMAND...   runs SETUP, which may call the functions below, and then COMMAND
#   hosts.sh on HOST COMMAND...     inside that: runs COMMAND on a host
#   hosts.sh shell HOST WORD...     the same as a remote shell, for mpirun
set -eu
PATH=$PATH:/usr/sbin:/sbin

# host NAME...
host() {
    for name; do
        ip netns add "$name"
        ip -n "$name" link set lo up
    done
}

on() {
    name=$1
    shift
    ip netns exec "$name" "$@"
}

# plug HOST INTERFACE ADDRESS...
plug() {
    name=$1 interface=$2
    shift 2
    for address; do
        case $address in
        *:*) ip -n "$name" address add "$address" dev "$interface" nodad ;;
        *) ip -n "$name" address add "$address" dev "$interface" ;;
        esac
    done
    ip -n "$name" link set "$interface" up
}

# The kernel reports a carrier a moment after it is there.
await_carrier() {
    for name in "$1" "$2"; do
        until ip -n "$name" link show "$3" | grep -q 'state UP\|state UNKNOWN'; do sleep 0.01; done
    done
}

# number HOST HOST INTERFACE SUBNET...: an x in each subnet becomes 1 on the first host and 2 on the second.
number() {
    one=$1 other=$2 cable=$3
    shift 3
    plug "$one" "$cable" $(echo "$@" | tr x 1)
    plug "$other" "$cable" $(echo "$@" | tr x 2)
    await_carrier "$one" "$other" "$cable"
}

# wire HOST HOST INTERFACE SUBNET...
wire() {
    ip -n "$1" link add name "$3" type veth peer name "$3" netns "$2"
    number "$@"
}

# slow_wire MILLISECONDS HOST HOST INTERFACE SUBNET...: 5+4 delays each packet by 1 to 9 ms.
slow_wire() {
    delay=$1
    shift
    # It opens the taps itself: between pipes, it loses its place when a read ends inside a packet's length.
    for end in near far; do echo "tap://$end" >"/run/$end"; done
    wirefilter --daemon --delay "$delay" --vde-plug /run/near:/run/far
    for end in "near $1" "far $2"; do
        ip link set "${end% *}" down
        ip link set "${end% *}" netns "${end#* }" name "$3"
    done
    number "$@"
}

# filter HOST RULE: applies an nftables rule to all that arrives there.
filter() {
    on "$1" nft "add table inet rig; add chain inet rig in { type filter hook input priority 0; }; add rule inet rig in $2"
}

action=$1
shift
case $action in
run) exec unshare --map-root-user --net --mount --pid --fork --kill-child --mount-proc sh "$0" inside "$@" ;;
inside)
    mount -t tmpfs none /run
    # MPIs name their segments after a pid and a host, and both repeat in rigs that run side by side.
    mount -t tmpfs none /dev/shm
    export TMPDIR=/run
    eval "$1"
    shift
    "$@"
    ;;
on) exec ip netns exec "$1" unshare --uts sh -c 'hostname "$1" && shift && exec "$@"' sh "$@" ;;
shell)
    name=$1
    shift
    exec sh "$0" on "$name" sh -c "$*"
    ;;
*) "$action" "$@" ;;
esac
