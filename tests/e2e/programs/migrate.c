/*
 * Makes a known number of system calls that sleep, and that move their task to another CPU as they do.
 * Usage: migrate TASKS ROUNDS [CALLS]. Prints each task's pid. Each round ends with CALLS calls of `access`.
 */
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static int work(int rounds, int calls)
{
	const struct timespec nap = { 0, 1000000 };

	for (int round = 0; round < rounds; round++) {
		unsigned long only_cpu = 1UL << round % 2;

		if (syscall(SYS_sched_setaffinity, 0, sizeof(only_cpu), &only_cpu) || sched_getcpu() != round % 2 ||
		    syscall(SYS_nanosleep, &nap, NULL))
			return 1;
		for (int call = 0; call < calls; call++)
			access("/tmp/../tmp", F_OK);
	}
	return 0;
}

int main(int argc, char **argv)
{
	int status, failed = 0;

	if (argc < 3)
		return 1;
	for (int task = 0; task < atoi(argv[1]); task++) {
		pid_t pid = fork();

		if (!pid)
			_exit(work(atoi(argv[2]), argc > 3 ? atoi(argv[3]) : 0));
		printf("%d\n", pid);
	}
	while (wait(&status) > 0)
		failed |= status != 0;
	return failed;
}
