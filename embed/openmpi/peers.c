/* Processes and communicators. A process's address is kept from when it is first named. */
#include "pml_estafet.h"

#include "ompi/mca/pml/base/base.h"
#include "opal/class/opal_hash_table.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* The engine's numbers, by job and rank. */
static opal_hash_table_t peers;

void peers_init(void)
{
    OBJ_CONSTRUCT(&peers, opal_hash_table_t);
    opal_hash_table_init(&peers, 64);
}

void peers_fini(void)
{
    OBJ_DESTRUCT(&peers);
}

/* Without a `peer` it only takes note of the process. */
static int fetch_peer(ompi_proc_t *proc, uint32_t *peer)
{
    const opal_process_name_t *name = &proc->super.proc_name;
    if (estafet_find_peer(endpoint, name_job(name->jobid).text, name->vpid, peer) == ESTAFET_OK) return OMPI_SUCCESS;
    complain("%s", estafet_last_error());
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
    /* Release, with the acquire in knows_peer. */
    if (error == OMPI_SUCCESS) __atomic_store_n((uint32_t *)comm->c_pml_comm + rank, peer + 1, __ATOMIC_RELEASE);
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
    return error;
}

int del_procs(ompi_proc_t **procs, size_t count)
{
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < count; i++) opal_hash_table_remove_value_uint64(&peers, key_of(procs[i]));
    pthread_mutex_unlock(&lock);
    return OMPI_SUCCESS;
}

int add_comm(ompi_communicator_t *comm)
{
    comm->c_pml_comm = calloc((size_t)comm->c_remote_group->grp_proc_count + 1, sizeof(uint32_t));
    if (comm->c_pml_comm == NULL) return OMPI_ERR_OUT_OF_RESOURCE;
    if (comm != MPI_COMM_WORLD || estafet_join(endpoint) == ESTAFET_OK) return OMPI_SUCCESS;
    complain("%s", estafet_last_error());
    return OMPI_ERR_UNREACH;
}

int del_comm(ompi_communicator_t *comm)
{
    /* Requests hold their communicators, so this one goes only when the library is being taken apart. */
    finalizing |= comm == MPI_COMM_WORLD;
    free(comm->c_pml_comm);
    comm->c_pml_comm = NULL;
    if (endpoint != NULL) estafet_discard_context(endpoint, comm->c_contextid);
    return OMPI_SUCCESS;
}
