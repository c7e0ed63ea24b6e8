/*
 * The benchmarks' workloads. Usage: load ROUNDS SYSCALLS MESSAGES FORKS
 *
 * Each round prints the nanoseconds that each of three loops took, and the median time of one system call, in
 * ticks of the cycle counter. If SYSCALLS is 0, that last number is the time of the fastest round trip of a message
 * instead, since the scheduler takes a longer way for many of them.
 *
 * If ROUNDS is 0, there is a round for each byte of standard input.
 */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "arch/cycle_counter.h"

#define SAMPLES 101

/* arm64 has only the form that takes a directory. */
#ifdef SYS_stat
#define stat_call(path, status) syscall(SYS_stat, path, status)
#else
#define stat_call(path, status) stat(path, status)
#endif

static long ticks[SAMPLES];
static int times_messages;

static void syscalls(int count)
{
	struct stat status;

	for (int i = 0; i < count; i++) {
		long before = read_cycle_counter();

		if (stat_call("/tmp/../tmp/../tmp/../tmp/../tmp/../tmp/../tmp/../tmp/../tmp/../tmp", &status))
			exit(1);
		ticks[i % SAMPLES] = read_cycle_counter() - before;
	}
}

static void send_byte(int fd)
{
	char byte = 0;

	if (write(fd, &byte, 1) != 1)
		exit(1);
}

static void receive_byte(int fd)
{
	char byte;

	if (read(fd, &byte, 1) != 1)
		exit(1);
}

static void ping_pong(int count)
{
	int there[2], back[2];

	if (pipe(there) || pipe(back))
		exit(1);

	pid_t child = fork();

	for (int i = 0; i < count; i++) {
		if (child) {
			long before = read_cycle_counter();

			send_byte(there[1]);
			receive_byte(back[0]);
			if (times_messages)
				ticks[i % SAMPLES] = read_cycle_counter() - before;
		} else {
			receive_byte(there[0]);
			send_byte(back[1]);
		}
	}
	if (!child)
		_exit(0);
	wait(NULL);
}

static void forks(int count)
{
	for (int i = 0; i < count; i++) {
		if (!fork())
			_exit(execl("/proc/self/exe", "load", NULL));
		wait(NULL);
	}
}

static long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000 + time.tv_nsec;
}

static int compare(const void *left, const void *right)
{
	return (*(const long *)left > *(const long *)right) - (*(const long *)left < *(const long *)right);
}

int main(int argc, char **argv)
{
	void (*const loops[])(int) = { syscalls, ping_pong, forks };

	/* The fork loop runs this program with no arguments. */
	if (argc != 5)
		return 0;
	times_messages = !atoi(argv[2]);

	int rounds = atoi(argv[1]);

	for (int round = 0; rounds ? round < rounds : getchar() != EOF; round++) {
		for (int i = 0; i < 3; i++) {
			long before = now();

			loops[i](atoi(argv[2 + i]));
			printf("%ld ", now() - before);
		}
		qsort(ticks, SAMPLES, sizeof(ticks[0]), compare);
		printf("%ld\n", ticks[times_messages ? 0 : SAMPLES / 2]);
		if (!rounds)
			fflush(stdout);
	}
	return 0;
}
