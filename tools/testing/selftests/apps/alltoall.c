// SPDX-License-Identifier: GPL-2.0
/* Every rank sends every rank a block, and checks each word that it gets. */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static unsigned int word(int from, int to, int index)
{
	return (index * 2654435761u) ^ (from << 8 | to);
}

static void exchange(int rank, int ranks, int words)
{
	unsigned int *out = calloc(ranks * words, sizeof(*out));
	unsigned int *in = calloc(ranks * words, sizeof(*in));

	if (!out || !in)
		MPI_Abort(MPI_COMM_WORLD, 1);
	for (int i = 0; i < ranks * words; i++)
		out[i] = word(rank, i / words, i % words);

	MPI_Alltoall(out, words, MPI_UNSIGNED, in, words, MPI_UNSIGNED, MPI_COMM_WORLD);

	for (int i = 0; i < ranks * words; i++) {
		if (in[i] != word(i / words, rank, i % words)) {
			fprintf(stderr, "rank %d: word %d from rank %d is wrong\n",
				rank, i % words, i / words);
			MPI_Abort(MPI_COMM_WORLD, 1);
		}
	}
	free(in);
	free(out);
}

int main(int argc, char **argv)
{
	int rank, ranks;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);

	/* From 4 bytes, which travel inline, to 256 KiB. */
	for (int words = 1; words <= 65536; words *= 256)
		exchange(rank, ranks, words);

	printf("rank %d of %d: ok\n", rank, ranks);
	return MPI_Finalize();
}
