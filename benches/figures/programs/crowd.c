/*
 * A workload with many tasks. Usage: crowd TASKS AT_ONCE SYSCALLS
 *
 * Starts the processes in waves of AT_ONCE. Each makes its system calls, and then blocks until its whole wave has started.
 */
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static void run_wave(int tasks, int syscalls)
{
	int gate[2];

	if (pipe(gate))
		exit(1);
	for (int i = 0; i < tasks; i++) {
		pid_t child = fork();
		struct stat status;
		char byte;

		if (child < 0)
			exit(1);
		if (child)
			continue;
		close(gate[1]);
		while (syscalls--)
			stat("/tmp/../tmp/../tmp", &status);
		_exit(read(gate[0], &byte, 1));
	}
	close(gate[0]);
	close(gate[1]);
	while (wait(NULL) > 0)
		;
}

int main(int argc, char **argv)
{
	if (argc != 4)
		return 2;
	for (int started = 0; started < atoi(argv[1]); started += atoi(argv[2]))
		run_wave(atoi(argv[2]), atoi(argv[3]));
	return 0;
}
