/*
 * Makes three slow system calls, each for a cause of its own that lasts for DELAY_US, and prints how many microseconds each took by
 * the guest's own clock.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/select.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define DELAY_US 300000

static void check(int is_fine)
{
	if (!is_fine)
		abort();
}

static long now_us(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000 + time.tv_nsec / 1000;
}

static int is_child(const char *name)
{
	return fork() == 0 && prctl(PR_SET_NAME, name) == 0;
}

static void send_byte(int *ends)
{
	check(write(ends[1], "x", 1) == 1);
}

static void receive_byte(int *ends)
{
	char byte;

	check(read(ends[0], &byte, 1) == 1);
}

/* Returns once the process is in an interruptible sleep, however slow the machine is. */
static void await_sleep(pid_t pid)
{
	char path[32], state = 0;

	snprintf(path, sizeof(path), "/proc/%d/stat", pid);
	while (state != 'S') {
		FILE *file = fopen(path, "r");

		check(file && fscanf(file, "%*d %*s %c", &state) == 1);
		fclose(file);
		sched_yield();
	}
}

static void report(const char *cause, long began)
{
	long elapsed = now_us() - began;

	while (wait(NULL) > 0)
		;
	printf("%s: %ld\n", cause, elapsed);
}

static void held_lock(void)
{
	int locked[2];

	check(pipe(locked) == 0);
	if (is_child("holder")) {
		check(flock(open("/tmp/lock", O_CREAT | O_RDWR, 0600), LOCK_EX) == 0);
		send_byte(locked);
		sched_yield();
		await_sleep(getppid());
		usleep(DELAY_US);
		_exit(0);
	}
	receive_byte(locked);
	int file = open("/tmp/lock", O_RDWR);
	long began = now_us();

	check(flock(file, LOCK_EX) == 0);
	report("lock", began);
}

static void pipe_chain(void)
{
	int first[2], second[2];
	pid_t reader = getpid();
	char byte;

	check(pipe(first) == 0 && pipe(second) == 0);
	if (is_child("middle")) {
		if (is_child("source")) {
			await_sleep(reader);
			await_sleep(getppid());
			usleep(DELAY_US);
			send_byte(first);
			_exit(0);
		}
		receive_byte(first);
		send_byte(second);
		wait(NULL);
		_exit(0);
	}
	long began = now_us();

	check(readv(second[0], &(struct iovec){ &byte, 1 }, 1) == 1);
	report("chain", began);
}

/* The hog wakes this process, and then keeps their one CPU from it. */
static void cpu_hog(void)
{
	int ready[2];
	cpu_set_t one_cpu;
	fd_set readable;

	CPU_ZERO(&one_cpu);
	CPU_SET(0, &one_cpu);
	check(sched_setaffinity(0, sizeof(one_cpu), &one_cpu) == 0 && pipe(ready) == 0);
	if (is_child("hog")) {
		await_sleep(getppid());
		check(sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){ .sched_priority = 1 }) == 0);
		send_byte(ready);
		for (long began = now_us(); now_us() - began < DELAY_US;)
			;
		_exit(0);
	}
	FD_ZERO(&readable);
	FD_SET(ready[0], &readable);
	long began = now_us();

	check(pselect(ready[0] + 1, &readable, NULL, NULL, NULL, NULL) == 1);
	report("hog", began);
}

int main(void)
{
	held_lock();
	pipe_chain();
	cpu_hog();
}
