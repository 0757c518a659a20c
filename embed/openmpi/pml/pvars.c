/* Our counters as performance variables of MPI_T. They are zero while there is no endpoint. */
#include "pml.h"

#define FLAGS (MCA_BASE_PVAR_FLAG_READONLY | MCA_BASE_PVAR_FLAG_CONTINUOUS)

/* As ob1 has them: one length for each rank of a communicator. */
static const struct {
    const char *name, *help;
} queues[] = {
    [ESTAFET_QUEUE_POSTED] = {"posted_recvq_length", "For each rank of a communicator, the receives that wait for it"},
    [ESTAFET_QUEUE_UNEXPECTED] = {"unexpected_msgq_length",
                                  "For each rank of a communicator, its messages that wait for a receive"},
};

static int read_counter(const mca_base_pvar_t *pvar, void *value, void *unused)
{
    (void)unused;
    *(unsigned long long *)value = estafet_read_counter(endpoint, (uintptr_t)pvar->ctx);
    return OMPI_SUCCESS;
}

static int bind_queue(mca_base_pvar_t *pvar, unsigned event, void *comm, int *count)
{
    (void)pvar;
    if (event == MCA_BASE_PVAR_HANDLE_BIND) *count = ((ompi_communicator_t *)comm)->c_remote_group->grp_proc_count;
    return OMPI_SUCCESS;
}

static int read_queue(const mca_base_pvar_t *pvar, void *lengths, void *object)
{
    const ompi_communicator_t *comm = object;
    /* Without an endpoint, the communicator is another PML's. */
    if (endpoint == NULL || comm->c_pml_comm == NULL) return OMPI_ERR_NOT_AVAILABLE;
    estafet_queue_lengths(endpoint, (uint32_t)(uintptr_t)pvar->ctx, comm->c_pml_comm->context, lengths,
                          (uint32_t)comm->c_remote_group->grp_proc_count);
    return OMPI_SUCCESS;
}

void register_queues(const char *owner)
{
    for (uintptr_t i = 0; i < sizeof queues / sizeof *queues; i++)
        mca_base_pvar_register("ompi", "pml", owner, queues[i].name, queues[i].help, OPAL_INFO_LVL_4,
                               MCA_BASE_PVAR_CLASS_SIZE, MCA_BASE_VAR_TYPE_UNSIGNED_INT, NULL, MPI_T_BIND_MPI_COMM,
                               FLAGS | MCA_BASE_PVAR_FLAG_IWG, read_queue, NULL, bind_queue, (void *)i);
}

void register_counters(void)
{
    const estafet_counter *counter;
    for (uintptr_t i = 0; (counter = estafet_describe_counter(i)); i++)
        mca_base_component_pvar_register(component, counter->name, counter->help, OPAL_INFO_LVL_4,
                                         counter->is_total ? MCA_BASE_PVAR_CLASS_COUNTER : MCA_BASE_PVAR_CLASS_LEVEL,
                                         MCA_BASE_VAR_TYPE_UNSIGNED_LONG_LONG, NULL, MPI_T_BIND_NO_OBJECT, FLAGS,
                                         read_counter, NULL, NULL, (void *)i);
}
