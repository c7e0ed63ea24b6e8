#!/bin/sh
# Causes each kind of event, and prints what the guest's own tracepoints recorded. It also sends SIGWINCH six times, while
# it switches that tracepoint on and off.
# Usage: events.sh EVENT...
set -e
tracing=/sys/kernel/tracing
mount -t tracefs nodev $tracing
sed 's/^/available: /' $tracing/available_events
for state in 0 1 0 1 1 0; do
    echo $state >$tracing/events/signal/signal_generate/enable
    kill -WINCH $$
done
echo 0 >$tracing/tracing_on
echo 4096 >$tracing/buffer_size_kb
echo "$@" >$tracing/set_event
echo 1 >$tracing/tracing_on
sleep 0.1
echo 'for the serial port to interrupt' >/dev/ttyS0
echo piped | cat >/dev/null
insmod dummy.ko
/bin/busybox mkdir /absent/x 2>/dev/null || true
echo 0 >$tracing/tracing_on
cat $tracing/trace
