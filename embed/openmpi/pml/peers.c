/* Processes and communicators. A process's address is kept from when it is first named. */
#include "pml.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* The engine's numbers, by job and rank. */
static opal_hash_table_t *peers;
/* The contexts that are digests, and in use. */
static opal_hash_table_t *digests;
static bool has_joined;

bool peers_init(void)
{
    has_joined = false;
    peers = new_hash_table();
    digests = new_hash_table();
    return peers != NULL && digests != NULL;
}

void peers_fini(void)
{
    delete_object(peers);
    delete_object(digests);
}

/* Without a `peer` it only takes note of the process. */
static int fetch_peer(opal_process_name_t name, uint32_t *peer)
{
    if (estafet_find_peer(endpoint, name_job(name.jobid).text, name.vpid, peer) == ESTAFET_OK) return OMPI_SUCCESS;
    print_error("%s", estafet_last_error());
    /* Now the host may say which PML that rank has chosen. Its check trusts the store, so it decides nothing. */
    mca_pml_base_pml_check_selected("estafet", &(ompi_proc_t *){ompi_proc_for_name(name)}, 1);
    return OMPI_ERR_UNREACH;
}

static uint64_t key_of(opal_process_name_t name)
{
    return (uint64_t)name.jobid << 32 | name.vpid;
}

static int resolve_name(opal_process_name_t name, uint32_t *peer)
{
    void *known;
    int error = OMPI_SUCCESS;
    pthread_mutex_lock(&lock);
    if (opal_hash_table_get_value_uint64(peers, key_of(name), &known) == OMPI_SUCCESS)
        *peer = (uint32_t)(uintptr_t)known;
    else if ((error = fetch_peer(name, peer)) == OMPI_SUCCESS)
        opal_hash_table_set_value_uint64(peers, key_of(name), (void *)(uintptr_t)*peer);
    pthread_mutex_unlock(&lock);
    return error;
}

int resolve_rank(ompi_communicator_t *comm, int rank)
{
    uint32_t peer;
    int error = resolve_name(member_name(comm->c_remote_group, rank), &peer);
    /* Release, with the acquire in cached_peer. */
    if (error == OMPI_SUCCESS) __atomic_store_n(comm->c_pml_comm->peers + rank, peer + 1, __ATOMIC_RELEASE);
    return error;
}

/* Local processes are surveyed at once, because their number decides how we wait. Rank 0 is too: the other PMLs
 * compare their choice with its, so every disagreement is found at start-up. */
int add_procs(ompi_proc_t **procs, size_t count)
{
    int error = fetch_peer(process_name(ompi_process_info.my_name.jobid, 0), NULL);
    for (size_t i = 0; i < count && error == OMPI_SUCCESS; i++)
        if (is_on_this_host(procs[i])) error = fetch_peer(procs[i]->proc_name, NULL);
    if (error != OMPI_SUCCESS || has_joined || (has_joined = estafet_join(endpoint) == ESTAFET_OK)) return error;
    print_error("%s", estafet_last_error());
    return OMPI_ERR_UNREACH;
}

int del_procs(ompi_proc_t **procs, size_t count)
{
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < count; i++) opal_hash_table_remove_value_uint64(peers, key_of(procs[i]->proc_name));
    pthread_mutex_unlock(&lock);
    return OMPI_SUCCESS;
}

#if OMPI_MAJOR_VERSION >= 5

/* A communicator that is made from a group has an index of each rank's own, and 128 bits that all share. The launcher
 * counts the first half in 32 bits, so that serves as it is while the second is zero. Otherwise a digest must do. */
static uint32_t context_of(const ompi_communicator_t *comm)
{
    if (comm->c_flags & OMPI_COMM_GLOBAL_INDEX) return comm->c_index;
    const uint64_t base = comm->cid_base, sub = comm->cid_sub, odd = 0x9e3779b97f4a7c15u;
    if (sub == 0 && base <= UINT32_MAX) return MOST_CONTEXTS | (uint32_t)base % MOST_CONTEXTS;
    return 2 * MOST_CONTEXTS | (uint32_t)(((base * odd ^ base >> 32) + sub) * odd >> 33);
}

#else

static uint32_t context_of(const ompi_communicator_t *comm)
{
    return comm->c_index;
}

#endif

/* Two communicators of one rank must never share a context. */
static bool reserve(uint32_t context)
{
    if (context < MOST_CONTEXTS) return true;
    pthread_mutex_lock(&lock);
    const bool is_free = opal_hash_table_get_value_uint64(digests, context, &(void *){NULL}) != OMPI_SUCCESS;
    opal_hash_table_set_value_uint64(digests, context, NULL);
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
    list_communicator(comm);
    if (endpoint != NULL) estafet_name_contexts(endpoint, name_context, NULL);
    return OMPI_SUCCESS;
}

static bool find_member(void *comm, uint32_t rank, uint32_t *peer)
{
    return find_peer(comm, (int)rank, peer) == OMPI_SUCCESS;
}

estafet_team *make_team(ompi_communicator_t *comm)
{
    const estafet_team_options options = {comm->c_pml_comm->context, (uint32_t)comm->c_my_rank,
                                          (uint32_t)comm->c_local_group->grp_proc_count, find_member, comm};
    estafet_team *team = NULL, *known = NULL;
    estafet_create_team(endpoint, &options, &team);
    /* Release and acquire, with `team_of` and with another thread that is here for the same communicator. */
    if (__atomic_compare_exchange_n(&comm->c_pml_comm->team, &known, team, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
        return team;
    estafet_free_team(team);
    return known;
}

int del_comm(ompi_communicator_t *comm)
{
    /* Requests hold their communicators, so this one goes only when the library is being taken apart. */
    finalizing |= comm == MPI_COMM_WORLD;
    if (endpoint != NULL && comm->c_pml_comm != NULL) {
        estafet_discard_context(endpoint, comm->c_pml_comm->context);
        pthread_mutex_lock(&lock);
        opal_hash_table_remove_value_uint64(digests, comm->c_pml_comm->context);
        pthread_mutex_unlock(&lock);
    }
    if (comm->c_pml_comm == NULL) return OMPI_SUCCESS;
    unlist_communicator(comm);
    estafet_free_team(comm->c_pml_comm->team);
    free(comm->c_pml_comm);
    comm->c_pml_comm = NULL;
    return OMPI_SUCCESS;
}
