/* Preloaded on the host, this makes each flush of a disk's image take 200 ms longer. */
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int fdatasync(int file)
{
	for (struct timespec left = { .tv_nsec = 200000000 }; nanosleep(&left, &left) != 0;)
		;
	return syscall(SYS_fdatasync, file);
}
