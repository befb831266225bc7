#!/usr/bin/env bash
# Runs a command as root on a make-believe machine, where a kubelet can change nothing of the real one:
# it has its own network, mounts, processes, host name and control groups.
#
#   isolate.sh FOLDER COMMAND...     FOLDER takes the kubelet's files
set -euo pipefail

controllers=(cpu cpuacct cpuset memory devices freezer blkio pids systemd)

# The folder of this process's control group in each hierarchy.
own_groups() {
  local controller
  for controller in "${controllers[@]}"; do
    realpath "/sys/fs/cgroup/$controller$(sed -nE "s/^[0-9]+:([^:]*[,=])?$controller(,[^:]*)?://p" /proc/self/cgroup)"
  done | sort -u
}

outside() {
  [[ $EUID == 0 ]] || { echo "a kubelet needs root" >&2 && exit 1; }
  [[ -d /sys/fs/cgroup/memory ]] || { echo "only cgroup v1 is supported" >&2 && exit 1; }
  mapfile -t parents < <(own_groups)
  trap leave EXIT
  for parent in "${parents[@]}"; do
    mkdir "$parent/muster-$$"
    for setting in "$parent"/cpuset.{cpus,mems}; do
      if [[ -e $setting ]]; then cat "$setting" >"$parent/muster-$$/${setting##*/}"; fi
    done
    echo $$ >"$parent/muster-$$/cgroup.procs"
  done
  unshare --net --mount --pid --uts --ipc --cgroup --fork --kill-child --mount-proc "$BASH" "$0" "$@" &
  machine=$!
  wait "$machine" || { status=$? && machine= && exit "$status"; }
  machine=
}

leave() {
  if [[ ${machine:-} ]]; then kill -KILL "$machine" && sleep 2; fi
  for parent in "${parents[@]}"; do
    echo $$ >"$parent/cgroup.procs"
    find "$parent/muster-$$" -depth -type d -delete
  done
}

inside() {
  local folder=$1 name setting
  shift
  busybox hostname node
  for name in /run /var/lib /var/log; do mount -t tmpfs tmpfs "$name"; done
  echo "127.0.0.1 localhost node" >/run/hosts
  echo "nameserver 127.0.0.1" >/run/resolv.conf
  for name in hosts resolv.conf; do mount --bind "/run/$name" "/etc/$name"; done
  mkdir "$folder/kubelet" /var/lib/kubelet
  mount --bind "$folder/kubelet" /var/lib/kubelet

  # Mounted again, each hierarchy starts at this machine's own group.
  mount -t sysfs -o ro sysfs /sys
  mount -t tmpfs tmpfs /sys/fs/cgroup
  for name in "${controllers[@]}"; do
    mkdir "/sys/fs/cgroup/$name"
    setting=$(grep -E "[:,=]${name}[:,]" /proc/self/cgroup | cut -d: -f2)
    mount -t cgroup -o "${setting/#name=/none,name=}" cgroup "/sys/fs/cgroup/$name"
  done

  # These settings have no namespace. The kubelet is shown the values that it wants, and can write none.
  for name in fs kernel vm; do mount --bind -o ro "/proc/sys/$name" "/proc/sys/$name"; done
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    name=$(mktemp -p /run)
    echo "${setting#*=}" >"$name"
    mount --bind "$name" "/proc/sys/${setting%=*}"
  done
  mount --make-rshared /

  busybox ip link set lo up
  # This shell stays, to reap orphans.
  "$@"
}

if [[ $$ == 1 ]]; then inside "$@"; else outside "$@"; fi
