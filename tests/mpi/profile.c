/* Programs whose profiles are known. In each, the last rank sleeps for a second in all, and the others wait for it. */
#include "check.h"

enum { ROUNDS = 10, LEN = 1000 };
static char out[LEN], in[LEN];

/* So many short calls come first that calls are only sampled. The waits that follow must still be timed. */
static void be_late(void)
{
    for (int call = 0; call < 1000; call++) {
        MPI_Request request;
        MPI_Irecv(in, LEN, MPI_BYTE, rank, 1, WORLD, &request);
        MPI_Cancel(&request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    if (rank == size - 1) usleep(1000000 / ROUNDS);
}

/* Each rank passes on what it gets, so that most wait for a rank that is waiting itself. */
static void chain(void)
{
    for (int round = 0; round < ROUNDS; round++) {
        be_late();
        if (rank < size - 1) MPI_Recv(in, LEN, MPI_BYTE, rank + 1, 0, WORLD, MPI_STATUS_IGNORE);
        if (rank > 0) MPI_Send(out, LEN, MPI_BYTE, rank - 1, 0, WORLD);
    }
}

static void barriers(void)
{
    for (int round = 0; round < ROUNDS; round++) be_late(), MPI_Barrier(WORLD);
}

static void fences(void)
{
    MPI_Win window;
    char *memory;
    MPI_Win_allocate(LEN, 1, MPI_INFO_NULL, WORLD, &memory, &window);
    MPI_Win_fence(0, window);
    for (int round = 0; round < ROUNDS; round++) {
        be_late();
        MPI_Put(out, LEN, MPI_BYTE, (rank + 1) % size, 0, LEN, MPI_BYTE, window);
        MPI_Win_fence(0, window);
    }
    MPI_Win_free(&window);
}

int main(int argc, char **argv)
{
    const case_t cases[] = {CASE(chain), CASE(barriers), CASE(fences)};
    return run_case(argc, argv, cases, COUNT(cases));
}
