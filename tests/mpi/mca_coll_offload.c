/* A collective component with a transport of its own, as hcoll and UCC have. Its MPI_Ibarrier sends nothing through
 * the PML, and ends after many passes of opal_progress. With TEST_OFFLOAD=copies it leaves MPI_COMM_WORLD alone. */
#include "ompi_config.h"

#include "ompi/communicator/communicator.h"
#include "ompi/mca/coll/coll.h"
#include "opal/runtime/opal_progress.h"

#define PASSES 100000

static ompi_request_t *pending;
static int passes_left;

static int progress(void)
{
    if (passes_left > 0 && --passes_left == 0) ompi_request_complete(pending, true);
    return 0;
}

static int free_request(ompi_request_t **request)
{
    OBJ_RELEASE(*request);
    *request = MPI_REQUEST_NULL;
    return OMPI_SUCCESS;
}

static int ibarrier(ompi_communicator_t *comm, ompi_request_t **request, mca_coll_base_module_t *module)
{
    *request = pending = OBJ_NEW(ompi_request_t);
    OMPI_REQUEST_INIT(pending, false);
    pending->req_type = OMPI_REQUEST_COLL;
    pending->req_state = OMPI_REQUEST_ACTIVE;
    pending->req_status.MPI_ERROR = MPI_SUCCESS;
    pending->req_free = free_request;
    passes_left = PASSES;
    return OMPI_SUCCESS;
}

static int enable(mca_coll_base_module_t *module, ompi_communicator_t *comm)
{
    return opal_progress_register(progress);
}

static int init_query(bool progress_threads, bool mpi_threads)
{
    return OMPI_SUCCESS;
}

static int close_component(void)
{
    opal_progress_unregister(progress);
    return OMPI_SUCCESS;
}

static mca_coll_base_module_t *comm_query(ompi_communicator_t *comm, int *priority)
{
    if (comm == MPI_COMM_WORLD && strcmp(getenv("TEST_OFFLOAD"), "copies") == 0) return NULL;
    mca_coll_base_module_t *module = OBJ_NEW(mca_coll_base_module_t);
    module->coll_module_enable = enable;
    module->coll_ibarrier = ibarrier;
    *priority = 90;
    return module;
}

const mca_coll_base_component_2_0_0_t mca_coll_offload_component = {
    .collm_version = {MCA_COLL_BASE_VERSION_2_0_0, .mca_component_name = "offload",
                      .mca_close_component = close_component},
    .collm_init_query = init_query,
    .collm_comm_query = comm_query,
};
