/* Takes the steps that make the guest's environment. rootfs/src/command/steps.rs decides what they are. */
#pragma once

#include "request.h"
#include "shares.h"
#include "text.h"

/* The status with which guestgraph reports its own failures. */
enum { STATUS_CANNOT_RUN = 125 };

/* Each step is this many strings: its operation, what to say if it fails, and the operation's arguments. */
enum { STEP_OPERATION, STEP_FAILURE, STEP_ARGUMENTS, STEP_STRINGS = STEP_ARGUMENTS + 5 };

/* Ends the run if `result` is an error. This is for the time before the command has a standard error. */
static long require(long result, const char *failure)
{
	if (result < 0) {
		request(REQUEST_STDERR, message,
			join(message, sizeof(message), "guestgraph: ", failure, ": ", error_text(result), "\n"));
		request(REQUEST_EXIT, 0, STATUS_CANNOT_RUN);
		exit_with(1);
	}
	return result;
}

static long load_module_file(const char *path, const char *parameters)
{
	long file = sys(openat, AT_FDCWD, path, O_CLOEXEC);
	long result = sys(finit_module, file, parameters);

	sys(close, file);
	sys(unlinkat, AT_FDCWD, path);
	return result == -EEXIST ? 0 : result;
}

/* The kernel's own threads share init's root, so the helpers that they start, such as modprobe, get the new one too. */
static long switch_root(const char *path)
{
	long result = sys(chdir, path);

	if (result == 0)
		result = sys(mount, ".", "/", 0, MS_MOVE);
	return result < 0 ? result : sys(chroot, ".");
}

static long write_file(const char *path, const char *text)
{
	long file = sys(openat, AT_FDCWD, path, O_RDWR | O_CLOEXEC);
	long result = sys(write, file, text, length(text));

	sys(close, file);
	return result;
}

/*
 * A file system's readahead is a setting of its backing device, which sysfs names by its device numbers. FUSE lowers it
 * when the server's first answer comes, which may be after the mount. So this asks the server something, and waits.
 */
static long set_readahead(const char *mount_point, const char *kibibytes)
{
	struct statx found;
	char path[64];
	long result = sys(statx, AT_FDCWD, mount_point, AT_STATX_FORCE_SYNC, STATX_MODE, &found), count;

	if (result < 0)
		return result;
	count = join(path, sizeof(path), "/sys/class/bdi/", format_number(found.device_major), ":");
	join(path + count, sizeof(path) - count, format_number(found.device_minor), "/read_ahead_kb");
	return write_file(path, kibibytes);
}

static long take_step(const char *operation, char **argument)
{
	if (equal(operation, "mount"))
		return sys(mount, argument[0], argument[1], argument[2], parse_number(argument[3]), argument[4]);
	if (equal(operation, "mkdir"))
		return sys(mkdirat, AT_FDCWD, argument[0], parse_number(argument[1]));
	if (equal(operation, "mknod"))
		return sys(mknodat, AT_FDCWD, argument[0], parse_number(argument[1]), parse_number(argument[2]));
	if (equal(operation, "chmod"))
		return sys(fchmodat, AT_FDCWD, argument[0], parse_number(argument[1]));
	if (equal(operation, "chown"))
		return sys(fchownat, AT_FDCWD, argument[0], parse_number(argument[1]), parse_number(argument[2]));
	if (equal(operation, "symlink"))
		return sys(symlinkat, argument[0], AT_FDCWD, argument[1]);
	if (equal(operation, "unlink"))
		return sys(unlinkat, AT_FDCWD, argument[0]);
	if (equal(operation, "write"))
		return write_file(argument[0], argument[1]);
	if (equal(operation, "readahead"))
		return set_readahead(argument[0], argument[1]);
	if (equal(operation, "insmod"))
		return load_module_file(argument[0], argument[1]);
	if (equal(operation, "switch_root"))
		return switch_root(argument[0]);
	if (equal(operation, "hostname"))
		return sys(sethostname, argument[0], length(argument[0]));
	if (equal(operation, "connect_fuse"))
		return connect_fuse(argument[0]);
	if (equal(operation, "connect_9p"))
		return connect_9p();
	if (equal(operation, "relay_share"))
		return start_share_relay(parse_number(argument[0]));
	return -ENOSYS;
}

/* A kernel loses time while it boots with interrupts off. make would then find the host's files to be from the future. */
static void set_clock(void)
{
	struct timespec time = { { 0 }, { 0 } };

	if (request(REQUEST_TIME, &time, sizeof(time)) >= 0)
		sys(clock_settime, CLOCK_REALTIME, &time);
}

static void set_up_system(char **steps)
{
	struct ifreq loopback = { .name = "lo", .flags = IFF_UP };
	long socket = sys(socket, AF_INET, SOCK_DGRAM), umask = sys(umask, 0);

	sys(ioctl, socket, SIOCSIFFLAGS, &loopback);
	sys(close, socket);
	for (; *steps; steps += STEP_STRINGS) {
		long result = take_step(steps[STEP_OPERATION], steps + STEP_ARGUMENTS);

		/* A step with nothing to say is not essential: a small kernel may lack what it needs. */
		if (*steps[STEP_FAILURE])
			require(result, steps[STEP_FAILURE]);
	}
	disconnect_driver();
	sys(umask, umask);
	set_clock();
}
