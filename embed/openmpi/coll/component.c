/* Selection. It depends only on what all ranks of a communicator have in common. */
#include "coll.h"

EXPORTED mca_coll_base_component_t mca_coll_estafet_component;

/* Above `tuned` and `han`, and below the libraries that offload collectives where a site has them. */
static int priority = 42;

static int register_all(void)
{
    return register_priority(&mca_coll_estafet_component.collm_version, &priority);
}

static int enable(MODULE, ompi_communicator_t *comm)
{
    (void)comm;
    return OMPI_SUCCESS;
}

/* A user who has chosen among the host's algorithms gets them. */
static bool has_dynamic_rules(void)
{
    const bool *value;
    const int index = mca_base_var_find("ompi", "coll", "tuned", "use_dynamic_rules");
    return index >= 0 && mca_base_var_get_value(index, &value, NULL, NULL) == OMPI_SUCCESS && *value;
}

static int init_query(bool progress_threads, bool mpi_threads)
{
    (void)progress_threads, (void)mpi_threads;
    if (endpoint == NULL || has_dynamic_rules()) return OMPI_ERR_NOT_AVAILABLE;
    if (collective_module != NULL) return OMPI_SUCCESS;
    /* It has no state, and lasts as long as this library does. */
    collective_module = new_object(&mca_coll_base_module_t_class, 0);
    if (collective_module == NULL) return OMPI_ERR_OUT_OF_RESOURCE;
    collective_module->coll_module_enable = enable;
    provide_blocks(collective_module);
    provide_reductions(collective_module);
    return OMPI_SUCCESS;
}

static mca_coll_base_module_t *comm_query(ompi_communicator_t *comm, int *bid)
{
    if (comm->c_flags & OMPI_COMM_INTER || size_of(comm) == 1 || priority < 0) return NULL;
    *bid = priority;
    retain(collective_module);
    return collective_module;
}

static __attribute__((constructor)) void define_component(void)
{
    mca_coll_base_component_t *it = &mca_coll_estafet_component;
    name_component(&it->collm_version, "ompi", "coll", 2, OMPI_MAJOR_VERSION >= 5 ? 4 : 0);
    it->collm_version.mca_register_component_params = register_all;
    it->collm_init_query = init_query;
    it->collm_comm_query = comm_query;
}
