/*
 * Pid 1 of the initramfs that `record -- CMD` generates. It runs the command, and relays its streams and exit status.
 *
 * It runs while the trace is recorded, so it sleeps until there is work. Under the names modprobe and trace, the same
 * program is those commands.
 *
 * gcc compiles it for x86-64. For other guests that is done by rootfs/build/cross, which knows only a part of C.
 */
#include "disks.h"
#include "modprobe.h"
#include "relay.h"
#include "setup.h"
#include "text.h"
#include "trace.h"

/* The kernel takes no more than this as a command's arguments and environment. */
#define MAX_STRINGS (2 << 20)

static char strings[MAX_STRINGS], *pointers[MAX_STRINGS / 8];

/* The kernel panics when pid 1 exits, and the host then shows the end of the console. */
static long must(long result, const char *failure)
{
	if (result < 0) {
		complain("guestgraph init: ", failure, "\n");
		exit_with(1);
	}
	return result;
}

/* Reads a file of NUL-terminated strings into a NULL-terminated vector. */
static char **read_vector(const char *path)
{
	static long used_bytes, used_pointers;
	long file = must(sys(openat, AT_FDCWD, path, O_CLOEXEC), "the command is missing from the initramfs");
	long end = used_bytes + must(sys(read, file, strings + used_bytes, MAX_STRINGS - used_bytes), "cannot read");
	char **vector = pointers + used_pointers;

	for (; used_bytes < end; used_bytes += length(strings + used_bytes) + 1)
		pointers[used_pointers++] = strings + used_bytes;
	used_pointers++;
	sys(close, file);
	return vector;
}

/* These are the positions of the strings in the command's file. The program's argv takes up the rest. */
enum { COMMAND_DIRECTORY, COMMAND_PROGRAM, COMMAND_ARGV };

/* These are the positions of the strings in the file of settings. The user's other groups take up the rest. */
enum { SETTING_TERMINAL, SETTING_UID, SETTING_GID, SETTING_GROUPS };

static void become_user(char **settings)
{
	static unsigned groups[1024];
	long uid = parse_number(settings[SETTING_UID]), gid = parse_number(settings[SETTING_GID]);
	unsigned long count = 0;

	if (!uid && !gid)
		return;
	for (char **group = settings + SETTING_GROUPS; *group && count < sizeof(groups) / sizeof(*groups); group++)
		groups[count++] = parse_number(*group);
	/* A program may open its streams again, as /dev/stdout. */
	for (int stream = 0; stream < STREAM_COUNT; stream++)
		sys(fchown, stream, uid, gid);
	if (sys(setgroups, count, groups) < 0 || sys(setgid, gid) < 0 || sys(setuid, uid) < 0) {
		complain("guestgraph: the guest cannot change its user; build its kernel with CONFIG_MULTIUSER=y\n");
		exit_with(STATUS_CANNOT_RUN);
	}
}

static void run_command(char **command, char **environment, char **settings, const int command_ends[STREAM_COUNT])
{
	const char *program = command[COMMAND_PROGRAM], *reason = "it is not executable, or the guest is short of memory";
	struct sigset no_signals = { { 0 } };

	/* What this process does from here on is the command's, and is not hidden with the relay. */
	sys(prctl, PR_SET_NAME, "init");

	/* A new session has the id of its leader. */
	long pid = sys(setsid);

	sys(chdir, command[COMMAND_DIRECTORY]);
	for (int stream = 0; stream < STREAM_COUNT; stream++)
		sys(dup3, command_ends[stream], stream);
	if (has_terminal())
		sys(ioctl, STDIN, TIOCSCTTY, 0);
	become_user(settings);
	sys(rt_sigprocmask, SIG_SETMASK, &no_signals, 0, sizeof(no_signals));
	request(REQUEST_START, 0, pid);
	give_up_direct_requests();

	long error = sys(execve, program, command + COMMAND_ARGV, environment);

	if (error == -ENOENT)
		reason = "it or its interpreter is missing; add it with --copy";
	else if (error == -ENOEXEC)
		reason = "this kernel does not know its format";
	else if (error == -EACCES)
		reason = "its user may not execute it, or may not enter a directory above it";
	complain("guestgraph: the guest cannot run ", program, ": ", reason, "\n");
	exit_with(error == -ENOENT ? STATUS_NOT_FOUND : STATUS_CANNOT_RUN);
}

