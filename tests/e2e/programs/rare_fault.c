/* Makes as many writes as its first argument says, and gives the one that its second names an address that is not mapped. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	int count = argc > 1 ? atoi(argv[1]) : 100000, faulty = argc > 2 ? atoi(argv[2]) : 77777;
	int file = open("/tmp/file", O_CREAT | O_WRONLY, 0600);
	const char *volatile unmapped = (const char *)4096;

	for (int number = 1; number <= count; number++)
		if (write(file, number == faulty ? unmapped : "x", 1) != 1 && number != faulty)
			return 1;
	return 3;
}
