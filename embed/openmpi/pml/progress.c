/* Driving the host. Its own one-sided calls and non-blocking collectives, and other components' requests, advance
 * only in opal_progress, and a call of ours that finds its message ready would never get there by waiting. */
#include "request.h"

/* While the host has nothing open that we know of. */
#define CALLS_PER_PROGRESS 128
/* The end of one of a collective's messages reaches the next round through several of the host's callbacks, as in
 * MPI_Comm_idup, and each takes a pass of opal_progress. */
#define PASSES_PER_ROUND 8

mca_coll_base_module_t *collective_module;

/* All of these are read and written with relaxed atomics: an update that threads lose costs only time. */
int32_t calls_until_progress, collective_requests, foreign_waits, quiet_windows = 1;
static int32_t passes_due;
static enum { UNKNOWN, BY_MESSAGES, OFFLOADED } collectives;

#define LOAD(variable) __atomic_load_n(&variable, __ATOMIC_RELAXED)
#define STORE(variable, value) __atomic_store_n(&variable, value, __ATOMIC_RELAXED)

bool is_libnbc(const void *object)
{
    return strstr(((const opal_object_t *)object)->obj_class->cls_name, "_libnbc_") != NULL;
}

static bool uses_our_messages(const mca_coll_base_module_t *module)
{
    return is_libnbc(module) || module == collective_module;
}

/* hcoll and UCC have transports of their own, so we cannot see when one of their collectives is open. */
static void examine_collectives(void)
{
    const mca_coll_base_comm_coll_t *table = MPI_COMM_WORLD->c_coll;
    const bool by_messages =
        uses_our_messages(table->coll_ibarrier_module) && uses_our_messages(table->coll_ibcast_module) &&
        uses_our_messages(table->coll_iallreduce_module) && uses_our_messages(table->coll_iallgather_module) &&
        uses_our_messages(table->coll_ialltoall_module);
    STORE(collectives, by_messages ? BY_MESSAGES : OFFLOADED);
}

void note_collective_message(void)
{
    STORE(passes_due, PASSES_PER_ROUND);
    STORE(calls_until_progress, 0);
}

/* Negative tags are those of the host's collectives, which do not expect to be entered again in the middle of starting
 * a round. */
void note_start(int tag)
{
    if (tag >= MPI_ANY_TAG && concerns_host(tag)) drive_host(NULL);
    else if (is_collective_tag(tag)) note_collective_message();
}

bool drive_host(void *unused)
{
    (void)unused;
    if (LOAD(collectives) == UNKNOWN && ompi_mpi_state == OMPI_MPI_STATE_INIT_COMPLETED) examine_collectives();
    if (LOAD(passes_due) > 0) STORE(passes_due, LOAD(passes_due) - 1);
    opal_progress();
    const bool must_spin =
        has_host_windows() || LOAD(passes_due) > 0 || LOAD(foreign_waits) > 0 || LOAD(collectives) == OFFLOADED;
    const bool is_due_again =
        must_spin || LOAD(collective_requests) > 0 || ompi_mpi_state == OMPI_MPI_STATE_INIT_STARTED;
    STORE(calls_until_progress, is_due_again ? 0 : CALLS_PER_PROGRESS);
    return must_spin;
}
