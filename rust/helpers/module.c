// SPDX-License-Identifier: GPL-2.0

#include <linux/kobject.h>
#include <linux/module.h>
#include <linux/notifier.h>

/* find_module() and module_kset are not exported, but every module is in our own kset. */
bool roxe_module_is_present(const char *name)
{
	struct kobject *found = kset_find_obj(THIS_MODULE->mkobj.kobj.kset, name);

	kobject_put(found);
	return found;
}

bool roxe_module_is_coming(unsigned long state, const struct module *module, const char *name)
{
	return state == MODULE_STATE_COMING && !strcmp(module->name, name);
}

int roxe_notifier_from_errno(int error)
{
	return notifier_from_errno(error);
}
