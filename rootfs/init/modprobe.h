/*
 * The guest's modprobe. The host finds each module and its dependencies, unpacks them, and sends them over.
 *
 * So it needs no file system, and no index that `make modules_install` or depmod would have to build.
 */
#pragma once

#include "request.h"
#include "text.h"

/* The host unpacks no module to more than this. Only the pages that a module fills take up memory. */
#define MAX_MODULE_BYTES (1L << 30)

static const char *const modprobe_usage =
	"usage: modprobe [-qnv] [--first-time] MODULE [PARAMETER...]\n"
	"       modprobe [-qnv] -a MODULE...\n"
	"       modprobe [-qnv] -r MODULE...\n"
	"This is guestgraph's modprobe, which loads the modules that the host has for this kernel.\n";

static struct {
	int quiet, dry_run, verbose, all, remove, first_time;
} modprobe_options;

/* The host's answer: for each module to load, in order, its name and then its parameters from the kernel's command line. */
static char module_list[BUFFER_BYTES];

static int is_loaded(const char *name)
{
	char path[128];

	join(path, sizeof(path), "/sys/module/", name, "/initstate");
	return sys(faccessat, AT_FDCWD, path, 0) == 0;
}

static long fetch_and_load(const char *name, const char *parameters)
{
	static char *image;
	long size = 0, count;

	if (!image)
		image = (char *)sys(mmap, 0, MAX_MODULE_BYTES + BUFFER_BYTES, PROT_READ | PROT_WRITE,
				    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if ((unsigned long)image > (unsigned long)-PAGE_BYTES)
		return (long)image;
	do {
		char *rest = image + size;

		count = ask(REQUEST_READ_MODULE, rest, join(rest, BUFFER_BYTES, format_number(size), " ", name));
		size += count;
	} while (count == BUFFER_BYTES && size < MAX_MODULE_BYTES);
	return count < 0 ? -ENOEXEC : sys(init_module, image, size, parameters);
}

/* Each of these returns whether it has failed. */
static int report_module_failure(const char *action, const char *name, const char *reason)
{
	if (!modprobe_options.quiet)
		complain("modprobe: cannot ", action, " ", name, ": ", reason, "\n");
	return 1;
}

static int load_listed(const char *entry, const char *end, char **given_parameters)
{
	static char parameters[4096];
	int has_failed = 0;

	while (entry < end) {
		const char *name = entry, *boot_parameters = name + length(name) + 1;
		long count = join(parameters, sizeof(parameters), boot_parameters), result = -EEXIST;

		entry = boot_parameters + length(boot_parameters) + 1;
		for (; entry == end && *given_parameters; given_parameters++)
			count += join(parameters + count, sizeof(parameters) - count, " ", *given_parameters);
		if (!is_loaded(name)) {
			if (modprobe_options.verbose)
				print("insmod ", name, " ", parameters, "\n");
			result = modprobe_options.dry_run ? 0 : fetch_and_load(name, parameters);
		}
		if (result == -EEXIST && entry == end && modprobe_options.first_time)
			has_failed = report_module_failure("load", name, "it is loaded already");
		else if (result == -ENOENT)
			has_failed = report_module_failure("load", name, "it needs a symbol that is missing; see dmesg");
		else if (result < 0 && result != -EEXIST)
			has_failed = report_module_failure("load", name, error_text(result));
	}
	return has_failed;
}

/* Removes the last module of the list, and then those before it that nothing else uses. */
static int remove_listed(const char *name, const char *end)
{
	const char *parameters = name + length(name) + 1, *next = parameters + length(parameters) + 1;

	if (next < end && remove_listed(next, end))
		return 1;
	if (modprobe_options.verbose && is_loaded(name))
		print("rmmod ", name, "\n");

	long result = modprobe_options.dry_run ? 0 : sys(delete_module, name, O_NONBLOCK);

	if (result == 0 || next < end || (result == -ENOENT && !modprobe_options.first_time))
		return 0;
	return report_module_failure("remove", name, result == -EAGAIN ? "it is in use" : error_text(result));
}

static int probe(const char *name, char **parameters)
{
	const char *action = modprobe_options.remove ? "remove" : "load";
	long count = ask(REQUEST_FIND_MODULE, module_list, join(module_list, BUFFER_BYTES, name));

	/* A module that the host does not have may have been loaded with insmod. */
	if (count < 0 && modprobe_options.remove && is_loaded(name)) {
		count = join(module_list, BUFFER_BYTES - 1, name) + 2;
		module_list[count - 1] = 0;
	}
	if (count < 0)
		return report_module_failure(action, name, "the host has no such module for this kernel; see --modules");
	if (count == 0)
		return modprobe_options.remove ? report_module_failure(action, name, "it is built in") : 0;
	if (modprobe_options.remove)
		return remove_listed(module_list, module_list + count);
	return load_listed(module_list, module_list + count, parameters);
}

static void take_modprobe_option(char letter, const char *word)
{
	if (letter == 'q' || equal(word, "--quiet"))
		modprobe_options.quiet = 1;
	else if (letter == 'n' || equal(word, "--dry-run"))
		modprobe_options.dry_run = 1;
	else if (letter == 'v' || equal(word, "--verbose"))
		modprobe_options.verbose = 1;
	else if (letter == 'a' || equal(word, "--all"))
		modprobe_options.all = 1;
	else if (letter == 'r' || equal(word, "--remove"))
		modprobe_options.remove = 1;
	else if (equal(word, "--first-time"))
		modprobe_options.first_time = 1;
	/* These concern modprobe.d and syslog, neither of which is used. */
	else if (letter != 'b' && letter != 'i' && letter != 's' && !equal(word, "--use-blacklist") &&
		 !equal(word, "--ignore-install") && !equal(word, "--syslog")) {
		complain(modprobe_usage);
		exit_with(letter != 'h' && !equal(word, "--help"));
	}
}

static int run_modprobe(char **argv)
{
	char **operands = argv, **operands_end = argv, *no_parameters = 0;
	int takes_options = 1, has_failed = 0;

	for (argv++; *argv; argv++) {
		if (!takes_options || **argv != '-')
			*operands_end++ = *argv;
		else if (equal(*argv, "--"))
			takes_options = 0;
		else if (after_prefix(*argv, "--"))
			take_modprobe_option(0, *argv);
		else
			for (const char *letter = *argv + 1; *letter; letter++)
				take_modprobe_option(*letter, "");
	}
	*operands_end = 0;
	if (!*operands) {
		complain(modprobe_usage);
		return 1;
	}
	if (connect_helper() < 0)
		return report_module_failure("look for", *operands, error_text(-EPERM));
	if (!modprobe_options.all && !modprobe_options.remove)
		return probe(*operands, operands + 1);
	for (; *operands; operands++)
		has_failed |= probe(*operands, &no_parameters);
	return has_failed;
}
