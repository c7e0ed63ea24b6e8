/*
 * Stands in for a shell, which Debian does not build for every guest. Each argument is one step, whose words are separated
 * by spaces. The first step that fails ends the program, unless its name starts with a minus sign.
 *
 *   mkdir PATH    write PATH TEXT    cat PATH    mount TYPE PATH    run PROGRAM ARGUMENT...    sleep MILLISECONDS
 *   say TEXT      prints the text
 *   wait          reads a line of input
 *   signal        sends the process a SIGWINCH, which does nothing
 *   pid           prints the process's id
 */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define MAX_WORDS 16

static int write_file(const char *path, const char *text)
{
	int file = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0644);

	/* Some files of tracefs take one word at a time. */
	for (ssize_t count; *text; text += count)
		if ((count = write(file, text, strlen(text))) < 0)
			return 1;
	return close(file);
}

static int print_file(const char *path)
{
	static char buffer[65536];
	int file = open(path, O_RDONLY);
	ssize_t count = -1;

	while (file >= 0 && (count = read(file, buffer, sizeof(buffer))) > 0)
		fwrite(buffer, 1, count, stdout);
	return count < 0 || close(file);
}

static int run(char *line)
{
	char *words[MAX_WORDS] = { 0 };
	int status;

	for (int count = 0; line && count < MAX_WORDS - 1; count++)
		words[count] = strsep(&line, " ");
	if (!fork())
		_exit(execvp(words[0], words));
	return wait(&status) < 0 || status;
}

static int take_step(const char *name, char *rest)
{
	if (!strcmp(name, "run"))
		return run(rest);
	if (!strcmp(name, "say"))
		return puts(rest) < 0;
	if (!strcmp(name, "wait"))
		return scanf("%*[^\n]") == EOF || getchar() == EOF;
	if (!strcmp(name, "signal"))
		return raise(SIGWINCH);
	if (!strcmp(name, "pid"))
		return printf("pid: %d\n", getpid()) < 0;

	char *first = strsep(&rest, " ");

	if (!strcmp(name, "mkdir"))
		return mkdir(first, 0750);
	if (!strcmp(name, "write"))
		return write_file(first, rest);
	if (!strcmp(name, "cat"))
		return print_file(first);
	if (!strcmp(name, "mount"))
		return mount(first, rest, first, 0, NULL);
	return strcmp(name, "sleep") || usleep(1000 * atoi(first));
}

int main(int argc, char **argv)
{
	for (int index = 1; index < argc; index++) {
		char *rest = argv[index], *name = strsep(&rest, " ");
		int may_fail = *name == '-';

		if (take_step(name + may_fail, rest) && !may_fail) {
			perror(argv[index]);
			return index;
		}
		fflush(stdout);
	}
	return 0;
}
