// SPDX-License-Identifier: GPL-2.0

#include <linux/percpu.h>
#include <linux/sched.h>
#include <linux/spinlock.h>
#include <linux/workqueue.h>
#include <linux/xarray.h>

void roxe_bh_disable(void)
{
	local_bh_disable();
}

void roxe_bh_enable(void)
{
	local_bh_enable();
}

void roxe_rwlock_init(rwlock_t *lock)
{
	rwlock_init(lock);
}

bool roxe_read_trylock(rwlock_t *lock)
{
	return read_trylock(lock);
}

void roxe_read_unlock(rwlock_t *lock)
{
	read_unlock(lock);
}

void roxe_read_lock(rwlock_t *lock)
{
	read_lock(lock);
}

void roxe_write_lock(rwlock_t *lock)
{
	write_lock(lock);
}

void roxe_write_unlock(rwlock_t *lock)
{
	write_unlock(lock);
}

void roxe_cond_resched(void)
{
	cond_resched();
}

void *roxe_alloc_workqueue(const char *name, bool reclaim)
{
	return alloc_workqueue("%s", WQ_UNBOUND | (reclaim ? WQ_MEM_RECLAIM : 0), 0, name);
}

void *roxe_alloc_bh_workqueue(const char *name)
{
	return alloc_workqueue("%s", WQ_BH | WQ_PERCPU, 0, name);
}

bool roxe_irqs_disabled(void)
{
	return irqs_disabled();
}

/* Tables. The lock is IRQ-safe because connection management makes AHs in any context. */

void roxe_xa_init(struct xarray *xa)
{
	xa_init_flags(xa, XA_FLAGS_ALLOC | XA_FLAGS_LOCK_IRQ | XA_FLAGS_ACCOUNT);
}

int roxe_xa_reserve_cyclic(struct xarray *xa, u32 *id, u32 min, u32 max, u32 *next)
{
	return xa_alloc_cyclic_irq(xa, id, NULL, XA_LIMIT(min, max), next, GFP_KERNEL);
}

int roxe_xa_reserve_exact(struct xarray *xa, u32 id)
{
	return xa_insert_irq(xa, id, NULL, GFP_KERNEL);
}

/* Fills or erases a slot that was reserved, so this allocates nothing. */
void *roxe_xa_replace(struct xarray *xa, u32 id, void *entry)
{
	unsigned long flags;
	void *old;

	xa_lock_irqsave(xa, flags);
	old = entry ? __xa_store(xa, id, entry, GFP_ATOMIC) : __xa_erase(xa, id);
	xa_unlock_irqrestore(xa, flags);
	return old;
}

void roxe_xa_mark(struct xarray *xa, u32 id, bool marked)
{
	unsigned long flags;

	xa_lock_irqsave(xa, flags);
	if (marked)
		__xa_set_mark(xa, id, XA_MARK_1);
	else
		__xa_clear_mark(xa, id, XA_MARK_1);
	xa_unlock_irqrestore(xa, flags);
}

void *roxe_xa_find(struct xarray *xa, unsigned long *index, bool marked)
{
	return xa_find(xa, index, U32_MAX, marked ? XA_MARK_1 : XA_PRESENT);
}

void roxe_xa_destroy(struct xarray *xa)
{
	xa_destroy(xa);
}

/* Per-CPU counters. The pointers have lost their address space on the way through Rust. */

u64 *roxe_percpu_alloc(size_t count)
{
	return (u64 *)(unsigned long)__alloc_percpu_gfp(count * sizeof(u64), SMP_CACHE_BYTES,
							GFP_KERNEL | __GFP_NOWARN);
}

void roxe_percpu_free(u64 *base)
{
	free_percpu((u64 __percpu __force *)(unsigned long)base);
}

u64 *roxe_percpu_this(u64 *base)
{
	return this_cpu_ptr((u64 __percpu __force *)(unsigned long)base);
}

void roxe_percpu_add(u64 *counter, u64 amount)
{
	this_cpu_add(*(u64 __percpu __force *)(unsigned long)counter, amount);
}

u64 roxe_percpu_sum(u64 *counter)
{
	u64 sum = 0;
	int cpu;

	for_each_possible_cpu(cpu)
		sum += READ_ONCE(*per_cpu_ptr((u64 __percpu __force *)(unsigned long)counter, cpu));
	return sum;
}
