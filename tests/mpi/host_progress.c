/* Field case 59: while Open MPI has work of its own open, every call drives it and no wait sleeps through it. */
#define _GNU_SOURCE
#include <dlfcn.h>

#include "check.h"

static int passes;

static int count_pass(void)
{
    passes++;
    return 0;
}

static void watch_progress(const char *function)
{
    ((int (*)(int (*)(void)))dlsym(RTLD_DEFAULT, function))(count_pass);
}

#define DRIVES(call) (passes = 0, call, CHECK(passes > 0))

/* None of these calls has to wait: rank 1 has sent all that they need. */
static void check_each_call(void)
{
    int done;
    MPI_Request request;
    MPI_Probe(1, 4, WORLD, MPI_STATUS_IGNORE);
    watch_progress("opal_progress_register");
    DRIVES(MPI_Iprobe(1, 1, WORLD, &done, MPI_STATUS_IGNORE));
    DRIVES(MPI_Probe(1, 1, WORLD, MPI_STATUS_IGNORE));
    DRIVES(MPI_Recv(NULL, 0, MPI_INT, 1, 1, WORLD, MPI_STATUS_IGNORE));
    DRIVES(MPI_Irecv(NULL, 0, MPI_INT, 1, 2, WORLD, &request));
    DRIVES(MPI_Wait(&request, MPI_STATUS_IGNORE));
    DRIVES(MPI_Irecv(NULL, 0, MPI_INT, 1, MPI_ANY_TAG, WORLD, &request));
    DRIVES(MPI_Test(&request, &done, MPI_STATUS_IGNORE));
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Recv(NULL, 0, MPI_INT, 1, 4, WORLD, MPI_STATUS_IGNORE);
    DRIVES(MPI_Send(NULL, 0, MPI_INT, 1, 5, WORLD));
    DRIVES(MPI_Isend(NULL, 0, MPI_INT, 1, 6, WORLD, &request));
    DRIVES(MPI_Waitall(1, &request, MPI_STATUSES_IGNORE));
    watch_progress("opal_progress_unregister");
    MPI_Send(NULL, 0, MPI_INT, 1, 7, WORLD);
}

static void exchange(void)
{
    if (rank == 0) return check_each_call();
    for (int tag = 1; tag <= 4; tag++) MPI_Send(NULL, 0, MPI_INT, 0, tag, WORLD);
    for (int tag = 5; tag <= 7; tag++) MPI_Recv(NULL, 0, MPI_INT, 0, tag, WORLD, MPI_STATUS_IGNORE);
}

static void open_window(void)
{
    static long cell;
    MPI_Win window;
    MPI_Win_create(&cell, sizeof cell, sizeof cell, MPI_INFO_NULL, WORLD, &window);
    exchange();
    MPI_Win_free(&window);
}

/* Rank 1 joins the collective last, so it stays open on rank 0. */
static void open_collective(void)
{
    MPI_Request request;
    if (rank == 1) exchange();
    MPI_Ibarrier(WORLD, &request);
    if (rank == 0) exchange();
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

/* Under mca_coll_offload. A wait that slept between passes would meet the watchdog. */
static void offloaded_wait(void)
{
    MPI_Comm copy;
    MPI_Request request;
    MPI_Comm_dup(WORLD, &copy);
    MPI_Ibarrier(copy, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Comm_free(&copy);
}

int main(int argc, char **argv)
{
    const case_t cases[] = {CASE(open_window), CASE(open_collective), CASE(offloaded_wait)};
    return run_case(argc, argv, cases, COUNT(cases));
}
