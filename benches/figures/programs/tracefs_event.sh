#!/bin/sh
# Runs a command with one of the guest's own events on. The event kprobes:fetch reads through three pointers.
# Usage: tracefs_event.sh EVENT CMD...
set -e
tracing=/sys/kernel/tracing
if [ ! -e $tracing/trace ]; then
    mount -t tracefs nodev $tracing
    echo 'p:fetch vfs_getattr_nosec ino=path->dentry->d_inode->i_ino' >$tracing/kprobe_events
fi
echo "$1" >$tracing/set_event
shift
# The kernel turns a kprobe into a jump only after a while.
sleep 1
"$@"
echo >$tracing/set_event
