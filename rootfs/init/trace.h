/* The guest's `trace` command, which has the host record while another command runs. The host reads its options. */
#pragma once

#include "request.h"
#include "setup.h"
#include "text.h"

/* These are a shell's statuses. */
enum { STATUS_USAGE = 2, STATUS_NOT_EXECUTABLE = 126, STATUS_NOT_FOUND = 127 };

/* The host's answer starts with a byte that says what to do with the text after it. */
enum { ANSWER_GO_ON, ANSWER_HELP, ANSWER_REFUSAL };

static char trace_buffer[BUFFER_BYTES + 1];

static int exit_status_of(int wait_status)
{
	int signal = wait_status & 0x7f, exit_code = (wait_status >> 8) & 0xff;

	return signal ? 128 + signal : exit_code;
}

/* Makes a request that carries `words`. Returns the text of the answer if that says to go on, and otherwise exits. */
static const char *ask_about(long operation, char **words)
{
	long count = 0;

	for (; *words; words++) {
		if (count + length(*words) >= BUFFER_BYTES) {
			complain("trace: the command line is too long\n");
			exit_with(STATUS_USAGE);
		}
		count += join(trace_buffer + count, BUFFER_BYTES - count, *words) + 1;
	}
	count = ask(operation, trace_buffer, count);
	if (count < 1) {
		complain("trace: the host does not answer\n");
		exit_with(STATUS_CANNOT_RUN);
	}
	trace_buffer[count] = 0;
	if (trace_buffer[0] == ANSWER_GO_ON)
		return trace_buffer + 1;
	sys(write, trace_buffer[0] == ANSWER_HELP ? STDOUT : STDERR, trace_buffer + 1, count - 1);
	exit_with(trace_buffer[0] == ANSWER_HELP ? 0 : STATUS_USAGE);
}

/* Searches PATH before recording begins, so that the trace has one execve. Returns NULL if there is no such program. */
static const char *find_program(const char *name, char **environment)
{
	static char path[4096];
	const char *directories = "/usr/bin:/bin";

	if (base_name(name) != name)
		return sys(faccessat, AT_FDCWD, name, 0) == 0 ? name : 0;
	for (; *environment; environment++)
		if (after_prefix(*environment, "PATH="))
			directories = after_prefix(*environment, "PATH=");
	do {
		unsigned long count = 0;

		for (; *directories && *directories != ':'; directories++)
			if (count < sizeof(path) - 1)
				path[count++] = *directories;
		/* Only a directory has a `.` in it. */
		count += join(path + count, sizeof(path) - count, count ? "/" : "", name, "/.");
		int is_directory = sys(faccessat, AT_FDCWD, path, 0) == 0;

		path[count - 2] = 0;
		if (!is_directory && sys(faccessat, AT_FDCWD, path, X_OK) == 0)
			return path;
	} while (*directories++);
	return 0;
}

static int run_trace(char **argv, char **environment)
{
	/* Ctrl-C and Ctrl-\ are for the command. This process has to outlive it, to end the recording. */
	struct sigset terminal_signals = { { SIGNAL_BIT(SIGINT) | SIGNAL_BIT(SIGQUIT) } }, old_signals;
	char **command = argv, *no_words = 0;
	int status = 0;

	if (connect_helper() < 0) {
		complain("trace: cannot reach the host: ", error_text(-EPERM), "\n");
		return STATUS_CANNOT_RUN;
	}
	while (*command)
		command++;
	command -= parse_number(ask_about(REQUEST_PARSE_TRACE, argv + 1));

	const char *program = find_program(*command, environment);

	if (!program) {
		complain("trace: ", *command, ": command not found\n");
		return STATUS_NOT_FOUND;
	}
	sys(rt_sigprocmask, SIG_BLOCK, &terminal_signals, &old_signals, sizeof(old_signals));

	long child = sys(clone, SIGCHLD);

	if (child < 0) {
		complain("trace: cannot fork: ", error_text(child), "\n");
		return STATUS_CANNOT_RUN;
	}
	if (!child) {
		/* This lets the parent get to sleep first, and so stay out of the trace. */
		sys(sched_yield);
		sys(rt_sigprocmask, SIG_SETMASK, &old_signals, 0, sizeof(old_signals));
		ask_about(REQUEST_BEGIN_TRACE, argv + 1);
		give_up_direct_requests();

		long error = sys(execve, program, command, environment);

		/* A shell takes a file of no known format for a script. */
		if (error == -ENOEXEC) {
			command[0] = (char *)program;
			command[-1] = "sh";
			error = sys(execve, "/bin/sh", command - 1, environment);
		}
		complain("trace: cannot run ", program, ": ", error_text(error), "\n");
		return STATUS_NOT_EXECUTABLE;
	}
	sys(wait4, child, &status, 0);
	complain(ask_about(REQUEST_END_TRACE, &no_words));
	return exit_status_of(status);
}
