#!/bin/sh
# Works on a disk, a network and a few processes with every event on, and prints what the guest's own tracing recorded.
# A SIGWINCH marks each end of the work. Its tracepoint fires with interrupts off, so no other event can be halfway then.
set -e
tracing=/sys/kernel/tracing
mount -t tracefs nodev $tracing
modprobe ext4
echo 0 >$tracing/tracing_on
echo 32768 >$tracing/buffer_size_kb
echo 1 >$tracing/events/enable
echo 1 >$tracing/tracing_on
kill -WINCH $$
mount -t ext4 /dev/vda /mnt
mkdir /mnt/directory
dd if=/dev/zero of=/mnt/directory/file bs=64k count=4 conv=fsync 2>/dev/null
mv /mnt/directory/file /mnt/file
rm /mnt/file
umount /mnt
ip link set lo up
ping -c 1 127.0.0.1 >/dev/null
sleep 0.1
kill -WINCH $$
echo 0 >$tracing/tracing_on
echo 0 >$tracing/events/enable
cat $tracing/trace
