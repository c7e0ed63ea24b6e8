/* Gets what has been written onto the disks and into the shares, and leaves their file systems clean. */
#pragma once

#include "syscall.h"

static char mounts[1 << 20];

/* Returns the mount point in a line of /proc/mounts, which is the second word, with its octal escapes decoded. */
static char *mount_point(char *line)
{
	while (*line && *line++ != ' ')
		;
	char *from = line, *to = line;

	while (*from && *from != ' ') {
		if (from[0] == '\\' && from[1] && from[2] && from[3]) {
			*to++ = (from[1] - '0') << 6 | (from[2] - '0') << 3 | (from[3] - '0');
			from += 4;
		} else {
			*to++ = *from++;
		}
	}
	*to = 0;
	return line;
}

/* The newest mount goes first, since it may be inside an older one. One that stays busy is made read-only. */
static void unmount_all(void)
{
	long file = sys(openat, AT_FDCWD, "/proc/mounts", O_CLOEXEC), end = 0;

	for (long count; (count = sys(read, file, mounts + end, sizeof(mounts) - 1 - end)) > 0;)
		end += count;
	sys(close, file);
	while (end > 0) {
		mounts[--end] = 0;
		while (end > 0 && mounts[end - 1] != '\n')
			end--;
		char *path = mount_point(mounts + end);

		if (sys(umount2, path, 0) < 0)
			sys(mount, 0, path, 0, MS_REMOUNT | MS_RDONLY);
	}
}

static void release_disks(void)
{
	/* This comes first, because a process may be stuck in the kernel and never die. */
	sys(sync);
	sys(kill, -1, SIGKILL);
	while (sys(wait4, -1, 0, 0) > 0)
		;
	unmount_all();
	sys(sync);
}
