/* Tells the engine who can send on a communicator, so that only a member's death fails a receive from MPI_ANY_SOURCE.
 */
#include "pml.h"

/* MPI_Finalize waits for all connected processes, so a member that has gone while we receive has died. That does not
 * hold for sessions, or when the user has turned the wait off. */
static bool members_outlive_us(void)
{
    return ompi_mpi_state == OMPI_MPI_STATE_INIT_COMPLETED && !ompi_async_mpi_finalize;
}

/* A group as runs of consecutive ranks. Each array has room for the whole group. */
typedef struct {
    estafet_ranks *runs;
    job_name_t *jobs;
    size_t run_count;
    uint32_t *watched;
    size_t watched_count;
} members_t;

/* A launcher ends a whole job when one rank dies, and tells no other job. So one rank of each other job is watched,
 * and the local ranks, whose links cost little. */
static int list_members(ompi_communicator_t *comm, members_t *members)
{
    ompi_group_t *group = comm->c_remote_group;
    opal_process_name_t last = process_name(0, 0);
    uint32_t last_watched = ompi_process_info.my_name.jobid;
    for (int rank = 0; rank < group->grp_proc_count; rank++) {
        const opal_process_name_t name = member_name(group, rank);
        if (rank > 0 && name.jobid == last.jobid && name.vpid == last.vpid + 1) {
            members->runs[members->run_count - 1].count++;
        } else {
            job_name_t *job = members->jobs + members->run_count;
            *job = name_job(name.jobid);
            members->runs[members->run_count++] = (estafet_ranks){job->text, name.vpid, 1};
        }
        last = name;

        const bool is_new_job = name.jobid != ompi_process_info.my_name.jobid && name.jobid != last_watched;
        if (!members_outlive_us() || !(is_new_job || is_on_this_host(existing_member(group, rank)))) continue;
        if (is_new_job) last_watched = name.jobid;
        const int error = find_peer(comm, rank, members->watched + members->watched_count++);
        if (error != OMPI_SUCCESS) return error;
    }
    return OMPI_SUCCESS;
}

int declare_members(ompi_communicator_t *comm)
{
    const size_t size = (size_t)comm->c_remote_group->grp_proc_count;
    members_t members = {.runs = calloc(size, sizeof *members.runs),
                         .jobs = calloc(size, sizeof *members.jobs),
                         .watched = calloc(size, sizeof *members.watched)};
    int error =
        members.runs && members.jobs && members.watched ? list_members(comm, &members) : OMPI_ERR_OUT_OF_RESOURCE;
    if (error == OMPI_SUCCESS)
        error = started(estafet_declare_context(endpoint, comm->c_pml_comm->context, members.runs, members.run_count,
                                                members.watched, members.watched_count));
    if (error == OMPI_SUCCESS) __atomic_store_n(&comm->c_pml_comm->is_declared, true, __ATOMIC_RELAXED);
    free(members.runs);
    free(members.jobs);
    free(members.watched);
    return error;
}
