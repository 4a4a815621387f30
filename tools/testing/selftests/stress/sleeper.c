// SPDX-License-Identifier: GPL-2.0
/* Takes ROUNDS naps of 10 ms on every CPU, and reports the longest. It uses no device. */

#include "rig.h"

#include <sched.h>

static atomic_long longest;

static void *nap(void *cpu)
{
	long last;
	cpu_set_t one;

	CPU_ZERO(&one);
	CPU_SET((long)cpu, &one);
	last = now();
	must(!sched_setaffinity(0, sizeof(one), &one));
	for (long i = 0; i < rounds; i++) {
		long woken;

		usleep(10000);
		woken = now();
		raise_to(&longest, woken - last);
		last = woken;
	}
	return NULL;
}

int main(int argc, char **argv)
{
	pthread_t threads[CPU_SETSIZE];
	cpu_set_t online;
	int count = 0;

	start(argc, argv);
	must(!sched_getaffinity(0, sizeof(online), &online));
	for (long cpu = 0; cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, &online))
			threads[count++] = spawn(nap, (void *)cpu);
	for (int i = 0; i < count; i++)
		pthread_join(threads[i], NULL);
	printf("cpus=%d longest_ms=%ld\n", count, longest / 1000000);
	return 0;
}
