// SPDX-License-Identifier: GPL-2.0

#include <linux/hmm.h>
#include <linux/vmalloc.h>
#include <rdma/ib_umem_odp.h>

/*
 * Copies as a device would: either side may change meanwhile, and the last bytes land last,
 * because programs poll on them.
 */
void roxe_copy(void *to, const void *from, size_t len)
{
	if (len > sizeof(u64)) {
		size_t body = len - sizeof(u64);

		memcpy(to, from, body);
		/* Pairs with the program's read of the last bytes. */
		smp_wmb();
		memcpy(to + body, from + body, sizeof(u64));
	} else {
		memcpy(to, from, len);
	}
}

/* Gives up easily, since the caller can fall back to vmalloc. */
void *roxe_pages_zalloc_account(size_t size)
{
	if (get_order(size) > MAX_PAGE_ORDER)
		return NULL;
	return alloc_pages_exact(size, GFP_KERNEL_ACCOUNT | __GFP_ZERO | __GFP_NOWARN |
				 __GFP_NORETRY);
}

void *roxe_vzalloc_account(size_t size)
{
	return __vmalloc(size, GFP_KERNEL_ACCOUNT | __GFP_ZERO | __GFP_NOWARN);
}

int roxe_vm_insert(struct vm_area_struct *vma, unsigned long addr, void *page)
{
	return vm_insert_page(vma, addr,
			      is_vmalloc_addr(page) ? vmalloc_to_page(page) : virt_to_page(page));
}

struct ib_umem *roxe_umem_get(struct ib_device *device, unsigned long addr, size_t len, int access)
{
	return ib_umem_get_va(device, addr, len, access);
}

struct scatterlist *roxe_sg_next(struct scatterlist *sg)
{
	return sg_next(sg);
}

void *roxe_sg_virt(struct scatterlist *sg)
{
	return sg_virt(sg);
}

void *roxe_hmm_pfn_address(unsigned long pfn)
{
	return page_address(hmm_pfn_to_page(pfn));
}

/*
 * Makes a page that HMM has just faulted in ready for access through the direct map, or returns
 * false if it is not in that map: unlike pinning, HMM lets secret memory through. No write of ours
 * goes through the process's page table, so the page must be dirtied here.
 */
bool roxe_hmm_pfn_prepare(unsigned long pfn, bool write)
{
	u8 byte;

	if (!(pfn & HMM_PFN_VALID) || (write && !(pfn & HMM_PFN_WRITE)) ||
	    copy_from_kernel_nofault(&byte, roxe_hmm_pfn_address(pfn), sizeof(byte)))
		return false;
	if (write)
		folio_mark_dirty(page_folio(hmm_pfn_to_page(pfn)));
	return true;
}

void roxe_odp_lock(struct ib_umem_odp *odp)
{
	mutex_lock(&odp->umem_mutex);
}

void roxe_odp_unlock(struct ib_umem_odp *odp)
{
	mutex_unlock(&odp->umem_mutex);
}

bool roxe_mmu_range_blockable(const struct mmu_notifier_range *range)
{
	return mmu_notifier_range_blockable(range);
}

void roxe_mmu_interval_set_seq(struct mmu_interval_notifier *notifier, unsigned long seq)
{
	mmu_interval_set_seq(notifier, seq);
}
