/*
 * The built-in kernel, with a scenario "returns" whose calls each leave by a known line. A comment there gives the argument that
 * leads to it.
 */
static void scenario_returns(void);
#define FURTHER_SCENARIO { "returns", scenario_returns, false },
#include "kernel.c"

#define opaque __attribute__((noipa))

static volatile int work;

opaque int lookup(int key)
{
	if (key == 3)
		return -2; /* lookup 3 */
	work++;
	return 0; /* lookup 4 5 6 7 8 */
}

opaque void release(int key)
{
	work += key;
} /* release 5 6 7 8 */

always_inline int check_limit(int key)
{
	release(key);
	if (key == 5)
		return -34; /* parse 5 */
	return 0;
}

/* Two of these returns share an instruction, and all share an epilogue. */
opaque int parse(int key)
{
	int error;

	if (key == 1)
		return -1; /* parse 1 */
	work++;
	if (key == 2)
		return -22; /* parse 2 */
	error = lookup(key);
	if (error)
		return error; /* parse 3 */
	if (key == 4)
		return -22; /* parse 4 */
	error = check_limit(key);
	if (error)
		return error;
	if (key == 6)
		return -12; /* parse 6 */
	work++;
	if (key == 7)
		return -16; /* parse 7 */
	work++;
	return work & 0xff; /* parse 8 */
}

static void scenario_returns(void)
{
	for (int key = 1; key <= 8; key++)
		parse(key);
	panic("at the end of the scenario");
}
