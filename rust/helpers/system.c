// SPDX-License-Identifier: GPL-2.0

#include <linux/random.h>
#include <linux/sched.h>

pid_t roxe_current_identity(char comm[TASK_COMM_LEN])
{
	strscpy_pad(comm, current->group_leader->comm, TASK_COMM_LEN);
	return task_tgid_nr(current);
}

u32 roxe_random(void)
{
	return get_random_u32();
}
