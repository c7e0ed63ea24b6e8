#!/bin/sh
# Runs a command under the guest's own function_graph tracer, and prints that trace. Usage: ftrace.sh ROOTS COMMAND...
set -e
tracing=/sys/kernel/tracing
mount -t tracefs nodev $tracing
echo 0 >$tracing/tracing_on
echo 8192 >$tracing/buffer_size_kb
echo "$1" | tr , '\n' >$tracing/set_graph_function
echo function_graph >$tracing/current_tracer
echo funcgraph-proc >$tracing/trace_options
shift
echo 1 >$tracing/tracing_on
"$@"
echo 0 >$tracing/tracing_on
cat $tracing/trace
