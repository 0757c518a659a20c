/* Processes and communicators. A process's address is kept from when it is first named. */
#include "pml_estafet.h"

#include "ompi/mca/pml/base/base.h"
#include "opal/class/opal_hash_table.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* The engine's numbers, by job and rank. */
static opal_hash_table_t peers;
/* The contexts that are digests, and in use. */
static opal_hash_table_t digests;
static bool has_joined;

void peers_init(void)
{
    OBJ_CONSTRUCT(&peers, opal_hash_table_t);
    opal_hash_table_init(&peers, 64);
    OBJ_CONSTRUCT(&digests, opal_hash_table_t);
    opal_hash_table_init(&digests, 64);
    has_joined = false;
}

void peers_fini(void)
{
    OBJ_DESTRUCT(&peers);
    OBJ_DESTRUCT(&digests);
}

/* Without a `peer` it only takes note of the process. */
static int fetch_peer(ompi_proc_t *proc, uint32_t *peer)
{
    const opal_process_name_t *name = &proc->super.proc_name;
    if (estafet_find_peer(endpoint, name_job(name->jobid).text, name->vpid, peer) == ESTAFET_OK) return OMPI_SUCCESS;
    print_error("%s", estafet_last_error());
    /* Now the host may say which PML that rank has chosen. Its check trusts the store, so it decides nothing. */
    mca_pml_base_pml_check_selected("estafet", &proc, 1);
    return OMPI_ERR_UNREACH;
}

static uint64_t key_of(const ompi_proc_t *proc)
{
    return (uint64_t)proc->super.proc_name.jobid << 32 | proc->super.proc_name.vpid;
}

static int resolve_proc(ompi_proc_t *proc, uint32_t *peer)
{
    void *known;
    int error = OMPI_SUCCESS;
    pthread_mutex_lock(&lock);
    if (opal_hash_table_get_value_uint64(&peers, key_of(proc), &known) == OPAL_SUCCESS)
        *peer = (uint32_t)(uintptr_t)known;
    else if ((error = fetch_peer(proc, peer)) == OMPI_SUCCESS)
        opal_hash_table_set_value_uint64(&peers, key_of(proc), (void *)(uintptr_t)*peer);
    pthread_mutex_unlock(&lock);
    return error;
}

int resolve_rank(ompi_communicator_t *comm, int rank)
{
    uint32_t peer;
    int error = resolve_proc(ompi_comm_peer_lookup(comm, rank), &peer);
    /* Release, with the acquire in cached_peer. */
    if (error == OMPI_SUCCESS) __atomic_store_n(comm->c_pml_comm->peers + rank, peer + 1, __ATOMIC_RELEASE);
    return error;
}

/* Local processes are surveyed at once, because their number decides how we wait. Rank 0 is too: the other PMLs
 * compare their choice with its, so every disagreement is found at start-up. */
int add_procs(ompi_proc_t **procs, size_t count)
{
    const opal_process_name_t first = {OMPI_PROC_MY_NAME->jobid, 0};
    int error = fetch_peer((ompi_proc_t *)ompi_proc_for_name(first), NULL);
    for (size_t i = 0; i < count && error == OMPI_SUCCESS; i++)
        if (OPAL_PROC_ON_LOCAL_NODE(procs[i]->super.proc_flags)) error = fetch_peer(procs[i], NULL);
    if (error != OMPI_SUCCESS || has_joined || (has_joined = estafet_join(endpoint) == ESTAFET_OK)) return error;
    print_error("%s", estafet_last_error());
    return OMPI_ERR_UNREACH;
}

int del_procs(ompi_proc_t **procs, size_t count)
{
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < count; i++) opal_hash_table_remove_value_uint64(&peers, key_of(procs[i]));
    pthread_mutex_unlock(&lock);
    return OMPI_SUCCESS;
}

#if OMPI_MAJOR_VERSION >= 5

/* A communicator that is made from a group has an index of each rank's own, and 128 bits that all share. The launcher
 * counts the first half in 32 bits, so that serves as it is while the second is zero. Otherwise a digest must do. */
static uint32_t context_of(const ompi_communicator_t *comm)
{
    if (OMPI_COMM_IS_GLOBAL_INDEX(comm)) return comm->c_index;
    const uint64_t base = comm->c_contextid.cid_base, sub = comm->c_contextid.cid_sub.u64, odd = 0x9e3779b97f4a7c15u;
    if (sub == 0 && base <= UINT32_MAX) return MOST_CONTEXTS | (uint32_t)base % MOST_CONTEXTS;
    return 2 * MOST_CONTEXTS | (uint32_t)(((base * odd ^ base >> 32) + sub) * odd >> 33);
}

#else

static uint32_t context_of(const ompi_communicator_t *comm)
{
    return comm->c_contextid;
}

#endif

/* Two communicators of one rank must never share a context. */
static bool reserve(uint32_t context)
{
    if (context < MOST_CONTEXTS) return true;
    pthread_mutex_lock(&lock);
    const bool is_free = opal_hash_table_get_value_uint32(&digests, context, &(void *){NULL}) != OPAL_SUCCESS;
    opal_hash_table_set_value_uint32(&digests, context, NULL);
    pthread_mutex_unlock(&lock);
    if (!is_free)
        print_error("two communicators that were made from groups have one context by chance; run the job again");
    return is_free;
}

int add_comm(ompi_communicator_t *comm)
{
    const uint32_t context = context_of(comm);
    if (!reserve(context)) return OMPI_ERR_OUT_OF_RESOURCE;
    comm->c_pml_comm =
        calloc(1, sizeof *comm->c_pml_comm + (size_t)comm->c_remote_group->grp_proc_count * sizeof(uint32_t));
    if (comm->c_pml_comm == NULL) return OMPI_ERR_OUT_OF_RESOURCE;
    comm->c_pml_comm->context = context;
    return OMPI_SUCCESS;
}

int del_comm(ompi_communicator_t *comm)
{
    /* Requests hold their communicators, so this one goes only when the library is being taken apart. */
    finalizing |= comm == MPI_COMM_WORLD;
    if (endpoint != NULL && comm->c_pml_comm != NULL) {
        estafet_discard_context(endpoint, comm->c_pml_comm->context);
        pthread_mutex_lock(&lock);
        opal_hash_table_remove_value_uint32(&digests, comm->c_pml_comm->context);
        pthread_mutex_unlock(&lock);
    }
    free(comm->c_pml_comm);
    comm->c_pml_comm = NULL;
    return OMPI_SUCCESS;
}
