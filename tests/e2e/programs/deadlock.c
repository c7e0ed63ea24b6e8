// SPDX-License-Identifier: GPL-2.0
// A module that takes two locks in both orders as it loads, which lockdep reports.

#include <linux/module.h>
#include <linux/mutex.h>

static DEFINE_MUTEX(first);
static DEFINE_MUTEX(second);

static noinline void take_both(struct mutex *outer, struct mutex *inner)
{
	mutex_lock(outer);
	mutex_lock(inner);
	mutex_unlock(inner);
	mutex_unlock(outer);
}

static int __init deadlock_init(void)
{
	take_both(&first, &second);
	take_both(&second, &first);
	return 0;
}
module_init(deadlock_init);

MODULE_DESCRIPTION("Provokes a report from lockdep");
MODULE_LICENSE("GPL");
