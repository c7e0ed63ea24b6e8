/*
 * Does what ordinary programs do. Before each mkdir it prints its own name as /proc gives it, for a test to compare with.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

static void mkdir_under_own_name(void)
{
	char name[64] = "";
	int file = open("/proc/thread-self/comm", O_RDONLY);

	assert(read(file, name, sizeof(name) - 1) > 0);
	dprintf(1, "comm: %s", name);
	mkdir("/tmp", 0);
}

static volatile int step;

static void *be_renamed(void *unused)
{
	mkdir_under_own_name();
	for (step = 1; step < 2;)
		;
	mkdir_under_own_name();
	pthread_exit(unused);
}

int main(void)
{
	pthread_t thread;
	int one = 1;

	mkdir_under_own_name();
	prctl(PR_SET_NAME, "by-prctl");
	mkdir_under_own_name();
	assert(pthread_create(&thread, NULL, be_renamed, NULL) == 0);
	while (step < 1)
		usleep(1000);
	/* This writes to the other thread's file in /proc. */
	assert(pthread_setname_np(thread, "by-proc") == 0);
	step = 2;
	assert(pthread_join(thread, NULL) == 0);

	assert(setsockopt(socket(AF_INET, SOCK_STREAM, 0), IPPROTO_TCP, TCP_NODELAY, &one, sizeof(one)) == 0);
	assert(gethostbyname("localhost"));
	assert(setuid(1000) == 0);
	assert(shm_open("/shared", O_CREAT | O_RDWR, 0600) >= 0);
	assert(creat("/var/tmp/file", 0600) >= 0 && creat("/tmp/file", 0600) >= 0);
	pthread_exit(NULL);
}
