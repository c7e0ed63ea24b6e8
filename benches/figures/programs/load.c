/*
 * The benchmarks' workloads. Usage: load ROUNDS SYSCALLS MESSAGES FORKS
 *
 * Each round prints the nanoseconds that each of three loops took, and the median TSC ticks of one system call.
 */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#include <x86intrin.h>

#define SAMPLES 101

static long ticks[SAMPLES];

static void syscalls(int count)
{
	struct stat status;

	for (int i = 0; i < count; i++) {
		long before = __rdtsc();

		if (syscall(SYS_stat, "/tmp/../tmp/../tmp/../tmp/../tmp/../tmp/../tmp/../tmp/../tmp/../tmp", &status))
			exit(1);
		ticks[i % SAMPLES] = __rdtsc() - before;
	}
}

static void ping_pong(int count)
{
	int there[2], back[2];
	char byte = 0;

	if (pipe(there) || pipe(back))
		exit(1);

	pid_t child = fork();

	for (int i = 0; i < count; i++)
		if (child ? write(there[1], &byte, 1) != 1 || read(back[0], &byte, 1) != 1 :
			    read(there[0], &byte, 1) != 1 || write(back[1], &byte, 1) != 1)
			exit(1);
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

	for (int round = 0; argc == 5 && round < atoi(argv[1]); round++) {
		for (int i = 0; i < 3; i++) {
			long before = now();

			loops[i](atoi(argv[2 + i]));
			printf("%ld ", now() - before);
		}
		qsort(ticks, SAMPLES, sizeof(ticks[0]), compare);
		printf("%ld\n", ticks[SAMPLES / 2]);
	}
	return 0;
}