/* Reaps every dead child, orphans included. Returns the command's exit status as a shell gives it, or -1 while it runs. */
static int reap(long command)
{
	int status = 0;

	for (long pid; (pid = sys(wait4, -1, &status, WNOHANG)) > 0;)
		if (pid == command)
			return exit_status_of(status);
	return -1;
}

/* Makes a pipe for each standard stream. The relay's ends do not block. */
static void make_pipes(int command_ends[STREAM_COUNT], int relay_ends[STREAM_COUNT])
{
	for (int stream = 0; stream < STREAM_COUNT; stream++) {
		struct pipe pipe = { 0 };

		must(sys(pipe2, &pipe, O_CLOEXEC), "cannot make a pipe");
		command_ends[stream] = stream == STDIN ? pipe.reader : pipe.writer;
		relay_ends[stream] = stream == STDIN ? pipe.writer : pipe.reader;
		sys(fcntl, relay_ends[stream], F_SETFL, O_NONBLOCK);
	}
}

static void run_init(void)
{
	struct sigaction child_action = EMPTY_SIGNAL_HANDLER;
	/* SIGCHLD is let through only while the relay waits, so that it cannot come between a reap and the wait. */
	struct sigset blocked = { { SIGNAL_BIT(SIGCHLD) | SIGNAL_BIT(SIGPIPE) } };
	struct sigset blocked_while_waiting = { { SIGNAL_BIT(SIGPIPE) } };
	char **command = read_vector("/.guestgraph/command");
	char **environment = read_vector("/.guestgraph/environment");
	char **settings = read_vector("/.guestgraph/settings");
	int command_ends[STREAM_COUNT], relay_ends[STREAM_COUNT];
	int priority = 1, status = -1;

	/* The views know the relay by this name. */
	sys(prctl, PR_SET_NAME, "guestgraph-init");
	must(connect_to_host(), "cannot reach the host, because this kernel has no serial console and allows no port I/O");
	set_up_system(read_vector("/.guestgraph/steps"));
	sys(rt_sigaction, SIGCHLD, &child_action, 0, sizeof(blocked));
	sys(rt_sigprocmask, SIG_SETMASK, &blocked, 0, sizeof(blocked));
	if (*settings[SETTING_TERMINAL])
		make_terminal(command_ends, relay_ends);
	else
		make_pipes(command_ends, relay_ends);
	relay_start(relay_ends);
	/* Output must reach the host before the command goes on, perhaps to crash the kernel. */
	sys(sched_setscheduler, 0, SCHED_FIFO | SCHED_RESET_ON_FORK, &priority);

	long child = must(sys(clone, SIGCHLD), "cannot fork");

	if (!child)
		run_command(command, environment, settings, command_ends);
	for (int stream = 0; stream < STREAM_COUNT && !has_terminal(); stream++)
		sys(close, command_ends[stream]);

	while (status < 0)
		status = relay_once(&blocked_while_waiting) ? 128 + SIGKILL : reap(child);

	int must_write_back = request(REQUEST_STOP, 0, 0) > 0;

	relay_remaining_output();
	if (must_write_back)
		release_disks();
	request(REQUEST_EXIT, 0, status);
	must(-1, "the host did not end the run");
}

void start(long *stack)
{
	char **argv = (char **)stack + 1;
	const char *name = *argv ? base_name(*argv) : "";

	if (equal(name, "modprobe"))
		exit_with(run_modprobe(argv));
	if (equal(name, "trace"))
		exit_with(run_trace(argv, argv + *stack + 1));
	run_init();
}
