#!/bin/sh
# Runs a command with one of the guest's own events on. The event kprobes:fetch reads through three pointers.
# Usage: tracefs_event.sh EVENT CMD...
set -e
tracing=/sys/kernel/tracing
if [ ! -e $tracing/trace ]; then
    mount -t tracefs nodev $tracing
    echo 'p:fetch generic_fillattr flags=inode->i_sb->s_root->d_flags' >$tracing/kprobe_events
fi
echo "$1" >$tracing/set_event
shift
# The kernel turns a kprobe into a jump only after a while.
sleep 1
"$@"
echo >$tracing/set_event
