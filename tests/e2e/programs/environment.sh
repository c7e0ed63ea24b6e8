#!/bin/bash
# Runs in a guest that has the host's root, its own directory as a writable share, and `fixed` as a read-only one at /fixed.
# It prints "waiting", reads a line, and then prints "passed". The host changes the files called `live` in between.
set -eu
trap 'echo "line $LINENO has failed: $BASH_COMMAND" >&2' ERR
outside=$1

fails() {
    ! "$@" 2>/dev/null
}

# The host's programs run, and what they write outside the shares stays in the guest.
[[ $(/usr/bin/python3 -c 'import ctypes, sqlite3; print(6*7)') == 42 && $GIVEN == 'a b=c' ]]
echo changed >>"$outside/kept"
mkdir "$outside/new"
mv "$outside/directory" "$outside/new/moved"
[[ $(cat "$outside/kept" "$outside/new/moved/file") == $'kept\nchanged\nfile' ]]

# A share takes what a build would do to it.
mkdir -p made/sub
head -c 3000000 /dev/urandom >made/large
md5sum made/large >made/sum
ln -s ../large made/sub/link
ln made/sum made/first
rm made/sum
ln made/first made/sum
mv made/first made/sub/hard
mv made/sub made/renamed
echo 0123456789 >made/cut
truncate -s 4 made/cut
chmod 750 made/cut
touch -d @1000000000 made/cut
mkfifo made/pipe
/usr/bin/python3 -c 'import mmap; file = open("made/mapped", "w+b", 0); file.write(b"......"); mmap.mmap(file.fileno(), 6)[:] = b"mapped"'
many=(many/*)
[[ ${#many[@]} == 1000 ]]
[[ $(stat -f -c %T .) == v9fs || $(cat "/sys/class/bdi/$(mountpoint -d .)/read_ahead_kb") == 1024 ]]

# It takes nothing dangerous, and neither a link nor the guest's own mount table gets past its edge.
fails chmod u+s made/cut
fails mknod made/device c 1 3
fails rm guestgraph.trace
echo changed >to-outside/through-link
mount --options-mode ignore -o remount,rw /fixed
fails touch /fixed/new
fails rm /fixed/live
[[ ! -e socket && ! -e $outside/socket ]]

# Modules load by name, with parameters, and when the kernel asks for them.
modprobe dummy numdummies=2
[[ -d /sys/class/net/dummy1 ]]
modprobe -r dummy
[[ ! -d /sys/module/dummy ]]
fails modprobe absent
ip link add v0 type veth

cat live /fixed/live "$outside/live" >/dev/null
[[ ! -e later ]]
echo waiting
read -r
[[ $(cat live /fixed/live later) == $'after\nafter\nafter' ]]
until [[ $(cat "$outside/live") == after ]]; do sleep 0.2; done
echo passed
