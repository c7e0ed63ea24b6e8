/*
 * Repeats a few system calls. Usage: syscalls ROUNDS [wait]
 *
 * With a second argument, it says when it is about to begin and when it has ended, and waits for a line each time.
 *
 * The kernel's path through a call depends on the time: on whether a timestamp is current, on which timer is next, on
 * how much of its slice the task has used. The pauses and the real-time policy here make the answers the same whether
 * the guest is running fast or slowly.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MAX_ROUNDS 200
#define REPEAT(failed) \
	for (int round = 0; round < rounds; round++) \
		if (failed) \
			return __LINE__

/* arm64 has only the forms that take a directory. */
#ifdef SYS_mkdir
#define stat_call(path, status) syscall(SYS_stat, path, status)
#define chmod_call(path, mode) syscall(SYS_chmod, path, mode)
#define mkdir_call(path, mode) syscall(SYS_mkdir, path, mode)
#define rmdir_call(path) syscall(SYS_rmdir, path)
#else
#define stat_call(path, status) syscall(SYS_newfstatat, AT_FDCWD, path, status, 0)
#define chmod_call(path, mode) syscall(SYS_fchmodat, AT_FDCWD, path, mode)
#define mkdir_call(path, mode) syscall(SYS_mkdirat, AT_FDCWD, path, mode)
#define rmdir_call(path) syscall(SYS_unlinkat, AT_FDCWD, path, AT_REMOVEDIR)
#endif

static const struct timespec two_ticks = { 0, 8000000 };

/* This sleeps with a system call that is not among those that the test compares. */
static int pause_for(const struct timespec *time)
{
	return syscall(SYS_clock_nanosleep, CLOCK_MONOTONIC, 0, time, NULL);
}

static const char *path_for(int round, const char *rest)
{
	static char path[32];

	snprintf(path, sizeof(path), "/a/%03d%s", round, rest);
	return path;
}

/* Each mkdir gets an empty parent. So many of them also use up the half-empty slabs that boot has left. */
static int make_parents(void)
{
	int failed = mkdirat(AT_FDCWD, "/a", 0755) || mkdirat(AT_FDCWD, "/a/b", 0755);

	for (int round = 0; round < MAX_ROUNDS; round++)
		failed |= mkdirat(AT_FDCWD, path_for(round, ""), 0755);
	return failed;
}

/* Where mkdirat is among the calls that are compared, another task has to make those. */
static int prepare(void)
{
#ifdef SYS_mkdir
	return make_parents();
#else
	int status;

	if (!fork())
		_exit(make_parents());
	return wait(&status) < 0 || status;
#endif
}

/*
 * A kernel goes on with some work after its boot, and a task that sleeps meanwhile takes another path through the scheduler.
 * The file stays open, because closing it makes work for RCU, which a slow guest would never be done with.
 */
static int wait_until_alone(void)
{
	int load = open("/proc/loadavg", O_RDONLY);

	for (int quiet = 0, running; quiet < 10; quiet = running == 1 ? quiet + 1 : 0) {
		char text[64] = "";

		if (pread(load, text, sizeof(text) - 1, 0) < 0 || sscanf(text, "%*s %*s %*s %d", &running) != 1 ||
		    pause_for(&two_ticks))
			return 1;
	}
	return 0;
}

static int wait_after(const char *message)
{
	char line[8];

	return write(1, message, strlen(message)) < 0 || read(0, line, sizeof(line)) < 0;
}

int main(int argc, char **argv)
{
	int rounds = argc > 1 ? atoi(argv[1]) : 1;
	char long_path[512] = "/a";
	struct sched_param priority = { .sched_priority = 1 };
	struct utsname name;
	struct stat status;

	for (int turn = 0; turn < 20; turn++)
		strcat(long_path, "/b/..");
	if (sched_setscheduler(0, SCHED_FIFO, &priority) || prepare() || wait_until_alone())
		return __LINE__;
	prctl(PR_SET_NAME, "measured");
	if (argc > 2 && wait_after("ready\n"))
		return __LINE__;
	REPEAT(syscall(SYS_nanosleep, &two_ticks, NULL));
	REPEAT(syscall(SYS_getpgid, 1) < 0);
	REPEAT(syscall(SYS_uname, &name));
	REPEAT(stat_call(long_path, &status));
	REPEAT(pause_for(&two_ticks) || chmod_call("/a", 0700));
	/* These alternate, so that what rmdir frees nearly always goes back to the slab that the CPU is still using. */
	REPEAT(pause_for(&two_ticks) || mkdir_call(path_for(round, "/x"), 0755) ||
	       pause_for(&two_ticks) || rmdir_call(path_for(round, "/x")));
	return argc > 2 && wait_after("ended\n");
}
