/*
 * Pid 1 of the initramfs that `record -- CMD` generates. It runs the command, and relays its streams and exit status.
 *
 * It runs while the trace is recorded, so it sleeps until there is work.
 */
#include "disks.h"
#include "relay.h"
#include "syscall.h"

/* The kernel takes no more than this as a command's arguments and environment. */
#define MAX_STRINGS (2 << 20)

static char strings[MAX_STRINGS], *pointers[MAX_STRINGS / 8];

static long length(const char *text)
{
	long count = 0;

	while (text[count])
		count++;
	return count;
}

static void complain(const char *text)
{
	sys(write, STDERR, text, length(text));
}

/* The kernel panics when pid 1 exits, and the host then shows the end of the console. */
static long must(long result, const char *failure)
{
	if (result < 0) {
		complain("guestgraph init: ");
		complain(failure);
		complain("\n");
		sys(exit, 1);
	}
	return result;
}

/* Reads a file of NUL-terminated strings into a NULL-terminated vector. */
static char **read_vector(const char *path)
{
	static long used_bytes, used_pointers;
	long file = must(sys(open, path, O_CLOEXEC), "the command is missing from the initramfs");
	long end = used_bytes + must(sys(read, file, strings + used_bytes, MAX_STRINGS - used_bytes), "cannot read");
	char **vector = pointers + used_pointers;

	for (; used_bytes < end; used_bytes += length(strings + used_bytes) + 1)
		pointers[used_pointers++] = strings + used_bytes;
	used_pointers++;
	sys(close, file);
	return vector;
}

/* None of this is essential: a small kernel may lack any part of it. */
static void set_up_system(void)
{
	struct ifreq loopback = { .name = "lo", .flags = IFF_UP };
	long socket = sys(socket, AF_INET, SOCK_DGRAM);

	sys(ioctl, socket, SIOCSIFFLAGS, &loopback);
	sys(close, socket);
	sys(mount, "proc", "/proc", "proc");
	sys(mount, "sysfs", "/sys", "sysfs");
	sys(mount, "devtmpfs", "/dev", "devtmpfs");
	/* The root is in memory already, and a new tmpfs would hide the files that were copied to /tmp. */
	sys(mount, "/tmp", "/tmp", 0, MS_BIND);
	sys(mkdir, "/dev/shm", 0);
	/* The umask would take bits from a mode that is given to mkdir. */
	sys(chmod, "/dev/shm", 01777);
	sys(mkdir, "/dev/pts", 0755);
	sys(mount, "devpts", "/dev/pts", "devpts");
	sys(symlink, "/proc/self/fd", "/dev/fd");
	sys(symlink, "fd/0", "/dev/stdin");
	sys(symlink, "fd/1", "/dev/stdout");
	sys(symlink, "fd/2", "/dev/stderr");
}

/* These are the positions of the strings in the command's file. The program's argv takes up the rest. */
enum { COMMAND_DIRECTORY, COMMAND_PROGRAM, COMMAND_ARGV };

/* The first is a shell's status for a command that is not found. The second is guestgraph's for its own failures. */
enum { STATUS_NOT_FOUND = 127, STATUS_CANNOT_RUN = 125 };

static void run_command(char **command, char **environment, const int command_ends[STREAM_COUNT])
{
	long no_signals = 0;

	sys(setsid);
	sys(chdir, command[COMMAND_DIRECTORY]);
	for (int stream = 0; stream < STREAM_COUNT; stream++)
		sys(dup2, command_ends[stream], stream);
	sys(rt_sigprocmask, SIG_SETMASK, &no_signals, 0, sizeof(no_signals));
	request(REQUEST_START, 0, 0);
	/* Keeping this permission would change the kernel's paths for the command's forks and context switches. */
	if (has_direct_requests)
		allow_direct_requests(0);

	long error = sys(execve, command[COMMAND_PROGRAM], command + COMMAND_ARGV, environment);

	complain("guestgraph: the guest cannot run ");
	complain(command[COMMAND_PROGRAM]);
	if (error == -ENOENT)
		complain(": it or its interpreter is missing; add it with --copy\n");
	else if (error == -ENOEXEC)
		complain(": this kernel does not know its format\n");
	else
		complain(": it is not executable, or the guest is short of memory\n");
	sys(exit, error == -ENOENT ? STATUS_NOT_FOUND : STATUS_CANNOT_RUN);
}

/* Reaps every dead child, orphans included. Returns the command's exit status as a shell gives it, or -1 while it runs. */
static int reap(long command)
{
	int status = 0;

	for (long pid; (pid = sys(wait4, -1, &status, WNOHANG)) > 0;) {
		if (pid == command) {
			int signal = status & 0x7f, exit_code = (status >> 8) & 0xff;

			return signal ? 128 + signal : exit_code;
		}
	}
	return -1;
}

/* Makes a pipe for each standard stream. The relay's ends do not block. */
static void make_pipes(int command_ends[STREAM_COUNT], int relay_ends[STREAM_COUNT])
{
	for (int stream = 0; stream < STREAM_COUNT; stream++) {
		struct { int reader, writer; } pipe = { 0 };

		must(sys(pipe2, &pipe, O_CLOEXEC), "cannot make a pipe");
		command_ends[stream] = stream == STDIN ? pipe.reader : pipe.writer;
		relay_ends[stream] = stream == STDIN ? pipe.writer : pipe.reader;
		sys(fcntl, relay_ends[stream], F_SETFL, O_NONBLOCK);
	}
}

#define SIGNAL_BIT(signal) (1L << ((signal) - 1))

ENTRY_POINT void _start(void)
{
	struct sigaction child_action = EMPTY_SIGNAL_HANDLER;
	/* SIGCHLD is let through only while the relay waits, so that it cannot come between a reap and the wait. */
	long blocked = SIGNAL_BIT(SIGCHLD) | SIGNAL_BIT(SIGPIPE), blocked_while_waiting = SIGNAL_BIT(SIGPIPE);
	char **command = read_vector("/.guestgraph/command");
	char **environment = read_vector("/.guestgraph/environment");
	int command_ends[STREAM_COUNT], relay_ends[STREAM_COUNT];
	int priority = 1, status = -1;

	set_up_system();
	must(connect_to_host(), "cannot reach the host, because this kernel has no /dev/ttyS0 and allows no port I/O");
	sys(rt_sigaction, SIGCHLD, &child_action, 0, sizeof(blocked));
	sys(rt_sigprocmask, SIG_SETMASK, &blocked, 0, sizeof(blocked));
	make_pipes(command_ends, relay_ends);
	relay_start(relay_ends);
	/* Output must reach the host before the command goes on, perhaps to crash the kernel. */
	sys(sched_setscheduler, 0, SCHED_FIFO | SCHED_RESET_ON_FORK, &priority);

	long child = must(sys(fork), "cannot fork");

	if (!child)
		run_command(command, environment, command_ends);
	for (int stream = 0; stream < STREAM_COUNT; stream++)
		sys(close, command_ends[stream]);

	while (status < 0)
		status = relay_once(blocked_while_waiting) ? 128 + SIGKILL : reap(child);

	int has_writable_disks = request(REQUEST_STOP, 0, 0) > 0;

	relay_remaining_output();
	if (has_writable_disks)
		release_disks();
	request(REQUEST_EXIT, 0, status);
	must(-1, "the host did not end the run");
}
