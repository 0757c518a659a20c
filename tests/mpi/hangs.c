/* Programs that hang, as people's do. Each rank prints its pid first. */
#include "check.h"

enum { LONG = 1 << 20 };
static char out[LONG] = "the payload", in[LONG];

static void announce(void)
{
    MPI_Barrier(WORLD);
    printf("rank %d has pid %d\n", rank, getpid());
    fflush(stdout);
}

static void wrong_tag(void)
{
    announce();
    if (rank == 0) MPI_Send(out, 100, MPI_BYTE, 1, 41, WORLD);
    MPI_Recv(in, 100, MPI_BYTE, 1 - rank, 42 + !rank, WORLD, MPI_STATUS_IGNORE);
}

static void wrong_communicator(void)
{
    MPI_Comm other;
    MPI_Comm_dup(WORLD, &other);
    MPI_Comm_set_name(other, "halo");
    announce();
    if (rank == 0) MPI_Send(out, 100, MPI_BYTE, 1, 5, other);
    else MPI_Probe(0, 5, WORLD, MPI_STATUS_IGNORE);
}

static void head_to_head(void)
{
    announce();
    MPI_Send(out, LONG, MPI_BYTE, (rank + 1) % size, 7, WORLD);
}

/* Rank 1 never comes to the barrier. */
static void absentee(void)
{
    announce();
    while (rank == 1) pause();
    MPI_Barrier(WORLD);
}

static void wrong_collective(void)
{
    announce();
    if (rank == 0) MPI_Bcast(out, 8, MPI_BYTE, 0, WORLD);
    if (rank == 0) MPI_Recv(in, 8, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, MPI_STATUS_IGNORE);
    else MPI_Barrier(WORLD);
}

/* Rank 0 keeps a lock while it waits for rank 1, which wants that lock first. */
static void kept_lock(void)
{
    MPI_Win window;
    MPI_Win_create(in, LONG, 1, MPI_INFO_NULL, WORLD, &window);
    if (rank == 0) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
    announce();
    if (rank == 1) MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
    MPI_Barrier(WORLD);
}

int main(int argc, char **argv)
{
    const case_t cases[] = {CASE(wrong_tag), CASE(wrong_communicator), CASE(head_to_head),
                            CASE(absentee),  CASE(wrong_collective),   CASE(kept_lock)};
    return run_case(argc, argv, cases, COUNT(cases));
}
