/* Processes and communicators. A process's address is kept from when it is first named. */
#include "pml_estafet.h"

#include "ompi/mca/pml/base/base.h"
#include "opal/class/opal_hash_table.h"
#include "opal/mca/pmix/pmix.h"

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

void name_process(const opal_process_name_t *name, char *role, size_t size)
{
    if (name->jobid == OMPI_PROC_MY_NAME->jobid) snprintf(role, size, "rank %u", name->vpid);
    else snprintf(role, size, "rank %u of job %u", name->vpid, name->jobid);
}

int publish_address(void)
{
    size_t len;
    int error;
    void *address = (void *)estafet_address(endpoint, &len);
    OPAL_MODEX_SEND(error, OPAL_PMIX_GLOBAL, &component->pmlm_version, address, len);
    if (error != OPAL_SUCCESS) complain("the launcher did not take this rank's address (%s)", opal_strerror(error));
    return error;
}

static int fetch_peer(opal_process_name_t *name, uint32_t *peer)
{
    char role[64], why[ESTAFET_TEXT_SIZE];
    uint8_t *address = NULL;
    size_t len = 0;
    int error;
    name_process(name, role, sizeof role);
    OPAL_MODEX_RECV(error, &component->pmlm_version, name, &address, &len);
    if (error != OPAL_SUCCESS || address == NULL) {
        complain("%s has published no address (%s); every rank must run with `--mca pml estafet`", role,
                 opal_strerror(error));
        return OMPI_ERR_UNREACH;
    }
    bool added = estafet_add_peer(endpoint, role, address, len, peer, why);
    if (!added) complain("%s", why);
    free(address);
    return added ? OMPI_SUCCESS : OMPI_ERR_UNREACH;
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
    else if ((error = fetch_peer(&proc->super.proc_name, peer)) == OMPI_SUCCESS)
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

/* Local processes are surveyed at once, because their number decides how we wait. */
int add_procs(ompi_proc_t **procs, size_t count)
{
    int error = count ? mca_pml_base_pml_check_selected("estafet", procs, count) : OMPI_SUCCESS;
    for (size_t i = 0; i < count && error == OMPI_SUCCESS; i++)
        if (OPAL_PROC_ON_LOCAL_NODE(procs[i]->super.proc_flags)) error = fetch_peer(&procs[i]->super.proc_name, NULL);
    return error;
}

int del_procs(ompi_proc_t **procs, size_t count)
{
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < count; i++) opal_hash_table_remove_value_uint64(&peers, key_of(procs[i]));
    pthread_mutex_unlock(&lock);
    return OMPI_SUCCESS;
}

static int meet_everybody(ompi_communicator_t *comm)
{
    char why[ESTAFET_TEXT_SIZE];
    const int size = ompi_comm_size(comm);
    uint32_t *all = calloc((size_t)size, sizeof *all);
    int error = all ? OMPI_SUCCESS : OMPI_ERR_OUT_OF_RESOURCE;
    for (int rank = 0; rank < size && error == OMPI_SUCCESS; rank++) error = find_peer(comm, rank, all + rank);
    if (error == OMPI_SUCCESS && estafet_preconnects(endpoint) &&
        !estafet_connect_all(endpoint, all, (size_t)size, why)) {
        complain("%s", why);
        error = OMPI_ERR_UNREACH;
    }
    free(all);
    return error;
}

int add_comm(ompi_communicator_t *comm)
{
    comm->c_pml_comm = calloc((size_t)comm->c_remote_group->grp_proc_count + 1, sizeof(uint32_t));
    if (comm->c_pml_comm == NULL) return OMPI_ERR_OUT_OF_RESOURCE;
    const bool meets = comm == MPI_COMM_WORLD && (estafet_preconnects(endpoint) || estafet_surveys(endpoint));
    return meets ? meet_everybody(comm) : OMPI_SUCCESS;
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
