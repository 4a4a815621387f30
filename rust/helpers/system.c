// SPDX-License-Identifier: GPL-2.0

#include <linux/module.h>
#include <linux/notifier.h>
#include <linux/random.h>
#include <linux/sched.h>

void roxe_task_comm(char *comm, const struct task_struct *task)
{
	strscpy_pad(comm, task->comm, TASK_COMM_LEN);
}

u32 roxe_random(void)
{
	return get_random_u32();
}

struct module *roxe_this_module(void)
{
	return THIS_MODULE;
}

int roxe_notifier_from_errno(int error)
{
	return notifier_from_errno(error);
}
