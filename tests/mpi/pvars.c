/* Performance variables, as a tool reads them. The first argument says whether it starts MPI_T before MPI. */
#include "check.h"

static MPI_T_pvar_session session;

static MPI_T_pvar_handle handle_of(const char *name, int class, int expected)
{
    int index, count;
    MPI_Comm comm = WORLD;
    MPI_T_pvar_handle handle;
    CHECK(MPI_T_pvar_get_index(name, class, &index) == MPI_SUCCESS);
    CHECK(MPI_T_pvar_handle_alloc(session, index, &comm, &handle, &count) == MPI_SUCCESS && count == expected);
    return handle;
}

static void check_queue(const char *name, unsigned of_other)
{
    unsigned lengths[2] = {9, 9};
    CHECK(MPI_T_pvar_read(session, handle_of(name, MPI_T_PVAR_CLASS_SIZE, 2), lengths) == MPI_SUCCESS);
    CHECK(lengths[rank] == 0 && lengths[1 - rank] == of_other);
}

int main(int argc, char **argv)
{
    const bool is_early = strcmp(argv[1], "early") == 0;
    int provided;
    if (is_early) MPI_T_init_thread(MPI_THREAD_SINGLE, &provided);
    MPI_Init(&argc, &argv);
    if (!is_early) MPI_T_init_thread(MPI_THREAD_SINGLE, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_T_pvar_session_create(&session);
    const MPI_T_pvar_handle sends = handle_of("pml_estafet_eager_sends", MPI_T_PVAR_CLASS_COUNTER, 1);

    MPI_Request receives[2];
    for (int n = 0; n < 2; n++) MPI_Irecv(NULL, 0, MPI_BYTE, 1 - rank, 9, WORLD, receives + n);
    for (int tag = 0; tag < 4; tag++) MPI_Send(NULL, 0, MPI_BYTE, 1 - rank, tag, WORLD);
    MPI_Recv(NULL, 0, MPI_BYTE, 1 - rank, 3, WORLD, MPI_STATUS_IGNORE);
    check_queue("pml_estafet_unexpected_msgq_length", 3);
    check_queue("pml_ob1_unexpected_msgq_length", 3);
    check_queue("pml_estafet_posted_recvq_length", 2);
    check_queue("pml_ob1_posted_recvq_length", 2);
    unsigned long long count;
    CHECK(MPI_T_pvar_read(session, sends, &count) == MPI_SUCCESS && count == 4);

    for (int n = 0; n < 2; n++) MPI_Cancel(receives + n);
    MPI_Waitall(2, receives, MPI_STATUSES_IGNORE);
    for (int tag = 0; tag < 3; tag++) MPI_Recv(NULL, 0, MPI_BYTE, 1 - rank, tag, WORLD, MPI_STATUS_IGNORE);
    MPI_T_pvar_session_free(&session);
    MPI_T_finalize();
    return MPI_Finalize();
}
