#!/bin/sh
# slurm.sh COMMAND...: runs COMMAND, as root, beside a Slurm cluster of one node. All of it ends with the command.
set -eu
PATH=$PATH:/usr/sbin:/sbin
[ $$ = 1 ] || exec unshare --net --mount --pid --fork --kill-child --mount-proc sh "$0" "$@"

mount -t tmpfs none /run
ip link set lo up
# Slurm resolves no name while 127.0.0.1 is the only address.
ip address add 127.0.0.2/8 dev lo
export SLURM_CONF=/run/slurm.conf TMPDIR=/run
cat > $SLURM_CONF <<END
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
TmpFS=/run
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=ALL Default=YES
END
slurmctld -D > /run/slurmctld.log 2>&1 &
slurmd -D -N localhost > /run/slurmd.log 2>&1 &
until [ "$(sinfo -ho %t 2> /dev/null)" = idle ]; do sleep 0.2; done
"$@"
