/* Sessions, twice over, with communicators that are made from groups and others that are made from those. */
#include "check.h"

static void swap_on(MPI_Comm comm, int seed)
{
    static char in[LONGEST];
    int sum = 0;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    char *out = filled(seed + rank, LONGEST);
    MPI_Sendrecv(out, LONGEST, MPI_BYTE, (rank + 1) % size, 0, in, LONGEST, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, comm,
                 MPI_STATUS_IGNORE);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, comm);
    CHECK(holds(in, seed + (rank + size - 1) % size, LONGEST) && sum == size * (size - 1) / 2);
    free(out);
}

/* PMIx's server takes a rank that finalizes for one that has left the fence of a faster rank's next session, and the
 * job then hangs on any PML. So no rank begins again before all have finalized. */
static void await_all_finalized(void)
{
    char name[16];
    snprintf(name, sizeof name, "%d", rank);
    raise_flag(name);
    for (int other = 0; other < size; other++) {
        snprintf(name, sizeof name, "%d", other);
        await_flag(name);
    }
}

int main(void)
{
    for (int round = 0; round < 2; round++) {
        MPI_Session session;
        MPI_Group all, own;
        MPI_Comm comms[4], alone = MPI_COMM_NULL;
        MPI_Request strays[4];
        MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
        MPI_Group_from_session_pset(session, "mpi://WORLD", &all);
        MPI_Group_from_session_pset(session, "mpi://SELF", &own);
        MPI_Group_rank(all, &rank);
        /* It puts rank 0's own numbers for the others out of step. */
        if (rank == 0) MPI_Comm_create_from_group(own, "alone", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &alone);
        MPI_Comm_create_from_group(all, "first", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, comms);
        MPI_Comm_create_from_group(all, "second", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, comms + 1);
        MPI_Comm_dup(comms[0], comms + 2);
        MPI_Comm_split(comms[1], 0, -rank, comms + 3);
        for (int at = COUNT(comms) - 1; at >= 0; at--) {
            swap_on(comms[at], at);
            MPI_Barrier(comms[at]);
            MPI_Irecv(NULL, 0, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, comms[at], strays + at);
        }
        for (int at = 0; at < COUNT(comms); at++) {
            MPI_Cancel(strays + at);
            MPI_Wait(strays + at, MPI_STATUS_IGNORE);
            MPI_Comm_free(comms + at);
        }
        if (alone != MPI_COMM_NULL) MPI_Comm_free(&alone);
        MPI_Group_free(&all), MPI_Group_free(&own);
        MPI_Session_finalize(&session);
        if (round == 0) await_all_finalized();
    }
    return 0;
}
