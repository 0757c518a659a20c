/* A collective component that waits for a message in its module_enable, as those do that exchange
 * addresses there. During MPI_Comm_dup that runs inside one of Open MPI's own waits.
 * TEST_NESTED_WAIT=request waits on a request, and anything else in a blocking receive. */
#include "ompi_config.h"

#include <stdio.h>
#include <unistd.h>

#include "ompi/communicator/communicator.h"
#include "ompi/mca/coll/coll.h"
#include "ompi/mca/pml/pml.h"

#define TAG 4711

static int enable(mca_coll_base_module_t *module, ompi_communicator_t *comm)
{
    int other = 1 - ompi_comm_rank(comm), mine = ompi_comm_rank(comm), theirs = -1, error;
    ompi_request_t *request;
    /* Rank 0 must really have to wait. */
    if (mine == 1) usleep(10000);
    if ((error = MCA_PML_CALL(send(&mine, 1, MPI_INT, other, TAG, MCA_PML_BASE_SEND_STANDARD, MPI_COMM_WORLD))))
        return error;
    if (strcmp(getenv("TEST_NESTED_WAIT"), "request") != 0)
        error = MCA_PML_CALL(recv(&theirs, 1, MPI_INT, other, TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE));
    else if (!(error = MCA_PML_CALL(irecv(&theirs, 1, MPI_INT, other, TAG, MPI_COMM_WORLD, &request))))
        error = ompi_request_wait(&request, MPI_STATUS_IGNORE);
    if (error == OMPI_SUCCESS && theirs == other) puts("nested wait ended");
    fflush(stdout);
    return error;
}

static int init_query(bool progress_threads, bool mpi_threads)
{
    return OMPI_SUCCESS;
}

static mca_coll_base_module_t *comm_query(ompi_communicator_t *comm, int *priority)
{
    if (comm == MPI_COMM_WORLD || ompi_comm_size(comm) != 2) return NULL;
    mca_coll_base_module_t *module = OBJ_NEW(mca_coll_base_module_t);
    module->coll_module_enable = enable;
    *priority = 1;
    return module;
}

const mca_coll_base_component_2_0_0_t mca_coll_nested_component = {
    .collm_version = {MCA_COLL_BASE_VERSION_2_0_0, .mca_component_name = "nested"},
    .collm_init_query = init_query,
    .collm_comm_query = comm_query,
};
