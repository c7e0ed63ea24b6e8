#!/bin/sh
# Runs a command under the guest's own function_graph tracer, with its defaults and no filter.
set -e
mount -t tracefs nodev /sys/kernel/tracing
echo function_graph >/sys/kernel/tracing/current_tracer
"$@"
echo 0 >/sys/kernel/tracing/tracing_on
