#!/bin/sh
# Prints the functions that the guest's ftrace can trace, and then its function_graph trace of a command.
# Usage: ftrace.sh ROOT,... COMMAND...
set -e
tracing=/sys/kernel/tracing
mount -t tracefs nodev $tracing
cat $tracing/available_filter_functions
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
